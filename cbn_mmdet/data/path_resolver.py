"""The rule for finding the files that a split refers to: the written path, or else one unambiguous directory."""

import filecmp
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

from .faults import DataError, format_examples
from .file_index import FileIndex, fold_name, get_match_key
from .images import IMAGE_SUFFIXES, is_image
from .splits import SPLIT_WORDS, get_split_name, split_words

_IMAGE_WORDS = {'images', 'image', 'imgs', 'img', 'jpegimages', 'data', 'default'}  # 'default' is CVAT's only split
_MASK_DIRECTORIES = ('mask', 'masks', 'visualization')
_VOC_MASK_PREFIXES = ('segmentationclass', 'segmentationobject')

Candidates = dict[str, dict[str, str]]  # for each directory, the file that each name would be


def is_mask_directory(relative_path: str) -> bool:
    """Return True if, by its name, the directory holds masks or drawings that share the names of their images."""
    parts = relative_path.lower().split('/')
    return any(part in _MASK_DIRECTORIES or part.startswith(_VOC_MASK_PREFIXES) for part in parts)


def group_by_directory(paths: Iterable[str]) -> dict[str, list[str]]:
    """Return ``paths`` grouped by all but their last component."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(path.rpartition('/')[0], []).append(path)
    return groups


class PathResolver:
    """Finds the images or the label files of one split.

    Args:
        index: The dataset's files.
        split: The split that the annotations are named for, if any. Other splits' directories are not searched.
        searched: Receives the written name of each file that was found by search.
        suffixes: Any of these may replace the suffix of a name. By default the suffix must match.
        is_excluded: Returns True for a file that a search must not take.
    """

    def __init__(
        self,
        index: FileIndex,
        split: str | None,
        searched: dict[str, str],
        suffixes: tuple[str, ...] = (),
        is_excluded: Callable[[str], bool] = lambda path: False,
    ) -> None:
        self._index, self._split, self._searched = index, split, searched
        self._suffixes, self._is_excluded = suffixes, is_excluded
        self._seeks_images = suffixes in ((), IMAGE_SUFFIXES)
        self._rank_directory = cache(self._compute_rank)

    def find_in(self, directories: Iterable[str | Path], name: str) -> str | None:
        """Return the file ``name`` in the first of ``directories`` that has it, or None."""
        for directory in directories:
            parent, base_name = os.path.split(os.path.normpath(os.path.join(directory, name)))
            if path := self._select_file(base_name, self._index.get_matches(parent, base_name)):
                return path
        return None

    def resolve_names(self, names: Iterable[str], bases: Sequence[str | Path], scope: Path) -> dict[str, str]:
        """Resolve the paths that an annotation file or a list writes.

        Args:
            names: The paths, with forward slashes.
            bases: The directories that the format's own tool resolves them against, in order.
            scope: Where a search starts. It widens towards the root until a directory has some of the names.

        Returns:
            The file for each name that has one.
        """
        names, found = list(dict.fromkeys(names)), {}
        for group in group_by_directory(names).values() if bases else ():
            for base in bases:
                if matches := {name: path for name in group if (path := self.find_in([base], name))}:
                    found.update(matches)
                    break
        for directory in (scope, *scope.parents):
            if directory.is_relative_to(self._index.root):
                self._search(names, str(directory), found)
                if found:
                    break
        return found

    def search_counterparts(self, paths: Iterable[str]) -> dict[str, str]:
        """Find the images of label files, or the label files of images, in directories of any name.

        Args:
            paths: Files whose counterparts are not where the format's own tool expects them.

        Returns:
            The counterpart of each path that has one.
        """
        found: dict[str, str] = {}
        remaining: list[str] = []
        for directory, group in group_by_directory(paths).items():
            siblings: dict[str, str] = {}  # such as clip7/xml and clip7/frames
            self._search(group, os.path.dirname(directory), siblings)
            found.update(siblings)
            remaining += [] if siblings else group
        mirrored: dict[str, str] = {}  # such as xml/clip7 and frames/clip7
        self._search(remaining, str(self._index.root), mirrored)
        return found | mirrored

    def build_missing_error(self, name: str) -> DataError:
        """Return the fault for an image that was not found. It names the files that were not taken for it."""
        detail = f'the image {name!r} was not found in {self._index.root}'
        if others := format_examples(map(self._index.get_relative_path, self._index.find_images(name))):
            detail += f' (not taken, as another directory or split owns them: {others})'
        return DataError(detail, 'Missing image', 'Add the image, correct its path, or remove its annotations.')

    def _search(self, names: list[str], scope: str, found: dict[str, str]) -> None:
        """Add to ``found``, matching as much of the end of the written paths as any file has."""
        if len(found) == len(names):
            return
        keys = {name: get_match_key(self._index.get_relative_path(name)).split('/') for name in names}
        suffixes = self._suffixes or ('',)
        key_count = len(set(map(tuple, keys.values())))
        for length in range(min(max(map(len, keys.values())), 32), 0, -1):
            tails = {name: '/'.join(parts[-length:]) for name, parts in keys.items()}
            if len(set(tails.values())) < key_count:
                return  # a shorter tail would confuse two of the names
            # A name is missing, not elsewhere, if its written directory has been located.
            located, used = group_by_directory(found), group_by_directory(found.values())
            candidates: Candidates = {}
            for name, tail in tails.items():
                if name.rpartition('/')[0] not in located:
                    for parent, paths in group_by_directory(self._index.search_tail(tail, scope, suffixes)).items():
                        path = self._select_file(name.rpartition('/')[2], paths)
                        if path and (not used or parent in used) and not self._is_excluded(path):
                            candidates.setdefault(parent.rsplit('/', tail.count('/'))[0], {})[name] = path
            for name, path in self._select_directory(candidates, scope).items():
                found[name], self._searched[path] = path, name

    def _select_directory(self, candidates: Candidates, scope: str) -> dict[str, str]:
        ranks = {}
        for directory, files in candidates.items():
            ownership, is_conventional = self._rank_directory(directory, scope)
            # In a directory of any other name, 0.png for 0.jpg is more likely a mask than a converted image.
            if ownership >= 0 and (is_conventional or not all(map(_is_other_image_type, files, files.values()))):
                ranks[directory] = ownership, is_conventional
        best_rank = max(ranks.values(), default=None)
        best = [directory for directory in ranks if ranks[directory] == best_rank]
        selected: dict[str, str] = {}
        for directory in best:
            for name, path in candidates[directory].items():
                if selected.setdefault(name, path) != path and not filecmp.cmp(selected[name], path, shallow=False):
                    directories = format_examples(map(self._index.get_relative_path, best))
                    detail = f'{name!r} may be {selected[name]} or {path}, which differ. Candidates: {directories}'
                    fix = 'Move the other directories out of the dataset, or write the directory into the paths.'
                    raise DataError(detail, 'Ambiguous directory', fix)
        prefixes = tuple(f'{directory}/' for directory in best)
        for directory in ranks:
            if directory.startswith(prefixes) and selected.keys().isdisjoint(candidates[directory]):
                selected.update(candidates[directory])
        return selected

    def _compute_rank(self, directory: str, scope: str) -> tuple[int, bool]:
        """Return the ownership, negative if the directory must not be taken, and whether its name is conventional."""
        relative_path = self._index.get_relative_path(directory)
        owner = get_split_name(*relative_path.split('/'))
        if self._split == 'val' and not owner and {'eval', 'evaluation'} & set(split_words(relative_path)):
            owner = 'val'
        if self._seeks_images and is_mask_directory(relative_path):
            ownership = -1
        elif owner is None or self._split is None:
            ownership = 1
        elif owner == self._split:
            ownership = 2
        else:  # val is often a part of train/. DatasetDirectory checks that train uses none of the same files.
            ownership = 0 if owner == 'train' and self._seeks_images else -1
        words = set(split_words(directory.removeprefix(scope)))
        return ownership, words <= SPLIT_WORDS.keys() | (_IMAGE_WORDS if self._seeks_images else set())

    def _select_file(self, name: str, paths: list[str]) -> str | None:
        """Return the closest spelling of ``name`` among the files of one directory that share its match key."""
        ending = self._suffixes or f'/{fold_name(name)}'
        paths = [path for path in paths if fold_name(path).endswith(ending)]
        if len(paths) < 2:
            return paths[0] if paths else None

        def rank_spelling(path: str) -> tuple[bool, ...]:
            stem, written_stem = Path(path).stem, Path(name).stem
            other = os.path.basename(path)
            return other == name, fold_name(other) == fold_name(name), stem == written_stem, stem == name

        first, second = sorted(paths, key=rank_spelling, reverse=True)[:2]
        if rank_spelling(first) == rank_spelling(second) and not filecmp.cmp(first, second, shallow=False):
            raise DataError(f'{name!r} may be {first} or {second}', 'Ambiguous file', 'Rename or remove one of them.')
        return first


def _is_other_image_type(name: str, path: str) -> bool:
    return is_image(name) and is_image(path) and Path(name).suffix.lower() != Path(path).suffix.lower()
