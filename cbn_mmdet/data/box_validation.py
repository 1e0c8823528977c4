"""Detecting a split whose boxes use another convention than its format specifies."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from pycocotools import mask as mask_utils

from .faults import DataError, FaultLog
from .geometry import encode_rle

_MAX_EXHAUSTIVE_COUNT = 5000  # boxes. Only fractions matter, so the rest is sampled.
_SAMPLING_STRIDE = 31
_PROBLEMS = dict(
    corners=(
        'has the corners [x1, y1, x2, y2], judging by its area, mask or image',
        'Write boxes as [x, y, width, height].',
    ),
    mask_mismatch=(
        'does not match its segmentation',
        'Write boxes as [x, y, width, height], or remove the wrong one of bbox and segmentation.',
    ),
    out_of_bounds=('exceeds the image bounds', 'Check the box convention, and that the images were not resized.'),
)


class BoxValidator:
    """One suspect box may be a truncated object. A large fraction of them indicates a wrong convention."""

    def __init__(self) -> None:
        self._box_count = 0
        self._suspect_counts: Counter[str] = Counter()
        self._examples: dict[str, tuple[str, str]] = {}

    def check_annotation(
        self, annotation: dict[str, Any], width: int, height: int, location: str, may_be_corners: bool
    ) -> None:
        """Count a box if it is suspect.

        Args:
            annotation: A normalized annotation.
            width: The width of its image.
            height: The height of its image.
            location: Its file and entry, for the error message.
            may_be_corners: Whether the file could have [x1, y1, x2, y2] in place of [x, y, width, height].
        """
        self._box_count += 1
        weight = 1 if self._box_count <= _MAX_EXHAUSTIVE_COUNT else _SAMPLING_STRIDE
        if self._box_count % weight:
            return
        mask = annotation['segmentation']
        corners = compute_mask_corners(mask, width, height) if mask else ()
        findings = dict(
            corners=may_be_corners and _is_corner_box(annotation, corners, width, height),
            out_of_bounds=exceeds_image(annotation['bbox'], width, height),
            mask_mismatch=bool(corners) and _is_mask_mismatch(annotation['bbox'], corners),
        )
        for problem in filter(findings.get, findings):
            self._suspect_counts[problem] += weight
            values = ', '.join(f'{value:g}' for value in annotation['bbox'])
            self._examples.setdefault(problem, (location, f'the box [{values}] in {width}x{height} pixels'))

    def report_faults(self, faults: FaultLog, replace_boxes_from_masks: Callable[[], bool]) -> None:
        """Add a fault if too many boxes are suspect.

        Args:
            faults: Receives the fault.
            replace_boxes_from_masks: Called if the boxes are wrong and the masks may be right. Returns its success.
        """
        if self._get_fraction('corners') >= 0.1:
            self._report_problem('corners', faults)
        elif self._get_fraction('mask_mismatch') >= 0.25:
            # If the boxes are inside their images, either they or the masks may be wrong.
            if self._get_fraction('out_of_bounds') < 0.1 or not replace_boxes_from_masks():
                self._report_problem('mask_mismatch', faults)
        elif self._get_fraction('out_of_bounds') > 0.5:
            self._report_problem('out_of_bounds', faults)

    def _get_fraction(self, problem: str) -> float:
        count = self._suspect_counts[problem]
        return min(count / self._box_count, 1) if count and count >= min(2, self._box_count) else 0

    def _report_problem(self, problem: str, faults: FaultLog) -> None:
        (location, box), (description, fix) = self._examples[problem], _PROBLEMS[problem]
        detail = f'{box} {description}, like {self._get_fraction(problem):.0%} of the boxes'
        faults.add_fault(location, DataError(detail, 'Wrong box convention', fix))


def exceeds_image(box: list[float], width: int, height: int) -> bool:
    """Return True if ``box`` exceeds the image bounds by more than 2% plus 1 pixel."""
    x, y, w, h = box
    return max(-x, x + w - width) > width / 50 + 1 or max(-y, y + h - height) > height / 50 + 1


def _is_corner_box(annotation: dict[str, Any], corners: tuple[float, ...], width: int, height: int) -> bool:
    """Return True if the box is plausible as [x1, y1, x2, y2], and not as [x, y, width, height]."""
    x, y, right, bottom = annotation['bbox']
    if right <= x or bottom <= y or exceeds_image([0, 0, right, bottom], width, height):
        return False
    if not corners:  # there is no mask
        area = annotation['area']
        matches_area = abs(area / ((right - x) * (bottom - y)) - 1) < 1e-3 < abs(area / (right * bottom) - 1)
        return matches_area or exceeds_image(annotation['bbox'], width, height)
    distance = math.dist(corners, (x, y, right, bottom))
    is_near = distance < 2 + math.hypot(right - x, bottom - y) / 4
    return is_near and 2 * distance + 2 < math.dist(corners, (x, y, x + right, y + bottom))


def _is_mask_mismatch(box: list[float], mask_corners: tuple[float, ...]) -> bool:
    """Return True if the mask and the box each exceed the other by a fifth of the box plus 2 pixels."""
    (x, y, w, h), (left, top, right, bottom) = box, mask_corners
    x_margins, y_margins = (left - x, x + w - right), (top - y, y + h - bottom)
    box_exceeds_mask = max(x_margins) > w / 5 + 2 or max(y_margins) > h / 5 + 2
    return box_exceeds_mask and (min(x_margins) < -w / 5 - 2 or min(y_margins) < -h / 5 - 2)


def compute_mask_corners(mask: Any, width: int, height: int) -> tuple[float, ...]:
    """Return (x1, y1, x2, y2) of a normalized segmentation in an image of ``width`` by ``height``."""
    if isinstance(mask, dict):
        x, y, w, h = mask_utils.toBbox(encode_rle(mask, width, height)).tolist()
        return x, y, x + w, y + h
    return tuple(bound(bound(polygon[axis::2]) for polygon in mask) for bound in (min, max) for axis in (0, 1))
