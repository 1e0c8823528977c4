"""The Triton kernels before and after a refresh's matrix product. ``torch_backend`` has the same arithmetic."""

import triton
import triton.language as tl

from . import interface
from .triton_passes import INFINITY, MEAN_OFFSET, RECORD_SHARE, STD_OFFSET

SAMPLE_COUNT, MIN_SAMPLED_VARIANCE = map(tl.constexpr, (interface.SAMPLE_COUNT, interface.MIN_SAMPLED_VARIANCE))


@triton.jit
def replace_nonfinite(value):
    return tl.where(tl.abs(value) < INFINITY, value, 0.0)


@triton.jit(do_not_specialize=range(4, 31))
def sample_kernel(
    x_ptr, y_ptr, samples_ptr, mean_patch_ptr,
    patch_size, in_group_size, kernel_height, kernel_width, channel_step, tap_step,
    stride_h, stride_w, padding_h, padding_w, dilation_h, dilation_w,
    x_height, x_width, x_stride_n: tl.int64, x_stride_c: tl.int64, x_stride_h: tl.int64, x_stride_w: tl.int64,
    batch_size, height, width, y_stride_n: tl.int64, y_stride_c, y_stride_pixel, start, step, sample_count,
):  # fmt: skip
    """Write one centered row of samples: an element of the groups' patches, or after those an output channel."""
    row, sample = tl.program_id(0), tl.arange(0, SAMPLE_COUNT)
    position = ((start + sample.to(tl.int64) * step) % (batch_size * height * width)).to(tl.int32)
    image, pixel, is_sample = (
        (position // (height * width)).to(tl.int64),
        position % (height * width),
        sample < sample_count,
    )
    if row < patch_size:
        taps = kernel_height * kernel_width
        channel = row // (in_group_size * taps) * in_group_size + row // channel_step % in_group_size
        tap = row // tap_step % taps
        i = pixel // width * stride_h - padding_h + tap // kernel_width * dilation_h
        j = pixel % width * stride_w - padding_w + tap % kernel_width * dilation_w
        offsets = (
            image * x_stride_n
            + channel.to(tl.int64) * x_stride_c
            + i.to(tl.int64) * x_stride_h
            + j.to(tl.int64) * x_stride_w
        )
        is_inside = is_sample & (i >= 0) & (i < x_height) & (j >= 0) & (j < x_width)
        values = tl.load(x_ptr + offsets, is_inside, 0.0).to(tl.float32)
    else:
        offsets = (
            image * y_stride_n + (row - patch_size).to(tl.int64) * y_stride_c + pixel.to(tl.int64) * y_stride_pixel
        )
        values = tl.load(y_ptr + offsets, is_sample, 0.0).to(tl.float32) / sample_count
    mean = tl.sum(values) / sample_count
    tl.store(samples_ptr + row.to(tl.int64) * SAMPLE_COUNT + sample, tl.where(is_sample, values - mean, 0.0))
    tl.store(mean_patch_ptr + row, mean, row < patch_size)


@triton.jit
def load_refresh_share(pointers, mask, period):
    share = replace_nonfinite(tl.load(pointers, mask, 0.0))
    return share * period / (1 + share * (period - 1))


@triton.jit(do_not_specialize=['group_size'])
def merge_kernel(
    weight_ptr, sampled_patch_ptr, old_mean_ptr, old_std_ptr, new_mean_ptr, new_std_ptr, statistics_ptr,
    fan_in, group_size, period, WIDTH: tl.constexpr,
):  # fmt: skip
    """Merge one channel's row. ``new_std_ptr`` holds the sampled covariance, which is overwritten."""
    channel, channel_count, columns = tl.program_id(0), tl.num_programs(0), tl.arange(0, WIDTH)
    group, shares = channel // group_size, statistics_ptr + RECORD_SHARE * channel_count
    share, patch_shares = (
        load_refresh_share(shares + channel, channel < channel_count, period),
        tl.zeros([WIDTH], tl.float32),
    )
    for start in range(0, group_size, WIDTH):
        patch_shares += load_refresh_share(
            shares + group * group_size + start + columns, start + columns < group_size, period
        )
    patch_share = tl.sum(patch_shares) / group_size

    row, patch_row = channel.to(tl.int64) * fan_in + columns, group * fan_in + columns
    mean_deltas, old_stds, sampled_vars = (
        tl.zeros([WIDTH], tl.float32),
        tl.zeros([WIDTH], tl.float32),
        tl.zeros([WIDTH], tl.float32),
    )
    for start in range(0, fan_in, WIDTH):
        mask = start + columns < fan_in
        weight = tl.load(weight_ptr + row + start, mask, 0.0).to(tl.float32)
        old_patch = tl.load(old_mean_ptr + patch_row + start, mask, 0.0)
        mean_deltas += weight * (
            replace_nonfinite(tl.load(sampled_patch_ptr + patch_row + start, mask, 0.0)) - old_patch
        )
        old_stds += weight * tl.load(old_std_ptr + row + start, mask, 0.0)
        sampled_vars += weight * (share * replace_nonfinite(tl.load(new_std_ptr + row + start, mask, 0.0)))
    mean_delta, old_std = tl.sum(mean_deltas), tl.sum(old_stds)
    old_factor, delta_factor = (1 - share) * old_std, share * mean_delta * (1 - patch_share)
    measured_var = tl.sum(sampled_vars) + old_factor * old_std + delta_factor * mean_delta

    mean_offset_ptr = statistics_ptr + MEAN_OFFSET * channel_count + channel
    std_offset_ptr = statistics_ptr + STD_OFFSET * channel_count + channel
    mean_offset, std = tl.load(mean_offset_ptr), tl.load(std_offset_ptr) + old_std
    scale = std / tl.maximum(measured_var, MIN_SAMPLED_VARIANCE * std * std + 1e-30)
    tl.debug_barrier()  # every warp has read the offsets and the covariance before one overwrites them
    tl.store(mean_offset_ptr, mean_offset - patch_share * mean_delta)
    tl.store(std_offset_ptr, std - measured_var * scale)
    for start in range(0, fan_in, WIDTH):
        mask = start + columns < fan_in
        old_patch = tl.load(old_mean_ptr + patch_row + start, mask)
        patch_delta = replace_nonfinite(tl.load(sampled_patch_ptr + patch_row + start, mask)) - old_patch
        covariance = share * replace_nonfinite(tl.load(new_std_ptr + row + start, mask))
        covariance += old_factor * tl.load(old_std_ptr + row + start, mask) + delta_factor * patch_delta
        tl.store(new_std_ptr + row + start, covariance * scale, mask)
        if channel % group_size == 0:
            tl.store(new_mean_ptr + patch_row + start, old_patch + patch_share * patch_delta, mask)
