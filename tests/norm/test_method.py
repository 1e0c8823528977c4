"""The mathematics, in float64, against BatchNorm and full Jacobians."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from cbn_mmdet import CBN, convert_to_bn

from .helpers import (
    TaylorReference,
    assert_is_weighted_bn,
    assert_same,
    build_block,
    compute_loss,
    compute_reference_output,
    compute_relative_error,
    create_batches,
    draw_conv_arguments,
    draw_pairs,
    get_iteration_weights,
    make_well_conditioned,
    run_step,
)

pytestmark = pytest.mark.usefixtures('unbounded')
MODES = ['differentiable', 'paper', 'naive']


@pytest.mark.filterwarnings('ignore:Using padding')
@given(
    draw_conv_arguments(),
    st.lists(st.tuples(st.sampled_from([2, 3, 40]), draw_pairs(8, 24)), min_size=5, max_size=5),
    st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_identity_for_any_geometry_and_changing_sizes(geometry, sizes, memory_format):
    torch.manual_seed(0)
    xs = [
        create_batches(1, (count, geometry['in_channels'], *size))[0].contiguous(memory_format=memory_format)
        for count, size in sizes
    ]
    assert_is_weighted_bn(build_block(make_well_conditioned(nn.Conv2d(**geometry))).to(memory_format=memory_format), xs)


@pytest.mark.parametrize('shape', [(2, 3, 6, 5), (2, 3, 30, 20)])
@pytest.mark.parametrize('options', [dict(window=2), dict(window=5), dict(affine=False)])
def test_output_and_gradients_equal_weighted_batchnorm(device, shape, options):
    assert_is_weighted_bn(build_block(**options).to(device), create_batches(8, shape, device=device))


def assert_follows_reference(conv, mode, xs):
    model = build_block(make_well_conditioned(conv), mode=mode, burnin_iters=0).to(xs[0].device)
    plain_conv = convert_to_bn(copy.deepcopy(model))[0]
    reference = nn.Sequential(plain_conv, TaylorReference(plain_conv, model[1]))
    for x in xs:
        assert_same(run_step(model, x, lr=1e-3), run_step(reference, x, lr=1e-3))
        for parameter, replica in zip(conv.parameters(), plain_conv.parameters(), strict=True):
            parameter.data += 0.2 * torch.randn_like(parameter)
            replica.data.copy_(parameter)


@pytest.mark.parametrize('mode', MODES)
def test_modes_match_the_jacobian_reference_while_weights_move(mode, device):
    xs = [create_batches(1, (2, 4, size, 7), device=device)[0] for size in (6, 9, 100, 5, 8, 7)]
    assert_follows_reference(nn.Conv2d(4, 6, 3, stride=(2, 1), padding=1, groups=2), mode, xs)


@pytest.mark.filterwarnings('ignore:Using padding')
@given(draw_conv_arguments(), st.sampled_from(MODES[:2]))
def test_jacobian_reference_for_any_geometry(geometry, mode):
    torch.manual_seed(0)
    assert_follows_reference(nn.Conv2d(**geometry), mode, create_batches(3, (3, geometry['in_channels'], 11, 10)))


@pytest.mark.parametrize('mode', MODES)
@pytest.mark.parametrize('options', [{}, dict(momentum=None), dict(affine=False), dict(track_running_stats=False)])
def test_window_of_one_is_batchnorm(mode, options, device):
    model = build_block(window=1, mode=mode, **options).to(device)
    reference = convert_to_bn(copy.deepcopy(model))
    for x in create_batches(4, device=device):
        assert_same(run_step(model, x, lr=1e-3), run_step(reference, x, lr=1e-3))
    assert_same(model.eval()(x), reference.eval()(x))


def test_default_mode_is_exact_when_weights_are_rescaled():
    model, xs = build_block(), create_batches(3)
    for x in xs[:2]:
        run_step(model, x)
    model[0].weight.data *= 3 * torch.rand(4, 1, 1, 1) + 0.1
    model[0].bias.data += 2
    expected = nn.functional.batch_norm(model[0](torch.cat(xs)), None, None, *model[1].parameters(), training=True)
    assert_same(model(xs[2]), expected[-2:])


def test_state_dict_is_batchnorms():
    model = build_block()
    for x in create_batches(3):
        run_step(model, x)
    assert list(model[1].state_dict()) == list(nn.BatchNorm2d(4).state_dict())
    assert isinstance(model[1], nn.BatchNorm2d)
    CBN(4).load_state_dict(nn.BatchNorm2d(4).state_dict())


@pytest.mark.filterwarnings('ignore:Using padding')
@given(draw_conv_arguments(), st.lists(st.lists(draw_pairs(8, 14), min_size=1, max_size=3), min_size=5, max_size=5))
def test_identity_with_shared_calls(geometry, iterations):
    torch.manual_seed(0)
    model, seen = build_block(make_well_conditioned(nn.Conv2d(**geometry))), []
    for index, sizes in enumerate(iterations):
        xs = [create_batches(1, (2, geometry['in_channels'], *size))[0].requires_grad_() for size in sizes]
        actual, expected, weights = 0, 0, get_iteration_weights(index + 1, window=3)
        for x in xs:
            history = [*(old for _, old in seen), x], [*(weights[then] for then, _ in seen), 1]
            actual += compute_loss(model(x))
            expected += compute_loss(compute_reference_output(*model, *history))
            seen.append((index, x.detach()))
        leaves = [*xs, *model.parameters()]
        assert_same([actual, *torch.autograd.grad(actual, leaves)], [expected, *torch.autograd.grad(expected, leaves)])


@pytest.mark.parametrize('mode', MODES[1:])
def test_iterations_calls_make_one_record_of_the_ring(mode):
    model, records = build_block(mode=mode, burnin_iters=0), []
    for sizes in [(6, 3), (9, 4, 2), (5,), (7, 7), (4, 8)]:
        records, loss = [*records[-2:], []], 0
        for size in sizes:
            records[-1] += create_batches(1, (2, 3, size, 5))
            xs = [x for record in records for x in record]
            weights = [1 / sum(x[:, 0].numel() for x in record) for record in records for _ in record]
            output = model(xs[-1])
            assert_same(output, compute_reference_output(*model, xs, weights))
            loss += compute_loss(output)
        loss.backward()


@pytest.mark.parametrize('mode', MODES)
def test_shared_layer_trains_on_the_statistics_of_inference(mode):
    model = build_block(dtype=torch.float32, window=None, mode=mode, burnin_iters=0)

    def create_levels():
        return [torch.randn(2, 3, 32, 32), 5 * torch.randn(2, 3, 16, 16) + 3, 0.03 * torch.randn(2, 3, 8, 8) - 2]

    for _ in range(40):
        sum(compute_loss(model(x)) for x in create_levels()).backward()
    for x in create_levels():
        assert compute_relative_error(model.train()(x), model.eval()(x)) < 0.15


@pytest.mark.parametrize('window', [4, 16])
def test_depth_does_not_magnify_differences_between_images(window):
    """Equal weights over a window would, by up to a quarter in each of these 30 identity layers."""
    model = nn.Sequential(
        *(build_block(nn.Conv2d(1, 1, 1, bias=False), window=window, affine=False) for _ in range(30))
    )
    for conv, _ in model:
        nn.init.ones_(conv.weight)
    scene, offsets = torch.tensor([[[[-1.0, 1.0]]]]).double(), 1e-5 * torch.randn(70)
    means = torch.tensor([model(scene + offset).mean().item() for offset in offsets])
    assert means[30:].std() < offsets.std()
