"""Comparing two sets of annotations: the images that they share, and whether they agree on them."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from ..errors import SetupError
from .annotations import Entry, SplitAnnotations
from .faults import format_examples
from .file_index import FileIndex, fold_name, get_match_key
from .splits import get_split_name

_BOX_TOLERANCE = 2  # pixels. Converters round, and disagree on whether pixels count from 0.
_COPY_KEYS: tuple[Callable[[str], object], ...] = (
    lambda path: fold_name(path.rpartition('/')[2]),
    os.path.getsize,
    lambda path: hashlib.sha256(Path(path).read_bytes()).digest(),
)


def find_shared_images(train: SplitAnnotations, other: SplitAnnotations) -> set[str]:
    """Find the images that are in two splits: the same file, or a copy with the same name and content.

    Args:
        train: One split.
        other: The other split.

    Returns:
        Their paths in ``train``.
    """
    train_paths, other_paths = train.get_paths(), other.get_paths()
    copies, originals = train_paths - other_paths, other_paths
    # The cheapest comparison comes first, so that few files are read.
    keys: dict[str, object] = {}
    for get_key in _COPY_KEYS:
        keys = {path: (keys.get(path), get_key(path)) for path in (*copies, *originals)}
        common = {keys[path] for path in originals}.intersection(map(keys.get, copies))
        copies, originals = ({path for path in paths if keys[path] in common} for paths in (copies, originals))
    return copies | (train_paths & other_paths)


def check_shared_files(train: SplitAnnotations, other: SplitAnnotations, split: str, index: FileIndex) -> None:
    """Raise SetupError if a search gave the same files to two splits that mean different ones.

    Args:
        train: The training split.
        other: The val or test split.
        split: The name of ``other``.
        index: The dataset's files.
    """
    if labels := sorted(
        path for path, image in other.label_files.items() if train.label_files.get(path, image) != image
    ):
        raise SetupError(
            f'{labels[0]} would label both {train.label_files[labels[0]]} and {other.label_files[labels[0]]}. '
            'Give each split its own directory of label files.'
        )
    train_paths, other_paths = train.get_paths(), other.get_paths()
    shared = sorted(path for path in train_paths & other_paths if path in train.searched or path in other.searched)
    if not shared:
        return
    train_boxes, other_boxes = _group_boxes([train], str), _group_boxes([other], str)

    def is_other_image(path: str) -> bool:
        name = other.searched.get(path, '')
        directory = index.get_relative_path(path).removesuffix(name).split('/')[:-1]
        return (
            fold_name(name) != fold_name(train.searched.get(path, ''))
            or (
                get_split_name(*directory) == 'train' and get_split_name(name) != 'train' and train_paths != other_paths
            )
            or not _are_same_boxes(train_boxes.get(path, []), other_boxes.get(path, []))
        )

    if 2 * len(conflicts := list(filter(is_other_image, shared))) > len(shared):
        examples = format_examples(map(index.get_relative_path, conflicts))
        unused = (path for path in index.find_images(conflicts[0]) if path not in train_paths)
        candidates = format_examples(map(index.get_relative_path, unused))
        raise SetupError(
            f'{other.path}: the images of {split} were not found. Train owns the files of the same names '
            f'({len(conflicts):,}: {examples}).{candidates and f" Candidates: {candidates}."} Put the images of '
            f'{split} in a directory named {split}, or write their directory into the paths.'
        )


def find_disagreement(first: Iterable[SplitAnnotations], second: Iterable[SplitAnnotations]) -> str | None:
    """Return the name of an image whose boxes differ between the splits of two formats, or None."""

    def get_name(path: str) -> str:
        return get_match_key(os.path.basename(path))  # converters copy the images

    boxes, other_boxes = _group_boxes(first, get_name), _group_boxes(second, get_name)
    for name in sorted(boxes.keys() | other_boxes.keys()):
        groups = boxes.get(name, []), other_boxes.get(name, [])
        without_crowds = ([each for each in group if not each['iscrowd']] for group in groups)  # YOLO has none
        if not _are_same_boxes(*groups) and not _are_same_boxes(*without_crowds):
            return name
    return None


def _group_boxes(splits: Iterable[SplitAnnotations], get_key: Callable[[str], str]) -> dict[str, list[Entry]]:
    groups: dict[str, list[Entry]] = {}
    seen: set[str] = set()
    for split in splits:
        keys = {image['id']: get_key(image['file_name']) for image in split.images if image['file_name'] not in seen}
        seen |= split.get_paths()
        for annotation in split.annotations:
            if annotation['image_id'] in keys:
                groups.setdefault(keys[annotation['image_id']], []).append(annotation)
    return groups


def _are_same_boxes(first: list[Entry], second: list[Entry]) -> bool:
    if sorted(each['class_name'] for each in first) != sorted(each['class_name'] for each in second):
        return False
    # Each coordinate is sorted on its own, so that rounding cannot change the pairing.
    boxes, other_boxes = (np.sort([each['bbox'] for each in group], axis=0) for group in (first, second))
    return bool(np.all(np.abs(boxes - other_boxes) <= _BOX_TOLERANCE))
