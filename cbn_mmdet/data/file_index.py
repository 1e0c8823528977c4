"""The files of a dataset directory, and their lookup regardless of letter case and Unicode form."""

import os
import unicodedata
from bisect import bisect_left
from itertools import compress
from operator import methodcaller
from pathlib import Path

from ..errors import SetupError
from .images import IMAGE_SUFFIXES, is_image

MAX_FILES = 5_000_000
DRAWING_TAG = '.found'  # ends the stem of every image that predict writes
OUTPUT_MARKER = '.cbn-mmdet-output'  # a file that marks a directory of drawings with their images' own names
_SKIPPED_DIRECTORIES = ('__MACOSX', 'work_dirs', 'vis_data')


def list_files(root: str | Path) -> list[str]:
    """List the files under a directory, except hidden files and the output of this package.

    Args:
        root: The directory. Symbolic links are followed unless they form a cycle.

    Returns:
        The paths, in a stable order.
    """
    files: list[str] = []
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        # mmengine creates vis_data in the log directory of each run.
        if directory != str(root) and (OUTPUT_MARKER in names or _is_log_directory(directory, subdirectories)):
            subdirectories.clear()
            continue
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith('.') and name not in _SKIPPED_DIRECTORIES and not _is_cycle(Path(directory, name))
        )
        files += [f'{directory}/{name}' for name in sorted(names) if name[0] != '.' and not _is_drawing(name)]
        if len(files) > MAX_FILES:
            raise SetupError(f"{root} contains more than {MAX_FILES:,} files. Pass the dataset's own directory.")
    return files


def _is_log_directory(directory: str, subdirectories: list[str]) -> bool:
    return 'vis_data' in subdirectories and os.path.basename(directory).replace('_', '').isdecimal()


def _is_drawing(name: str) -> bool:
    return name.rpartition('.')[0].endswith(DRAWING_TAG) and is_image(name)


def _is_cycle(path: Path) -> bool:
    return path.is_symlink() and any(parent.resolve().is_relative_to(path.resolve()) for parent in path.parents)


def fold_name(name: str) -> str:
    """Return one spelling for all letter cases and Unicode forms of ``name``. macOS stores accents decomposed."""
    return name.lower() if name.isascii() else unicodedata.normalize('NFD', name).casefold()


def get_match_key(path: str) -> str:
    """Return what an image and its label file have in common: 'a' for A.jpg, a.txt and a.jpg.txt."""
    stem = _strip_suffix(fold_name(path))
    return _strip_suffix(stem) if stem.endswith(IMAGE_SUFFIXES) else stem


def _strip_suffix(path: str) -> str:
    stem, _, suffix = path.rpartition('.')
    return stem if stem and '/' not in suffix else path


class FileIndex:
    """The result of :func:`list_files` for ``root``, as ``files``, with lookup by :func:`get_match_key`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = list_files(root)
        self._lowercase_files = list(map(str.lower, self.files))
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._by_tail: dict[tuple[int, tuple[str, ...]], dict[str, list[str]]] = {}

    def get_files(self, *suffixes: str) -> list[str]:
        """Return the files whose lowercase path ends in one of ``suffixes``."""
        return list(compress(self.files, map(methodcaller('endswith', suffixes), self._lowercase_files)))

    def get_relative_path(self, path: str | Path) -> str:
        """Return ``path`` relative to the root, or unchanged if it is outside."""
        return '.' if str(path) == str(self.root) else str(path).removeprefix(f'{self.root}/')

    def list_directory(self, directory: str) -> dict[str, list[str]]:
        """Return the entries of ``directory`` by match key. It may be outside the root, or spelled in another case."""
        if directory not in self._listings:
            listing = self._listings[directory] = {}
            parent, name = os.path.split(directory)
            spellings = [directory] if os.path.isdir(directory) or not name else self.get_matches(parent, name)
            for spelling in filter(os.path.isdir, spellings):
                if fold_name(spelling) == fold_name(directory):
                    for entry in sorted(os.listdir(spelling)):
                        listing.setdefault(get_match_key(entry), []).append(f'{spelling.rstrip("/")}/{entry}')
        return self._listings[directory]

    def get_matches(self, directory: str, name: str) -> list[str]:
        """Return the entries of ``directory`` that have the match key of ``name``."""
        return self.list_directory(directory).get(get_match_key(name), [])

    def find_images(self, path: str) -> list[str]:
        """Return the images anywhere under the root that have the match key of the last component of ``path``."""
        return self.search_tail(get_match_key(os.path.basename(path)), str(self.root), IMAGE_SUFFIXES)

    def search_tail(self, tail: str, scope: str, suffixes: tuple[str, ...]) -> list[str]:
        """Find files by the end of their path.

        Args:
            tail: The last components of a match key, such as 'clip7/frame0'.
            scope: The directory to search, at any depth.
            suffixes: The suffixes of the files to consider.

        Returns:
            The sorted paths. The time does not depend on the number of matches outside ``scope``.
        """
        length = tail.count('/') + 1
        if (length, suffixes) not in self._by_tail:
            by_tail = self._by_tail[length, suffixes] = {}
            start = len(str(self.root)) + 1
            for path in sorted(self.get_files(*suffixes)):
                parts = path[start:].rsplit('/', length)
                if len(parts) >= length:
                    by_tail.setdefault(get_match_key('/'.join(parts[-length:])), []).append(path)
        paths = self._by_tail[length, suffixes].get(tail, [])
        return paths[bisect_left(paths, f'{scope}/') : bisect_left(paths, f'{scope}0')]  # '0' follows '/'
