"""Keeping coordinates in float32 under mixed precision: RoIs, anchors and points, and the boxes that NMS compares.

mmdet casts RoIs to the dtype of the features, and builds priors in the dtype of a head's outputs. Above 1,024 pixels,
bfloat16 rounds them to multiples of 8. In float16 the area of a box above 256 pixels overflows, which assigns a RoI to
another pyramid level, and so do the offsets by which NMS separates the classes.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor, nn

from .hook import register_hook_once


def register_float32_rois_hook(runner: Runner) -> None:
    """Register :class:`Float32RoIsHook` if the model of ``runner`` has a RoI extractor or a dense head."""
    if any(_iter_patches(runner.model)):
        register_hook_once(runner, Float32RoIsHook)


class Float32RoIsHook(Hook):
    def before_run(self, runner: Runner) -> None:
        for module, method_name, wrapper in _iter_patches(runner.model):
            setattr(module, method_name, partial(wrapper, module))

    def after_run(self, runner: Runner) -> None:
        for module, method_name, _ in _iter_patches(runner.model):
            delattr(module, method_name)


def _iter_patches(model: nn.Module) -> Iterator[tuple[nn.Module, str, Callable[..., Any]]]:
    """Yield each module to patch, with the method's name and its replacement."""
    for module in model.modules():
        if hasattr(module, 'roi_layers'):
            yield module, 'forward', _extract_in_roi_dtype
        elif hasattr(module, 'loss_by_feat'):
            yield module, 'forward', _forward_with_float32_outputs
        if hasattr(module, 'deform_sampling'):
            yield module, 'deform_sampling', _sample_in_box_dtype


def _extract_in_roi_dtype(
    extractor: nn.Module, feats: Sequence[Tensor], rois: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Promote the features to the dtype of ``rois``, because mmcv's RoIAlign needs both in the same dtype."""
    promoted = [level.to(torch.promote_types(level.dtype, rois.dtype)) for level in feats]
    return type(extractor).forward(extractor, promoted, rois, *args, **kwargs).to(feats[0].dtype)


def _forward_with_float32_outputs(head: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The priors, the decoded boxes and the NMS offsets all take the dtype of these outputs."""
    return _undo_autocast(type(head).forward(head, *args, **kwargs))


def _undo_autocast(outputs: Any) -> Any:
    if type(outputs) in (list, tuple):
        return type(outputs)(map(_undo_autocast, outputs))
    is_half = isinstance(outputs, Tensor) and outputs.dtype in (torch.float16, torch.bfloat16)
    return outputs.float() if is_half and torch.is_autocast_enabled(outputs.device.type) else outputs


def _sample_in_box_dtype(head: Any, boxes: Tensor, offset: Tensor) -> Tensor:
    """TOOD resamples its boxes with a deformable convolution, which casts them to the dtype of ``offset``."""
    return type(head).deform_sampling(head, boxes, offset.to(boxes.dtype))
