"""The layer's arithmetic: two back ends behind :class:`.interface.Backend`, and the choice between them."""

import os
import warnings
from functools import cache

import torch
from torch import Tensor

from ..options import Options
from . import torch_backend
from .interface import Backend
from .self_check import check_backend

BACKEND_VARIABLE = 'CBN_BACKEND'
MAX_TRITON_COUNT = 2**30
"""The kernels index the values of one channel with 32 bits."""


def select_backend(y: Tensor, options: Options) -> Backend:
    """Return the back end for the activation ``y`` (N x C x H x W) of a layer with ``options``."""
    if options.exact or not options.is_differentiable or y.dtype == torch.float64:
        return torch_backend
    return load_backend(y.device) if y.numel() < MAX_TRITON_COUNT * y.shape[1] else torch_backend


@cache
def load_backend(device: torch.device) -> Backend:
    """Return the back end for the default options on ``device``. The Triton back end is tested before its first use."""
    name = os.environ.get(BACKEND_VARIABLE) or 'auto'
    if name not in ('auto', 'torch', 'triton'):
        raise ValueError(f"{BACKEND_VARIABLE}={name!r} is not a back end. Set it to 'torch' or 'triton', or unset it.")
    if name == 'torch' or (name == 'auto' and device.type != 'cuda'):
        return torch_backend
    try:
        from . import triton_backend

        check_backend(triton_backend, device)
    except Exception as error:  # Triton has no common base class for a missing compiler, header, driver or instruction
        problem = f'cannot use its Triton kernels on {device} ({type(error).__name__}: {str(error).strip()[-300:]})'
        if name == 'triton':
            raise RuntimeError(f'CBN {problem}. Unset {BACKEND_VARIABLE} to allow the torch back end.') from error
        warnings.warn(
            f'CBN {problem}, so it uses the slower torch back end. The kernels need the triton package, a C compiler '
            f"and Python's headers. Set {BACKEND_VARIABLE}=torch to skip this check.",
            stacklevel=2,
        )
        return torch_backend
    return triton_backend
