"""The back end that launches the Triton kernels. :class:`.interface.Backend` documents it."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .interface import SAMPLE_COUNT, ConvCall, Gradients, Jacobians, RunningStats
from .patches import choose_positions
from .triton_passes import backward_kernel, forward_kernel, normalize_kernel
from .triton_refresh import merge_kernel, sample_kernel
from .triton_tiles import APPLY, FUSED, MAX_SPLITS, REDUCE

NAME = 'triton'

_compiled_kernels: dict[tuple[Any, ...], Any] = {}


class Tile(NamedTuple):
    """The compile-time constants of ``triton_tiles``; ``width`` weights of a channel are read at a time."""

    rows: int
    columns: int
    channels: int
    width: int
    warp_count: int


# NCHW has a small and a large tile, each with scalar and with vector loads.
NCHW_TILES = {
    (False, False): Tile(1024, 1, 1, 512, 4),
    (False, True): Tile(512, 4, 1, 512, 4),
    (True, False): Tile(4096, 1, 1, 2048, 16),
    (True, True): Tile(2048, 4, 1, 2048, 16),
}
CHANNELS_LAST_TILE = Tile(128, 32, 32, 64, 8)
# These sizes are estimates from the hardware's limits, and have not been tuned on a GPU.
LARGE_COUNT = 2**14  # the values in a channel above which the large tile is used
MIN_PROGRAM_COUNT, TARGET_PROGRAM_COUNT = 64, 512
MAX_UNSPLIT_VALUES, MIN_SPLIT_VALUES = 2**17, 2**13


class Plan(NamedTuple):
    tile: Tile
    grid: tuple[int, int, int]
    stages: tuple[int, ...]
    sizes: tuple[int, int, int]  # the kernels' row_count, image_rows and count


@lru_cache(maxsize=1024)
def plan_launch(shape: torch.Size, is_nchw: bool, fan_in: int) -> Plan:
    """Choose the tile and the grid for an activation of ``shape``, whose channels have ``fan_in`` weights each."""
    batch_size, channel_count, height, width = shape
    count = batch_size * height * width
    tile = NCHW_TILES[count > LARGE_COUNT, height * width % 4 == 0] if is_nchw else CHANNELS_LAST_TILE
    pixels_per_row, block_count = tile.columns // tile.channels, -(-channel_count // tile.channels)
    value_count, split_count = (count + fan_in) * tile.channels, 1
    # A second launch pays only where few programs would each have much to read.
    if block_count < MIN_PROGRAM_COUNT and value_count > MAX_UNSPLIT_VALUES:
        split_count = min(MAX_SPLITS.value, TARGET_PROGRAM_COUNT // block_count, value_count // MIN_SPLIT_VALUES)
    stages = (FUSED.value,) if split_count == 1 else (REDUCE.value, APPLY.value)
    sizes = count // pixels_per_row, height * width // pixels_per_row, count
    return Plan(tile, (block_count, split_count, 1), stages, sizes)


def launch_kernel(
    kernel: Any, grid: tuple[int, ...], tensors: tuple[Tensor, ...], fixed: tuple[int, ...], varying: tuple[Any, ...],
    constants: tuple[int, ...], warp_count: int = 4,
) -> None:  # fmt: skip
    """Launch ``kernel`` on the device of ``tensors[0]``, with the arguments in the order given.

    Triton's own dispatch takes longer than the launch, so the compiled kernel is cached by all that Triton may
    specialize on. ``fixed`` must not depend on the image size, and ``varying`` must be unspecialized 32-bit values.
    """
    device = tensors[0].get_device()
    if device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch_kernel(kernel, grid, tensors, fixed, varying, constants, warp_count)
    key = id(kernel), device, fixed, constants, *[(tensor.dtype, tensor.data_ptr() % 16) for tensor in tensors]
    if (compiled := _compiled_kernels.get(key)) is not None:
        compiled[grid](*tensors, *fixed, *varying, *constants)
    else:  # Triton's interpreter returns None. Triton 3.9 warns unless enable_fp_fusion is explicit.
        _compiled_kernels[key] = kernel[grid](
            *tensors, *fixed, *varying, *constants, num_warps=warp_count, enable_fp_fusion=True
        )


def _launch_pass(
    kernel: Any, plan: Plan, tensors: tuple[Tensor, ...], fan_in: int, varying: tuple[Any, ...], scratch: Tensor
) -> None:
    channel_count, (*constants, warp_count) = tensors[0].shape[1], plan.tile
    partials = scratch.new_empty(4, plan.grid[1], channel_count) if plan.grid[1] > 1 else scratch
    for stage in plan.stages:
        launch_kernel(
            kernel,
            plan.grid,
            (*tensors, partials),
            (channel_count, fan_in),
            (*plan.sizes, *varying),
            (*constants, stage),
            warp_count,
        )


def _get_weight_geometry(jacobians: Jacobians | None) -> tuple[int, int]:
    """Return the weights in a channel, which are 0 without Jacobians, and the channels in a group."""
    if jacobians is None:
        return 0, 1
    channel_count = jacobians.std.shape[0]
    return jacobians.std.numel() // channel_count, channel_count // jacobians.mean.shape[0]


def compute_forward(
    y: Tensor,
    gamma: Tensor,
    beta: Tensor,
    conv: ConvCall | None,
    record: Tensor,
    jacobians: Jacobians | None,
    running: RunningStats | None,
    decay: float,
    max_ratio: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    output, statistics = torch.empty_like(y), torch.empty_like(record)
    fan_in, group_size = _get_weight_geometry(jacobians if conv else None)
    bias = conv.bias if conv else None
    # The kernel does not access an absent tensor, so one of the usual dtype takes its position.
    *buffers, momentum = running or (record, record, record, 0.0)
    tensors = (
        y, output, gamma, beta, conv.weight if conv else record, record if bias is None else bias,
        *(jacobians or (record, record)), record, statistics, *buffers,
    )  # fmt: skip
    varying = (
        group_size,
        y.shape[1] * (bias is not None),
        y.shape[1] * (running is not None),
        decay,
        1 / max_ratio,
        float(momentum),
        eps,
    )
    _launch_pass(forward_kernel, plan_launch(y.shape, y.is_contiguous(), fan_in), tensors, fan_in, varying, record)
    return output, statistics


def normalize_batch(y: Tensor, gamma: Tensor, beta: Tensor, statistics: Tensor, eps: float) -> Tensor:
    output, (tile, grid, _, sizes) = torch.empty_like(y), plan_launch(y.shape, y.is_contiguous(), 0)
    tensors = y, output, gamma, beta, statistics
    launch_kernel(normalize_kernel, grid, tensors, (y.shape[1],), (*sizes[:2], eps), tile[:3], tile.warp_count)
    return output


def compute_backward(
    grad: Tensor,
    y: Tensor,
    gamma: Tensor,
    statistics: Tensor,
    jacobians: Jacobians | None,
    eps: float,
) -> Gradients:
    fan_in, group_size = _get_weight_geometry(jacobians)
    gradients = Gradients(
        torch.empty_like(y),
        torch.empty_like(gamma),
        torch.empty_like(gamma),
        torch.empty_like(jacobians.std) if jacobians else None,
        statistics.new_empty(y.shape[1]) if jacobians else None,
    )
    optional = (*(jacobians or (None, None)), *gradients)
    tensors = grad, y, gamma, statistics, *[statistics if tensor is None else tensor for tensor in optional]
    varying = group_size, y.shape[1] * (gradients.bias is not None), eps
    _launch_pass(backward_kernel, plan_launch(y.shape, y.is_contiguous(), fan_in), tensors, fan_in, varying, statistics)
    return gradients


def refresh_jacobians(
    conv: ConvCall, y: Tensor, statistics: Tensor, jacobians: Jacobians, period: float, phase: int
) -> Jacobians:
    x, weight, groups = conv.input, conv.weight, conv.groups
    assert x is not None
    (batch_size, channel_count, height, width), (_, in_group_size, *kernel_size) = y.shape, weight.shape
    fan_in, group_size = _get_weight_geometry(jacobians)
    patch_size, positions = groups * fan_in, choose_positions(batch_size * height * width, phase)
    samples, sampled_patch = (
        statistics.new_empty(patch_size + channel_count, SAMPLE_COUNT),
        statistics.new_empty(patch_size),
    )
    # A patch's elements are in the order of the weight's memory.
    steps = (fan_in // in_group_size, 1) if weight.is_contiguous() else (1, in_group_size)
    y_strides = (y.stride(0), height * width, 1) if y.is_contiguous() else (y.stride(0), 1, channel_count)
    varying = (
        patch_size, in_group_size, *kernel_size, *steps, *conv.stride, *conv.padding, *conv.dilation, *x.shape[2:],
        *x.stride(), batch_size, height, width, *y_strides, positions.start, positions.step, len(positions),
    )  # fmt: skip
    launch_kernel(sample_kernel, (len(samples), 1, 1), (x, y, samples, sampled_patch), (), varying, ())

    new = Jacobians(torch.empty_like(jacobians.mean), torch.empty_like(jacobians.std))
    outputs, patches = samples[patch_size:].view(groups, group_size, -1), samples[:patch_size].view(groups, fan_in, -1)
    torch.bmm(
        outputs, patches.mT, out=new.std.as_strided((groups, group_size, fan_in), (group_size * fan_in, fan_in, 1))
    )
    tensors = weight, sampled_patch, *jacobians, *new, statistics
    launch_kernel(merge_kernel, (channel_count, 1, 1), tensors, (fan_in,), (group_size, float(period)), (512,))
    return new
