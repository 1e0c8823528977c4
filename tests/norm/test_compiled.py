"""torch.compile and torch.export."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from cbn_mmdet import Clock, attach_clock, convert_to_bn

from .helpers import (
    assert_is_weighted_bn,
    assert_same,
    build_block,
    build_deep_block,
    compute_relative_error,
    create_batches,
    run_step,
)

pytestmark = pytest.mark.usefixtures('unbounded')
BACKENDS = ['aot_eager', pytest.param('inductor', marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    # Before torch 2.12 this is on, and its watchers use freed guards after a reset (pytorch/pytorch#183753).
    with torch._dynamo.config.patch(use_recursive_dict_tags_for_guards=False):
        yield


@pytest.fixture
def no_recompilation():
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def compile_fully(function, backend='aot_eager', **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


@pytest.mark.parametrize('backend', BACKENDS)
@pytest.mark.parametrize('options', [{}, dict(burnin_iters=3), dict(mode='paper', burnin_iters=2)])
def test_training_is_one_graph_that_equals_eager_training(backend, options, device, no_recompilation):
    model = build_deep_block(**options).to(device)
    replica = copy.deepcopy(model)
    forward = compile_fully(model, backend)
    for x in create_batches(12, device=device):
        assert_same(run_step(model, x, 1e-3, forward), run_step(replica, x, 1e-3))


@pytest.mark.parametrize('backend', BACKENDS)
def test_sampled_shared_layer_with_dynamic_shapes_equals_eager_training(backend, no_recompilation):
    model, clock = build_block(nn.Conv2d(3, 4, 3, bias=False), torch.float32), Clock()
    replica = copy.deepcopy(model)
    attach_clock(model, clock)

    def bind_levels(model):
        return lambda x: torch.cat([model(x).flatten(), model(3 * x[..., ::2, ::2] + 1).flatten()])

    forward = compile_fully(bind_levels(model), backend, dynamic=True)
    growth = 0 if backend == 'inductor' else 2  # it compiles a training convolution for each size, with BN too
    for clock.iteration in range(20):
        (x,) = create_batches(1, (2, 3, 20 + growth * clock.iteration, 42), torch.float32)
        actual, expected = run_step(model, x, 1e-5, forward), run_step(replica, x, 1e-5, bind_levels(replica))
        assert max(compute_relative_error(actual[name], expected[name]) for name in expected) < 1e-5


def test_inplace_change_between_convolution_and_norm_is_detected():
    model = nn.Sequential(*build_block())
    model.insert(1, nn.ReLU(inplace=True))
    reference, forward = convert_to_bn(copy.deepcopy(model)), compile_fully(model)
    with pytest.warns(UserWarning, match='trains as plain BatchNorm'):
        for x in create_batches(3):
            assert_same(run_step(model, x, 1e-3, forward), run_step(reference, x, 1e-3))


def test_copies_that_share_compiled_code_keep_their_own_windows():
    models = [build_block(), build_block()]
    twins, forwards = copy.deepcopy(models), [compile_fully(model) for model in models]
    for _ in range(3):
        for model, replica, forward, x in zip(models, twins, forwards, create_batches(2), strict=True):
            assert_same(run_step(model, x, 1e-3, forward), run_step(replica, x, 1e-3))


def test_forward_only_and_nonfinite_calls_equal_eager_ones(device):
    model = build_block().to(device)
    replica, forward = copy.deepcopy(model), compile_fully(model)
    for x in create_batches(4, device=device):
        assert_same(run_step(model, x, 1e-3, forward), run_step(replica, x, 1e-3))
        with torch.no_grad():
            assert_same(forward(x + 1), replica(x + 1))
        for function in (forward, replica):
            function((x * torch.inf).requires_grad_()).sum().backward()


@pytest.mark.parametrize('backend', BACKENDS)
@pytest.mark.parametrize('memory_format', [torch.contiguous_format, torch.channels_last])
def test_autocast_and_an_inplace_activation_equal_eager_training(backend, memory_format, backend_device):
    model = nn.Sequential(*build_block(dtype=torch.float32), nn.ReLU(inplace=True)).to(
        backend_device, memory_format=memory_format
    )
    replica = copy.deepcopy(model)
    autocast = torch.autocast(backend_device, torch.bfloat16)
    forward = autocast(compile_fully(model, backend))
    for x in create_batches(3, dtype=torch.float32, device=backend_device):
        actual, expected = run_step(model, x, 1e-5, forward), run_step(replica, x, 1e-5, autocast(replica))
        assert max(compute_relative_error(actual[name], expected[name]) for name in expected if name != '0.bias') < 0.05


@pytest.mark.parametrize('reentrant', [True, False])
def test_checkpointing_a_compiled_model_changes_nothing(reentrant):
    model = build_deep_block()
    replica, forward = copy.deepcopy(model), compile_fully(model)
    for x in create_batches(4):
        actual = run_step(model, x, 1e-3, lambda x: checkpoint(forward, x, use_reentrant=reentrant))
        assert_same(actual, run_step(replica, x, 1e-3))


def test_evaluation_is_one_graph_of_batchnorms_own_operators():
    model, x = build_deep_block().eval(), create_batches(1)[0]
    assert_same(compile_fully(model)(x), model(x))

    def list_operators(model):
        return [node.target for node in torch.export.export(model, (x,)).graph.nodes]

    assert list_operators(model) == list_operators(convert_to_bn(copy.deepcopy(model)))


@pytest.mark.parametrize('strict', [False, True])
def test_export_in_training_mode_raises_and_preserves_state(strict):
    model, xs = build_block(), create_batches(4)
    with pytest.raises(Exception, match='CBN layer cannot be exported in training mode'):
        torch.export.export(model, (xs[0],), strict=strict)
    assert_is_weighted_bn(model, xs)
    assert_is_weighted_bn(build_block(), xs)
