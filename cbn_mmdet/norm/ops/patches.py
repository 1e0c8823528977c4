"""The mean input patch of a convolution, and its covariance with the output. No input is fully unfolded."""

import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from .interface import SAMPLE_COUNT, ConvCall

_GOLDEN_RATIO = 0.6180339887


class PatchMoments(NamedTuple):
    mean_patch: Tensor  # G x the weight's other axes
    covariance: Tensor  # shaped like the weight


def measure_all_patches(conv: ConvCall, y: Tensor, mean: Tensor) -> PatchMoments:
    """Measure at every position of ``y``, whose channels have ``mean``. It costs as much as the weight's gradient."""
    assert conv.input is not None
    x, padding = conv.input.to(mean.dtype), conv.padding
    if any(after > before for after, before in zip(_compute_end_padding(conv, y), padding, strict=True)):
        x, padding = _pad_input(x, conv, y), (0, 0)
    centered = y - mean.view(-1, 1, 1)
    # A large mean is coarsely rounded, and the mean patch would multiply the residual.
    centered -= centered.mean((0, 2, 3), keepdim=True)
    total = conv2d_weight(x, conv.weight.shape, centered, conv.stride, padding, conv.dilation, conv.groups)

    def get_tap_slices(axis: int) -> list[slice]:
        stride = conv.stride[axis]
        starts = [tap * conv.dilation[axis] - padding[axis] for tap in range(conv.weight.shape[2 + axis])]
        extent = (y.shape[2 + axis] - 1) * stride + 1
        return [slice(max(start, start % stride), max(start + extent, 0), stride) for start in starts]

    row_sums = torch.stack([x[:, :, rows].sum((0, 2)) for rows in get_tap_slices(0)], 1)
    sums = torch.stack([row_sums[:, :, columns].sum(2) for columns in get_tap_slices(1)], 2)
    count = y.numel() // len(mean)
    return PatchMoments(sums.div_(count).unflatten(0, (conv.groups, -1)), total.div_(count))


def choose_positions(position_count: int, phase: int) -> range:
    """Return evenly spread indices, to be taken modulo ``position_count``. They differ with ``phase``."""
    count = min(position_count, SAMPLE_COUNT)
    steps = itertools.count(round(position_count * _GOLDEN_RATIO))
    step = next(step for step in steps if math.gcd(step, position_count) == 1)
    start = phase * count * step % position_count
    return range(start, start + count * step, step)


def measure_sampled_patches(conv: ConvCall, y: Tensor, dtype: torch.dtype, phase: int) -> PatchMoments:
    """Measure in ``dtype`` at the positions of ``y`` that :func:`choose_positions` gives for ``phase``."""
    assert conv.input is not None
    batch_size, _, height, width = y.shape
    chosen = choose_positions(batch_size * height * width, phase)
    indices = torch.arange(chosen.start, chosen.stop, chosen.step, device=y.device)
    positions = indices // (height * width) % batch_size, indices // width % height, indices % width
    patches = _pad_input(conv.input, conv, y)
    for axis in (0, 1):
        extent = conv.dilation[axis] * (conv.weight.shape[2 + axis] - 1) + 1
        patches = patches.unfold(2 + axis, extent, conv.stride[axis])
    patches = patches[..., :: conv.dilation[0], :: conv.dilation[1]]
    # Both are centered, so that a large mean costs no precision.
    patches, mean_patch = _center_samples(_gather_samples(patches, positions), conv.groups, dtype)
    outputs, _ = _center_samples(_gather_samples(y, positions), conv.groups, dtype)
    covariance = torch.bmm(outputs.div_(len(chosen)), patches.mT).view(conv.weight.shape)
    return PatchMoments(mean_patch.view(-1, *conv.weight.shape[1:]), covariance)


def _gather_samples(maps: Tensor, positions: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    """Map N x C x H x W x ... to C x ... x positions. Indexing by three tensors takes ten times as long."""
    batch_size, channels, height, width, *taps = maps.shape
    image_stride, channel_stride, row_stride, column_stride, *tap_strides = maps.stride()
    images, rows, columns = positions
    offsets = (images * image_stride).add_(rows, alpha=row_stride).add_(columns, alpha=column_stride)
    extent = (batch_size - 1) * image_stride + (height - 1) * row_stride + (width - 1) * column_stride + 1
    flat = maps.as_strided((channels, *taps, extent), (channel_stride, *tap_strides, 1))
    return flat.gather(-1, offsets.expand(channels, *taps, -1))


def _center_samples(samples: Tensor, groups: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    samples = samples.to(dtype).view(groups, -1, samples.shape[-1])
    mean = samples.mean(-1, keepdim=True)
    return samples.sub_(mean), mean


def _compute_end_padding(conv: ConvCall, y: Tensor) -> list[int]:
    """Return how far the last patch extends beyond the input's last row and column."""
    assert conv.input is not None
    return [
        max(0, (outputs - 1) * stride + dilation * (kernel - 1) + 1 - padding - inputs)
        for inputs, outputs, kernel, stride, padding, dilation in zip(
            conv.input.shape[2:], y.shape[2:], conv.weight.shape[2:], *conv[3:6], strict=True
        )
    ]


def _pad_input(x: Tensor, conv: ConvCall, y: Tensor) -> Tensor:
    bottom, right = _compute_end_padding(conv, y)
    margins = conv.padding[1], right, conv.padding[0], bottom
    return F.pad(x, margins) if any(margins) else x
