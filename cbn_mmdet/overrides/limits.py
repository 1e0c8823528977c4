"""A detector's limits on detections and proposals, for images with more objects than COCO's."""

from typing import Any

from mmengine.config import Config

from ..openmmlab.coco import COCO_DETECTION_LIMIT, compute_detection_limit
from ..openmmlab.config_tree import ConfigPath, walk_config

_DETECTION_KEYS = ('max_per_img', 'max_per_image', 'nms_post', 'topk', 'top_k', 'corner_topk')
_QUERY_KEYS = ('num_queries', 'num_proposals')
_PROPOSALS_PER_DETECTION, _CANDIDATES_PER_DETECTION = 2, 5


def propose_limits(cfg: Config, object_count: int, is_trained: bool) -> tuple[dict[ConfigPath, Any], str]:
    """Check the limits against the image with the most objects.

    Args:
        cfg: The config.
        object_count: The most objects in one image.
        is_trained: Whether the weights are given. The number of queries is part of their shape.

    Returns:
        The config entries that raise the limits, and the reason. The entries are empty if the limits suffice.
    """
    limit = compute_detection_limit(object_count)
    if limit == COCO_DETECTION_LIMIT:
        return {}, ''
    nodes = list(walk_config(cfg.model, ('model',)))
    if is_trained:
        limit = min([limit, *(node[key] for _, node in nodes for key in node.keys() & _QUERY_KEYS)])
    entries = {}
    for path, node in nodes:
        minimums = dict.fromkeys(_QUERY_KEYS, limit)
        if 'test_cfg' in path or ('rpn_proposal' in path and not is_trained):
            is_proposal = path[-1] in ('rpn', 'rpn_proposal')
            minimums.update(dict.fromkeys(_DETECTION_KEYS, limit * (_PROPOSALS_PER_DETECTION if is_proposal else 1)))
            minimums['nms_pre'] = limit * _CANDIDATES_PER_DETECTION
        entries.update({(*path, key): value for key, value in minimums.items() if 0 < (node.get(key) or 0) < value})
    return entries, f'An image has {object_count:,} objects'
