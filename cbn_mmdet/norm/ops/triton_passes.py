"""The Triton kernels of the forward and the backward pass. ``torch_backend`` has the same arithmetic.

``statistics_ptr`` and ``record_ptr`` point to the rows of ``interface.Statistics``. No program reads what another
writes in the same launch. ``bias_count`` and ``running_count`` are those vectors' lengths, or 0 if they are absent.
"""

import triton
import triton.language as tl

from . import interface
from .triton_tiles import (
    APPLY,
    REDUCE,
    count_tiles,
    exchange_partial_sum,
    get_channels,
    locate_tile,
    locate_weights,
    sum_tile,
)

COUNT, MEAN_OFFSET, STD_OFFSET, RECORD_SHARE, SHARE, MEAN, VAR, MEAN_DELTA, OLD_STD, BATCH_MEAN, BATCH_VAR = map(
    tl.constexpr, range(len(interface.Statistics._fields))
)
MIN_EPS, INFINITY = tl.constexpr(interface.MIN_EPS), tl.constexpr(float('inf'))

# One compilation serves all image sizes and options.
_UNSPECIALIZED = ['row_count', 'image_rows', 'count', 'group_size', 'bias_count', 'running_count']


@triton.jit
def combine_moments(old_mean, old_var, new_mean, new_var, share):
    delta = new_mean - old_mean
    mean = tl.where(share < 0.5, old_mean + share * delta, new_mean - (1 - share) * delta)
    return mean, (1 - share) * (old_var + share * delta * delta) + share * new_var, -share * delta


@triton.jit
def store_output(
    y_ptr, output_ptr, gamma_ptr, beta_ptr, mean, var, eps, channel, row_count, image_rows, channel_count,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    gain = tl.load(gamma_ptr + channel).to(tl.float32) / tl.sqrt_rn(var + eps)
    beta = tl.load(beta_ptr + channel).to(tl.float32)
    tile_count = count_tiles(row_count, ROWS)
    for index in range(tile_count):  # in reverse, since the tiles that were summed last are still cached
        offsets, mask = locate_tile(
            tile_count - 1 - index, row_count, image_rows, channel_count, ROWS, COLUMNS, CHANNELS
        )
        y = tl.load(y_ptr + offsets, mask).to(tl.float32)
        tl.store(output_ptr + offsets, (y - mean[None, :]) * gain[None, :] + beta[None, :], mask)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def forward_kernel(
    y_ptr, output_ptr, gamma_ptr, beta_ptr, weight_ptr, bias_ptr, mean_jacobian_ptr, std_jacobian_ptr,
    record_ptr, statistics_ptr, running_mean_ptr, running_var_ptr, batch_count_ptr, partials_ptr,
    channel_count, fan_in, row_count, image_rows, count, group_size, bias_count, running_count,
    decay, inverse_max_ratio, momentum, eps,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, STAGE: tl.constexpr,
):  # fmt: skip
    channel, is_channel = get_channels(channel_count, CHANNELS)
    # Sums about the channel's first value keep their precision under a large mean.
    shift = tl.load(y_ptr + channel.to(tl.int64) * (image_rows * COLUMNS if CHANNELS == 1 else 1)).to(tl.float32)
    record = record_ptr + channel
    old_count = tl.load(record + COUNT * channel_count)
    mean_offset, std_offset = (
        tl.load(record + MEAN_OFFSET * channel_count),
        tl.load(record + STD_OFFSET * channel_count),
    )
    bias = tl.load(bias_ptr + channel, channel < bias_count, 0.0).to(tl.float32)

    mean_dots, std_dots = tl.zeros([CHANNELS, WIDTH], tl.float32), tl.zeros([CHANNELS, WIDTH], tl.float32)
    sums, squares = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    if STAGE != APPLY:
        for start in range(tl.program_id(1) * WIDTH, fan_in, tl.num_programs(1) * WIDTH):
            weight_offsets, patch_offsets, is_weight = locate_weights(start, channel, fan_in, group_size, WIDTH)
            weight = tl.load(weight_ptr + weight_offsets, is_weight, 0.0).to(tl.float32)
            mean_dots += weight * tl.load(mean_jacobian_ptr + patch_offsets, is_weight, 0.0)
            std_dots += weight * tl.load(std_jacobian_ptr + weight_offsets, is_weight, 0.0)
    mean_dot = exchange_partial_sum(tl.sum(mean_dots, 1), 0, partials_ptr, channel_count, CHANNELS, STAGE)
    std_dot = exchange_partial_sum(tl.sum(std_dots, 1), 1, partials_ptr, channel_count, CHANNELS, STAGE)
    if STAGE != APPLY:
        for index in range(count_tiles(row_count, ROWS)):
            offsets, mask = locate_tile(index, row_count, image_rows, channel_count, ROWS, COLUMNS, CHANNELS)
            y = tl.where(mask, tl.load(y_ptr + offsets, mask).to(tl.float32) - shift[None, :], 0.0)
            sums += y
            squares += y * y
    total = exchange_partial_sum(sum_tile(sums, CHANNELS), 2, partials_ptr, channel_count, CHANNELS, STAGE)
    square_total = exchange_partial_sum(sum_tile(squares, CHANNELS), 3, partials_ptr, channel_count, CHANNELS, STAGE)

    if STAGE != REDUCE:
        shifted_mean = total / count
        batch_mean, batch_var = shifted_mean + shift, square_total / count - shifted_mean * shifted_mean
        batch_var = tl.where(batch_var < 0, 0.0, batch_var)  # unlike tl.maximum, this keeps NaN
        old_mean, old_std = mean_offset + mean_dot + bias, std_offset + std_dot
        old_var, delta = old_std * old_std, batch_mean - old_mean
        new_count = decay * old_count + count
        share = tl.where(old_count * decay > 0, count / new_count, 1.0)  # exactly 1, which fast division is not
        mean, var, mean_delta = combine_moments(old_mean, old_var, batch_mean, batch_var, share)
        store_output(
            y_ptr, output_ptr, gamma_ptr, beta_ptr, mean, var, eps, channel, row_count, image_rows, channel_count,
            ROWS, COLUMNS, CHANNELS,
        )  # fmt: skip

        if tl.program_id(1) == 0:
            ratio = (batch_var + delta * delta) / (old_var + tl.maximum(eps, MIN_EPS))
            is_finite, excess = ratio < INFINITY, ratio * tl.where(old_count > 0, inverse_max_ratio, 0.0)
            record_share = tl.where(excess <= 1, share, share / excess)
            record_mean, record_var, record_delta = combine_moments(
                old_mean, old_var, batch_mean, batch_var, record_share
            )
            new_std_offset = tl.sqrt_rn(record_var) - old_std + std_offset
            rows = (
                tl.where(is_finite, new_count, old_count),
                tl.where(is_finite, mean_offset - record_delta, mean_offset),
                tl.where(is_finite, new_std_offset, std_offset),
                record_share, share, mean, var, mean_delta, old_std, batch_mean, batch_var,
            )  # fmt: skip
            for row in tl.static_range(len(rows)):
                tl.store(statistics_ptr + row * channel_count + channel, rows[row], is_channel)

            is_valid = is_channel & is_finite & (new_count > 1) & (channel < running_count)
            update_average(running_mean_ptr + channel, record_mean, momentum, is_valid)
            update_average(running_var_ptr + channel, record_var + record_var / (new_count - 1), momentum, is_valid)
            batch_count, is_first = batch_count_ptr + channel, is_valid & (channel == 0)
            tl.store(batch_count, tl.load(batch_count, is_first) + 1, is_first)


@triton.jit
def update_average(pointers, value, momentum, mask):
    tl.store(pointers, (1 - momentum) * tl.load(pointers, mask).to(tl.float32) + momentum * value, mask)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def normalize_kernel(
    y_ptr, output_ptr, gamma_ptr, beta_ptr, statistics_ptr, channel_count, row_count, image_rows, eps,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    channel, _ = get_channels(channel_count, CHANNELS)
    statistics = statistics_ptr + channel
    mean, var = tl.load(statistics + MEAN * channel_count), tl.load(statistics + VAR * channel_count)
    store_output(
        y_ptr, output_ptr, gamma_ptr, beta_ptr, mean, var, eps, channel, row_count, image_rows, channel_count,
        ROWS, COLUMNS, CHANNELS,
    )  # fmt: skip


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def backward_kernel(
    grad_ptr, y_ptr, gamma_ptr, statistics_ptr, mean_jacobian_ptr, std_jacobian_ptr,
    grad_y_ptr, grad_gamma_ptr, grad_beta_ptr, grad_weight_ptr, grad_bias_ptr, partials_ptr,
    channel_count, fan_in, row_count, image_rows, count, group_size, bias_count, eps,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, STAGE: tl.constexpr,
):  # fmt: skip
    channel, is_channel = get_channels(channel_count, CHANNELS)
    statistics = statistics_ptr + channel
    mean, share = tl.load(statistics + MEAN * channel_count), tl.load(statistics + SHARE * channel_count)
    invstd = 1 / tl.sqrt_rn(tl.load(statistics + VAR * channel_count) + eps)
    gamma = tl.load(gamma_ptr + channel).to(tl.float32)
    tile_count = count_tiles(row_count, ROWS)

    sums, products = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    if STAGE != APPLY:
        for index in range(tile_count):
            offsets, mask = locate_tile(index, row_count, image_rows, channel_count, ROWS, COLUMNS, CHANNELS)
            grad = tl.load(grad_ptr + offsets, mask, 0.0).to(tl.float32)
            sums += grad
            products += grad * (tl.load(y_ptr + offsets, mask, 0.0).to(tl.float32) - mean[None, :])
    grad_beta = exchange_partial_sum(sum_tile(sums, CHANNELS), 0, partials_ptr, channel_count, CHANNELS, STAGE)
    grad_gamma = invstd * exchange_partial_sum(
        sum_tile(products, CHANNELS), 1, partials_ptr, channel_count, CHANNELS, STAGE
    )

    if STAGE != REDUCE:
        gain, slope = gamma * invstd, grad_gamma * invstd
        factor = gain * share / count
        shift, batch_slope = (factor * grad_beta)[None, :], (factor * slope)[None, :]
        for index in range(tile_count):
            offsets, mask = locate_tile(
                tile_count - 1 - index, row_count, image_rows, channel_count, ROWS, COLUMNS, CHANNELS
            )
            grad, y = tl.load(grad_ptr + offsets, mask).to(tl.float32), tl.load(y_ptr + offsets, mask).to(tl.float32)
            tl.store(grad_y_ptr + offsets, grad * gain[None, :] - shift - (y - mean[None, :]) * batch_slope, mask)

        factor = gain * (share - 1)
        grad_mean = factor * (grad_beta + slope * tl.load(statistics + MEAN_DELTA * channel_count))
        grad_std = factor * slope * tl.load(statistics + OLD_STD * channel_count)
        for start in range(tl.program_id(1) * WIDTH, fan_in, tl.num_programs(1) * WIDTH):
            weight_offsets, patch_offsets, is_weight = locate_weights(start, channel, fan_in, group_size, WIDTH)
            grad_weight = grad_mean[:, None] * tl.load(mean_jacobian_ptr + patch_offsets, is_weight)
            grad_weight += grad_std[:, None] * tl.load(std_jacobian_ptr + weight_offsets, is_weight)
            tl.store(grad_weight_ptr + weight_offsets, grad_weight, is_weight & is_channel[:, None])

        if tl.program_id(1) == 0:
            tl.store(grad_gamma_ptr + channel, grad_gamma, is_channel)
            tl.store(grad_beta_ptr + channel, grad_beta, is_channel)
            tl.store(grad_bias_ptr + channel, grad_mean, is_channel & (channel < bias_count))
