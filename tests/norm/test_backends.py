"""The Triton back end against the torch back end: on a GPU, or else under Triton's interpreter."""

import copy
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from cbn_mmdet.norm import ops, state
from cbn_mmdet.norm.ops import torch_backend

from .helpers import (
    build_block,
    compute_relative_error,
    create_batches,
    draw_conv_arguments,
    draw_pairs,
    make_well_conditioned,
    run_step,
)

triton_backend = pytest.importorskip('cbn_mmdet.norm.ops.triton_backend', exc_type=ImportError)

pytestmark = pytest.mark.filterwarnings('ignore::RuntimeWarning:triton', 'ignore:Using padding')
MEMORY_FORMATS = [torch.contiguous_format, torch.channels_last]
TOLERANCES = {torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


@contextmanager
def use_backend(backend):
    with patch.object(state, 'select_backend', lambda *_: backend), torch.backends.cudnn.flags(True, allow_tf32=False):
        yield


def assert_backends_agree(model, xs, autocast_dtype=None, forward=lambda model, x: model(x)):
    """Train two copies with the same weights, which move by 5% a step, and compare all results of each step."""
    models, dtype = (model, copy.deepcopy(model)), autocast_dtype or xs[0].dtype

    def run_with_backend(model, backend, x):
        def run_forward(x):
            with torch.autocast(x.device.type, autocast_dtype, enabled=autocast_dtype is not None):
                return forward(model, x)

        with use_backend(backend):
            return run_step(model, x, forward=run_forward)

    for x in xs:
        actual, expected = run_with_backend(models[0], triton_backend, x), run_with_backend(models[1], torch_backend, x)
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            assert actual[name].dtype == value.dtype and torch.equal(actual[name].isfinite(), value.isfinite()), name
            difference = (actual[name].double() - value.double()).nan_to_num(0, 0, 0).norm()
            # The two parts of the convolution's gradient cancel, so the input's gradient sets the scale too.
            scale = value.double().nan_to_num(0, 0, 0).norm()
            scale += expected['1.weight'].double().nan_to_num(0, 0, 0).norm() if name.startswith('0.') else 0
            assert difference <= TOLERANCES[dtype] * scale, name
        for parameter, other in zip(models[0][0].parameters(), models[1][0].parameters(), strict=True):
            parameter.data.mul_(1 + 0.05 * torch.randn_like(parameter))
            other.data.copy_(parameter)
    assert (models[0][1].state.backend, models[1][1].state.backend) == (triton_backend, torch_backend)


def convert_batches(xs, memory_format):
    return [x.contiguous(memory_format=memory_format) for x in xs]


@settings(max_examples=20, phases=[Phase.generate])  # shrinking takes minutes in the interpreter
@given(
    draw_conv_arguments(),
    st.lists(st.tuples(st.sampled_from([2, 3, 7]), draw_pairs(8, 14)), min_size=3, max_size=3),
    st.sampled_from(MEMORY_FORMATS),
)
def test_backends_agree_for_any_geometry(kernel_device, geometry, sizes, memory_format):
    torch.manual_seed(0)
    model = build_block(make_well_conditioned(nn.Conv2d(**geometry)), torch.float32, window=2)
    xs = [
        create_batches(1, (count, geometry['in_channels'], *size), torch.float32, kernel_device)[0]
        for count, size in sizes
    ]
    assert_backends_agree(model.to(kernel_device, memory_format=memory_format), convert_batches(xs, memory_format))


@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16])
@pytest.mark.parametrize('memory_format', MEMORY_FORMATS)
@pytest.mark.parametrize('uses_autocast', [False, True])
def test_backends_agree_in_16_bits(kernel_device, dtype, memory_format, uses_autocast):
    model = build_block(dtype=torch.float32 if uses_autocast else dtype).to(kernel_device, memory_format=memory_format)
    xs = [(300 if uses_autocast else 1) * x for x in create_batches(3, (2, 3, 8, 9), dtype, kernel_device)]
    assert_backends_agree(model, convert_batches(xs, memory_format), dtype if uses_autocast else None)


@pytest.mark.parametrize(
    ('conv_arguments', 'shape', 'memory_format'),
    [
        pytest.param((2, 2, 1), (3, 2, 77, 75), torch.contiguous_format, id='large scalar tile'),
        pytest.param((2, 2, 1), (3, 2, 76, 75), torch.contiguous_format, id='large vector tile'),
        pytest.param((2, 2, 1), (2, 2, 258, 256), torch.contiguous_format, id='split channels'),
        pytest.param((2, 3, 3), (90, 2, 9, 9), torch.contiguous_format, id='RoIs'),
        pytest.param((58, 2, 3), (2, 58, 6, 6), torch.contiguous_format, id='many weights'),
        pytest.param((9, 35, 3), (2, 9, 50, 47), torch.channels_last, id='split blocks of channels'),
        pytest.param((3, 1, 1), (2, 3, 5, 5), torch.channels_last, id='one channel'),
    ],
)
def test_backends_agree_for_each_launch_plan(kernel_device, conv_arguments, shape, memory_format):
    model = build_block(make_well_conditioned(nn.Conv2d(*conv_arguments)), torch.float32).to(
        kernel_device, memory_format=memory_format
    )
    assert_backends_agree(model, convert_batches(create_batches(2, shape, torch.float32, kernel_device), memory_format))


@pytest.mark.parametrize(
    'options',
    [
        dict(window=1),
        dict(window=8),
        dict(burnin_iters=2),
        dict(momentum=None),
        dict(track_running_stats=False),
        dict(eps=0.1),
    ],
    ids=str,
)
def test_backends_agree_for_each_option(kernel_device, options):
    model = build_block(nn.Conv2d(2, 2, 1, bias=False), torch.float32, **options).to(kernel_device)
    assert_backends_agree(
        model, create_batches(12 if model[1].window == 8 else 5, (2, 2, 6, 5), torch.float32, kernel_device)
    )


@pytest.mark.parametrize('factor', [0, 1e3, float('inf'), float('nan')])
@pytest.mark.parametrize('index', [0, 2])
@pytest.mark.parametrize('groups', [1, 2])
def test_backends_agree_on_outliers(kernel_device, factor, index, groups):
    model = build_block(make_well_conditioned(nn.Conv2d(2, 4, 2, groups=groups)), torch.float32).to(kernel_device)
    xs = create_batches(4, (2, 2, 6, 5), torch.float32, kernel_device)
    xs[index][:, 0] *= factor
    assert_backends_agree(model, xs)


@pytest.mark.parametrize('memory_format', MEMORY_FORMATS)
@pytest.mark.parametrize('reentrant', [True, False])
def test_backends_agree_on_checkpointed_shared_calls(kernel_device, memory_format, reentrant):
    def run_levels(model, x):
        levels = x, 2 * x.flip(1), x[..., ::2, ::2]
        return torch.cat([checkpoint(model, level, use_reentrant=reentrant).flatten() for level in levels])

    model = build_block(nn.Conv2d(2, 3, 1), torch.float32).to(kernel_device, memory_format=memory_format)
    xs = convert_batches(create_batches(2, (2, 2, 6, 5), torch.float32, kernel_device), memory_format)
    assert_backends_agree(model, xs, forward=run_levels)


@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a CUDA device')
@pytest.mark.parametrize('dtype', TOLERANCES)
@pytest.mark.parametrize('memory_format', MEMORY_FORMATS)
@pytest.mark.parametrize(
    ('conv_arguments', 'shape'),
    [
        ((3, 64, 7, 2, 3), (2, 3, 800, 1344)),
        ((512, 2048, 1), (2, 512, 25, 42)),
        ((256, 256, 3, 1, 1), (1024, 256, 7, 7)),
        ((672, 672, 5, 1, 2, 1, 672), (2, 672, 20, 20)),
    ],
)
def test_backends_agree_on_detection_layers_on_cuda(conv_arguments, shape, memory_format, dtype):
    model = build_block(nn.Conv2d(*conv_arguments), torch.float32).to('cuda', memory_format=memory_format)
    xs = convert_batches([torch.randn(shape, device='cuda').relu() * (1 + index) for index in range(3)], memory_format)
    assert_backends_agree(model, xs, None if dtype == torch.float32 else dtype)


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < 40 * 2**30, reason='needs 40 GiB on a CUDA device'
)
@pytest.mark.parametrize('memory_format', MEMORY_FORMATS)
def test_offsets_beyond_32_bits_on_cuda(memory_format):
    gamma, scale = torch.ones(64, device='cuda'), torch.arange(1, 65, device='cuda').view(-1, 1, 1)
    y = (
        torch.empty(9, 64, 2048, 2048, dtype=torch.float16, device='cuda', memory_format=memory_format)
        .normal_()
        .mul_(scale)
    )
    record = gamma.new_zeros(11, 64)
    output, statistics = triton_backend.compute_forward(y, gamma, gamma, None, record, None, None, 0.0, 8.0, 1e-5)
    assert compute_relative_error(output[-1], y[-1] / scale + 1) < 2e-3
    gradients = triton_backend.compute_backward(output, y, gamma, statistics, None, 1e-5)
    assert (
        compute_relative_error(gradients.gamma, gamma * y[:, 0].numel()) < 2e-3 and gradients.y[-1].abs().max() < 2e-2
    )


def test_environment_variable_selects_the_backend(kernel_device, select_backend):
    for name in ('torch', 'triton', ''):
        select_backend(name)
        model = build_block(dtype=torch.float32).to(kernel_device)
        run_step(model, create_batches(1, dtype=torch.float32, device=kernel_device)[0])
        assert (name or ('triton' if kernel_device == 'cuda' else 'torch')) == model[1].state.backend.NAME
    select_backend('cudnn')
    with pytest.raises(ValueError, match=r"CBN_BACKEND='cudnn'.*'torch' or 'triton'"):
        run_step(model, create_batches(1, dtype=torch.float32, device=kernel_device)[0])


@pytest.mark.parametrize(
    ('dtype', 'options'),
    [(torch.float64, {}), (torch.float32, dict(exact=True)), (torch.float32, dict(mode='naive', burnin_iters=0))],
)
def test_other_modes_use_the_torch_backend(kernel_device, select_backend, dtype, options):
    select_backend('triton')
    model = build_block(dtype=dtype, **options).to(kernel_device)
    run_step(model, create_batches(1, dtype=dtype, device=kernel_device)[0])
    assert model[1].state.backend is torch_backend


def remove_triton(monkeypatch):
    monkeypatch.delattr(ops, 'triton_backend')
    monkeypatch.setitem(sys.modules, triton_backend.__name__, None)


def break_compiler(monkeypatch):
    def raise_error(*_):
        raise RuntimeError('Failed to find C compiler')

    monkeypatch.setattr(triton_backend, 'launch_kernel', raise_error)


def corrupt_gradient(monkeypatch):
    def compute_backward(*arguments):
        gradients = torch_backend.compute_backward(*arguments)
        return gradients._replace(weight=gradients.weight * 1.05)

    monkeypatch.setattr(triton_backend, 'compute_backward', compute_backward)


@pytest.mark.parametrize(
    ('inject_fault', 'cause'),
    [(remove_triton, 'ModuleNotFoundError'), (break_compiler, 'C compiler'), (corrupt_gradient, 'results differ')],
)
def test_faulty_kernels_fall_back_with_one_warning(kernel_device, select_backend, monkeypatch, inject_fault, cause):
    check_backend = ops.check_backend
    monkeypatch.setattr(ops, 'check_backend', lambda backend, _: check_backend(backend, torch.device(kernel_device)))
    inject_fault(monkeypatch)
    select_backend('')
    with pytest.warns(UserWarning, match=f'{cause}.*torch back end') as warnings:
        assert [ops.load_backend(torch.device('cuda')) for _ in range(2)] == [torch_backend] * 2
    assert len([warning for warning in warnings if 'CBN' in str(warning.message)]) == 1
    select_backend('triton')
    with pytest.raises(RuntimeError, match=f'{cause}.*Unset CBN_BACKEND'):
        ops.load_backend(torch.device('cuda'))


def test_first_use_check_preserves_the_rng_state(kernel_device):
    rng_state = torch.get_rng_state()
    ops.check_backend(triton_backend, torch.device(kernel_device))
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.slow
@pytest.mark.parametrize(('capability', 'shared_memory_kib'), [(75, 64), (80, 163), (90, 227)])
def test_every_variant_compiles(capability, shared_memory_kib):
    environment = {name: value for name, value in os.environ.items() if name != 'TRITON_INTERPRET'}
    command = [sys.executable, '-m', 'tests.norm.compile_kernels', str(capability)]
    output = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2], text=True)
    variants = [line.split() for line in output.splitlines()]
    assert {name for name, _ in variants} == {
        f'{name}_kernel' for name in ('forward', 'normalize', 'backward', 'sample', 'merge')
    }
    assert max(int(shared_bytes) for _, shared_bytes in variants) <= shared_memory_kib * 1024
