"""Mixed-precision training on CPUs, where mmengine assumes a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch import nn

_AMP_OPTIONS = ('loss_scale', 'dtype', 'use_fsdp')  # only AmpOptimWrapper accepts these


class CpuAmpOptimWrapper(OptimWrapper):
    """Autocast to bfloat16, which needs no loss scaling."""

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast('cpu', torch.bfloat16):
            yield


def replace_optim_wrapper(wrapper_cfg: dict[str, Any], wrapper_type: str) -> None:
    """Set the type of ``wrapper_cfg`` in place to ``wrapper_type``, a wrapper that needs no GPU."""
    wrapper_cfg['type'] = wrapper_type
    for key in _AMP_OPTIONS:
        wrapper_cfg.pop(key, None)
