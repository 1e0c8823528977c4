"""The private names of torch that the layer's hot path and hooks need."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

# torch.autocast(enabled=False) takes as long as ten small operators.
disable_autocast: Callable[[], AbstractContextManager[Any]] = torch._C._DisableAutocast  # type: ignore[assignment]

is_in_torch_func = torch._C._are_functorch_transforms_active


def is_recomputation() -> bool:
    """Return True inside a backward pass, where activation checkpointing repeats a forward pass."""
    return torch._C._current_graph_task_id() != -1


def may_have_backward() -> bool:
    """Return True if gradients are enabled, or inside an autograd function such as a reentrant checkpoint.

    Unlike ``no_grad``, such a function also disables forward-mode gradients.
    """
    return torch.is_grad_enabled() or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def get_version(tensor: Tensor) -> int:
    """Return a number that each in-place operation increases. Under ``inference_mode`` there is none, so 0."""
    return tensor._version if torch.compiler.is_compiling() or not tensor.is_inference() else 0


def is_fsdp_managed(module: nn.Module) -> bool:
    """Return True if FSDP2 manages ``module``, and so may free its weight before the norm runs."""
    return '_is_fsdp_managed_module' in module.__dict__


def has_forward_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in module._forward_hooks.values()


def remove_forward_hooks(module: nn.Module, functions: Collection[Callable[..., Any]]) -> None:
    """Remove hooks by function, since handles do not survive a copy of the model."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in functions]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)
