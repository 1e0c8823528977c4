"""The bound on a batch's weight in the record, and recovery from sudden changes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cbn_mmdet import Clock, attach_clock
from cbn_mmdet.norm.windows import MAX_VARIANCE_RATIO

from .helpers import assert_same, build_block, compute_relative_error, create_batches, run_step


def test_each_channel_is_batchnorm_with_bounded_weights():
    """The reference keeps every value with its weight."""
    model, xs = build_block(nn.Conv2d(3, 3, 3, groups=3), window=20, affine=False), create_batches(10)
    for index, channel, factor in [(0, 0, 0), (1, 0, 0), (2, 1, 100), (5, 2, 1e4), (6, 2, 30), (7, 1, 0.01)]:
        xs[index][:, channel] *= factor
    values, weights = (xs[0].new_empty(3, 0) for _ in range(2))

    def compute_moments(values, weights):
        mean = (values * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
        return mean, ((values - mean).square() * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)

    for x in xs:
        y = model[0](x).detach().transpose(0, 1).flatten(1)
        bound = torch.ones_like(y)
        if values.numel():
            mean, var = compute_moments(values, weights)
            bound *= (MAX_VARIANCE_RATIO * (var + 1e-5) / (y - mean).square().mean(1, keepdim=True)).clamp(max=1)
        values = torch.cat([values, y], 1)
        mean, var = compute_moments(values, torch.cat([weights, torch.ones_like(y)], 1))
        assert_same(run_step(model, x)['output'].transpose(0, 1).flatten(1), (y - mean) / (var + 1e-5).sqrt())
        share = bound[:, :1] * y.shape[1] / values.shape[1]
        weights = torch.cat([weights * (1 - share) * values.shape[1] / max(weights.shape[1], 1), bound], 1)
    assert weights.min() < 1e-4


@pytest.mark.parametrize('groups', [1, 8])
@pytest.mark.parametrize('channels', [slice(1), slice(None)], ids=['one channel', 'all channels'])
@pytest.mark.parametrize('factor', [100, 1e4])
@pytest.mark.parametrize('indices', [[6], range(70, 78)], ids=['first window', 'each refresh phase'])
def test_one_outlier_barely_changes_later_steps(groups, channels, factor, indices):
    """The weights move, so an outlier in the Jacobians would show too."""
    model = build_block(nn.Conv2d(8, 8, 3, groups=groups), torch.float32, window=None, affine=False)
    xs = [torch.randn(1, 8, 12, 12).relu() for _ in range(indices[-1] + 5)]
    for index, x in enumerate(xs[: indices[-1] + 1]):
        if index in indices:
            expected_model, actual_model, outlier = copy.deepcopy(model), copy.deepcopy(model), x.clone()
            outlier[:, channels] *= factor
            run_step(expected_model, x), run_step(actual_model, outlier)
            for later in xs[index + 1 : index + 5]:
                expected_model[0].weight.data += 0.01 * model[0].weight.std() * torch.randn_like(model[0].weight)
                actual_model[0].weight.data.copy_(expected_model[0].weight)
                actual, expected = run_step(actual_model, later)['output'], run_step(expected_model, later)['output']
                ratios = actual.std((0, 2, 3)) / expected.std((0, 2, 3))
                assert ratios.min() > (0.6 if index < 10 else 0.8) and compute_relative_error(actual, expected) < 0.4
            assert (actual_model[1].running_var < 2 * expected_model[1].running_var).all()
        run_step(model, x)


def test_outlier_in_the_third_batch_does_not_halve_later_outputs():
    model = build_block(nn.Conv2d(8, 8, 3), torch.float32, window=None, affine=False)
    stds = [run_step(model, scale * torch.randn(1, 8, 12, 12))['output'].std() for scale in (1, 1, 100, 1, 1, 1)]
    assert min(stds) > 0.5


def test_small_level_with_a_huge_variance_does_not_scale_the_others_down():
    model = build_block(dtype=torch.float32, window=None, affine=False)
    for _ in range(80):
        fine, coarse = model(torch.randn(2, 3, 32, 32)), model(100 * torch.randn(2, 3, 2, 2))
        (fine.sum() + coarse.sum()).backward()
    assert 0.9 < fine.std() < 1.1  # pooled by count, it would be 0.2


def measure_std_ratio(model, x):
    """Return the output's standard deviation over BatchNorm's."""
    with torch.no_grad():
        expected = F.batch_norm(F.conv2d(x, model[0].weight), None, None, training=True)
    return (run_step(model, x)['output'].std() / expected.std()).item()


@torch.no_grad()
def reinitialize_weights(model, factor):
    nn.init.kaiming_normal_(model[0].weight).mul_(factor)


def skip_while_weights_move(model, x):
    model[1].state.clock.iteration += 1000
    reinitialize_weights(model, 0.05)


DISTURBANCES = {
    'a batch 10^4 times too large': lambda model, x: run_step(model, 1e4 * x),
    'new weights': lambda model, x: reinitialize_weights(model, 1),
    'new, far smaller weights': lambda model, x: reinitialize_weights(model, 1e-2),
    'new, far larger weights': lambda model, x: reinitialize_weights(model, 1e3),
    'skipped': skip_while_weights_move,
}


@pytest.mark.parametrize('disturbance', DISTURBANCES)
@pytest.mark.parametrize('step_count', [2, 21, 23, 26])
def test_standard_deviation_recovers_within_a_window(disturbance, step_count):
    model = build_block(nn.Conv2d(8, 8, 3), torch.float32, window=16, affine=False)
    attach_clock(model, Clock())
    xs = [torch.randn(2, 8, 12, 12).relu() for _ in range(step_count + 24)]
    for x in xs[:step_count]:
        run_step(model, x)
    DISTURBANCES[disturbance](model, x)
    ratios = [measure_std_ratio(model, x) for x in xs[step_count:]]
    assert all(0.5 < ratio < 2 for ratio in ratios[15:]), ratios


@pytest.mark.parametrize(
    ('first_scale', 'first_count', 'scale', 'recovery_steps'), [(1, 40, 100, 20), (0, 1, 1, 10), (100, 40, 1, 129)]
)
def test_lasting_change_of_scale_is_followed(first_scale, first_count, scale, recovery_steps):
    model = build_block(nn.Conv2d(8, 8, 3, bias=False), torch.float32, window=16, affine=False)
    for _ in range(first_count):
        run_step(model, first_scale * torch.randn(2, 8, 12, 12))
    ratios = [measure_std_ratio(model, scale * torch.randn(2, 8, 12, 12)) for _ in range(recovery_steps + 10)]
    assert all(0.5 < ratio < 2 for ratio in ratios[recovery_steps:]), ratios
