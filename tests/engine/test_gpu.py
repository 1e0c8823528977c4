"""The GPU check, on emulated machines."""

import pytest
import torch

from cbn_mmdet.cli import main
from cbn_mmdet.engine.gpu import check_gpu_usable
from cbn_mmdet.errors import SetupError

T4 = 'echo "Tesla T4, 535.104.05"'
OLD_DRIVER = 'The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver'


@pytest.fixture
def emulate_machine(monkeypatch, tmp_path):
    def emulate(
        nvidia_smi=None, cuda='13.0', error=OLD_DRIVER, capability=None, architectures='sm_75 sm_80 sm_86 sm_120'
    ):
        def init():
            raise RuntimeError(error)

        if nvidia_smi:
            (tmp_path / 'nvidia-smi').write_text(f'#!/bin/sh\n{nvidia_smi}\n')
            (tmp_path / 'nvidia-smi').chmod(0o755)
        monkeypatch.setenv('PATH', str(tmp_path))
        monkeypatch.delenv('CUDA_VISIBLE_DEVICES', raising=False)
        monkeypatch.setattr(torch.version, 'cuda', cuda)
        monkeypatch.setattr(torch.cuda, 'init', init)
        monkeypatch.setattr(torch.cuda, 'is_available', lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, 'get_device_capability', lambda: capability)
        monkeypatch.setattr(torch.cuda, 'get_arch_list', architectures.split)

    return emulate


@pytest.mark.parametrize(
    ('state', 'message'),
    [
        (dict(nvidia_smi=T4), r"Tesla T4, driver 535.*CUDA 13.0.*too old.*pip install 'torch==2.10.0'"),
        (dict(nvidia_smi=T4, cuda=None), 'built without CUDA.*pip install'),
        (dict(nvidia_smi=T4, error='No CUDA GPUs are available'), 'No CUDA GPUs.*Check CUDA_VISIBLE_DEVICES'),
        (dict(nvidia_smi='echo "Failed to initialize NVML: Driver/library version mismatch"; exit 18'), 'Reboot'),
        (dict(capability=(7, 0)), 'the GPU is sm_70, and torch is built for sm_75.*pip install'),
        (dict(capability=(13, 0)), 'the GPU is sm_130'),
    ],
)
def test_unusable_gpu_raises_unless_cpu_is_requested(state, message, emulate_machine, monkeypatch):
    emulate_machine(**state)
    with pytest.raises(SetupError, match=f'(?s){message}.*put CUDA_VISIBLE_DEVICES= before'):
        check_gpu_usable()
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')
    check_gpu_usable()


@pytest.mark.parametrize(
    'state',
    [
        {},
        dict(nvidia_smi='echo "NVIDIA-SMI has failed"; exit 9'),
        dict(capability=(8, 9)),
        dict(capability=(13, 0), architectures='sm_90a compute_120'),
        dict(capability=(9, 4), architectures='gfx90a gfx942', cuda=None),
    ],
    ids=['no GPU', 'only nvidia-smi', 'a later minor version', 'PTX', 'ROCm'],
)
def test_usable_or_absent_gpu_passes_check(state, emulate_machine):
    emulate_machine(**state)
    with pytest.raises(SystemExit, match='does not exist'):
        main(['train', 'missing.py'])


@pytest.mark.parametrize('command', ['train missing.py', 'test missing.py model.pth', 'ablate missing.py', 'demo'])
def test_commands_check_gpu(command, emulate_machine, tmp_path):
    emulate_machine(nvidia_smi=T4)
    with pytest.raises(SystemExit, match="cannot use this machine's GPU"):
        main([*command.split(), '--work-dir', str(tmp_path)])
