"""Fallbacks for mmcv's RoIAlign and RoIPool, from torchvision, and for its focal loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .op_helpers import get_torchvision_ops, prepare_grad_output, promote_to_float32, raise_unavailable

MAX_ROI_ALIGN = "roi_align with pool_mode='max'"
_AVERAGE_POOLING = 1


def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    *,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    """Pool ``input`` (N, C, H, W) over ``rois`` (K, 5) into ``output`` (K, C, aligned_height, aligned_width)."""
    if pool_mode != _AVERAGE_POOLING:
        raise_unavailable(MAX_ROI_ALIGN)
    input = promote_to_float32(input)
    output.copy_(
        get_torchvision_ops().roi_align(
            input, rois.to(input.dtype), spatial_scale, aligned_height, aligned_width, sampling_ratio, aligned
        )
    )


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    *,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    """Write the gradient of :func:`roi_align_forward` to ``grad_input`` (N, C, H, W)."""
    grad_output = prepare_grad_output(grad_output)
    grad_input.copy_(
        get_torchvision_ops()._roi_align_backward(
            grad_output,
            rois.to(grad_output),
            spatial_scale,
            aligned_height,
            aligned_width,
            *grad_input.shape,
            sampling_ratio,
            aligned,
        )
    )


def roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax: Tensor,
    *,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    """Max-pool ``input`` (N, C, H, W) over ``rois`` (K, 5) into ``output`` (K, C, pooled_height, pooled_width).

    torchvision rounds a RoI before it divides it into bins, and mmcv does not. So each of mmcv's bins is pooled as a
    RoI of its own.
    """
    input = promote_to_float32(input)
    rois = rois.to(input.dtype)
    left, right = _compute_bin_bounds(rois[:, 1], rois[:, 3], pooled_width, spatial_scale)
    top, bottom = _compute_bin_bounds(rois[:, 2], rois[:, 4], pooled_height, spatial_scale)
    columns = rois[:, 0, None, None], left[:, None], top[:, :, None], right[:, None], bottom[:, :, None]
    bins = torch.stack(torch.broadcast_tensors(*columns), -1).view(-1, 5)
    results = get_torchvision_ops().roi_pool(input, bins, 1.0, 1, 1)
    for destination, result in zip((output, argmax), results, strict=True):
        destination.copy_(result.view(len(rois), pooled_height, pooled_width, input.shape[1]).permute(0, 3, 1, 2))


def roi_pool_backward(grad_output: Tensor, rois: Tensor, argmax: Tensor, grad_input: Tensor, **options: float) -> None:
    """Write the gradient of :func:`roi_pool_forward` to ``grad_input`` (N, C, H, W)."""
    grad_output = prepare_grad_output(grad_output)
    grad_input.copy_(
        get_torchvision_ops()._roi_pool_backward(
            grad_output,
            rois.to(grad_output),
            argmax.to(grad_output.device),
            options['spatial_scale'],
            *grad_output.shape[2:],
            *grad_input.shape,
        )
    )


def _compute_bin_bounds(start: Tensor, end: Tensor, bin_count: int, scale: float) -> tuple[Tensor, Tensor]:
    """Return the first and last pixel (K, bin_count) of each bin on one axis. An empty bin is outside the image."""
    start, end = start[:, None] * scale, (end[:, None] + 1) * scale
    edges = torch.arange(bin_count + 1, device=start.device) * ((end - start) / bin_count) + start
    first, last = edges[:, :-1].floor(), edges[:, 1:].ceil() - 1
    is_empty = ~((end > start) & (last >= first))  # also for NaN
    return first.masked_fill(is_empty, -1), last.masked_fill(is_empty, -1)


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, *, gamma: float, alpha: float
) -> None:
    """Write the loss of the logits ``input`` (N, classes) for the labels ``target`` (N,) to ``output`` (N, classes)."""
    sign, factor = _compute_focal_terms(input, target, weight, alpha)
    logit = sign * input
    output.copy_(factor * torch.sigmoid(-logit).pow(gamma) * F.softplus(-logit))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, *, gamma: float, alpha: float
) -> None:
    """Write the elementwise gradient of :func:`sigmoid_focal_loss_forward` to ``grad_input`` (N, classes)."""
    sign, factor = _compute_focal_terms(input, target, weight, alpha)
    logit = sign * input
    error_probability = torch.sigmoid(-logit)
    grad_input.copy_(
        -sign
        * factor
        * error_probability.pow(gamma)
        * (error_probability + gamma * torch.sigmoid(logit) * F.softplus(-logit))
    )


def _compute_focal_terms(input: Tensor, target: Tensor, weight: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """Return the sign (+1 for the target class, else -1) and the loss weight of each logit, in at least float32."""
    positive = target[:, None] == torch.arange(input.shape[1], device=input.device)
    sign = 2 * positive.to(torch.promote_types(input.dtype, torch.float32)) - 1
    factor = 0.5 + sign * (alpha - 0.5)
    return sign, factor * weight[target, None] if weight.numel() else factor


OPS = (
    *(roi_align_forward, roi_align_backward, roi_pool_forward, roi_pool_backward),
    *(sigmoid_focal_loss_forward, sigmoid_focal_loss_backward),
)
