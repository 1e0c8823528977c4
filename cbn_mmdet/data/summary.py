"""The summary of what ``--data`` found and what it left out."""

import os
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import SetupError
from ..tables import escape_control_characters
from .annotations import SplitAnnotations, normalize_class_name
from .directory import DatasetDirectory
from .faults import format_examples
from .images import is_image
from .path_resolver import group_by_directory, is_mask_directory

_MAX_LISTED_CLASSES = 30
_KEEP_EMPTY_OPTION = 'train_dataloader.dataset.filter_cfg.filter_empty_gt=False'
_WRAPPER = textwrap.TextWrapper(100, '  ', '    ', break_on_hyphens=False, break_long_words=False)

Splits = Mapping[str, SplitAnnotations]


def format_summary(directory: DatasetDirectory, splits: Splits, classes: Sequence[str], notes: Sequence[str]) -> str:
    """Describe a dataset.

    Args:
        directory: The dataset.
        splits: The splits that are used.
        classes: The classes of the model.
        notes: Further lines.

    Returns:
        Plain text, wrapped at 100 columns.
    """
    lines = []
    for split, annotations in splits.items():
        counts = (
            f'{format_count(len(annotations.images), "image")}, {format_count(len(annotations.annotations), "box")}'
        )
        if split == 'val' and annotations.val_fraction:
            lines.append(f'val: {counts}, held out of train (--val-fraction {annotations.val_fraction:g})')
        else:
            images = os.path.commonpath(group_by_directory(annotations.get_paths()))
            paths = map(directory.index.get_relative_path, (str(annotations.path), images))
            lines.append('{}: {}, from {}, images in {}'.format(split, counts, *paths))
    per_class = []
    for name in classes[:_MAX_LISTED_CLASSES]:
        counts = '/'.join(str(annotations.box_counts[normalize_class_name(name)]) for annotations in splits.values())
        per_class.append(f'{name} {counts}'.replace(' ', '\xa0'))  # textwrap does not break at this space
    if len(classes) > _MAX_LISTED_CLASSES:
        per_class.append(f'and {len(classes) - _MAX_LISTED_CLASSES:,} more')
    lines.append(f'{format_count(len(classes), "class")}; boxes in {"/".join(splits)}: {", ".join(per_class)}')
    for split, annotations in splits.items():
        for (noun, reason), count in annotations.skipped.most_common(_MAX_LISTED_CLASSES):
            lines += _format_left_out(split, count, noun, reason)
        crowd_count = sum(annotation['iscrowd'] for annotation in annotations.annotations)
        ignored = 'so neither learned nor scored'
        lines += _format_left_out(split, crowd_count, 'box', f'marked as crowd or difficult, {ignored}')
        lines += _format_left_out(split, len(annotations.ignore_regions), 'region', f'labeled __ignore__, {ignored}')
        if annotations.has_boxes_from_masks:
            lines.append(f'The boxes of {split} match neither their masks nor the images, so the masks give the boxes')
    lines += [line for note in (*directory.notes, *notes) for line in note.split('\n')]
    title = escape_control_characters(f'Data: {directory.format.NAME} annotations in {directory.root}')
    return '\n'.join([title, *(_WRAPPER.fill(escape_control_characters(line)) for line in lines)]).replace('\xa0', ' ')


def get_training_notes(directory: DatasetDirectory, splits: Splits, filter_cfg: Mapping[str, Any]) -> list[str]:
    """List what training will not use. Raise SetupError if that leaves nothing to learn or to score.

    Args:
        directory: The dataset.
        splits: The result of :meth:`DatasetDirectory.read_training_splits`.
        filter_cfg: The argument of the training dataset.

    Returns:
        Lines for :func:`format_summary`.
    """
    notes = [*_describe_filtered_images(splits['train'], filter_cfg), *_describe_unused_files(directory)]
    if 'val' not in splits:
        return [*notes, 'No validation: there is no labeled val split, and no image is held out']
    unseen = sorted(splits['val'].box_counts.keys() - splits['train'].box_counts.keys())
    if len(unseen) == len(splits['val'].box_counts) and not splits['val'].val_fraction:
        raise SetupError(
            f'None of the classes in {splits["val"].path}, such as {unseen[0]!r}, has a box in {splits["train"].path}. '
            'Use the same class names in both.'
        )
    if unseen:
        names = ', '.join(unseen[:_MAX_LISTED_CLASSES])
        notes.append(f'{format_count(len(unseen), "class")} of val with no box in train: {names}')
    return notes


def _describe_filtered_images(train: SplitAnnotations, filter_cfg: Mapping[str, Any]) -> list[str]:
    min_size = filter_cfg.get('min_size', 0)
    small = {image['id'] for image in train.images if min(image['width'], image['height']) < min_size}
    labeled = {annotation['image_id'] for annotation in train.annotations}
    if labeled <= small:
        raise SetupError(
            f'{train.path} has only images with a side under {min_size} pixels, which the config filters out. '
            'Lower min_size in its filter_cfg.'
        )
    empty_count = len(train.images) - len(labeled | small) if filter_cfg.get('filter_empty_gt') else 0
    hint = f'If they show no objects, keep them with: --cfg-options {_KEEP_EMPTY_OPTION}'
    return [
        *_format_left_out('train', empty_count, 'image', f'with no boxes. {hint}'),
        *_format_left_out('train', len(small), 'image', f'with a side under {min_size} pixels (filter_cfg.min_size)'),
    ]


def _describe_unused_files(directory: DatasetDirectory) -> list[str]:
    index = directory.index
    label_files, used_images = directory.find_unused_files()
    groups = []
    for name, paths in label_files.items():
        reason = 'that no image of a split uses' if name == directory.format.NAME else 'of a second format'
        groups.append((paths, f'{name} label file', reason))
    images = [path for path in index.files if path not in used_images and is_image(path)]
    images = [path for path in images if not is_mask_directory(index.get_relative_path(path))]
    groups.append((images, 'image', 'that no split names'))
    return [
        line
        for paths, noun, reason in groups
        for line in _format_left_out(
            'all splits', len(paths), noun, f'{reason}: {format_examples(map(index.get_relative_path, paths))}'
        )
    ]


def _format_left_out(split: str, count: int, noun: str, reason: str) -> list[str]:
    return [f'Left out of {split}: {format_count(count, noun)} {reason}'] if count else []


def format_count(count: int, noun: str) -> str:
    """Return ``count`` with ``noun`` in the singular or plural, such as '1,024 boxes'."""
    return f'{count:,} {noun}{"" if count == 1 else "es" if noun.endswith(("x", "s")) else "s"}'
