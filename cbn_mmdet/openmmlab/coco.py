"""mmdet's COCO dataset and metric, on validated labels of any supported format."""

import copy
import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mmdet.datasets import CocoDataset
from mmdet.datasets.api_wrappers import COCO
from mmdet.evaluation import CocoMetric

from ..data.annotations import SplitAnnotations, pause_garbage_collection
from ..data.directory import read_annotations
from .coco_evaluation import observe_evaluations, summarize_all_detections
from .config_tree import walk_config

DATASET_TYPE = f'{__name__}.CheckedCocoDataset'
METRIC_TYPE = f'{__name__}.CheckedCocoMetric'
COCO_DETECTION_LIMIT = 100
_DETECTION_MARGIN = 1.2  # for false positives that score above true ones


def bind_labels(node: Any, labels: SplitAnnotations | None) -> Any:
    """Pass already parsed labels to the datasets and metrics in a config, so that they do not read the files again.

    Args:
        node: The config of a dataloader, dataset or evaluator.
        labels: The labels that ``node`` names, or None.

    Returns:
        A copy of ``node`` that can be built but not saved, or ``node`` itself if ``labels`` is None.
    """
    if labels is None:
        return node
    node = copy.deepcopy(node)
    for _, child in walk_config(node):
        if child.get('type') in (DATASET_TYPE, METRIC_TYPE):
            child['get_labels'] = lambda: labels  # mmengine deep-copies configs, and a function is not copied
    return node


def count_max_objects(labels: SplitAnnotations) -> int:
    """Return the highest number of objects in one image."""
    counts = Counter(annotation['image_id'] for annotation in labels.annotations if not annotation['iscrowd'])
    return max(counts.values(), default=0)


def compute_detection_limit(object_count: int) -> int:
    """Return how many detections an image with ``object_count`` objects needs: COCO's limit, or a multiple of it."""
    if object_count <= COCO_DETECTION_LIMIT:
        return COCO_DETECTION_LIMIT
    return math.ceil(_DETECTION_MARGIN * object_count / COCO_DETECTION_LIMIT) * COCO_DETECTION_LIMIT


def _read_labels(ann_file: str, image_directory: str, *read_options: Any) -> SplitAnnotations:
    return read_annotations(Path(os.path.abspath(ann_file)), Path(os.path.abspath(image_directory)), *read_options)


def _build_coco_index(labels: SplitAnnotations, classes: Sequence[str]) -> COCO:
    coco = COCO()
    coco.dataset = labels.to_coco(classes)
    coco.createIndex()
    coco.img_ann_map, coco.cat_img_map = coco.imgToAnns, coco.catToImgs  # mmdet's aliases, stale after indexing
    return coco


class CheckedCocoDataset(CocoDataset):
    """A ``CocoDataset`` on validated labels. Classes are matched by name.

    The images can be at any depth under ``data_prefix['img']``.

    Args:
        split: The split to read, if ``ann_file`` contains several.
        color_type: As in ``LoadImageFromFile``.
        with_masks: Whether to read the instance masks of VOC and LabelMe.
        val_fraction: The fraction that is held out of an unsplit dataset. With any number, train has no image of val.
            By default, the splits are exactly as the files define them.
        get_labels: Returns the labels if they are already parsed. See :func:`bind_labels`.
        **options: The arguments of ``CocoDataset``.
    """

    def __init__(
        self,
        *,
        split: str | None = None,
        color_type: str = 'color',
        with_masks: bool = False,
        val_fraction: float | None = None,
        get_labels: Callable[[], SplitAnnotations] | None = None,
        **options: Any,
    ) -> None:
        self._read_options, self._get_labels = (split, color_type, with_masks, val_fraction), get_labels
        super().__init__(**options)

    def full_init(self) -> None:
        with pause_garbage_collection():
            super().full_init()

    def COCOAPI(self, path: str) -> COCO:
        # Drop the reference, so that the labels can be freed and the dataset can be pickled for workers.
        get_labels, self._get_labels = self._get_labels, None
        labels = get_labels() if get_labels else _read_labels(path, self.data_prefix['img'], *self._read_options)
        return _build_coco_index(labels, self.metainfo['classes'])


class CheckedCocoMetric(CocoMetric):
    """A ``CocoMetric`` that reads the labels as :class:`CheckedCocoDataset` does, and takes the same options.

    If an image has over 100 objects, AP counts as many detections as the last of ``proposal_nums``, not 100.
    ``image_folder`` is the image directory. Saved configs contain that argument name.
    """

    def __init__(
        self,
        ann_file: str,
        image_folder: str,
        split: str | None = None,
        color_type: str = 'color',
        with_masks: bool = False,
        val_fraction: float | None = None,
        get_labels: Callable[[], SplitAnnotations] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        read_options = split, color_type, with_masks, val_fraction
        self._labels = get_labels() if get_labels else _read_labels(ann_file, image_folder, *read_options)
        self._detection_limit = compute_detection_limit(count_max_objects(self._labels))
        if 'proposal_nums' not in options:
            self.proposal_nums[-1] = max(self.proposal_nums[-1], self._detection_limit)

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        if self._coco_api is None:  # type: ignore[has-type]  # the classes are set after construction
            self._coco_api = _build_coco_index(self._labels, self.dataset_meta['classes'])
        super().process(data_batch, data_samples)

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        if self._detection_limit == COCO_DETECTION_LIMIT:
            return super().compute_metrics(results)
        with observe_evaluations(summarize_all_detections):
            return super().compute_metrics(results)
