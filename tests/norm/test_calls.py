"""Shared layers, checkpointing, forward-only passes and other loops."""

import copy
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from cbn_mmdet import Clock, attach_clock

from .helpers import (
    assert_is_weighted_bn,
    assert_same,
    build_block,
    build_deep_block,
    compute_loss,
    compute_reference_output,
    create_batches,
    get_iteration_weights,
    run_reference_step,
    run_step,
)

pytestmark = pytest.mark.usefixtures('unbounded')


def create_levels(x):
    """Three calls' inputs. The first two have one shape."""
    return [x, 3 * x.flip(1) + 1, x[..., ::2, ::2] - 2]


def concatenate_outputs(outputs):
    return torch.cat([output.flatten() for output in outputs])


def test_burnin_of_a_shared_layer_counts_iterations():
    model = build_block(burnin_iters=3)
    for iteration, x in enumerate(create_batches(4)):
        xs = create_levels(x)
        expected = [
            run_reference_step(*model, xs[0 if iteration == 3 else end - 1 : end])['output'] for end in (1, 2, 3)
        ]
        assert_same(
            run_step(model, x, forward=lambda x: concatenate_outputs(map(model, create_levels(x))))['output'],
            concatenate_outputs(expected),
        )


def test_empty_call_of_a_shared_layer_changes_nothing():
    model = build_block()
    replica = copy.deepcopy(model)
    for x in create_batches(5):
        assert_same(
            run_step(model, x, 1e-3, lambda x: concatenate_outputs(map(model, [x[:0], x, x[:0], 2 * x]))),
            run_step(replica, x, 1e-3, lambda x: concatenate_outputs(map(replica, [x, 2 * x]))),
        )


CHECKPOINTED = {
    'once': lambda run, model, x: run(model, x),
    'each call': lambda run, model, x: concatenate_outputs(run(model, level) for level in create_levels(x)),
    'all calls': lambda run, model, x: run(lambda x: concatenate_outputs(map(model, create_levels(x))), x),
    'nested': lambda run, model, x: run(lambda x: run(model, model(x)).sin(), x),
}


@pytest.mark.parametrize('reentrant', [True, False])
@pytest.mark.parametrize('layout', CHECKPOINTED)
@pytest.mark.parametrize('options', [{}, dict(mode='paper', burnin_iters=2)])
def test_checkpointing_changes_nothing(reentrant, layout, options, device):
    model = build_deep_block(**options).to(device)
    replica = copy.deepcopy(model)

    def run(function, x):
        return checkpoint(function, x, use_reentrant=reentrant)

    for x in create_batches(6, device=device):
        assert_same(
            run_step(model, x, 1e-3, lambda x: CHECKPOINTED[layout](run, model, x)),
            run_step(replica, x, 1e-3, lambda x: CHECKPOINTED[layout](lambda f, x: f(x), replica, x)),
        )


def test_checkpointing_a_layer_that_needs_no_gradient_changes_nothing():
    model = build_deep_block()
    model[0].requires_grad_(False)
    replica = copy.deepcopy(model)
    for x in create_batches(5):
        actual = run_step(model, x, 1e-3, lambda x: checkpoint(model, x.detach(), use_reentrant=False))
        assert_same(actual, run_step(replica, x, 1e-3, lambda x: replica(x.detach())))


@pytest.mark.parametrize('reentrant', [True, False, None])
def test_retained_graph_gives_the_same_gradient_twice(reentrant):
    model = build_block()
    for x in create_batches(3):
        model.zero_grad()
        x.requires_grad_()
        loss = compute_loss(model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant))
        loss.backward(retain_graph=True)
        first = model[0].weight.grad.clone()
        loss.backward()
        assert_same(model[0].weight.grad, 2 * first)


@pytest.mark.parametrize('context', [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize('has_clock', [False, True])
def test_forward_only_loop_pools_and_decays(context, has_clock):
    """Without a clock, the first 16 calls may be those of a shared layer, so they are one iteration."""
    model, xs, clock = build_block(), create_batches(24), Clock()
    attach_clock(model, clock if has_clock else None)
    with context():
        outputs = [model(x) for clock.iteration, x in enumerate(xs[:-1])]
    clock.iteration += 1
    weights = (
        get_iteration_weights(24, 3)
        if has_clock
        else [get_iteration_weights(9, 3)[max(index - 15, 0)] for index in range(24)]
    )
    assert_same(outputs[2], compute_reference_output(*model, xs[:3], [1] * 3))
    assert_same(run_step(model, xs[-1])['output'], compute_reference_output(*model, xs, weights))


def test_forward_only_pyramid_is_one_iteration():
    model, xs = build_block(), [level for x in create_batches(12, (2, 3, 8, 8)) for level in (x, 2 * x[..., ::2, ::2])]
    with torch.no_grad():
        outputs = [model(x) for x in xs]
    weights = [get_iteration_weights(5, 3)[max(index // 2 - 7, 0)] for index in range(24)]
    assert_same(outputs[-1], compute_reference_output(*model, xs, weights))


def test_another_models_backward_pass_changes_nothing():
    model, other = build_block(), build_block()
    replica = copy.deepcopy(model)

    def call_twice(model, x, interruption):
        first = model(x)
        interruption(x)
        return first + model(2 * x)

    for x in create_batches(6):
        assert_same(
            run_step(model, x, 1e-3, lambda x: call_twice(model, x, lambda x: run_step(other, x))),
            run_step(replica, x, 1e-3, lambda x: call_twice(replica, x, lambda x: None)),
        )


def test_custom_checkpoint_function_changes_nothing():
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(context, x):  # not named ctx
            context.save_for_backward(x)
            return model(x)

        @staticmethod
        def backward(context, grad):
            x = context.saved_tensors[0].detach().requires_grad_()
            with torch.enable_grad():
                output = model(x)
            output.backward(grad)
            return x.grad

    model = build_deep_block()
    replica = copy.deepcopy(model)
    for x in create_batches(5):
        assert_same(run_step(model, x, 1e-3, Recompute.apply), run_step(replica, x, 1e-3))


def test_skipped_layer_decays_by_the_iterations_that_it_missed():
    model, xs, clock = build_block(), create_batches(4), Clock()
    attach_clock(model, clock)
    for clock.iteration, x in zip((0, 1, 2, 9), xs, strict=True):
        output = run_step(model, x)['output']
    assert_same(output, compute_reference_output(*model, xs, [(2 / 3) ** 7] * 3 + [1]))


def test_validation_and_mode_changes_preserve_the_window():
    model = build_block()
    replica = copy.deepcopy(model)
    for x in create_batches(5):
        assert_same(run_step(model, x, 1e-3), run_step(replica, x, 1e-3))
        with torch.inference_mode():
            model.eval()(x)
        model(x)
        model.train()


def test_accumulated_micro_batches_are_pooled_as_one_batch():
    model, xs = build_block(), create_batches(3)
    for x in xs:
        compute_loss(model(x)).backward()
    expected = sum(run_reference_step(*model, xs[:end])['0.weight'] for end in (1, 2, 3))
    assert_same(model[0].weight.grad, expected)


def test_frozen_convolution_is_pooled_without_compensation():
    model = build_block()
    model[0].requires_grad_(False).eval()
    assert_is_weighted_bn(model, create_batches(5))
    assert model[1].state.window.records[0][1] is None


@pytest.mark.parametrize('first', [True, False])
def test_convolution_frozen_in_alternate_passes_pools_all_passes(first):
    """As a GAN's discriminator is."""
    model, xs = build_block(), create_batches(8)
    for end in range(1, 9):
        model[0].requires_grad_(end % 2 == first)
        actual, expected = run_step(model, xs[end - 1]), run_reference_step(*model, xs[:end])
        names = expected if first else ['output', 'input']  # Jacobians are measured from its first training pass on
        assert_same({name: actual[name] for name in names}, {name: expected[name] for name in names})


@pytest.mark.parametrize('has_backward', [False, True])
def test_retained_outputs_hold_no_old_jacobians(has_backward):
    model, outputs, references = build_block(), [], []
    for x in create_batches(40):
        outputs.append(model(x))
        references.append(weakref.ref(model[1].state.window.records[0][1].std))
        if has_backward:
            compute_loss(outputs[-1]).backward()
    assert sum(reference() is not None for reference in references) <= 2


def backward_gradient_penalty(model, x):
    (gradient,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    gradient.square().sum().backward()


SECOND_DERIVATIVES = {
    'gradient penalty': backward_gradient_penalty,
    'MAML': lambda model, x: torch.autograd.grad(compute_loss(model(x)), list(model.parameters()), create_graph=True),
    'checkpoint': lambda model, x: backward_gradient_penalty(lambda x: checkpoint(model, x, use_reentrant=False), x),
    'vhp': lambda model, x: torch.autograd.functional.vhp(lambda x: compute_loss(model(x)), x, x),
    'jvp': lambda model, x: torch.autograd.functional.jvp(model, x, x),
    'func.grad': lambda model, x: torch.func.grad(lambda x: compute_loss(model(x)))(x),
    'func.jvp': lambda model, x: torch.func.jvp(model, (x,), (x,)),
    'func.vmap': lambda model, x: torch.func.vmap(model)(x[None]),
}


@pytest.mark.parametrize('route', SECOND_DERIVATIVES)
@pytest.mark.parametrize('options', [{}, dict(mode='paper', burnin_iters=0), dict(window=1)])
def test_second_derivatives_raise_in_training_and_work_in_evaluation(route, options):
    model, xs = build_block(**options), create_batches(2)
    run_step(model, xs[0])
    with pytest.raises(RuntimeError, match=r"CBN layer '1' .* use BN or GN"):
        SECOND_DERIVATIVES[route](model, xs[1])
    SECOND_DERIVATIVES[route](model.eval(), xs[1])


def test_frozen_weight_with_trainable_bias_equals_batchnorm():
    model = build_block()
    model[0].weight.requires_grad_(False)
    assert_is_weighted_bn(model, create_batches(4))


def test_window_survives_a_change_of_device_and_dtype(device):
    model, xs = build_block(dtype=torch.float32, exact=True), create_batches(3)
    for x in xs[:2]:
        run_step(model, x.float())
    model.to(device, torch.float64)
    xs = [x.to(device) for x in xs]
    torch.testing.assert_close(model(xs[2]), run_reference_step(*model, xs)['output'], rtol=1e-5, atol=1e-5)


def test_window_survives_a_change_of_memory_format(backend_device):
    model = build_block(dtype=torch.float32).to(backend_device)
    replica = copy.deepcopy(model)
    for index, x in enumerate(create_batches(4, dtype=torch.float32, device=backend_device)):
        model.to(memory_format=torch.channels_last if index % 2 else torch.contiguous_format)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            torch.testing.assert_close(run_step(model, x, 1e-3), run_step(replica, x, 1e-3), atol=1e-3, rtol=1e-3)


def test_pruning_input_channels_empties_the_window():
    model = build_block()
    run_step(model, create_batches(1)[0])
    model[0].weight = torch.nn.Parameter(model[0].weight[:, :2].detach().clone())
    assert_is_weighted_bn(model, create_batches(3, (2, 2, 6, 5)))


def test_ema_of_buffers_does_not_affect_training():
    model = build_block()
    replica = copy.deepcopy(model)
    average = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)
    for x in create_batches(4):
        assert_same(run_step(model, x, 1e-3), run_step(replica, x, 1e-3))
        average.update_parameters(model)
    assert average.eval()(x).isfinite().all()
