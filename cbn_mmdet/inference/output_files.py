"""Writing the files of ``--out`` without destroying an earlier result, an edited file or someone else's."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from ..errors import SetupError

CHECKSUMS_FILENAME = '.cbn-mmdet-checksums'
"""Lists the SHA-256 of each file that was written to its directory. Only appended to, so runs can share it."""


def check_overwritable(paths: Iterable[Path]) -> None:
    """Raise SetupError if one of ``paths`` exists and is not an unmodified output of :func:`stage_outputs`."""
    read_checksums = cache(_read_checksums)
    for path in paths:
        if path.exists() and not (path.is_file() and _compute_checksum(path) in read_checksums(path.parent)):
            raise SetupError(
                f'{path} exists, and was edited or is not recorded as an output of cbn-mmdet. '
                'Move it, or choose another --out.'
            )


@contextmanager
def stage_outputs(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, and move its files to ``output_directory`` if the block succeeds."""
    create_directory(output_directory)
    try:
        with tempfile.TemporaryDirectory(dir=output_directory, prefix='.partial') as name:
            yield Path(name)
            staged_paths = [path for path in sorted(Path(name).rglob('*')) if path.is_file()]
            destinations = {path: output_directory / path.relative_to(name) for path in staged_paths}
            check_overwritable(destinations.values())
            # Everything that needs disk space precedes the first rename.
            for path, destination in destinations.items():
                destination.parent.mkdir(parents=True, exist_ok=True)
                with open(destination.parent / CHECKSUMS_FILENAME, 'ab') as file:
                    file.write(b'\n' + _compute_checksum(path))  # also terminates a line that a full disk truncated
            for path, destination in destinations.items():
                path.replace(destination)
    except OSError as error:
        raise SetupError(
            f'Writing to {output_directory} failed ({error.strerror or error}). Fix that, or choose another --out.'
        ) from error


def create_directory(path: Path) -> None:
    """Create the directory ``path`` and its parents, or raise SetupError."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f'The directory {path} cannot be created ({error.strerror}). Choose another --out.') from None


def _read_checksums(directory: Path) -> set[bytes]:
    path = directory / CHECKSUMS_FILENAME
    return set(path.read_bytes().split()) if path.exists() else set()


def _compute_checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()
