"""Results that pycocotools computes but mmdet's ``CocoMetric`` does not report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from mmdet.datasets.api_wrappers import COCOeval, COCOevalMP

from .workarounds import patch_attribute

_THRESHOLDS = np.arange(1000) / 1000  # as printed, so that a printed threshold gives exactly the printed result


class OperatingPoint(NamedTuple):
    """The precision and recall of the detections that score at least ``threshold``, over all classes."""

    threshold: float
    precision: float
    recall: float
    f1: float


@contextmanager
def observe_evaluations(callback: Callable[[Any], None]) -> Iterator[None]:
    """Call ``callback`` with each ``COCOeval`` that is summarized in the block, before mmdet reads its ``stats``."""

    def summarize(original: Callable[[Any], None], evaluation: Any) -> None:
        original(evaluation)
        callback(evaluation)

    with patch_attribute(COCOeval, 'summarize', summarize), patch_attribute(COCOevalMP, 'summarize', summarize):
        yield


def summarize_all_detections(evaluation: Any) -> None:
    """Recompute the overall AP with the highest limit on detections. pycocotools always takes 100 for it."""
    precisions = evaluation.eval['precision'][:, :, :, 0, -1]
    if (precisions > -1).any():
        evaluation.stats[0] = precisions[precisions > -1].mean()


def find_best_f1(evaluation: Any) -> OperatingPoint | None:
    """Return the score threshold with the highest F1 at an IoU of 0.5, or None if no detection is correct."""
    iou_indices = np.flatnonzero(np.isclose(evaluation.params.iouThrs, 0.5))
    results = [each for each in evaluation.evalImgs if each and each['aRng'] == evaluation.params.areaRng[0]]
    if not results or not iou_indices.size:
        return None
    scores = np.concatenate([result['dtScores'] for result in results])
    is_matched, is_ignored = (
        np.concatenate([result[key][iou_indices[0]] for result in results]).astype(bool)
        for key in ('dtMatches', 'dtIgnore')
    )
    true_counts, detection_counts = (
        selected.sum() - np.searchsorted(np.sort(scores[selected]), _THRESHOLDS)
        for selected in (is_matched & ~is_ignored, ~is_ignored)
    )
    if not true_counts.any():
        return None
    object_count = sum(np.count_nonzero(result['gtIgnore'] == 0) for result in results)
    f1 = 2 * true_counts / (detection_counts + object_count)
    tied = np.flatnonzero(f1 == f1.max())
    best = tied[len(tied) // 2]  # the middle has the most margin on new images
    return OperatingPoint(
        _THRESHOLDS[best], true_counts[best] / detection_counts[best], true_counts[best] / object_count, f1[best]
    )
