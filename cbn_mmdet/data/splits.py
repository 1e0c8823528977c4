"""Split names in paths, and the hash that holds out validation images."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from .file_index import get_match_key

DEFAULT_VAL_FRACTION = 0.2
SPLITS = ('train', 'val', 'test')
SPLIT_WORDS = {
    'train': 'train',
    'training': 'train',
    'val': 'val',
    'valid': 'val',
    'validation': 'val',
    'test': 'test',
    'testing': 'test',
}


def split_words(name: str) -> list[str]:
    """Return the runs of letters in ``name``, in lowercase."""
    return re.findall(r'[^\W\d_]+', name.lower())


def get_split_name(*names: str) -> str | None:
    """Return the split in the last of the path components ``names`` that names exactly one, or None."""
    for name in reversed(names):
        splits = {SPLIT_WORDS[word] for word in split_words(name) if word in SPLIT_WORDS}
        if len(splits) == 1:
            return splits.pop()
    return None


def group_by_split(paths: Iterable[str], root: Path) -> dict[str | None, list[str]]:
    """Group files by the split that their directories name.

    Args:
        paths: Files under ``root``.
        root: The dataset directory, whose own name does not count.

    Returns:
        The files of each split. Those in no split's directory are under None, unless train has a directory.
    """
    groups: dict[str | None, list[str]] = {}
    for path in paths:
        groups.setdefault(get_split_name(*path.removeprefix(str(root)).split('/')[:-1]), []).append(path)
    if 'train' in groups:
        groups.pop(None, None)
    return groups


def compute_holdout_score(path: str, root: Path) -> float:
    """Hash an image's path to [0, 1). It is held out if the result is below the validation fraction.

    Saved runs depend on this function: any change moves their training images into validation.

    Args:
        path: The image. Its suffix, letter case and Unicode form do not matter.
        root: The dataset directory, whose location does not matter. Outside it, only the last directory counts.

    Returns:
        The score.
    """
    name = path.removeprefix(f'{root}/') if path.startswith(f'{root}/') else '/'.join(path.split('/')[-2:])
    digest = hashlib.sha256(get_match_key(name).encode(errors='surrogateescape')).digest()
    return int.from_bytes(digest[:6], 'big') / 2**48
