"""LabelMe: one JSON file for each image, split by directory."""

import base64
import hashlib
import io
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as mask_utils

from ...files import write_atomically
from ..annotations import EMPTY_BOX, Entry, Source, SplitAnnotations, normalize_class_name
from ..faults import DataError
from ..file_index import FileIndex
from ..geometry import compute_enclosing_box, convert_box_to_polygon, encode_rle, normalize_segmentation
from ..images import IMAGE_SUFFIXES
from ..path_resolver import PathResolver, group_by_directory
from .label_files import add_labeled_images, contains_pattern, create_directory_sources, parse_json

NAME, SUFFIX = 'LabelMe', '.json'
_IGNORE_LABEL = '__ignore__'
_AREA_SHAPES = ('polygon', 'rectangle', 'circle', 'mask', 'oriented_rectangle', 'rotation')
_SHAPES_WITHOUT_AREA = ('point', 'points', 'line', 'linestrip')
_CIRCLE_POINT_COUNT = 32


def is_label_file(path: str) -> bool:
    """Return True if the JSON file ``path`` has LabelMe's shapes."""
    return contains_pattern(path, rb'"(shapes|imagePath)"\s*:')


def find_sources(index: FileIndex, with_masks: bool = False) -> dict[str, Source]:
    """Return the source of each split in ``index``. The same files have the masks."""
    paths = []
    for group in group_by_directory(filter(os.path.isfile, index.get_files(SUFFIX))).values():
        if labels := set(filter(is_label_file, group)):  # an empty file among them is a failed save
            paths += [path for path in group if path in labels or not os.path.getsize(path)]
    return create_directory_sources(paths, index, _read_files)


def _read_files(index: FileIndex, split: str | None, paths: list[str], annotations: SplitAnnotations) -> None:
    resolver = PathResolver(index, split, annotations.searched, IMAGE_SUFFIXES)
    headers, shapes, known_images = {}, {}, {}
    for path in paths:
        with annotations.collect_faults(path):
            content, directory = parse_json(path), [os.path.dirname(path)]
            written = (content.get('imagePath') or '').replace('\\', '/')
            image_path = written and resolver.find_in(directory, written)
            if not image_path and content.get('imageData'):
                image_path = resolver.find_in(directory, os.path.basename(path)) or _extract_image(path, content)
            if image_path:
                known_images[path] = image_path
            shapes[path] = list(content['shapes'])
            headers[path] = written, content.get('imageWidth'), content.get('imageHeight')
    for path, image in add_labeled_images(index, split, headers, known_images, annotations).items():
        _read_shapes(path, shapes[path], image, annotations)


def _extract_image(path: str, content: Entry) -> str:
    """mmdet loads images from files, and the dataset directory is never modified, so this writes to a cache."""
    data = base64.b64decode(content['imageData'])
    cache = Path(os.environ.get('XDG_CACHE_HOME') or Path.home() / '.cache', 'cbn-mmdet', 'images')
    target = cache / hashlib.sha256(data).hexdigest()[:32] / _get_embedded_name(path, data)
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(target) as partial:
            partial.write_bytes(data)
    return str(target)


def _get_embedded_name(path: str, data: bytes) -> str:
    return Path(path).stem + ('.png' if data.startswith(b'\x89PNG') else '.jpg')


def _read_shapes(path: str, shapes: list[Entry], image: Entry, annotations: SplitAnnotations) -> None:
    """Shapes with the same label and group_id are the parts of one object."""
    objects: dict[tuple[str, Any], list[tuple[list[float], Any]]] = {}
    for position, shape in enumerate(shapes):
        with annotations.collect_faults(f'{path}, shapes[{position}]'):
            shape_type, group_id = (shape.get('shape_type') or 'polygon').strip().lower(), shape.get('group_id')
            name = normalize_class_name(shape['label'])
            if shape_type in _SHAPES_WITHOUT_AREA:
                annotations.skip_shape(shape_type, name)
            elif shape_type not in _AREA_SHAPES:
                raise DataError(f'the shape_type {shape_type!r} is not read', 'Unsupported shape')
            elif part := _convert_shape(shape, shape_type, image, annotations.with_masks):
                objects.setdefault((name, position if group_id in (None, '') else str(group_id)), []).append(part)
            else:
                annotations.skipped[EMPTY_BOX] += 1
    for (name, _), parts in objects.items():
        with annotations.collect_faults(path):
            box = compute_enclosing_box([value for outline, _ in parts for value in outline])
            masks: Any = [mask for _, mask in parts if mask]
            if any(isinstance(mask, dict) for mask in masks):
                size = image['width'], image['height']
                rles = [mask if isinstance(mask, dict) else encode_rle([mask], *size) for mask in masks]
                masks = encode_rle(mask_utils.merge(rles), *size)
            annotations.add_annotation(
                dict(bbox=box, segmentation=masks), image, None if name == _IGNORE_LABEL else name
            )


def _convert_shape(shape: Entry, shape_type: str, image: Entry, with_masks: bool) -> tuple[list[float], Any] | None:
    """Return the outline of a shape, and its mask as a polygon or an RLE. None if the shape is empty."""
    outline = [float(value) for x, y in shape['points'] for value in (x, y)]
    if not all(map(math.isfinite, outline)):
        raise DataError('a coordinate is not finite', 'Malformed mask')
    if len(outline) < 4:
        return None
    if shape_type == 'circle':
        x, y, radius = outline[0], outline[1], math.dist(outline[:2], outline[2:])
        angles = [step * math.tau / _CIRCLE_POINT_COUNT for step in range(_CIRCLE_POINT_COUNT)]
        outline = [value for a in angles for value in (x + radius * math.cos(a), y + radius * math.sin(a))]
    elif shape_type == 'mask':  # the points are the first and the last pixel
        x, y, w, h = map(round, compute_enclosing_box(outline))
        outline = convert_box_to_polygon([x, y, w + 1, h + 1])
    elif shape_type != 'polygon' and len(outline) == 4:
        outline = convert_box_to_polygon(compute_enclosing_box(outline))
    if not normalize_segmentation(outline, image['width'], image['height']):
        return None
    if shape_type != 'mask':
        return outline, outline
    if not (with_masks and shape.get('mask')):
        return outline, None
    canvas = Image.new('L', (image['width'], image['height']))
    with Image.open(io.BytesIO(base64.b64decode(shape['mask']))) as patch:
        canvas.paste(patch.convert('L'), (int(outline[0]), int(outline[1])))
    return (outline, encode_rle(np.asarray(canvas) > 0, *canvas.size)) if canvas.getbbox() else None
