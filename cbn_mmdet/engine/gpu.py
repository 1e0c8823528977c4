"""Detecting an NVIDIA GPU that torch cannot use, in which case mmengine would silently fall back to the CPU."""

import os
import re
import shutil
import subprocess

import torch

from ..errors import SetupError

_INSTALL_HINT = (
    'Install a torch for this GPU and driver. On x86 Linux, for driver 525 or later and sm_70 to sm_120, run: '
    "pip uninstall -y torch torchvision && pip install 'torch==2.10.0' 'torchvision==0.25.0'\n"
    'For other machines see https://pytorch.org/get-started/locally/. A compiled mmcv must match the new torch.'
)


def check_gpu_usable() -> None:
    """Raise SetupError if there is a GPU that torch cannot use, unless ``CUDA_VISIBLE_DEVICES`` hides all GPUs."""
    if os.environ.get('CUDA_VISIBLE_DEVICES') in ('', '-1'):
        return
    if problem := _diagnose_missing_kernels() if torch.cuda.is_available() else _diagnose_unavailable_gpu():
        raise SetupError(
            f"torch {torch.__version__} cannot use this machine's GPU: {problem}\n"
            'To run on the CPU instead, put CUDA_VISIBLE_DEVICES= before the command.'
        )


def _diagnose_missing_kernels() -> str | None:
    # Running an operator would also detect this, but every rank would then allocate memory on the first GPU.
    architectures = re.findall(r'(sm|compute)_(\d+)', ' '.join(torch.cuda.get_arch_list()))
    if not architectures:  # ROCm uses other architecture names
        return None
    major, minor = torch.cuda.get_device_capability()
    # A cubin runs on later GPUs of the same major version, and PTX on any later GPU.
    if any(
        int(code) <= 10 * major + minor and (kind == 'compute' or int(code) // 10 == major)
        for kind, code in architectures
    ):
        return None
    return (
        f'the GPU is sm_{major}{minor}, and torch is built for {" ".join(torch.cuda.get_arch_list())}.\n{_INSTALL_HINT}'
    )


def _diagnose_unavailable_gpu() -> str | None:
    if not shutil.which('nvidia-smi'):
        return None
    query = ['nvidia-smi', '--query-gpu=name,driver_version', '--format=csv,noheader']
    result = subprocess.run(query, capture_output=True, text=True)
    if 'version mismatch' in result.stdout:
        return 'the NVIDIA driver was updated after it was loaded. Reboot.'
    # Nvidia-smi is installed but there is no GPU, as on some cloud images.
    if result.returncode or not result.stdout.strip():
        return None
    name, _, driver = result.stdout.splitlines()[0].rpartition(', ')
    gpu_description = f'{name}, driver {driver}.'
    if torch.version.cuda is None:
        return f'{gpu_description} This torch is built without CUDA.\n{_INSTALL_HINT}'
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).split('. ')[0].rstrip('.')
        fix = _INSTALL_HINT if 'driver' in cause else 'Check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows no error.'
        return f'{gpu_description} Its CUDA {torch.version.cuda} reports: {cause}.\n{fix}'
    return None
