"""The models and test pipelines that ``onnx_graph.py`` reproduces."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

from mmcv.ops import RoIAlign
from mmdet import models
from mmdet.datasets.transforms import LoadAnnotations, LoadImageFromNDArray, PackDetInputs, Resize
from mmdet.models.task_modules import AnchorGenerator, DeltaXYWHBBoxCoder, DistancePointBBoxCoder, MlvlPointGenerator

from ..errors import SetupError
from .predictor import Predictor

_DETECTORS = models.FasterRCNN, models.MaskRCNN, models.RetinaNet, models.ATSS, models.FCOS
# By attribute path. Types are compared exactly, because a subclass can override the post-processing.
_COMPONENT_TYPES: dict[str, tuple[type, ...]] = {
    'data_preprocessor': (models.DetDataPreprocessor,),
    'bbox_head': (models.RetinaHead, models.ATSSHead, models.FCOSHead),
    'bbox_head.prior_generator': (AnchorGenerator, MlvlPointGenerator),
    'bbox_head.bbox_coder': (DeltaXYWHBBoxCoder, DistancePointBBoxCoder),
    'rpn_head': (models.RPNHead,),
    'rpn_head.prior_generator': (AnchorGenerator,),
    'rpn_head.bbox_coder': (DeltaXYWHBBoxCoder,),
    'roi_head': (models.StandardRoIHead,),
    'roi_head.bbox_roi_extractor': (models.SingleRoIExtractor,),
    'roi_head.bbox_head': (
        models.BBoxHead,
        models.ConvFCBBoxHead,
        models.Shared2FCBBoxHead,
        models.Shared4Conv1FCBBoxHead,
    ),
    'roi_head.bbox_head.bbox_coder': (DeltaXYWHBBoxCoder,),
    'roi_head.mask_roi_extractor': (models.SingleRoIExtractor,),
    'roi_head.mask_head': (models.FCNMaskHead,),
}
_RESIZE_OPTIONS = dict(keep_ratio=True, interpolation='bilinear', backend='cv2', scale_factor=None)


def check_onnx_support(detector: Predictor) -> None:
    """Raise SetupError if the ONNX graph would not compute what ``detector`` does."""
    if type(detector.model) not in _DETECTORS:
        raise SetupError(
            f'--format onnx does not support {type(detector.model).__name__}, only '
            f'{", ".join(model_type.__name__ for model_type in _DETECTORS)}. Export it without --format.'
        )
    finders: list[Callable[[Predictor], Iterator[str]]]
    finders = [_find_unsupported_modules, _find_unsupported_head_options, _find_unsupported_transforms]
    for find in finders:
        if description := next(find(detector), None):
            raise SetupError(
                f'--format onnx does not support {description}. '
                'Change that with --cfg-options if the weights allow it, or export without --format.'
            )


def _find_unsupported_modules(detector: Predictor) -> Iterator[str]:
    for path, types in _COMPONENT_TYPES.items():
        component = reduce(lambda parent, name: getattr(parent, name, None), path.split('.'), detector.model)
        if component is not None and type(component) not in types:
            yield f'{type(component).__name__} in model.{path}'
        for layer in getattr(component, 'roi_layers', ()):
            if type(layer) is not RoIAlign or layer.pool_mode != 'avg':
                yield f"{layer} in model.{path}, only RoIAlign with pool_mode='avg'"
    for path, module in detector.model.named_modules():
        if type(module).__module__.startswith('mmcv.ops.') and type(module) is not RoIAlign:
            yield f"mmcv's op {type(module).__name__} in model.{path}"


def _find_unsupported_head_options(detector: Predictor) -> Iterator[str]:
    model = detector.model
    roi_head = getattr(model, 'roi_head', None)
    dense_head = model.rpn_head if roi_head else model.bbox_head
    if not getattr(dense_head.loss_cls, 'use_sigmoid', False):
        yield f'a {type(dense_head).__name__} whose loss_cls has use_sigmoid=False'
    for head in (dense_head, roi_head.bbox_head) if roi_head else (dense_head,):
        if getattr(head.loss_cls, 'custom_cls_channels', False):
            yield f'{type(head.loss_cls).__name__}, which has its own activation'
        if head.bbox_coder.use_box_type or getattr(getattr(head, 'prior_generator', None), 'use_box_type', False):
            yield 'use_box_type=True'
    yield from _find_unsupported_test_options(dense_head.test_cfg, 'nms_pre', 'max_per_img')
    if roi_head:
        if not roi_head.bbox_head.with_reg:
            yield 'with_reg=False in model.roi_head.bbox_head'
        mask_keys = ['mask_thr_binary'] if roi_head.with_mask else []
        yield from _find_unsupported_test_options(roi_head.test_cfg, 'max_per_img', *mask_keys)


def _find_unsupported_test_options(test_cfg: Any, *positive_keys: str) -> Iterator[str]:
    nms = test_cfg.get('nms') or {}
    other_keys = nms.keys() - {'type', 'iou_threshold', 'class_agnostic', 'split_thr'}
    if nms.get('type', 'nms') != 'nms' or 'iou_threshold' not in nms or other_keys:
        yield f"nms={dict(nms)} in model.test_cfg, only type='nms' with an iou_threshold"
    for key in positive_keys:
        if (test_cfg.get(key) or 0) <= 0:
            yield f'{key}={test_cfg.get(key)} in model.test_cfg, only a positive value'


def _find_unsupported_transforms(detector: Predictor) -> Iterator[str]:
    transforms = [transform for transform in detector.pipeline if type(transform) is not LoadAnnotations]
    if list(map(type, transforms)) != [LoadImageFromNDArray, Resize, PackDetInputs]:
        names = ', '.join(type(transform).__name__ for transform in transforms[1:-1])
        yield f'a test pipeline with the transforms [{names}], only [Resize]'
        return
    for transform, options in (
        (transforms[0], dict(color_type='color', to_float32=False)),
        (transforms[1], _RESIZE_OPTIONS),
    ):
        for key, expected in options.items():
            if getattr(transform, key) != expected:
                yield f'{key}={getattr(transform, key)!r} in the test pipeline, only {expected!r}'
