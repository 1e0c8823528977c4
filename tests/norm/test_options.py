"""Arguments and the burn-in."""

import pytest

from cbn_mmdet import CBN, Clock, attach_clock

from .helpers import assert_same, build_block, create_batches, run_reference_step, run_step

pytestmark = pytest.mark.usefixtures('unbounded')


@pytest.mark.parametrize(
    ('arguments', 'error', 'expected_message'),
    [
        (dict(window=0), ValueError, 'integer of at least 1'),
        (dict(window=2.5), ValueError, 'integer of at least 1'),
        (dict(window=True), ValueError, 'integer of at least 1'),
        (dict(mode='taylor'), ValueError, "'differentiable', 'paper', 'naive'"),
        (dict(burnin_iters=-1), ValueError, 'integer of at least 0'),
        (dict(burnin_epochs=float('nan')), ValueError, 'number of at least 0'),
        (dict(burnin_iters=1, burnin_epochs=1), ValueError, 'Keep one'),
        (dict(burnin_ramp=True), ValueError, 'Set burnin_iters'),
        (dict(exact='yes'), ValueError, 'True or False'),
        (dict(buffer_num=3), TypeError, 'window=4'),
        (dict(burnin=8), TypeError, 'burnin_epochs or burnin_iters'),
        (dict(rho=1.0), TypeError, "mode='paper'"),
        (dict(num_groups=32), TypeError, '_delete_=True'),
        (dict(windw=4), TypeError, 'window, mode'),
    ],
)
def test_invalid_arguments_raise_with_the_fix(arguments, error, expected_message):
    with pytest.raises(error, match=expected_message):
        CBN(4, **arguments)


@pytest.mark.parametrize('options', [dict(mode='paper'), dict(mode='naive'), dict(burnin_epochs=1)])
def test_burnin_without_a_clock_requires_burnin_iters(options):
    with pytest.raises(ValueError, match=r"layer '1' .* Set burnin_iters"):
        build_block(**options)(create_batches(1)[0])


def assert_pools(model, lengths, clock=None):
    """The newest batch has the share 1 / length, and older ones are scaled down in proportion."""
    xs, weights = create_batches(len(lengths)), []
    for index, length in enumerate(lengths):
        if model[1].mode == 'paper':
            weights = [0] * (index + 1 - length) + [1] * length
        else:
            weights = [weight * (length - 1) / sum(weights) for weight in weights] + [1]
        assert_same(
            run_step(model, xs[index])['output'], run_reference_step(*model, xs[: index + 1], weights)['output']
        )
        if clock:
            clock.iteration += 1


@pytest.mark.parametrize(('mode', 'window'), [('differentiable', 16), ('paper', 8), ('naive', 8)])
def test_default_windows(mode, window):
    assert CBN(4, mode=mode).window == window


def test_burnin_ends_abruptly_by_default():
    assert_pools(build_block(burnin_iters=3), [1, 1, 1, 1, 2, 3, 3])


def test_burnin_ramp_grows_the_window_linearly():
    assert_pools(build_block(window=4, burnin_iters=9, burnin_ramp=True), [1, 1, 1, 1, 2, 2, 3, 3, 3, 4, 4])


@pytest.mark.parametrize('options', [dict(burnin_epochs=2.5), dict(burnin_iters=25), dict(mode='paper')])
def test_burnin_follows_a_clock_that_starts_late(options):
    model, clock = build_block(**options), Clock(iteration=23, max_iters=100, iters_per_epoch=10)
    attach_clock(model, clock)
    assert_pools(model, [1, 1, 1, 2, 3], clock)


def test_loading_empties_the_window_but_neither_restarts_nor_skips_the_burnin():
    model = build_block(burnin_iters=2)
    model[1].num_batches_tracked += 1000
    assert_pools(model, [1, 1, 1, 2])
    model.load_state_dict(model.state_dict())
    assert_pools(model, [1, 2, 3])


def test_repr_shows_the_options():
    assert "window=4, mode='paper', burnin_iters=0, exact=True" in repr(CBN(2, window=4, mode='paper', burnin_iters=0))
