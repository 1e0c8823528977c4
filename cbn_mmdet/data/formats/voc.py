"""Pascal VOC: one XML file for each image, split by lists or by directory."""

import os
import re
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image
from pycocotools import mask as mask_utils
from scipy.optimize import linear_sum_assignment

from ..annotations import Entry, Source, SplitAnnotations, normalize_class_name
from ..faults import DataError
from ..file_index import FileIndex
from ..geometry import compute_enclosing_box, convert_box_to_polygon, encode_rle
from ..images import IMAGE_SUFFIXES
from ..path_resolver import PathResolver, group_by_directory
from .label_files import (
    add_labeled_images,
    contains_pattern,
    create_directory_sources,
    find_split_lists,
    read_lines,
    replace_directory,
)

NAME, SUFFIX = 'Pascal VOC', '.xml'
_CORNER_TAGS = ('xmin', 'ymin', 'xmax', 'ymax')
_SHAPES_WITHOUT_AREA = ('point', 'line', 'polyline', 'keypoints')
_UNMATCHED_BOX = 'box', 'with no instance in SegmentationObject, and so marked as crowd'
_VOID_INDEX = 255  # the outlines in an instance mask


def is_label_file(path: str) -> bool:
    """Return True if the XML file ``path`` has VOC's root element."""
    return contains_pattern(path, rb'<(\w+:)?annotation[\s>/]')


def find_sources(index: FileIndex, with_masks: bool = False) -> dict[str, Source]:
    """Find the splits of a VOC dataset.

    Args:
        index: The dataset's files.
        with_masks: Prefer the lists of ImageSets/Segmentation, which name the images that have instance masks.

    Returns:
        The source of each split. Without train.txt, train is trainval.txt less val.txt.
    """
    groups = group_by_directory(index.get_files(SUFFIX)).values()
    paths = [path for group in groups if any(map(is_label_file, group)) for path in group]  # also the corrupt ones
    if not paths:
        return {}
    directories = ['/imagesets/segmentation'] * with_masks + ['/imagesets/main', '']
    lists = next(filter(None, (find_split_lists(index, directory) for directory in directories)), None)
    if not lists:
        return create_directory_sources(paths, index, _read_files)
    sources = {
        split: Source(lists[split][0], partial(_read_lists, index, split, lists[split], []))
        for split in lists.keys() - {'trainval'}
    }
    if 'trainval' in lists and 'train' not in lists:
        read = partial(_read_lists, index, None, lists['trainval'], lists.get('val', []))
        sources['train'] = Source(lists['trainval'][0], read)
    return sources


def _read_lists(
    index: FileIndex, split: str | None, lists: list[Path], excluded_lists: list[Path], annotations: SplitAnnotations
) -> None:
    label_resolver = PathResolver(index, split, annotations.searched, (SUFFIX,))
    image_resolver = PathResolver(index, split, annotations.searched, IMAGE_SUFFIXES)

    def find_label_files(path: Path) -> tuple[Path, dict[str, int], dict[str, str]]:
        annotations.location = str(path)
        home = next((parent.parent for parent in path.parents[:2] if parent.name.lower() == 'imagesets'), path.parent)
        numbers = {
            line.replace('\\', '/') + SUFFIX * (not line.lower().endswith((SUFFIX, *IMAGE_SUFFIXES))): number
            for number, line in read_lines(path)
        }
        return home, numbers, label_resolver.resolve_names(numbers, [home / 'Annotations', home], path.parent)

    excluded = {label for path in excluded_lists for label in find_label_files(path)[2].values()}
    excluded_lines = {(path.parent, line) for path in excluded_lists for _, line in read_lines(path)}
    label_paths: dict[str, None] = {}
    backgrounds: dict[str, None] = {}  # tools write no XML file for an image without objects
    for path in lists:
        home, numbers, labels = find_label_files(path)
        label_paths.update({labels[name]: None for name in numbers if name in labels and labels[name] not in excluded})
        lines = dict(read_lines(path))
        names = [n for n in numbers if n not in labels and (path.parent, lines[numbers[n]]) not in excluded_lines]
        images = image_resolver.resolve_names(names, [home / 'JPEGImages', home], path.parent)
        for name in names:
            with annotations.collect_faults(f'{path}, line {numbers[name]}'):
                if name not in images:
                    raise image_resolver.build_missing_error(lines[numbers[name]])
                backgrounds[images[name]] = None
    _read_files(index, split, list(label_paths), annotations)
    for image_path in sorted(backgrounds.keys() - annotations.get_paths()):
        with annotations.collect_faults(str(annotations.path)):
            annotations.add_image(image_path)


def _read_files(index: FileIndex, split: str | None, paths: list[str], annotations: SplitAnnotations) -> None:
    headers, objects = {}, {}
    for path in paths:
        with annotations.collect_faults(path):
            root = _parse_xml(path)
            name = root.findtext('filename', '').strip().replace('\\', '/')
            objects[path] = list(root.iter('object'))
            headers[path] = name, root.findtext('size/width', '').strip(), root.findtext('size/height', '').strip()
    mask_resolver = PathResolver(index, split, {}, ('.png',))
    for path, image in add_labeled_images(index, split, headers, {}, annotations).items():
        entries: dict[int, Entry] = {}
        for number, node in enumerate(objects[path], 1):
            with annotations.collect_faults(f'{path}, object {number}'):
                entries[number] = _convert_object(node)
        with annotations.collect_faults(path):
            boxes = {number: entry for number, entry in entries.items() if entry['bbox'] and not entry['segmentation']}
            if annotations.with_masks and boxes and (mask_path := _find_instance_map(path, mask_resolver)):
                _assign_masks(boxes, mask_path, image, annotations)
            for number, entry in entries.items():
                with annotations.collect_faults(f'{path}, object {number}'):
                    if shape := entry.pop('shape'):
                        annotations.skip_shape(shape, entry['class_name'])
                    else:
                        annotations.add_annotation(entry, image, entry['class_name'])
    if annotations.skipped[_UNMATCHED_BOX] > len(annotations.annotations) / 4:
        annotations.location = str(annotations.path)
        detail = (
            f'{annotations.skipped[_UNMATCHED_BOX]:,} boxes overlap no instance of their file in SegmentationObject'
        )
        raise DataError(detail, 'Wrong instance mask', 'Give each object a palette index of its own.')


def _parse_xml(path: str) -> ElementTree.Element:
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError) as error:
        raise DataError(f'the file is not valid XML ({error})', 'Invalid XML', 'Save it again, as UTF-8.') from None
    for node in root.iter() if root.tag.startswith('{') else ():
        node.tag = node.tag.rpartition('}')[2]  # in a namespace, no tag would be found
    return root


def _find_instance_map(path: str, resolver: PathResolver) -> str | None:
    directory, name = os.path.split(path)
    mirrored = replace_directory(directory, ['annotations'], ['SegmentationObject'])
    return resolver.find_in([*mirrored, f'{directory}/../SegmentationObject'], name)


def _assign_masks(entries: dict[int, Entry], path: str, image: Entry, annotations: SplitAnnotations) -> None:
    """Match objects to instances by IoU. The n-th object should have the index n, but edited XML files break that."""
    with Image.open(path) as file:
        if file.mode not in ('P', 'L') or file.size != (image['width'], image['height']):
            detail = f'{path} has the mode {file.mode} and the size {file.width}x{file.height}'
            raise DataError(detail, 'Wrong instance mask', 'Save it as a palette PNG of the size of its image.')
        instance_map, indices = np.asfortranarray(file), np.flatnonzero(file.histogram()[1:_VOID_INDEX]) + 1
        masks = [encode_rle(instance_map == index, *file.size) for index in indices]
    objects = list(entries.values())
    if masks:
        ious = mask_utils.iou([entry['bbox'] for entry in objects], mask_utils.toBbox(masks), [0] * len(masks))
        tie_breaks = 0.01 * np.equal.outer(list(entries), indices)
        for row, column in zip(*linear_sum_assignment(ious + tie_breaks, maximize=True), strict=True):
            if ious[row, column] > 0:
                objects[row]['segmentation'] = masks[column]
    unmatched = [entry for entry in objects if not entry['segmentation']]
    for entry in unmatched:  # as a crowd region, so that it is not learned as background
        entry.update(segmentation=convert_box_to_polygon(entry['bbox']), iscrowd=1)
    annotations.skipped[_UNMATCHED_BOX] += len(unmatched)
    annotations.skipped['mask', 'of SegmentationObject with no box'] += len(masks) - len(objects) + len(unmatched)


def _convert_object(node: ElementTree.Element) -> Entry:
    """Return a COCO annotation with ``class_name``, and with ``shape`` set for a line or a point."""
    # VOC counts pixels from 1. A vertex is <x1> and <y1>, or <x> and <y> in a child element.
    polygons = [
        [float(each.text or '') - 1 for vertex in zip(*_find_vertices(polygon), strict=True) for each in vertex]
        for polygon in node.findall('polygon')
    ]
    box, shape = compute_enclosing_box([value for polygon in polygons for value in polygon]), None
    if (corners := node.find('bndbox')) is not None:
        box = _convert_corners([corners.findtext(tag, '').strip() for tag in _CORNER_TAGS])
    elif not polygons and not (shape := next((each.tag for each in node if each.tag in _SHAPES_WITHOUT_AREA), None)):
        detail = 'the object has neither a <bndbox> nor a <polygon> (oriented boxes in <robndbox> are not read)'
        raise DataError(detail, 'Unsupported shape')
    return dict(
        class_name=normalize_class_name(node.findtext('name')),
        shape=shape,
        bbox=box,
        segmentation=polygons,
        iscrowd=node.findtext('difficult'),  # neither learned nor scored, in VOC's rules as in COCO's for a crowd
        attributes={each.findtext('name'): each.findtext('value') for each in node.findall('attributes/attribute')},
    )


def _find_vertices(polygon: ElementTree.Element) -> list[list[ElementTree.Element]]:
    """Return the x elements and the y elements, each in the order of their numbers."""
    return [
        sorted((each for each in polygon.iter() if re.fullmatch(rf'{axis}\d*', each.tag)), key=_get_vertex_number)
        for axis in 'xy'
    ]


def _get_vertex_number(node: ElementTree.Element) -> int:
    return int(node.tag[1:] or 0)


def _convert_corners(values: list[str]) -> list[float]:
    """VOC counts pixels from 1 and includes the last. Some tools write 0 all the same, or swap the corners."""
    if not any(values):
        return []
    try:
        x1, y1, x2, y2 = map(float, values)
    except ValueError:
        raise DataError(f'{", ".join(_CORNER_TAGS)} are {values}, not four numbers', 'Malformed box') from None
    if not np.isfinite(x1 + y1 + x2 + y2):
        raise DataError(f'the corners {values} are not finite', 'Malformed box')
    if x1 == x2 + 1 or y1 == y2 + 1:  # how a size of 0 is written
        return []
    left, top = max(min(x1, x2) - 1, 0), max(min(y1, y2) - 1, 0)
    return [left, top, max(x1, x2, 0) - left, max(y1, y2, 0) - top]
