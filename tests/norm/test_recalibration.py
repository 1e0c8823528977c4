"""Training-mode forward passes without gradients: teachers, ``update_bn`` and PreciseBN."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.utils.checkpoint import checkpoint

from cbn_mmdet import CBN

from .helpers import assert_same, build_block, create_batches, run_step


def measure_moments(conv, xs):
    values = torch.cat([conv(x).transpose(0, 1).flatten(1) for x in xs], 1)
    return values.mean(1), values.var(1)


def create_trained_block(**options):
    model = build_block(**options)
    for x in create_batches(4):
        run_step(model, x, 1e-3)
    return model


@pytest.mark.parametrize('is_checkpointed', [False, True])
@pytest.mark.parametrize('options', [{}, dict(mode='paper', burnin_iters=2)])
def test_update_bn_gives_the_moments_of_all_batches(is_checkpointed, options):
    model = create_trained_block(**options)
    xs = [x for size in (1, 9, 4, 6) for x in create_batches(10, (1, 3, size, size))]
    if is_checkpointed:
        model.forward = lambda x: checkpoint(lambda x: model[1](model[0](x)), x.requires_grad_(), use_reentrant=True)
    update_bn([*xs[:5], torch.nan * xs[5], *xs[5:]], model)
    assert_same((model[1].running_mean, model[1].running_var), measure_moments(model[0], xs))
    assert model[1].num_batches_tracked == len(xs)


@pytest.mark.parametrize('level_count', [1, 3])
def test_momentum_of_one_gives_the_moments_of_the_last_forward_pass(level_count):
    """PreciseBN combines these, after it undoes Bessel's correction by the size of the last call."""
    model = create_trained_block()
    model[1].momentum = 1.0
    for x in create_batches(20, (2, 3, 8, 8)):
        xs = [(level + 1) * x[..., :: 2**level, :: 2**level] for level in range(level_count)]
        with torch.no_grad():
            counts = [model(level)[:, 0].numel() for level in xs]
        mean, var = measure_moments(model[0], xs)
        assert_same(model[1].running_mean, mean)
        assert_same(model[1].running_var * (1 - 1 / counts[-1]), var * (1 - 1 / sum(counts)))


def test_norms_in_training_mode_pool_in_a_model_in_evaluation_mode():
    model, xs = create_trained_block(), create_batches(3)
    replica = copy.deepcopy(model).eval()
    replica[1].train()
    with torch.no_grad():
        assert_same([replica(x) for x in xs], [model(x) for x in xs])


def draw_tinted_images(count):
    """Four classes that differ only in their mean color, which one image's own statistics remove."""
    labels = torch.randint(4, (count,))
    colors = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0]])[labels] + 0.15 * torch.randn(count, 3)
    return colors[:, :, None, None] + 0.5 * torch.randn(count, 3, 6, 6), labels


def test_classifier_learns_at_batch_one_and_stays_accurate_without_gradients():
    layers = [layer for width in (3, 8) for layer in (nn.Conv2d(width, 8, 3, bias=False), CBN(8), nn.ReLU())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.005, 0.9)
    for _ in range(400):
        image, label = draw_tinted_images(1)
        optimizer.zero_grad()
        F.cross_entropy(model(image), label).backward()
        optimizer.step()
    images, labels = draw_tinted_images(200)
    with torch.no_grad():
        teacher_logits = torch.cat([model(image) for image in images.split(1)])
        update_bn(draw_tinted_images(100)[0].split(1), model)
        for logits in (teacher_logits, model.eval()(images)):
            assert (logits.argmax(1) == labels).float().mean() > 0.9
