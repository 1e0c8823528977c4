"""Measuring how many of a dataset's boxes a detector's anchors match, and finding a scale at which more do."""

from typing import Any

import numpy as np
from mmdet.registry import TASK_UTILS
from mmengine.config import Config

from ..data.annotations import SplitAnnotations
from ..openmmlab.config_tree import ConfigPath, walk_config
from .image_size import compute_scale_factors, find_resize

_MATCH_IOU = 0.5
_MIN_MATCHED_FRACTION = 0.5  # mmdet's recipes match more than this of COCO's boxes
_MIN_IMPROVEMENT = 0.1
_FACTORS = 2 ** (np.arange(-16, 17) / 4)
_MAX_BOX_COUNT = 5000


def propose_anchor_scales(cfg: Config, labels: SplitAnnotations) -> tuple[dict[ConfigPath, Any], str]:
    """Check the anchors against the training boxes.

    Only anchors that are assigned by an IoU threshold are checked. Other assigners give every box its nearest anchors.

    Args:
        cfg: The config, with the pipelines at their final size.
        labels: The training labels.

    Returns:
        The config entries that rescale the anchors, and the reason. Both are empty if the anchors fit.
    """
    nodes = list(walk_config(cfg.model, ('model',)))
    assigner: dict[str, Any] = next((node for path, node in nodes if path[-1] == 'assigner'), {})
    generators = {
        (*path, key): node
        for path, node in nodes
        for key in ('scales', 'octave_base_scale')
        if str(path[-1]).endswith('anchor_generator') and node.get(key)
    }
    if not generators or 'MaxIoU' not in str(assigner.get('type')):
        return {}, ''
    # Guided anchoring and SABL assign by their approximate anchors, and regress from square ones of the same scale.
    generator = TASK_UTILS.build(generators[min(generators, key=lambda path: path[-2] == 'square_anchor_generator')])
    boxes, threshold = _sample_resized_boxes(cfg, labels), min(_MATCH_IOU, assigner['pos_iou_thr'])
    matched = (_compute_best_ious(boxes, generator, 1) >= threshold).mean() if len(boxes) else 1
    if matched >= _MIN_MATCHED_FRACTION:
        return {}, ''
    factor = max(_FACTORS, key=lambda factor: _compute_best_ious(boxes, generator, factor).mean())
    rescaled = (_compute_best_ious(boxes, generator, factor) >= threshold).mean()
    if rescaled < matched + _MIN_IMPROVEMENT:
        return {}, ''
    entries = {
        path: np.round(np.multiply(node[str(path[-1])], factor), 2).tolist() for path, node in generators.items()
    }
    return entries, (
        f'The anchors match {matched:.0%} of the training boxes, whose median size is '
        f'{np.median(np.sqrt(boxes[:, 2:].prod(1))):.0f} pixels, and {rescaled:.0%} at {factor:.2g} times their size'
    )


def _sample_resized_boxes(cfg: Config, labels: SplitAnnotations) -> np.ndarray:
    """Return boxes as (x, y, width, height) at the training size or, if that is random, at the test size."""
    resize = find_resize(cfg.train_dataloader) or find_resize(cfg.get('test_dataloader'))
    sizes = {image['id']: (image['width'], image['height']) for image in labels.images}
    objects = [annotation for annotation in labels.annotations if not annotation['iscrowd']]
    return np.array(
        [
            np.multiply(annotation['bbox'], compute_scale_factors(resize, *sizes[annotation['image_id']]) * 2)
            for annotation in objects[:: len(objects) // _MAX_BOX_COUNT + 1]
        ]
    )


def _compute_best_ious(boxes: np.ndarray, generator: Any, factor: float) -> np.ndarray:
    """Return each box's highest IoU with an anchor. On each level only the nearest grid point can have it."""
    sizes = boxes[:, None, 2:]
    centers, ious = boxes[:, None, :2] + sizes / 2, []
    for base_anchors, stride in zip(generator.base_anchors, np.array(generator.strides), strict=True):
        corners = base_anchors.numpy().reshape(-1, 2, 2)
        anchor_sizes = factor * (corners[:, 1] - corners[:, 0])
        distances = np.abs((centers - corners.mean(1) + stride / 2) % stride - stride / 2)
        overlaps = np.clip((sizes + anchor_sizes) / 2 - distances, 0, np.minimum(sizes, anchor_sizes)).prod(2)
        ious.append((overlaps / (sizes.prod(2) + anchor_sizes.prod(1) - overlaps)).max(1))
    return np.max(ious, 0)
