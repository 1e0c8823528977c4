"""Fallbacks for mmcv's NMS ops. As in mmcv, soft-NMS and ``nms_match`` take CPU tensors."""

import numpy as np
import torch
from torch import Tensor

from .op_helpers import get_torchvision_ops, promote_to_float32

_LINEAR, _GAUSSIAN = 1, 2  # mmcv's codes for the method of soft-NMS; 0 is hard NMS


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """Return the indices of the kept boxes, by descending score. ``boxes`` is (N, 4), and ``scores`` is (N,)."""
    boxes = _apply_offset(boxes, offset)
    return get_torchvision_ops().nms(boxes, scores.to(boxes.dtype), iou_threshold)


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    *,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """Return the indices of the kept boxes, and write them with their decayed scores to the first rows of ``dets``."""
    corners = _apply_offset(boxes, offset).numpy(force=True).T
    decayed = promote_to_float32(scores).numpy(force=True).copy()
    remaining, kept = np.arange(len(boxes)), []
    while len(remaining):
        position = decayed[remaining].argmax()
        kept.append(int(remaining[position]))
        remaining = np.delete(remaining, position)
        iou = _compute_iou(corners, kept[-1], remaining)
        if method == _GAUSSIAN:
            decayed[remaining] *= np.exp(-(iou**2) / sigma)
        else:
            decayed[remaining] *= np.where(iou >= iou_threshold, 1 - iou if method == _LINEAR else 0, 1)
        remaining = remaining[decayed[remaining] >= min_score]
    indices = torch.tensor(kept, dtype=torch.long)
    dets[: len(kept)] = torch.column_stack([boxes, torch.from_numpy(decayed)])[indices]
    return indices


def nms_match(dets: Tensor, *, iou_threshold: float) -> list[list[int]]:
    """Group the rows of ``dets`` (N, 5): each box that NMS keeps, then those that it suppresses, by score."""
    corners = promote_to_float32(dets[:, :4]).numpy().T
    remaining, groups = dets[:, 4].argsort(descending=True).numpy(), []
    while len(remaining):
        best, remaining = remaining[0], remaining[1:]
        is_suppressed = _compute_iou(corners, best, remaining) >= iou_threshold
        groups.append([int(best), *remaining[is_suppressed].tolist()])
        remaining = remaining[~is_suppressed]
    return groups


def _apply_offset(boxes: Tensor, offset: int) -> Tensor:
    boxes = promote_to_float32(boxes)
    return torch.cat([boxes[:, :2], boxes[:, 2:] + offset], 1) if offset else boxes


def _compute_iou(corners: np.ndarray, index: int, other_indices: np.ndarray) -> np.ndarray:
    """Compare columns of ``corners`` (4, N). This runs once for each kept box, and numpy's calls cost the least."""
    box, others = corners[:, index, None], corners[:, other_indices]
    intersection = (np.minimum(box[2:], others[2:]) - np.maximum(box[:2], others[:2])).clip(min=0).prod(0)
    union = (box[2:] - box[:2]).prod(0) + (others[2:] - others[:2]).prod(0) - intersection
    return np.divide(intersection, union, out=np.zeros_like(union), where=union > 0)


OPS = (nms, softnms, nms_match)
