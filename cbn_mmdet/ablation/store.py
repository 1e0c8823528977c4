"""The versioned JSON files of a study."""

import json
from pathlib import Path
from typing import Any

from ..errors import SetupError
from ..files import write_text

FORMAT_VERSION = 1
RESULT_FILENAME, PROGRESS_FILENAME = 'result.json', 'progress.json'


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write a study file atomically.

    Args:
        path: The output file.
        content: The entries, to which ``format_version`` is added.
    """
    write_text(path, json.dumps({'format_version': FORMAT_VERSION, **content}, indent=1))


def read_json(path: Path) -> dict[str, Any] | None:
    """Return the content of ``path`` without the format version, or None if the file does not exist."""
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_bytes())
        version = content.pop('format_version')
    except (ValueError, KeyError, TypeError):
        raise SetupError(f'{path} is corrupt. Delete it, and its cell will be evaluated again.') from None
    if version > FORMAT_VERSION:
        raise SetupError(f'{path} has format version {version}, from a later cbn-mmdet. Upgrade to read it.')
    return content
