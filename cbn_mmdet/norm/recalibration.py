"""The running statistics under ``update_bn`` (``momentum=None``) and PreciseBN (``momentum=1``, no gradients).

Both expect each batch to count once, so they get the batches' own moments and not those of overlapping windows.
"""

import torch
from torch import Tensor

from .ops.interface import RunningStats, Statistics
from .ops.moments import combine_moments
from .ops.torch_backend import update_running_stats


def average_batch_moments(running: RunningStats, statistics: Tensor, count: int) -> None:
    """BatchNorm's cumulative average, which ignores the variance between batches of ``count`` values."""
    rows = Statistics(*statistics.unbind())
    running = running._replace(momentum=(running.batch_count + 1).to(running.mean.dtype).reciprocal())
    is_valid = (rows.record_share > 0) & (count > 1)
    update_running_stats(running, rows.batch_mean, rows.batch_var, rows.value_count, is_valid)


def accumulate_batch_moments(
    running: RunningStats, statistics: Tensor, count: int, totals: Tensor | None, is_cumulative: bool
) -> Tensor:
    """Set ``running`` to the moments of all values in ``totals`` and in one batch.

    Args:
        running: Updated in place.
        statistics: The batch's :class:`Statistics`.
        count: The number of values in each of its channels.
        totals: The count, mean and variance of earlier batches, 3 x C. With None, a cumulative average continues
            from ``running``, and PreciseBN starts from nothing.
        is_cumulative: False for PreciseBN, which undoes Bessel's correction by the size of the last batch.

    Returns:
        The new ``totals``.
    """
    rows = Statistics(*statistics.unbind())
    if totals is None:
        old_count = (running.batch_count * (count * is_cumulative)).expand_as(running.mean)
        totals = torch.stack([each.to(statistics.dtype) for each in (old_count, running.mean, running.var)])
    total, is_finite = totals[0] + count, rows.batch_var.isfinite()
    mean, var, _ = combine_moments(totals[1], totals[2], rows.batch_mean, rows.batch_var, count / total)
    sample_count = total if is_cumulative else torch.full_like(total, count)
    update_running_stats(running._replace(momentum=1.0), mean, var, sample_count.clamp(min=2), is_finite)
    return torch.stack([total, mean, var]).where(is_finite, totals)
