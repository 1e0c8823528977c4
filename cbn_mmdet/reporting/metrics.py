"""Selecting and formatting evaluation metrics."""

import math
import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from ..overrides.evaluator import get_iou_types, reports_coco_ap
from ..tables import escape_control_characters, format_plain_table

Metrics = dict[str, float]

_CLASSES_PER_LINE = 3
_PER_CLASS_SUFFIX = '_precision'  # mmdet's suffix for a class's AP
_DISPLAY_NAMES = {'bbox_mAP': 'box AP', 'bbox_mAP_50': 'box AP50', 'segm_mAP': 'mask AP', 'segm_mAP_50': 'mask AP50'}


def select_numeric_metrics(metrics: Mapping[str, Any]) -> Metrics:
    """Return the entries that are numbers. This drops the NaN of a class that has no ground-truth box."""
    return {name: float(value) for name, value in metrics.items() if isinstance(value, Real) and not math.isnan(value)}


def select_summary_metrics(metrics: Metrics) -> Metrics:
    """Return the metrics in percent under their display names, without AP75 and the per-class and per-size ones."""
    return {
        _DISPLAY_NAMES.get(name.rpartition('/')[2], name): convert_to_percent(name, value)
        for name, value in metrics.items()
        if not name.endswith((_PER_CLASS_SUFFIX, '_75', '_s', '_m', '_l'))
    }


def convert_to_percent(name: str, value: float) -> float:
    """Return a score in percent. mmdet's AP and AR are fractions, unlike its PQ and the other projects' scores."""
    is_fraction = re.search(rf'AP|AR|{_PER_CLASS_SUFFIX}$', name) and not name.startswith('multi-label/')
    return 100 * value if is_fraction else value


def format_metric(name: str, value: float) -> str:
    """Return one of the summary metrics with its name."""
    return f'{name} {value:.{3 if "loss" in name else 1}f}'


def format_metrics(metrics: Metrics) -> str:
    """Return the summary metrics as one line."""
    # mmdet reports no metrics for a model without detections.
    return (
        ', '.join(format_metric(name, value) for name, value in select_summary_metrics(metrics).items())
        or 'nothing was detected'
    )


def format_class_table(metrics: Metrics, evaluator: Any) -> str | None:
    """Format the AP of each class, in several columns so that COCO's 80 classes fit on a screen.

    Args:
        metrics: The metrics of one evaluation.
        evaluator: The config of the evaluator that computed them.

    Returns:
        The table, or None if there are no per-class metrics.
    """
    cells = [
        (escape_control_characters(name.partition('/')[2].removesuffix(_PER_CLASS_SUFFIX)), f'{100 * value:5.1f}   ')
        for name, value in metrics.items()
        if name.endswith(_PER_CLASS_SUFFIX)
    ]
    if not cells or not reports_coco_ap(evaluator):
        return None
    row_count = math.ceil(len(cells) / _CLASSES_PER_LINE)
    # Mmdet keeps only the per-class AP of the last IoU type.
    header = ('class', 'mask AP' if get_iou_types(evaluator)[-1] == 'segm' else 'box AP')
    rows = [[text for cell in cells[row::row_count] for text in cell] for row in range(row_count)]
    return format_plain_table([header * (len(rows[0]) // 2), *rows])
