"""The mean and the biased variance of each channel, on torch's operators."""

import torch
from torch import Tensor

from .interface import get_statistics_dtype

_batch_norm_backward = torch.ops.aten.native_batch_norm_backward.default


def measure_moments(y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance of ``y`` (N x C x H x W), C each, in float32 or float64."""
    dtype, is_large = get_statistics_dtype(y.dtype), y.numel() >= 2**14 and y.shape[2] * y.shape[3] >= 2**7
    if is_large and y.is_cpu and y.dtype == torch.float32 and y.is_contiguous():
        # Here BatchNorm's forward kernel is not vectorized, and takes seven times as long as its backward kernel.
        zeros, scale = y.new_zeros(y.shape[1]), y.new_full((y.shape[1],), y.shape[1] / y.numel())
        square, mean = sum_channels(y, y, zeros, scale)
        mean *= scale
        var = square.addcmul(mean, mean, value=-1)
        if square.sub_(var, alpha=32).max().item() <= 0:  # otherwise the subtraction lost too many bits
            return mean, var
    if y.is_cpu or y.is_cuda:
        # The kernel accumulates in the dtype of the running statistics, so a 16-bit input gets temporary ones.
        scratch = (None, None) if y.dtype == dtype else y.new_empty((2, y.shape[1]), dtype=dtype).unbind()
        return torch.batch_norm_update_stats(y, scratch[0], scratch[1], 0.0)
    var, mean = torch.var_mean(y.to(dtype), (0, 2, 3), correction=0)
    return mean, var


def sum_channels(factor: Tensor, y: Tensor, mean: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's sums of ``factor * (y - mean) * scale`` and of ``factor``, from one pass."""
    return _batch_norm_backward(factor, y, scale, None, None, mean, scale, True, 0.0, [False, True, True])[1:]


def combine_moments(
    old_mean: Tensor, old_var: Tensor, new_mean: Tensor, new_var: Tensor, share: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean and variance of a mixture whose new part has the weight ``share``, and ``old_mean - mean``."""
    mean = old_mean.lerp(new_mean, share)
    mean_delta = old_mean - mean
    return mean, old_var.lerp(new_var, share).addcmul_(mean_delta, mean - new_mean), mean_delta
