"""A baseline that works the way the authors' released code is built, written for this benchmark."""

from collections import deque

import torch
from torch import Tensor, nn

from cbn_mmdet.norm.conv_hooks import pop_tag


class AuthorsCBN(nn.BatchNorm2d):
    """The paper's method by a channel-major copy, two ``autograd.grad`` calls and unfused arithmetic.

    Each old iteration keeps three weight-sized tensors. Its convolution must have the hooks, and have no bias.
    """

    def __init__(self, num_features: int, eps: float = 1e-5, window: int = 4) -> None:
        super().__init__(num_features, eps)
        self.records: deque[tuple[Tensor, ...]] = deque(maxlen=window - 1)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for record in self.records for tensor in record)

    def forward(self, y: Tensor) -> Tensor:
        if not self.training:
            return super().forward(y)
        tag = pop_tag(y)
        assert tag and tag.call and self.running_mean is not None and self.running_var is not None
        conv = tag.call
        weight = conv.weight.detach()
        flat = y.transpose(0, 1).contiguous().flatten(1).to(weight.dtype)
        mean, square = flat.mean(1), flat.square().mean(1)
        jacobians = [
            torch.autograd.grad(moment, conv.weight, torch.ones_like(moment), retain_graph=True)[0]
            for moment in (mean, square)
        ]
        means, squares = [mean], [square]
        for old_mean, old_square, mean_jacobian, square_jacobian, old_weight in self.records:
            means.append(old_mean + (mean_jacobian * (weight - old_weight)).sum((1, 2, 3)))
            squares.append(old_square + (square_jacobian * (weight - old_weight)).sum((1, 2, 3)))
        self.records.append((mean.detach(), square.detach(), *jacobians, weight.clone()))

        all_means = torch.stack(means)
        pooled_mean = all_means.mean(0)
        pooled_var = torch.maximum(torch.stack(squares), all_means.square()).mean(0) - pooled_mean.square()
        self.running_mean.lerp_(pooled_mean.detach(), 0.1)
        self.running_var.lerp_(pooled_var.detach(), 0.1)
        flat = (flat - pooled_mean[:, None]) / (pooled_var[:, None] + self.eps).sqrt()
        flat = self.weight[:, None] * flat + self.bias[:, None]
        return flat.view(y.transpose(0, 1).shape).transpose(0, 1)
