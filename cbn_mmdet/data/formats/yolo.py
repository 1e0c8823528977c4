"""YOLO: one text file for each image, with a row for each box or polygon."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from ..annotations import KEYPOINTS, Entry, Source, SplitAnnotations
from ..faults import DataError, MissingSplitError
from ..file_index import FileIndex, list_files
from ..geometry import compute_enclosing_box
from ..images import IMAGE_SUFFIXES, is_image
from ..path_resolver import PathResolver, group_by_directory, is_mask_directory
from ..splits import group_by_split
from .label_files import YOLO_ROW, contains_pattern, find_split_lists, read_lines, replace_directory
from .yolo_config import YoloConfig, find_config, resolve_entries

NAME, SUFFIX = 'YOLO', '.txt'
_IMAGE_DIRECTORIES = ('images', 'jpegimages')
_BOX_COLUMNS = 4  # after the class: the center, width and height, as fractions of the image size
_DOTA_ROW = re.compile(r'([-+.\de]+\s+){8}[^\W\d].*|(imagesource|gsd):.*')


def is_label_file(path: str) -> bool:
    """Return True if the text file ``path`` starts with a row of a class and a box."""
    return contains_pattern(path, YOLO_ROW)


def find_sources(index: FileIndex, with_masks: bool = False) -> dict[str, Source]:
    """Return the source of each split in ``index``: as the config writes it, or else by list, or else by directory."""
    if not (config := find_config(index)):
        return {}
    resolved = resolve_entries(config, index)
    splits: dict[str | None, Any] = {
        split: [resolved[each] for each in group] for split, group in config.entries.items()
    }
    if config.path.suffix not in ('.yaml', '.yml') or not splits:  # Darknet's .data has no entry for test.txt
        lists = find_split_lists(index)
        lists.setdefault('train', lists.pop('trainval', []))
        splits = {**{split: paths for split, paths in lists.items() if paths}, **splits}
    if not splits and any(map(index.find_images, index.get_files(SUFFIX))):  # other formats have a classes.txt too
        groups = group_by_directory(index.get_files(*IMAGE_SUFFIXES)).items()
        images = [
            path for name, group in groups if not is_mask_directory(index.get_relative_path(name)) for path in group
        ]
        splits = group_by_split(images, index.root)
    return {
        split or 'train': Source(config.path, partial(_read_split, index, config, split, entries))
        for split, entries in splits.items()
    }


def _read_split(
    index: FileIndex, config: YoloConfig, split: str | None, entries: list[Any], annotations: SplitAnnotations
) -> None:
    annotations.category_ids = {name: key + 1 for key, name in config.names.items()}
    paths: list[str] = []
    for entry in entries:
        if isinstance(entry, MissingSplitError):
            raise entry
        paths += _list_images(Path(entry), index, config, split, annotations)
    paths = list(dict.fromkeys(paths))
    label_files = _find_label_files(paths, index, split, annotations)
    long_rows: list[list[float]] = []
    for path in paths:
        label_file = label_files.get(path)
        with annotations.collect_faults(label_file or str(config.path)):
            if label_file and (other := annotations.label_files.setdefault(label_file, path)) != path:
                raise DataError(f'it labels both {other} and {path}', 'Ambiguous file', 'Rename or remove one image.')
            image = annotations.add_image(path)
            for number, line in read_lines(label_file) if label_file else ():
                with annotations.collect_faults(f'{label_file}, line {number}'):
                    _read_row(line, image, config, long_rows, annotations)
    if _are_keypoint_rows(long_rows):
        annotations.location = str(config.path)
        detail = f'the rows of {len(long_rows[0]) + 1} values look like boxes with keypoints, which are not read'
        fix = 'To train on the boxes, add kpt_shape to data.yaml. If they are polygons, repeat a vertex in any one row.'
        raise DataError(detail, 'Keypoints', fix)


def _list_images(
    path: Path, index: FileIndex, config: YoloConfig, split: str | None, annotations: SplitAnnotations
) -> list[str]:
    if path.is_dir():
        return list(filter(is_image, list_files(path)))
    if is_image(path.name):
        return [str(path)]
    annotations.location = str(path)
    numbers = {line.replace('\\', '/'): number for number, line in read_lines(path)}
    resolver = PathResolver(index, split, annotations.searched)
    bases = [path.parent, config.path.parent / config.base, index.root]
    found = resolver.resolve_names(numbers, bases, path.parent if path.is_relative_to(index.root) else index.root)
    for name, number in numbers.items():
        if name not in found:
            annotations.faults.add_fault(f'{path}, line {number}', resolver.build_missing_error(name))
    return [found[name] for name in numbers if name in found]


def _find_label_files(
    paths: list[str], index: FileIndex, split: str | None, annotations: SplitAnnotations
) -> dict[str, str]:
    """In labels/ in place of the last images/, or else beside the image. An image without objects needs none."""
    image_resolver = PathResolver(index, split, {}, IMAGE_SUFFIXES)

    def has_own_image(label_file: str) -> bool:
        directory, name = os.path.split(label_file)
        directories = [*replace_directory(directory, ['labels'], _IMAGE_DIRECTORIES), directory]
        return image_resolver.find_in(directories, name) is not None

    resolver, found = PathResolver(index, split, {}, (SUFFIX,), has_own_image), {}
    for directory, group in group_by_directory(paths).items():
        directories = [*replace_directory(directory, _IMAGE_DIRECTORIES, ['labels']), directory]
        for path in group:
            with annotations.collect_faults(path):
                if label_file := resolver.find_in(directories, os.path.basename(path)):
                    found[path] = label_file
    annotations.location = str(annotations.path)
    return found or resolver.search_counterparts(paths)


def _read_row(
    line: str, image: Entry, config: YoloConfig, long_rows: list[list[float]], annotations: SplitAnnotations
) -> None:
    try:
        class_index, *values = map(float, line.split())
    except ValueError:
        if _DOTA_ROW.fullmatch(line):
            fix = "Export them in YOLO's OBB format, which is read as polygons."
            raise DataError("oriented boxes in DOTA's labelTxt format are not read", 'DOTA format', fix) from None
        values = []
    if len(values) < _BOX_COLUMNS:
        raise DataError(f'{line[:80]!r} is not a class index and four or more numbers', 'Malformed row')
    if class_index not in config.names:  # 1.0, as NumPy saves it, equals 1
        detail = f'the class {class_index:g} is not among the {len(config.names)} names, which count from 0'
        raise DataError(detail, 'Unknown class', 'Add the class to the names, or correct the row.')
    width, height, polygon = image['width'], image['height'], []
    if config.has_keypoints or len(values) <= _BOX_COLUMNS + 1:  # one more value is a score
        if len(values) > _BOX_COLUMNS + 1:
            annotations.skipped[KEYPOINTS] += 1
        x, y, w, h = values[:_BOX_COLUMNS]
        box = [(x - w / 2) * width, (y - h / 2) * height, w * width, h * height]
    else:
        long_rows.append(values)
        polygon = [value * (height if axis % 2 else width) for axis, value in enumerate(values[: len(values) // 2 * 2])]
        box = compute_enclosing_box(polygon)
    if box[0] + box[2] / 2 > 2 * width or box[1] + box[3] / 2 > 2 * height:
        raise DataError(
            'the values seem to be pixels', 'Unnormalized row', 'Write them as fractions of the image size.'
        )
    annotation = dict(bbox=[round(value, 3) for value in box], segmentation=polygon)
    annotations.add_annotation(annotation, image, config.names[int(class_index)])


def _are_keypoint_rows(rows: list[list[float]]) -> bool:
    """Return True if rows that were read as polygons are more likely boxes followed by keypoints."""
    if len(set(map(len, rows))) != 1:
        return False
    has_visibility = (len(rows[0]) - _BOX_COLUMNS) % 3 == 0
    if has_visibility and all(value in (0, 1, 2) for row in rows for value in row[_BOX_COLUMNS + 2 :: 3]):
        return True
    fitting_count = outlier_count = 0
    for x, y, w, h, *points in rows:
        inside = [
            (abs(px - x) <= w / 2 + 0.01 and abs(py - y) <= h / 2 + 0.01) or px == py == 0
            for px, py in [(w, h), *zip(points[::2], points[1::2], strict=False)]
        ]
        if all(inside[1:]) and abs(x - 0.5) + w / 2 <= 0.51 and abs(y - 0.5) + h / 2 <= 0.51:
            fitting_count += 1
            outlier_count += not inside[0]  # as a polygon's second vertex, (w, h) would be far from the others
    return fitting_count >= 0.9 * len(rows) and outlier_count >= 0.25 * len(rows)
