"""Degenerate batches, reduced precision and sampling."""

import copy

import pytest
import torch
from torch import nn

from cbn_mmdet import convert_to_bn
from cbn_mmdet.norm.ops.moments import measure_moments

from .helpers import (
    assert_is_weighted_bn,
    assert_same,
    build_block,
    compute_loss,
    compute_relative_error,
    create_batches,
    run_reference_step,
    run_step,
)

pytestmark = pytest.mark.usefixtures('unbounded')


def test_empty_batch_changes_nothing_and_keeps_parameters_in_the_graph(device):
    model = build_block().to(device)
    replica = copy.deepcopy(model)
    for x in create_batches(4, device=device):
        empty = run_step(model, x[:0])
        assert empty['output'].shape == (0, 4, 6, 5)
        assert not empty['1.weight'].any() and not empty['1.bias'].any()
        assert_same(run_step(model, x, 1e-3), run_step(replica, x, 1e-3))


NONFINITE_VALUES = [float('nan'), float('inf'), 1e200]


@pytest.mark.parametrize('value', NONFINITE_VALUES)
@pytest.mark.parametrize('options', [{}, dict(mode='paper'), dict(mode='naive'), dict(momentum=None)])
@pytest.mark.parametrize(('window', 'indices'), [(1, [0, 2]), (12, [0, 1, 4]), (3, [4, 5, 7])])
def test_nonfinite_batch_enters_no_statistic(value, options, window, indices, device):
    """The host does not read the device, so the batch still counts as an iteration of the first window or the ring."""
    model = build_block(window=window, burnin_iters=0, **options).to(device)
    replica, is_ring_full = copy.deepcopy(model), window == 3 and 'mode' in options
    xs = create_batches(11, device=device)
    for index, x in enumerate(xs):
        if index in indices:
            x[0, 0, 2, 2] = value
            before = copy.deepcopy(model.state_dict())
            compute_loss(model(x)).backward()
            assert_same(dict(model.named_buffers()), {name: before[name] for name, _ in model.named_buffers()})
        elif is_ring_full:
            recent = [xs[earlier] for earlier in range(max(0, index - 2), index + 1) if earlier not in indices]
            assert_same(run_step(model, x)['output'], run_reference_step(*model, recent)['output'])
        else:
            assert_same(run_step(model, x, 1e-3), run_step(replica, x, 1e-3))


@pytest.mark.parametrize('value', NONFINITE_VALUES)
@pytest.mark.parametrize('options', [{}, dict(window=1), dict(mode='naive', burnin_iters=0), dict(momentum=None)])
def test_nonfinite_batch_without_a_backward_pass_leaves_no_trace(value, options):
    """As in a loop that skips the step."""
    model = build_block(**{'window': 5, **options})
    replica = copy.deepcopy(model)
    for x in create_batches(5):
        assert_same(run_step(model, x, 1e-3), run_step(replica, x, 1e-3))
        x[0, 0, 2, 2] = value
        model(x)


def test_nonfinite_channel_does_not_affect_the_others():
    model, xs = build_block(nn.Conv2d(3, 3, 3, groups=3), window=8), create_batches(4)
    xs[1][0, 1, 2, 2] = torch.nan
    output = [model(x) for x in xs][-1]
    assert_same(output[:, ::2], run_reference_step(*model, xs)['output'][:, ::2])
    assert_same(output[:, 1], run_reference_step(*model, [xs[0], *xs[2:]])['output'][:, 1])


def test_one_value_per_channel():
    model, xs = build_block(nn.Conv2d(3, 4, 1), window=4), create_batches(6, (1, 3, 1, 1))
    first = run_step(model, xs[0])
    assert_same(first['output'].flatten(), model[1].bias)
    assert all(value.isfinite().all() for value in first.values())
    for end in range(2, 7):
        actual, expected = run_step(model, xs[end - 1]), run_reference_step(*model, xs[:end])
        assert_same({name: actual[name] for name in expected}, expected)
    assert model[1].running_var.isfinite().all()


def test_dead_channels_and_zero_gamma():
    model = build_block()
    model[0].weight.data[0] = 0
    model[1].weight.data[1] = 0
    assert_is_weighted_bn(model, create_batches(4))


def measure_errors_against_float64(model, xs, autocast=None, move=0.0):
    """The worst relative error of each result, against the same model in float64."""
    exact, worst = copy.deepcopy(model).double(), {}

    def forward(x):
        with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
            return model(x)

    for x in xs:
        actual, expected = run_step(model, x, forward=forward), run_step(exact, x.double())
        for name in ('output', 'input', '0.weight', '1.running_var'):
            worst[name] = max(compute_relative_error(actual[name], expected[name]), worst.get(name, 0))
        weight = model[0].weight.data
        weight += move * weight.std() * torch.randn_like(weight)
        exact[0].weight.data.copy_(weight)
    assert all(value.isfinite().all() for value in actual.values())
    return worst


@pytest.mark.parametrize('size', [8, 50])
@pytest.mark.parametrize('source', ['bias', 'input'])
@pytest.mark.parametrize('options', [{}, dict(exact=True), dict(mode='paper', burnin_iters=0)])
def test_large_mean_preserves_precision(size, source, options, backend_device):
    model = build_block(nn.Conv2d(3, 4, 3), torch.float32, **options).to(backend_device)
    xs = create_batches(5, (2, 3, size, size), torch.float32, backend_device)
    centered = measure_errors_against_float64(copy.deepcopy(model), xs)
    if source == 'bias':
        model[0].bias.data += 1e4
    else:
        xs = [x + 1e4 for x in xs]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        batchnorm = measure_errors_against_float64(convert_to_bn(copy.deepcopy(model)), xs)
        errors = measure_errors_against_float64(model, xs)
    # float32 holds such a value to a thousandth of its deviation.
    assert errors['output'] < 5e-3 and errors['input'] < 5e-3 and errors['1.running_var'] < 5e-3
    # Sampling costs the weight's gradient the same at any mean, and the mean's rounding costs BatchNorm's too.
    assert errors['0.weight'] < centered['0.weight'] + 2 * batchnorm['0.weight']


@pytest.mark.parametrize('dtype', [torch.bfloat16, torch.float16])
@pytest.mark.parametrize('memory_format', [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize('options', [{}, dict(mode='paper', burnin_iters=0)])
def test_autocast_with_values_whose_squares_overflow(dtype, memory_format, options, device):
    model = build_block(nn.Conv2d(8, 8, 3, padding=1), torch.float32, **options).to(device, memory_format=memory_format)
    xs = [
        (1000 * x).to(dtype).contiguous(memory_format=memory_format)
        for x in create_batches(5, (2, 8, 20, 20), device=device)
    ]
    assert max(measure_errors_against_float64(model, xs, dtype).values()) < 0.05
    assert model[1].pooled_iterations == 3 and model[1].num_batches_tracked == 5


def test_bfloat16_model_matches_float64():
    model = build_block(dtype=torch.bfloat16)
    assert max(measure_errors_against_float64(model, create_batches(4, dtype=torch.bfloat16)).values()) < 0.05


def create_features(count, shape):
    """Non-negative and spatially smooth, like a real layer's input."""
    return [nn.functional.avg_pool2d(x, 3, 1, 1).relu() for x in create_batches(count, shape, torch.float32)]


@pytest.mark.parametrize('shape', [(2, 16, 16, 16), (2, 16, 60, 45), (128, 16, 7, 7)])
@pytest.mark.parametrize(
    'geometry',
    [
        dict(kernel_size=3, padding=1),
        dict(kernel_size=1),
        dict(kernel_size=3, stride=2, padding=2, dilation=2, groups=16),
    ],
)
@pytest.mark.parametrize('memory_format', [torch.contiguous_format, torch.channels_last])
def test_sampled_records_stay_near_exact_ones(shape, geometry, memory_format):
    model = build_block(nn.Conv2d(16, 32, **geometry), torch.float32, window=4).to(memory_format=memory_format)
    xs = [x.contiguous(memory_format=memory_format) for x in create_features(6, shape)]
    constant = measure_errors_against_float64(copy.deepcopy(model), xs)
    batchnorm = measure_errors_against_float64(convert_to_bn(copy.deepcopy(model)), xs)
    # The record keeps the means that BatchNorm's kernel gives, rounding included.
    assert max(constant['output'], constant['input']) < max(1e-5, batchnorm['output'], batchnorm['input'])
    moving = measure_errors_against_float64(model, xs, move=0.02)
    assert moving['output'] < 2e-3 and moving['1.running_var'] < 2e-3
    assert moving['0.weight'] < (0.005 if shape == (2, 16, 16, 16) else 0.08)


def test_exact_option_neither_samples_nor_rounds():
    model = build_block(nn.Conv2d(16, 8, 3), torch.float32, exact=True)
    assert max(measure_errors_against_float64(model, create_features(5, (2, 16, 40, 40)), move=0.02).values()) < 1e-4


def test_sample_that_misses_the_only_object_keeps_the_variance():
    model = build_block(nn.Conv2d(3, 4, 1, bias=False), torch.float32)
    xs = [torch.zeros(1, 3, 300, 300) for _ in range(4)]
    for x in xs:
        x[0, :, 7, 7] = 100 * torch.randn(3)
    assert measure_errors_against_float64(model, xs)['output'] < 1e-4
    assert measure_errors_against_float64(build_block(model[0], torch.float32), xs, move=0.02)['output'] < 0.05


@pytest.mark.parametrize('offset', [0, 3, 5, 7, 1e4])
def test_moments_from_sums_equal_those_in_float64(offset):
    y = torch.randn(2, 6, 200, 336) + offset * torch.tensor([1, -1, 0, 0, 0, 0.5]).view(-1, 1, 1)
    y[:, 2] = 0
    var, mean = torch.var_mean(y.double(), (0, 2, 3), correction=0)
    torch.testing.assert_close(measure_moments(y), (mean.float(), var.float()), rtol=1e-4, atol=1e-6)


def test_blank_and_dim_images_are_pooled():
    model = build_block(nn.Conv2d(3, 4, 3, bias=False), window=8)
    scales = [0, 0, 1, 1, 0, 1, 0.03, 0.03, 0.03, 1, 0, 0, 0, 1, 1, 0.03, 1, 1, 0, 1]
    assert_is_weighted_bn(model, [scale * x for scale, x in zip(scales, create_batches(20), strict=True)])


@pytest.mark.parametrize('exact', [False, True])
def test_memory_grows_only_with_the_width(exact):
    model, x = build_block(dtype=torch.float32, exact=exact), torch.randn(1, 3, 4, 32000)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run_step(model, x)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 20 * x.nbytes


def test_runs_are_reproducible_and_preserve_the_rng_state():
    model, xs = build_block(dtype=torch.float32), create_batches(5, (2, 3, 40, 40), torch.float32)
    replica, state = copy.deepcopy(model), torch.get_rng_state()
    torch.testing.assert_close(
        [run_step(model, x, 1e-5) for x in xs], [run_step(replica, x, 1e-5) for x in xs], rtol=0, atol=0
    )
    assert torch.equal(state, torch.get_rng_state())
