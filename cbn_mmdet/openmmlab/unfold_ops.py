"""Fallbacks for mmcv's CARAFE upsampling and masked convolution, from ``torch.nn.functional.unfold``."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .op_helpers import write_gradients


def carafe_forward(
    features: Tensor, masks: Tensor, rfeatures: Tensor, routput: Tensor, rmasks: Tensor, output: Tensor, **options: int
) -> None:
    """Upsample ``features`` (N, C, H, W) into ``output``, with a kernel from ``masks`` for each output pixel."""
    rfeatures.copy_(features)  # the backward op receives this buffer instead of the features
    output.copy_(_reassemble_features(features, masks.to(features.dtype), **options))


def carafe_backward(grad_output: Tensor, rfeatures: Tensor, masks: Tensor, *buffers: Tensor, **options: Any) -> None:
    """Write the gradients of the features and of ``masks`` to the last two ``buffers``."""
    write_gradients(partial(_reassemble_features, **options), (rfeatures, masks), grad_output, buffers[-2:])


def _reassemble_features(
    features: Tensor, masks: Tensor, *, kernel_size: int, group_size: int, scale_factor: int
) -> Tensor:
    count, channels, height, width = features.shape
    patches = F.unfold(features, kernel_size, padding=kernel_size // 2)
    patches = patches.view(count, group_size, channels // group_size, kernel_size**2, height, width)
    kernels = masks.reshape(count, group_size, kernel_size**2, height, scale_factor, width, scale_factor)
    return torch.einsum('ngckhw,ngkhiwj->ngchiwj', patches, kernels).reshape(count, channels, *masks.shape[2:])


def masked_im2col_forward(
    features: Tensor, y: Tensor, x: Tensor, columns: Tensor, *, kernel_h: int, kernel_w: int, pad_h: int, pad_w: int
) -> None:
    """Write the patches of ``features`` (1, C, H, W) at the output positions ``y`` and ``x`` to ``columns``."""
    output_width = features.shape[3] + 2 * pad_w - kernel_w + 1
    columns.copy_(F.unfold(features, (kernel_h, kernel_w), padding=(pad_h, pad_w))[0, :, y * output_width + x])


def masked_col2im_forward(columns: Tensor, y: Tensor, x: Tensor, output: Tensor, **shape: int) -> None:
    """Write ``columns`` (C, positions) to the positions ``y`` and ``x`` of ``output`` (1, C, H, W)."""
    output[0][:, y, x] = columns.to(output.dtype)


OPS = (carafe_forward, carafe_backward, masked_im2col_forward, masked_col2im_forward)
