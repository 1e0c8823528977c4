"""COCO: one JSON file for each split."""

import os
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from ..annotations import KEYPOINTS, Entry, Source, SplitAnnotations, get_id_order, normalize_class_name
from ..faults import ENTRY_ERRORS, DataError, format_examples
from ..file_index import FileIndex
from ..path_resolver import PathResolver
from ..predictions import is_predictions_file
from ..splits import SPLIT_WORDS, get_split_name, split_words
from . import labelme
from .label_files import contains_pattern, parse_json

NAME, SUFFIX = 'COCO', '.json'
_OTHER_TASKS = ('captions_', 'person_keypoints_', 'image_info_', 'panoptic_', 'stuff_')


def is_label_file(path: str) -> bool:
    """Return True if the JSON file ``path`` has COCO annotations that are not this package's predictions."""
    stem = Path(path).stem
    if stem.startswith(_OTHER_TASKS) or not os.path.isfile(path) or is_predictions_file(path):
        return False
    if contains_pattern(path, rb'"(file_name|annotations|iscrowd)"\s*:'):
        return True
    # A corrupt file must be reported, not skipped.
    is_named = stem.lower() in SPLIT_WORDS or stem.startswith(('instances_', '_annotations'))
    return is_named and not labelme.is_label_file(path)


def find_sources(index: FileIndex, with_masks: bool = False, from_predictions: bool = False) -> dict[str, Source]:
    """Find the files nearest to the root, down to the depth of one for training.

    Args:
        index: The dataset's files.
        with_masks: Unused: the same files have the masks.
        from_predictions: Take the files that ``predict`` wrote, in place of all others.

    Returns:
        The source of each split. A single file of any name is train.
    """

    def get_depth(path: str) -> int:
        return max(1, index.get_relative_path(path).count('/'))

    found: dict[str | None, list[Path]] = {}
    for _, level in groupby(sorted(filter(os.path.isfile, index.get_files(SUFFIX)), key=get_depth), get_depth):
        for path in filter(is_predictions_file if from_predictions else is_label_file, level):
            found.setdefault(_get_file_split(Path(path), index), []).append(Path(path))
        if 'train' in found or 'trainval' in found or list(found) == [None]:
            break
    if fallback := found.pop('trainval', found[None] if list(found) == [None] else None):
        found.setdefault('train', fallback)
    return {
        split: create_source(paths[0], index) if len(paths) == 1 else Source(index.root, partial(_reject_files, paths))
        for split, paths in found.items()
        if split
    }


def create_source(path: Path, index: FileIndex) -> Source:
    """Return the source for the COCO file ``path``, whose images are in ``index``."""
    return Source(path, partial(_read_file, index))


def _get_file_split(path: Path, index: FileIndex) -> str | None:
    words = {SPLIT_WORDS.get(word, word) for word in split_words(path.stem)}
    if 'trainval' in words or {'train', 'val'} <= words:
        return 'trainval'
    directories = path.parent.relative_to(index.root).parts if path.is_relative_to(index.root) else [path.parent.name]
    return get_split_name(*directories, path.stem)


def _reject_files(paths: list[Path], annotations: SplitAnnotations) -> None:
    names = format_examples(path.relative_to(annotations.path) for path in paths)
    fix = 'Move all but one out of the dataset, or name them train, val and test.'
    raise DataError(f'there are several annotation files for one split: {names}', 'Ambiguous file', fix)


def _read_file(index: FileIndex, annotations: SplitAnnotations) -> None:
    path = str(annotations.path)
    content = parse_json(path)
    annotations.label_files[path] = ''
    if not content or (isinstance(content, dict) and 'images' in content and not content.get('annotations')):
        return  # the images of an unlabeled split need not exist
    for key in ('images', 'annotations', 'categories'):
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise DataError(f'the file has no "{key}" list', 'Not COCO', 'Export the dataset in COCO format.')
    names = _read_categories(content['categories'], annotations)
    images = _read_images(content, index, annotations)
    for position, annotation in enumerate(content['annotations']):
        annotations.location = f'{path}, annotations[{position}]'
        try:  # not collect_faults, whose overhead would add seconds at COCO's size
            image_id, category_id = annotation['image_id'], annotation['category_id']
            if image_id not in images or category_id not in names:
                image_id, category_id = _normalize_id(image_id), _normalize_id(category_id)
            if image_id not in images:
                raise DataError(f'the image_id {image_id!r} is not in "images"', 'Unknown image_id')
            if category_id not in names:
                raise DataError(f'the category_id {category_id!r} is not in "categories"', 'Unknown category_id')
            if annotation.get('keypoints'):
                annotations.skipped[KEYPOINTS] += 1
            if (image := images[image_id]) and (name := names[category_id]) is not None:
                annotations.add_annotation(annotation, image, name, True)
        except ENTRY_ERRORS as error:
            annotations.faults.add_fault(annotations.location, error)


def _read_categories(categories: list[Entry], annotations: SplitAnnotations) -> dict[Any, str | None]:
    """Return the name of each id, or None if its entry has a fault."""
    names: dict[Any, str | None] = {}
    for position, category in enumerate(categories):
        with annotations.collect_faults(f'{annotations.path}, categories[{position}]'):
            key = _normalize_id(category['id'])
            previous, name = names.setdefault(key), normalize_class_name(category['name'])
            if previous not in (None, name):
                raise DataError(f'the id {key!r} belongs to both {previous!r} and {name!r}', 'Repeated id')
            names[key] = name
    for key in sorted(names, key=get_id_order):
        annotations.category_ids.setdefault(names[key] or '', key)
    return names


def _find_images(names: list[str], index: FileIndex, annotations: SplitAnnotations) -> tuple[PathResolver, dict]:
    split, directory = _get_file_split(annotations.path, index), annotations.path.parent
    resolver = PathResolver(index, None if split == 'trainval' else split, annotations.searched)
    home = directory.parent if directory.name.lower() == 'annotations' else directory
    if not directory.is_relative_to(index.root):  # a config names the image directory
        return resolver, resolver.resolve_names(names, [index.root, directory], index.root)
    # COCO does not define what a name is relative to, so a name without a directory is always searched for.
    bases = [directory, home, index.root] if any('/' in name for name in names) else []
    return resolver, resolver.resolve_names(names, bases, home if home.is_relative_to(index.root) else index.root)


def _read_images(content: Entry, index: FileIndex, annotations: SplitAnnotations) -> dict[Any, Entry | None]:
    """Return the entry of each id, or None if it has a fault or repeats another."""
    entries, file_path = content['images'], str(annotations.path)
    names = [str(entry.get('file_name')).replace('\\', '/') if isinstance(entry, dict) else '' for entry in entries]
    annotations.location = file_path
    resolver, paths = _find_images(names, index, annotations)
    images: dict[Any, Entry | None] = {}
    path_by_id: dict[Any, str] = {}
    ids_by_path: dict[str, list[Any]] = {}
    directories = set()
    for position, (entry, name) in enumerate(zip(entries, names, strict=True)):
        try:
            key = _normalize_id(entry['id'])
            images.setdefault(key)
            written, path = entry['file_name'], paths.get(name)
            if path is None:
                raise resolver.build_missing_error(name)
            directories.add(path.removesuffix(f'/{written}'))
            if key not in path_by_id:
                path_by_id[key] = path
                ids_by_path.setdefault(path, []).append(key)
                if len(ids_by_path[path]) == 1:
                    images[key] = annotations.add_image(path, entry.get('width'), entry.get('height'))
            elif path_by_id[key] != path:
                first, second = os.path.basename(path_by_id[key]), os.path.basename(path)
                raise DataError(f'the id {key!r} belongs to both {first!r} and {second!r}', 'Repeated id')
        except ENTRY_ERRORS as error:
            annotations.faults.add_fault(f'{file_path}, images[{position}]', error)
    if len(directories) == 1 and os.path.isdir(directory := directories.pop()):
        annotations.image_directory = directory
    if all(isinstance(key, int) and abs(key) < 2**63 for key in images):
        for key, image in images.items():
            if image:
                image['id'] = key
    if repeated := {path: keys for path, keys in ids_by_path.items() if len(keys) > 1}:
        _merge_repeated_images(repeated, content['annotations'], images, annotations)
    return images


def _merge_repeated_images(
    repeated: dict[str, list[Any]], entries: list[Entry], images: dict[Any, Entry | None], annotations: SplitAnnotations
) -> None:
    """An image with several ids is read once, provided that the ids which have boxes have the same ones."""
    boxes: dict[Any, set[str]] = {}
    for entry in entries:
        boxes.setdefault(_normalize_id(entry['image_id']), set()).add(repr([entry['category_id'], entry.get('bbox')]))
    for path, keys in repeated.items():
        labeled = [key for key in keys if key in boxes] or keys[:1]
        if any(boxes[key] != boxes[labeled[0]] for key in labeled[1:]):
            detail = f'the ids {format_examples(labeled)} are all {path}, with different boxes'
            error = DataError(detail, 'Second entry for an image', 'Merge the entries, or correct their file_name.')
            annotations.faults.add_fault(str(annotations.path), error)
        images[labeled[0]] = images[keys[0]]
        annotations.skipped['image', 'repeated under another id'] += len(keys) - 1


def _normalize_id(value: Any) -> Any:
    """Return one key for 7, 7.0 and "7"."""
    if isinstance(value, str):
        return int(value) if value.removeprefix('-').isdecimal() else value
    return int(value) if isinstance(value, float) and value.is_integer() else value
