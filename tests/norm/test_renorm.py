import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from cbn_mmdet.norm.renorm import BatchRenorm2d

from .helpers import assert_same, create_batches, run_step


class Reference(nn.BatchNorm2d):
    def forward(self, x):
        opened = min(1, int(self.num_batches_tracked) / 4)
        var, mean = torch.var_mean(x, (0, 2, 3), correction=0)
        std, running_std = (var + self.eps).sqrt(), (self.running_var + self.eps).sqrt()
        r = (std / running_std).detach().clamp(1 / (1 + 2 * opened), 1 + 2 * opened)
        d = ((mean - self.running_mean) / running_std).detach().clamp(-5 * opened, 5 * opened)
        super().forward(x.detach())
        return ((x.movedim(1, -1) - mean) / std * r + d).mul(self.weight).add(self.bias).movedim(-1, 1)


def test_matches_the_formula_as_the_limits_grow():
    ours, reference = BatchRenorm2d(3, ramp_iters=4).double(), Reference(3, momentum=0.01).double()
    for x in create_batches(8):
        x = 4 * x * torch.tensor([0.01, 0.3, 2])[:, None, None]  # below, within and above the limits
        assert_same(run_step(ours, x, 1e-2), run_step(reference, x, 1e-2))


def test_within_the_limits_training_gives_the_evaluation_output():
    layer, x = BatchRenorm2d(3, ramp_iters=1), torch.randn(2, 3, 5, 5) + 1
    layer(x)
    torch.testing.assert_close(copy.deepcopy(layer)(x), layer.eval()(x))


def test_checkpointing_raises():
    output = checkpoint(BatchRenorm2d(3), torch.randn(2, 3, 5, 5, requires_grad=True), use_reentrant=True)
    with pytest.raises(RuntimeError, match='with_cp=False'):
        output.sum().backward()
