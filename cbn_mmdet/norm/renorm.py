"""Batch Renormalization, a baseline for comparisons."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .internals import is_recomputation
from .ops.moments import measure_moments

_MAX_SCALE, _MAX_SHIFT = 3, 5  # the final limits in the method's paper


class BatchRenorm2d(nn.BatchNorm2d, _BatchNorm):
    r"""Batch Renormalization (Ioffe, 2017): BatchNorm whose training output is moved to the running statistics.

    .. math:: \hat x = \frac{x - \mu_B}{\sigma_B} r + d, \quad r = \sigma_B / \sigma, \quad d = (\mu_B - \mu) / \sigma

    :math:`r` and :math:`d` are clipped and have no gradient. Their limits grow linearly, from BatchNorm's 1 and 0
    to 3 and 5, over the first ``ramp_iters`` batches that the running statistics have seen.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.01,
        device: Any = None,
        dtype: Any = None,
        *,
        ramp_iters: int = 500,
    ) -> None:
        super().__init__(num_features, eps, momentum, device=device, dtype=dtype)
        self.ramp_iters = ramp_iters

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or input.numel() == 0:
            return super().forward(input)
        if is_recomputation():
            raise RuntimeError(
                'BRN cannot be checkpointed, because its second pass would see other running '
                'statistics than its first. Set with_cp=False.'
            )
        with torch.no_grad():
            mean, var = measure_moments(input)
            self.num_batches_tracked += 1
            progress = ((self.num_batches_tracked - 1).to(mean.dtype) / max(self.ramp_iters, 1)).clamp(max=1)
            max_scale, max_shift = 1 + (_MAX_SCALE - 1) * progress, _MAX_SHIFT * progress
            std = (self.running_var + self.eps).sqrt()
            scale = ((var + self.eps).sqrt() / std).clamp(1 / max_scale, max_scale)
            shift = ((mean - self.running_mean) / std).clamp(-max_shift, max_shift)
        return F.batch_norm(
            input,
            self.running_mean,
            self.running_var,
            self.weight * scale,
            self.bias + self.weight * shift,
            True,
            self.momentum or 0.0,
            self.eps,
        )
