"""The back end made of torch's operators, for any device and dtype. :class:`.interface.Backend` documents it."""

import math
from functools import cache

import torch
from torch import Tensor

from .interface import (
    MIN_EPS,
    MIN_SAMPLED_VARIANCE,
    ConvCall,
    Gradients,
    Jacobians,
    RunningStats,
    Statistics,
    get_memory_format,
)
from .moments import combine_moments, measure_moments, sum_channels
from .patches import PatchMoments, measure_sampled_patches

NAME = 'torch'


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
    statistics, mean, var = update_statistics(y, conv, record, jacobians, running, decay, max_ratio, eps)
    return _normalize(y, gamma, beta, mean, var, eps), statistics


def update_statistics(
    y: Tensor,
    conv: ConvCall | None,
    record: Tensor,
    jacobians: Jacobians | None,
    running: RunningStats | None,
    decay: float,
    max_ratio: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """``compute_forward`` without the output. Returns the statistics, and their rows ``mean`` and ``var``."""
    count = y.numel() // y.shape[1]
    batch_mean, batch_var = measure_moments(y)
    old_record = record[:3]
    old_count, mean_offset, std_offset = old_record.unbind()
    old_mean, old_std = extrapolate_moments(mean_offset, std_offset, jacobians, conv)
    old_var, delta = old_std * old_std, batch_mean - old_mean
    zero, one, infinity = _get_constants(y.device, old_var.dtype)
    ratio = batch_var.addcmul(delta, delta).div_(old_var.add(one, alpha=max(eps, MIN_EPS)))
    is_finite = ratio < infinity

    # Row 0 is for the new record and row 1 for the output. An empty record bounds nothing.
    share = one.add(old_count, alpha=decay / count).reciprocal_()
    excess = zero.addcmul(old_count.sign(), ratio, value=1 / max_ratio).clamp_(min=1)
    shares = torch.stack([share / excess, share])
    total = zero.add(old_count, alpha=decay).add_(one, alpha=count)
    means, variances, mean_deltas = combine_moments(old_mean, old_var, batch_mean, batch_var, shares)
    (record_mean, mean), (record_var, var) = means.unbind(), variances.unbind()
    record_delta, mean_delta = mean_deltas.unbind()

    new_record = torch.stack([total, mean_offset - record_delta, record_var.sqrt().sub_(old_std).add_(std_offset)])
    rows = torch.stack([mean, var, mean_delta, old_std, batch_mean, batch_var])
    if running:
        is_valid = is_finite if count > 1 else is_finite & (total > 1)  # one value has no unbiased variance
        update_running_stats(running, record_mean, record_var, total, is_valid)
    return torch.cat([new_record.where(is_finite, old_record), shares, rows]), mean, var


def extrapolate_moments(
    mean_offset: Tensor, std_offset: Tensor, jacobians: Jacobians | None, conv: ConvCall | None
) -> tuple[Tensor, Tensor]:
    """Return a record's mean and standard deviation at the weight and bias of ``conv``, C each."""
    mean, std = mean_offset, std_offset
    if conv and jacobians:
        weight = _cast(conv.weight, mean.dtype)
        mean, std = _add_row_dots(mean, jacobians.mean, weight), _add_row_dots(std, jacobians.std, weight)
    return (mean + conv.bias if conv and conv.bias is not None else mean), std


def update_running_stats(running: RunningStats, mean: Tensor, var: Tensor, count: Tensor, is_valid: Tensor) -> None:
    """Move ``running`` towards the moments of ``count`` values, in the channels where ``is_valid``."""
    running.batch_count.add_(is_valid[0])
    unbiased_var = var.addcdiv(var, count - _get_constants(var.device, var.dtype)[1])
    # As in BatchNorm, the version counter stays: an evaluation call may have saved these buffers.
    for buffer, value in ((running.mean.data, mean), (running.var.data, unbiased_var)):
        buffer.lerp_(_cast(value, buffer.dtype).where(is_valid, buffer), running.momentum)


def normalize_batch(y: Tensor, gamma: Tensor, beta: Tensor, statistics: Tensor, eps: float) -> Tensor:
    rows = Statistics(*statistics.unbind())
    return _normalize(y, gamma, beta, rows.mean, rows.var, eps)


def _normalize(y: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, var: Tensor, eps: float) -> Tensor:
    return torch.native_batch_norm(y, _cast(gamma, mean.dtype), _cast(beta, mean.dtype), mean, var, False, 0.0, eps)[0]


def compute_backward(
    grad: Tensor,
    y: Tensor,
    gamma: Tensor,
    statistics: Tensor,
    jacobians: Jacobians | None,
    eps: float,
) -> Gradients:
    share, mean, var, mean_delta, old_std = statistics[4:9].unbind()
    if y.dtype == torch.float16:  # the partial sums of BatchNorm's kernel would overflow
        y, grad = y.float(), grad.float()
    zero, one, _ = _get_constants(y.device, var.dtype)
    invstd = var.add(one, alpha=eps).rsqrt_()
    grad_gamma, grad_beta = sum_channels(grad, y, mean, invstd)

    # Through the mean and the variance, a value that is normalized to z gets the gradient slope * z + shift.
    gain = gamma * invstd
    factor = zero.addcmul(gain, share, value=-y.shape[1] / y.numel())
    grad_y = torch.native_batch_norm(y, factor * grad_gamma, factor * grad_beta, mean, var, False, 0.0, eps)[0]
    grad_y.addcmul_(grad, _cast(gain, grad.dtype).view(-1, 1, 1))
    if jacobians is None:
        return Gradients(grad_y, grad_gamma, grad_beta, None, None)

    # So do the record's values. Their sum reaches the weight and the bias through the Jacobians.
    factor, slope = (share - one).mul_(gain), grad_gamma * invstd
    grad_mean, grad_std = grad_beta.addcmul(slope, mean_delta).mul_(factor), slope.mul_(old_std).mul_(factor)
    grad_weight = _add_outer(jacobians.std * grad_std.view(-1, 1, 1, 1), grad_mean, jacobians.mean)
    return Gradients(grad_y, grad_gamma, grad_beta, grad_weight, grad_mean)


def refresh_jacobians(
    conv: ConvCall, y: Tensor, statistics: Tensor, jacobians: Jacobians, period: float, phase: int
) -> Jacobians:
    measured = measure_sampled_patches(conv, y, statistics.dtype, phase)
    return merge_jacobians(conv, measured, statistics, jacobians, period)


def merge_jacobians(
    conv: ConvCall, measured: PatchMoments, statistics: Tensor, jacobians: Jacobians, period: float
) -> Jacobians:
    """Like ``refresh_jacobians``, from patch moments that the caller has measured. It overwrites ``measured``."""
    mean_offset, std_offset, share = statistics[1:4].unbind()
    weight, memory_format = conv.weight.to(share.dtype), get_memory_format(conv.weight)
    patch, covariance = (each.contiguous(memory_format=memory_format).nan_to_num_(0, 0, 0) for each in measured)
    zero, one, _ = _get_constants(share.device, share.dtype)
    share = share.nan_to_num(0)
    share = zero.addcdiv(share, one.add(share, alpha=period - 1), value=period)
    # The channels of a group have one mean patch, so it takes the mean of their shares.
    patch_delta = patch.sub_(jacobians.mean)
    patch_share = share.view(len(patch), -1, 1, 1).mean(1, keepdim=True)
    mean_patch = jacobians.mean.addcmul(patch_delta, patch_share)

    # The covariance of a mixture: that of each part, and that of their means.
    zeros = torch.zeros_like(share)
    mean_delta, old_std = _add_row_dots(zeros, patch_delta, weight), _add_row_dots(zeros, jacobians.std, weight)
    old_factor, delta_factor = (one - share) * old_std, share * mean_delta
    patch_delta *= one - patch_share
    measured_var = _add_row_dots(zeros, covariance, weight).mul_(share).addcmul_(old_factor, old_std)
    mean_shift = (mean_delta.view(len(patch), -1) * patch_share.view(-1, 1)).view(-1)
    measured_var.addcmul_(delta_factor, mean_delta - mean_shift)

    std = old_std.add_(std_offset)
    scale = std / measured_var.maximum(zero.addcmul(std, std, value=MIN_SAMPLED_VARIANCE).clamp_(min=1e-30))
    mean_offset -= mean_shift
    torch.addcmul(std, measured_var, scale, value=-1, out=std_offset)
    covariance.mul_((share * scale).view(-1, 1, 1, 1)).addcmul_(jacobians.std, (old_factor * scale).view(-1, 1, 1, 1))
    return Jacobians(mean_patch, _add_outer(covariance, delta_factor * scale, patch_delta))


def _add_row_dots(offset: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """Return ``offset`` plus the dot product of each channel's weight with its row, or with its group's."""
    if not weight.is_contiguous():  # channels_last flattens without a copy in this order
        rows, weight = rows.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1)
    groups = rows.shape[0]
    if groups == 1:
        return offset.addmv(weight.flatten(1), rows.flatten())
    weight = weight.reshape(groups, offset.shape[0] // groups, -1)
    return offset.view(groups, 1, -1).baddbmm(rows.reshape(groups, 1, -1), weight.mT).view(-1)


def _add_outer(target: Tensor, factors: Tensor, patches: Tensor) -> Tensor:
    """Add to each channel of the weight-shaped ``target`` its factor times its group's patch, in place."""
    groups = patches.shape[0]
    if groups in (1, target.shape[0]):
        return target.addcmul_(factors.view(-1, 1, 1, 1), patches)
    target.unflatten(0, (groups, -1)).addcmul_(factors.view(groups, -1, 1, 1, 1), patches.unsqueeze(1))
    return target


@cache
def _get_constants(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Return 0, 1 and infinity. On a CPU, an operator takes twice as long if an operand is a Python number."""
    return tuple(torch.full((), value, device=device, dtype=dtype) for value in (0, 1, math.inf))


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
