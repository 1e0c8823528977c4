"""Devices, host synchronization and sharding."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from cbn_mmdet.norm import ops

from .helpers import build_block

CASES = [
    ({}, 1),
    ({}, 4),
    (dict(momentum=None, burnin_iters=3, burnin_ramp=True), 1),
    (dict(mode='paper', burnin_iters=1), 2),
    (dict(mode='naive', burnin_iters=0), 1),
]


def train_on_changing_sizes(model, device):
    for size in (1, 6, 30, 70, 30) * 3:
        model(torch.randn(1, 4, size, size, device=device, requires_grad=True).relu()).sum().backward()


@pytest.mark.parametrize(('options', 'groups'), CASES)
def test_no_value_is_read(options, groups):
    """Tensors on the meta device have no values, so reading one raises."""
    model = build_block(nn.Conv2d(4, 4, 3, padding=1, groups=groups), torch.float32, **options).to('meta')
    train_on_changing_sizes(model, 'meta')
    assert model[1].pooled_iterations == 3 and model[0].weight.grad.shape == model[0].weight.shape


@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a CUDA device')
@pytest.mark.parametrize(('options', 'groups'), CASES)
@pytest.mark.parametrize('autocast', [False, True])
def test_no_host_sync_on_cuda(options, groups, autocast):
    model = build_block(nn.Conv2d(4, 4, 3, padding=1, groups=groups), torch.float32, **options).cuda()
    ops.load_backend(model[0].weight.device)  # the check at first use reads one value
    torch.cuda.set_sync_debug_mode('error')
    try:
        with torch.autocast('cuda', torch.bfloat16, enabled=autocast):
            train_on_changing_sizes(model, 'cuda')
    finally:
        torch.cuda.set_sync_debug_mode('default')
    assert model[1].pooled_iterations == 3


def test_cuda_graph_capture_raises(monkeypatch):
    model = build_block(nn.Conv2d(4, 4, 1), torch.float32)
    monkeypatch.setattr(torch.cuda, 'is_initialized', lambda: True)
    monkeypatch.setattr(torch.cuda, 'is_current_stream_capturing', lambda: True)
    with pytest.raises(RuntimeError, match=r"CBN layer '1' .* CUDA graph"):
        train_on_changing_sizes(model, 'cpu')


FSDP = """
import copy, sys, torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from tests.norm.helpers import assert_same, create_batches, build_deep_block, compute_loss

torch.distributed.init_process_group('gloo', f'file://{sys.argv[1]}', rank=0, world_size=1)
model, mesh = build_deep_block(), init_device_mesh('cpu', (1,))
twin = copy.deepcopy(model)
for part in (model[0][0], model[2][0], model):
    fully_shard(part, mesh=mesh, reshard_after_forward=True)
optimizer = torch.optim.SGD([*model.parameters(), *twin.parameters()], 1e-3, foreach=False)
for x in create_batches(5):
    optimizer.zero_grad()
    outputs = model(x), twin(x)
    for output in outputs:
        compute_loss(output).backward()
    optimizer.step()
    assert_same(*outputs)
torch.distributed.destroy_process_group()
"""


def test_fsdp2_around_each_convolution_changes_nothing(tmp_path):
    subprocess.run([sys.executable, '-c', FSDP, tmp_path / 'store'], check=True, cwd=Path(__file__).parents[2])


FAKE_CUDA = """
import torch
from torch._subclasses import FakeTensorMode
from cbn_mmdet import CBN

torch.library.impl('aten::batch_norm_update_stats', 'Meta')(lambda y, *_: torch.var_mean(y.float(), (0, 2, 3)))
with FakeTensorMode():
    for mode, groups, dtype in [('differentiable', 1, torch.float32), ('differentiable', 4, torch.bfloat16),
                                ('differentiable', 1, torch.float16), ('paper', 2, torch.float32)]:
        model = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 3, padding=1, groups=groups, device='cuda', dtype=dtype),
                                    CBN(4, device='cuda', mode=mode, burnin_iters=3, burnin_ramp=True))
        for size in (6, 30, 70, 6) * 8:
            x = torch.randn(1, 4, size, size, device='cuda', dtype=dtype, requires_grad=True)
            assert model(x.relu()).dtype == dtype
        assert model[1].pooled_iterations > 3
"""


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason='needs a CUDA build of torch')
def test_forward_pass_on_fake_cuda_tensors():
    """These check devices and types with no GPU. In a process of its own, since it adds a meta kernel to torch."""
    subprocess.run([sys.executable, '-c', FAKE_CUDA], check=True, env={**os.environ, 'CBN_BACKEND': 'torch'})
