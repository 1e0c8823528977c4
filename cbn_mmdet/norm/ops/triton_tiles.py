"""How the Triton kernels address an activation and a weight.

Axis 0 of the grid selects ``CHANNELS`` channels, and axis 1 splits their values between programs. A tile has
``ROWS`` x ``COLUMNS`` values. In NCHW, ``CHANNELS`` is 1 and a row holds adjacent pixels. In ``channels_last``, a row
holds one pixel of ``CHANNELS == COLUMNS`` adjacent channels.

Unsplit channels need one launch, of stage ``FUSED``. Otherwise ``REDUCE`` stores partial sums and ``APPLY`` adds them.
"""

import triton
import triton.language as tl

FUSED, REDUCE, APPLY = map(tl.constexpr, range(3))
MAX_SPLITS = tl.constexpr(64)


@triton.jit
def get_channels(channel_count, CHANNELS: tl.constexpr):
    """Return the program's channels. Indices past the end repeat the last channel, so loads need no mask."""
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    return tl.minimum(channel, channel_count - 1), channel < channel_count


@triton.jit
def count_tiles(row_count, ROWS: tl.constexpr):
    return tl.cdiv(tl.cdiv(row_count, ROWS) - tl.program_id(1), tl.num_programs(1))


@triton.jit
def locate_tile(
    index, row_count, image_rows, channel_count, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr
):
    """Return the offsets and the mask of the program's tile ``index``."""
    row = (index * tl.num_programs(1) + tl.program_id(1)) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    if CHANNELS == 1:
        skipped_planes = (row // image_rows).to(tl.int64) * (channel_count - 1) + tl.program_id(0)
        return (skipped_planes * image_rows + row) * COLUMNS + column, (row < row_count) & (column < COLUMNS)
    else:
        channel = tl.program_id(0) * CHANNELS + column
        return row.to(tl.int64) * channel_count + channel, (row < row_count) & (channel < channel_count)


@triton.jit
def sum_tile(tile, CHANNELS: tl.constexpr):
    """Return the sum of each channel."""
    if CHANNELS == 1:
        return tl.sum(tl.sum(tile, 1), 0, keep_dims=True)
    else:
        return tl.sum(tile, 0)


@triton.jit
def locate_weights(start, channel, fan_in, group_size, WIDTH: tl.constexpr):
    """Return the offsets of ``WIDTH`` weights of each channel, those in the groups' mean patches, and the mask."""
    index = start + tl.arange(0, WIDTH)[None, :]
    row = channel.to(tl.int64)[:, None]
    return row * fan_in + index, (channel // group_size)[:, None] * fan_in + index, index < fan_in


@triton.jit
def exchange_partial_sum(value, row, partials_ptr, channel_count, CHANNELS: tl.constexpr, STAGE: tl.constexpr):
    """Store ``value`` in stage ``REDUCE``, and return the sum over all splits in stage ``APPLY``."""
    channel, is_channel = get_channels(channel_count, CHANNELS)
    split_count = tl.num_programs(1)
    pointers = partials_ptr + row * split_count * channel_count + channel
    if STAGE == REDUCE:
        tl.store(pointers + tl.program_id(1) * channel_count, value, is_channel)
    if STAGE == APPLY:
        split = tl.arange(0, MAX_SPLITS)[:, None]
        value = tl.sum(tl.load(pointers[None, :] + split * channel_count, split < split_count, 0.0), 0)
    return value
