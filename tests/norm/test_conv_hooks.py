"""Finding the convolution, and converting models."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torchvision
from torch import nn
from torch.nn.utils import parametrizations

from cbn_mmdet import CBN, convert_to_bn, convert_to_cbn

from .helpers import (
    HAS_TORCHSCRIPT,
    assert_is_weighted_bn,
    assert_same,
    build_block,
    create_batches,
    run_reference_step,
    run_step,
)

pytestmark = pytest.mark.usefixtures('unbounded')


class Lists(nn.Module):
    """Containers filled after they joined, the norm before its convolution, and both convolutions run first."""

    def __init__(self):
        super().__init__()
        self.norms, self.convs = nn.ModuleList(), nn.ModuleList()
        for _ in range(2):
            self.norms.append(CBN(4))
            self.convs.append(nn.Conv2d(3, 4, 3))

    def forward(self, x):
        first, second = (conv(x * 1) for conv in self.convs)
        return self.norms[0](second) + 0 * self.norms[1](first)


def test_pairing_follows_the_data_not_names_or_order():
    model, xs = Lists().double(), create_batches(3)
    outputs = [run_step(model, x)['output'] for x in xs]
    assert_same(outputs[-1], run_reference_step(model.convs[1], model.norms[0], xs)['output'])


def test_convolution_is_hooked_once():
    model = build_block()
    for name, child in list(model.named_children()):
        model.add_module(name, child)
    assert len(nn.Sequential(model)[0][0]._forward_hooks) == 1


@pytest.mark.parametrize('wrap', [parametrizations.spectral_norm, nn.utils.spectral_norm, parametrizations.weight_norm])
def test_reparametrized_weights_equal_batchnorm(wrap):
    model = build_block()
    wrap(model[0]).eval()  # stops the power iteration, so that the weight stays constant
    assert_is_weighted_bn(model, create_batches(4))


@pytest.mark.parametrize('between', [nn.ReLU(), nn.ReLU(inplace=True)])
def test_unpaired_layer_warns_once_and_equals_batchnorm(between):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), between, CBN(4)).double()
    reference, xs = convert_to_bn(copy.deepcopy(model)), create_batches(3)
    with pytest.warns(UserWarning, match="layer '2' trains as plain BatchNorm") as warnings:
        for x in xs:
            assert_same(run_step(model, x, lr=1e-3), run_step(reference, x, lr=1e-3))
    assert len(warnings) == 1


def test_records_of_another_convolution_are_not_used():
    model, other, xs = build_block(), nn.Conv2d(3, 4, 3, padding=1).double(), create_batches(3)
    run_step(model, xs[0])
    model[0] = other
    assert_is_weighted_bn(model, xs[1:])


@pytest.mark.parametrize('trained', [False, True])
@pytest.mark.parametrize('duplicate', [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_convolution_that_is_replaced_in_a_copy_is_paired(trained, duplicate):
    model = build_block()
    if trained:
        run_step(model, create_batches(1)[0])
    replica = duplicate(model)
    replica[0] = nn.Conv2d(3, 4, 3).double()
    assert_is_weighted_bn(replica, create_batches(4))


@pytest.mark.parametrize('calls', [1, 2])
def test_norm_after_alternating_convolutions_warns_and_mixes_no_records(calls):
    model, xs = nn.ModuleList([nn.Conv2d(3, 4, 3), nn.Conv2d(3, 4, 3), CBN(4, window=3)]).double(), create_batches(6)
    with pytest.warns(UserWarning, match="layer '2' cannot pool all its calls") as warnings:
        for index, x in enumerate(xs):
            output = model[2](model[index % 2](x))
            # The first convolution keeps pooling if the second was not called in the first step.
            history = xs[: index + 1 : 2] if calls == 1 and index % 2 == 0 else [x]
            weights = [(2 / 3) ** age for age in reversed(range(len(history)))]  # for the iterations that it missed
            assert_same(output, run_reference_step(model[index % 2], model[2], history, weights)['output'])
            if (index + 1) % calls == 0:
                output.sum().backward()
    assert len(warnings) == 1


@pytest.mark.filterwarnings('ignore:.*torch.jit')
def test_after_a_step_only_convolutions_that_feed_a_cbn_are_hooked():
    teacher = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).double()
    student = nn.Sequential(build_block(), nn.Conv2d(4, 4, 1).double())
    model, xs = nn.ModuleDict(dict(teacher=teacher, student=student)), create_batches(2)
    for x in xs:
        run_step(model, x, forward=student)
    hooked = [name for name, module in model.named_modules() if module._forward_hooks or module._forward_pre_hooks]
    assert hooked == ['student.0.0'] and student[0][1].pooled_iterations == 2
    assert b'cbn_mmdet' not in pickle.dumps(teacher)
    if HAS_TORCHSCRIPT:
        assert torch.equal(torch.jit.script(teacher)(x), teacher(x))


def test_layer_that_first_runs_later_is_still_paired():
    model = nn.ModuleList([build_block(), build_block()])
    run_step(model, create_batches(1)[0], forward=model[0])
    assert_is_weighted_bn(model[1], create_batches(4))


def test_model_that_is_half_built_at_the_first_layer_is_paired():
    """In a new process, since the registration hook is installed once."""
    code = 'from tests.norm.test_conv_hooks import *; model = Lists(); model(torch.randn(2, 3, 6, 6))'
    subprocess.run([sys.executable, '-W', 'error:The CBN layer', '-c', code], check=True, cwd=Path(__file__).parents[2])


def test_slicing_a_model_keeps_its_layers_names():
    model = nn.Sequential(nn.ReLU(), build_block())
    assert len(model[1:]) == 1
    with pytest.raises(ValueError, match=r"layer '1\.1' expects"):
        model[1][1](torch.randn(2, 3))


@pytest.mark.parametrize('case', ['training', 'no_grad', 'frozen'])
def test_convolution_that_feeds_no_cbn_holds_no_input(case):
    model = nn.Sequential(*build_block(), nn.ReLU(), nn.Conv2d(4, 2, 1)).double().requires_grad_(case != 'frozen')
    inputs = []
    model[3].register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0])))
    with torch.set_grad_enabled(case != 'no_grad'):
        output = model(create_batches(1)[0])
    if case == 'training':
        output.sum().backward()
    gc.collect()
    assert inputs[0]() is None


def test_error_in_a_convolution_leaves_no_interceptor():
    model = build_block(nn.Conv2d(3, 4, 3, padding=1, padding_mode='reflect'))
    with pytest.raises(RuntimeError, match='channels'):
        model(torch.randn(2, 5, 6, 6).double())
    assert torch._C._len_torch_function_stack() == 0


@pytest.mark.parametrize('build', [torchvision.models.resnet18, torchvision.models.mobilenet_v2])
@pytest.mark.filterwarnings('ignore:.*torch.jit')
def test_conversion_round_trip(build):
    model = build(num_classes=3)
    parameters, keys = list(model.parameters()), list(model.state_dict())
    convert_to_cbn(model, window=3)
    for x in create_batches(3, (2, 3, 32, 32), torch.float32):
        run_step(model, x)
    layers = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    assert all(type(layer) is CBN and layer.pooled_iterations == 3 for layer in layers)
    expected = model.eval()(x)
    convert_to_bn(model)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == keys
    assert torch.equal(model(x), expected)
    if HAS_TORCHSCRIPT:
        assert torch.equal(torch.jit.script(model)(x), expected)


def test_conversion_keeps_sharing_modes_and_subclasses():
    class Fused(nn.BatchNorm2d):
        pass

    shared = nn.BatchNorm2d(4, eps=1e-3).eval()
    with pytest.warns(UserWarning, match=r'Fused, not a plain .*: 2\n  BatchNorm1d, not a plain .*: 3$'):
        model = convert_to_cbn(nn.Sequential(shared, shared, Fused(4), nn.BatchNorm1d(4)))
    assert [type(module) for module in model] == [CBN, CBN, Fused, nn.BatchNorm1d]
    assert model[0] is model[1] and not model[0].training and model[0].eps == 1e-3
    assert type(convert_to_cbn(nn.BatchNorm2d(4))) is CBN


def test_converting_a_model_without_batchnorm_raises():
    with pytest.raises(ValueError, match='found no nn'):
        convert_to_cbn(nn.Sequential(nn.Conv2d(3, 4, 1), nn.GroupNorm(2, 4)))


def test_syncbn_conversion_raises():
    with pytest.raises(RuntimeError, match=r"replace the CBN layer '0\.1'.*sync_bn=None"):
        nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(build_block()))


def test_data_parallel_raises(monkeypatch):
    """With no second device, torch's own replication runs on copies that stay where they are."""
    module = sys.modules['torch.nn.parallel.replicate']
    monkeypatch.setattr(module, '_broadcast_coalesced_reshape', lambda tensors, devices, *_, **__: [tensors] * 2)
    parallel = nn.DataParallel(nn.Conv2d(3, 4, 1))
    assert len(parallel.replicate(parallel.module, [0, 1])) == 2
    with pytest.raises(RuntimeError, match='Use DistributedDataParallel'):
        parallel.replicate(build_block(), [0, 1])


def test_wrong_input_shape_names_the_layer():
    with pytest.raises(ValueError, match=r"layer '1' expects .*\(N, 4, H, W\)"):
        nn.Sequential(nn.Linear(3, 4), CBN(4))(torch.randn(2, 3))
