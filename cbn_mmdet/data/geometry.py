"""Normalizing the box, mask and area of one annotation, from the forms that labeling tools write."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from pycocotools import mask as mask_utils

from .faults import DataError

MAX_COORDINATE = 1_000_000
# pycocotools allocates about 100 bytes for each pixel of a polygon's perimeter.
MAX_POLYGON_SCALE = 10  # times the longer side of the image
MAX_PERIMETER = 2_000_000
_MAX_THIN_SIDE = 2  # pixels. A box this thin is its own mask, since its polygon is often a line.


def normalize_annotation(annotation: dict[str, Any], width: int, height: int) -> bool:
    """Rewrite ``bbox``, ``segmentation``, ``area`` and ``iscrowd`` in the form that pycocotools assumes.

    Args:
        annotation: A COCO annotation, modified in place. A malformed value raises one of ``ENTRY_ERRORS``.
        width: The width of its image.
        height: The height of its image.

    Returns:
        False if the annotation is empty.
    """
    mask = normalize_segmentation(annotation.get('segmentation'), width, height)
    box = _normalize_box(annotation.get('bbox'))
    if box is None and mask:
        box = _normalize_box(mask_utils.toBbox(encode_rle(mask, width, height)).tolist())
    if box is None:
        if 'bbox' not in annotation and 'segmentation' not in annotation:
            raise ValueError('the annotation has neither a bbox nor a segmentation')
        return False
    if not mask and isinstance(attributes := annotation.get('attributes'), dict):
        with suppress(TypeError, ValueError):  # a user's own attribute may have this name
            if degrees := float(attributes.get('rotation', 0)) % 360:
                box = _enclose_rotated_box(box, degrees, width, height)
    w, h = box[2:]
    if not mask and min(w, h) <= _MAX_THIN_SIDE:
        mask = [convert_box_to_polygon(box)]
    area = float(annotation.get('area') or 0)
    if area > MAX_COORDINATE**2:
        raise ValueError(f'the area {area:g} exceeds that of any image')
    if not area > 0:
        area = (mask and float(mask_utils.area(encode_rle(mask, width, height)))) or w * h
    annotation['bbox'], annotation['segmentation'], annotation['area'] = box, mask, area
    # COCOeval overlooks 'ignore', and would count such an object as missed.
    is_crowd, is_ignored = annotation.get('iscrowd'), annotation.pop('ignore', 0)
    annotation['iscrowd'] = int(_is_true(is_crowd) or _is_true(is_ignored)) if is_crowd or is_ignored else 0
    return True


def _is_true(flag: Any) -> bool:
    return bool(flag) and str(flag).strip().lower() not in ('', '0', '0.0', 'false', 'no')


def _normalize_box(box: Any) -> list[float] | None:
    if not box:
        return None
    if len(box) != 4:
        raise DataError(f'the bbox {box} is not [x, y, width, height]', 'Malformed box')
    x, y, w, h = map(float, box)
    if not math.hypot(x, y, w, h) <= MAX_COORDINATE:
        raise DataError(f'the bbox {box} is not finite, or exceeds {MAX_COORDINATE:,} pixels', 'Malformed box')
    if w < 0 or h < 0:  # dragged from another corner
        x, y, w, h = min(x, x + w), min(y, y + h), abs(w), abs(h)
    return [x, y, w, h] if w and h else None


def _enclose_rotated_box(box: list[float], degrees: float, width: int, height: int) -> list[float]:
    """CVAT writes the box before its rotation about the center. The result is clipped to the image."""
    x, y, w, h = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    center, half_size = np.array([x + w / 2, y + h / 2]), np.array([w * cos + h * sin, w * sin + h * cos]) / 2
    start, end = (np.clip(center + sign * half_size, 0, [width, height]) for sign in (-1, 1))
    return np.round([*start, *(end - start)], 6).tolist()


def compute_enclosing_box(coordinates: Sequence[float]) -> list[float]:
    """Return the [x, y, width, height] that encloses the points [x1, y1, x2, y2, ...], or [] for no points."""
    xs, ys = coordinates[::2], coordinates[1::2]
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)] if coordinates else []


def convert_box_to_polygon(box: Sequence[float]) -> list[float]:
    """Return the corners of the box [x, y, width, height] as [x1, y1, x2, y2, ...]."""
    x, y, w, h = box
    return [x, y, x + w, y, x + w, y + h, x, y + h]


def normalize_segmentation(mask: Any, width: int, height: int) -> Any:
    """Validate a segmentation against the size of its image.

    Args:
        mask: An RLE, or one or more polygons, each flat or a list of points.
        width: The width of the image.
        height: The height of the image.

    Returns:
        The RLE, or a list of flat polygons of at least three points, which may be empty.
    """
    if not mask:
        return []
    if isinstance(mask, dict):
        size, counts, pixel_count = mask.get('size'), mask.get('counts'), width * height
        if size != [height, width] or not counts:
            raise DataError(f'the RLE needs counts and the size {[height, width]}, not {size}', 'Malformed mask')
        is_compressed = isinstance(counts, str)
        if mask_utils.area(mask) > pixel_count if is_compressed else sum(counts) != pixel_count or min(counts) < 0:
            raise DataError(f'the counts of the RLE do not sum to {width}x{height} pixels', 'Malformed mask')
        return mask
    if not isinstance(mask[0], list):
        mask = [mask]
    elif len(mask[0]) == 2 and all(len(point) == 2 for point in mask):
        mask = [[value for point in mask for value in point]]
    polygons = []
    limit = MAX_POLYGON_SCALE * (width if width > height else height)
    for polygon in mask:
        if len(polygon) % 2 or (polygon and isinstance(polygon[0], list)):
            raise DataError('the polygon is not a list of the form [x1, y1, x2, y2, ...]', 'Malformed mask')
        if len(polygon) >= 6:
            try:
                is_small = math.hypot(*polygon) <= limit and len(polygon) <= 200  # far faster than a loop
            except TypeError:
                polygon, is_small = [math.nan if value is None else float(value) for value in polygon], False
            if not is_small:
                _check_polygon_size(polygon, limit)
            polygons.append(polygon)
    return polygons


def _check_polygon_size(polygon: list[float], limit: int) -> None:
    points = np.array(polygon, float).reshape(-1, 2)
    if not math.isfinite(extent := np.abs(points).max()):
        raise DataError('the polygon has a coordinate that is missing or not finite', 'Malformed mask')
    if extent > limit:
        detail = f'the polygon has the coordinate {extent:g}, over {MAX_POLYGON_SCALE} times the size of its image'
        raise DataError(detail, 'Oversized polygon')
    if np.hypot(*(points[1:] - points[:-1]).T).sum() > MAX_PERIMETER:
        raise DataError(f'the perimeter of the polygon exceeds {MAX_PERIMETER:,} pixels', 'Oversized polygon')


def encode_rle(mask: Any, width: int, height: int) -> dict[str, Any]:
    """Convert a mask to a compressed RLE.

    Args:
        mask: A result of :func:`normalize_segmentation`, or an array of shape (height, width).
        width: The width of the image.
        height: The height of the image.

    Returns:
        The RLE, with ``counts`` as a string.
    """
    if isinstance(mask, np.ndarray):
        mask = mask_utils.encode(np.asfortranarray(mask, np.uint8))
    elif isinstance(mask, list):
        mask = mask_utils.merge(mask_utils.frPyObjects(mask, height, width))
    elif isinstance(mask['counts'], list):
        mask = mask_utils.frPyObjects(mask, height, width)
    return dict(mask, counts=mask['counts'].decode()) if isinstance(mask['counts'], bytes) else mask
