"""A detector's preprocessing and post-processing as tensor operations, which ``torch.onnx.export`` can trace.

mmdet's own versions branch on tensor values and return ``InstanceData``. ``onnx_support.py`` lists the variants that
this module reproduces.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import nms, roi_align

Detections = tuple[Tensor, Tensor, Tensor]
"""Boxes (N, 4), scores (N,) and labels (N,), by descending score."""


class DetectorGraph(nn.Module):
    """Computes the ``pred_instances`` of the mmdet model ``detector`` for one image."""

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, image: Tensor, original_size: Tensor, score_threshold: Tensor) -> tuple[Tensor, ...]:
        """Detect objects.

        Args:
            image: The resized RGB image, as uint8 of shape (H, W, 3).
            original_size: The (width, height) before resizing, as int64. Boxes and masks refer to this size.
            score_threshold: A scalar that replaces ``test_cfg.score_thr``.

        Returns:
            Boxes (N, 4), scores (N,), labels (N,) and, for a model with a mask head, masks (N, height, width).
        """
        detector = self.detector
        features = detector.extract_feat(_preprocess_image(detector.data_preprocessor, image))
        height, width = image.shape[:2]
        bounds = torch.stack([torch.scalar_tensor(width), torch.scalar_tensor(height)]).repeat(2)
        scale = original_size.repeat(2) / bounds
        if not hasattr(detector, 'roi_head'):
            return _detect_single_stage(detector.bbox_head, features, bounds, scale, score_threshold)
        proposals = _propose_regions(detector.rpn_head, features, bounds)
        boxes, scores, labels = _classify_regions(detector.roi_head, features, proposals, bounds, score_threshold)
        if not detector.roi_head.with_mask:
            return boxes * scale, scores, labels
        probabilities = _predict_masks(detector.roi_head, features, boxes, labels)
        masks = _paste_masks(probabilities, boxes * scale, original_size) >= detector.roi_head.test_cfg.mask_thr_binary
        return boxes * scale, scores, labels, masks


def _preprocess_image(preprocessor: Any, image: Tensor) -> Tensor:
    pixels = image.permute(2, 0, 1).float()
    if not preprocessor._channel_conversion:  # mmdet loads BGR
        pixels = pixels.flip(0)
    if preprocessor._enable_normalize:
        pixels = (pixels - preprocessor.mean) / preprocessor.std
    divisor = preprocessor.pad_size_divisor
    bottom, right = ((size + divisor - 1) // divisor * divisor - size for size in image.shape[:2])
    return F.pad(pixels[None], (0, right, 0, bottom), value=preprocessor.pad_value)


def _detect_single_stage(
    head: Any, features: Sequence[Tensor], bounds: Tensor, scale: Tensor, score_threshold: Tensor
) -> Detections:
    """As in ``BaseDenseHead``, the threshold applies before the centerness, and the minimum size after rescaling."""
    boxes, logits, labels, _, *centerness = _select_candidates(head, features, bounds)
    boxes, scores = boxes * scale, logits.sigmoid()
    is_valid = (scores > score_threshold) & _has_min_size(boxes, head.test_cfg)
    if centerness:
        scores = scores * centerness[0].sigmoid()
    kept = _apply_nms(boxes, scores, labels, is_valid, head.test_cfg)
    return boxes[kept], scores[kept], labels[kept]


def _propose_regions(head: Any, features: Sequence[Tensor], bounds: Tensor) -> Tensor:
    """Rank by the logits, because onnxruntime's approximate sigmoid would reorder the low scores."""
    boxes, logits, _, levels = _select_candidates(head, features, bounds)
    return boxes[_apply_nms(boxes, logits, levels, _has_min_size(boxes, head.test_cfg), head.test_cfg)]


def _select_candidates(head: Any, features: Sequence[Tensor], bounds: Tensor) -> list[Tensor]:
    """Return the boxes, logits, labels, levels and any centerness logits of the top ``nms_pre`` on each level."""
    outputs = head(features)
    priors = head.prior_generator.grid_priors([level.shape[2:] for level in outputs[0]], device='cpu')
    class_count, candidates = head.cls_out_channels, []
    for level, maps in enumerate(zip(*outputs, strict=True)):
        logits, deltas, *centerness = (tensor.permute(0, 2, 3, 1).flatten() for tensor in maps)
        logits, indices = logits.topk(torch.sym_min(head.test_cfg.nms_pre, logits.shape[0]))
        rows, labels = indices // class_count, indices % class_count
        columns = priors[level][rows], deltas.view(-1, 4)[rows], logits, labels, torch.full_like(labels, level)
        candidates.append([*columns, *(tensor[rows] for tensor in centerness)])
    selected_priors, deltas, *other_columns = map(torch.cat, zip(*candidates, strict=True))
    return [_decode_boxes(head.bbox_coder, selected_priors, deltas, bounds), *other_columns]


def _classify_regions(
    roi_head: Any, features: Sequence[Tensor], proposals: Tensor, bounds: Tensor, score_threshold: Tensor
) -> Detections:
    head = roi_head.bbox_head
    proposals = _append_dummy_box(proposals)
    logits, deltas = head(_extract_roi_features(roi_head, roi_head.bbox_roi_extractor, features, proposals))
    boxes = _decode_boxes(head.bbox_coder, proposals, deltas, bounds)
    boxes = boxes.view(proposals.shape[0], deltas.shape[1] // 4, 4).expand(-1, head.num_classes, -1).flatten(0, 1)
    scores = logits.softmax(1)[:, :-1].flatten()  # the last class is the background
    indices = torch.arange(scores.shape[0])
    labels = indices % head.num_classes
    is_valid = (scores > score_threshold) & (indices < scores.shape[0] - head.num_classes)
    kept = _apply_nms(boxes, scores, labels, is_valid, roi_head.test_cfg)
    return boxes[kept], scores[kept], labels[kept]


def _predict_masks(roi_head: Any, features: Sequence[Tensor], boxes: Tensor, labels: Tensor) -> Tensor:
    """Return the probabilities (N, size, size) of each box's class, on a grid over that box."""
    head = roi_head.mask_head
    logits = head(_extract_roi_features(roi_head, roi_head.mask_roi_extractor, features, _append_dummy_box(boxes)))
    channels = torch.zeros_like(labels) if head.class_agnostic else labels
    return logits.flatten(0, 1)[torch.arange(labels.shape[0]) * logits.shape[1] + channels].sigmoid()


def _paste_masks(probabilities: Tensor, boxes: Tensor, size: Tensor) -> Tensor:
    """Resample into the image. Bilinear interpolation is separable, so this needs no (N, height, width, 2) grid."""
    weights = []
    for axis, pixel_count in enumerate(size.tolist()):
        cell_count = probabilities.shape[2 - axis]
        start, end = boxes[:, axis, None, None], boxes[:, axis + 2, None, None]
        positions = (torch.arange(pixel_count)[:, None] + 0.5 - start) / (end - start) * cell_count - 0.5
        weights.append((1 - (positions - torch.arange(cell_count)).abs()).relu())
    return weights[1] @ probabilities @ weights[0].transpose(1, 2)


def _extract_roi_features(roi_head: Any, extractor: Any, features: Sequence[Tensor], boxes: Tensor) -> Tensor:
    rois = F.pad(boxes, (1, 0))  # the batch index
    levels = extractor.map_roi_levels(rois, extractor.num_inputs)
    indices, pooled = [], []
    for level, layer in enumerate(extractor.roi_layers):
        indices.append((levels == level).nonzero()[:, 0])
        options = layer.output_size, layer.spatial_scale, layer.sampling_ratio, layer.aligned
        pooled.append(roi_align(features[level], rois[indices[-1]], *options))
    order = torch.zeros_like(levels).scatter(0, torch.cat(indices), torch.arange(levels.shape[0]))
    roi_features = torch.cat(pooled)[order]
    return roi_head.shared_head(roi_features) if roi_head.with_shared_head else roi_features


def _append_dummy_box(boxes: Tensor) -> Tensor:
    """Keep the batch of a RoI head non-empty, because ONNX cannot infer the -1 in a reshape of an empty tensor."""
    return torch.cat([boxes, boxes.new_tensor([[0, 0, 1, 1]])])


def _decode_boxes(coder: Any, priors: Tensor, deltas: Tensor, bounds: Tensor) -> Tensor:
    """Clip here, because the coders' ``max_shape`` imports a module that mmdet 3 no longer has during an export."""
    boxes = coder.decode(priors, deltas).reshape(-1, 4)
    return boxes.clamp(min=0).minimum(bounds) if coder.clip_border else boxes


def _has_min_size(boxes: Tensor, test_cfg: Any) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).amin(1) > test_cfg.get('min_bbox_size', -1)


def _apply_nms(boxes: Tensor, scores: Tensor, groups: Tensor, is_valid: Tensor, test_cfg: Any) -> Tensor:
    """Return the indices of the top ``max_per_img`` valid boxes that remain after NMS within each group."""
    if not test_cfg.nms.get('class_agnostic'):
        boxes = boxes + groups[:, None] * (boxes.max() - boxes.min() + 1)
    indices = is_valid.nonzero()[:, 0]
    return indices[nms(boxes[indices], scores[indices], test_cfg.nms.iou_threshold)[: test_cfg.max_per_img]]
