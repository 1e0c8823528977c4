"""Finding the convolution that produced a norm layer's input.

Frameworks build a norm from its channel count alone and call it as ``norm(y)``. So the convolutions of a model with
CBN get hooks that tag their outputs, and the layer removes the tag from its input.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from .internals import get_version, has_forward_hook, is_fsdp_managed, may_have_backward, remove_forward_hooks
from .ops.interface import ConvCall

paired_convs: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""Convolutions whose output a CBN layer has received."""


class Tag:
    __slots__ = 'call', 'module', 'version'

    def __init__(self, module: nn.Module, call: ConvCall, version: int) -> None:
        self.module, self.version = module, version
        self.call: ConvCall | None = call

    def release_call(self, grad: Tensor) -> None:
        self.call = None

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # a tagged output that is saved must load under weights_only


def has_conv_hooks(module: nn.Module) -> bool:
    return has_forward_hook(module, tag_output)


def register_conv_hooks(model: nn.Module) -> None:
    for conv in model.modules():
        if isinstance(conv, nn.Conv2d) and not has_conv_hooks(conv):
            conv.register_forward_pre_hook(start_interception)
            conv.register_forward_hook(tag_output, prepend=True, always_call=True)


def remove_conv_hooks(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        remove_forward_hooks(module, (start_interception, tag_output))


def pop_tag(y: Tensor) -> Tag | None:
    """Remove and return the tag of ``y``. Its ``version`` shows whether ``y`` was modified after the convolution."""
    if is_compiling():
        tag, y._cbn_tag = getattr(y, '_cbn_tag', None), None  # type: ignore[attr-defined]
    else:
        tag = y.__dict__.pop('_cbn_tag', None)
    if not isinstance(tag, Tag) or tag.call is None:
        return None
    _stop_interception(tag.module)  # Detectron2's Conv2d calls its norm itself, which would be intercepted too
    return tag


def _set_tag(
    output: Tensor,
    conv: nn.Module,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> None:
    """Tag ``output``. The arguments from ``input`` on are those of ``torch.conv2d``."""
    is_trainable = weight.requires_grad or any(parameter.requires_grad for parameter in conv.parameters())
    is_paired = is_compiling() or conv in paired_convs
    if is_fsdp_managed(conv):
        weight, bias = weight.clone(), None if bias is None else bias.clone()
    dilation = _to_pair(dilation)
    if isinstance(padding, str):
        padding = [
            step * (size - 1) // 2 * (padding == 'same') for step, size in zip(dilation, weight.shape[2:], strict=True)
        ]
    x = input if is_paired or (is_trainable and may_have_backward()) else None
    call = ConvCall(x, weight, bias, _to_pair(stride), _to_pair(padding), dilation, groups, is_trainable)
    tag = output._cbn_tag = Tag(conv, call, get_version(output))  # type: ignore[attr-defined]
    if not is_paired and output.requires_grad:
        output.register_hook(tag.release_call)  # an unused tag holds the input no longer than autograd does


def _to_pair(value: Any) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * 2 if len(values) == 1 else values


class _Interceptor(TorchFunctionMode):
    """Tags the result of the ``conv2d`` inside a module that transforms its weight or input first."""

    def __init__(self, conv: nn.Module) -> None:
        super().__init__()
        self.conv = conv

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func is torch.conv2d and isinstance(output, Tensor):
            _set_tag(output, self.conv, *args, **(kwargs or {}))
        return output


class _Interceptors(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Interceptor] = []


_interceptors = _Interceptors()


def _is_plain_conv(conv: nn.Module) -> bool:
    return type(conv) is nn.Conv2d and conv.padding_mode == 'zeros' and 'forward' not in conv.__dict__


def _needs_tag(conv: nn.Module) -> bool:
    """A norm may be in training mode on its own, so only a compiled inference graph omits the tag."""
    return conv.training or torch.is_grad_enabled() or not is_compiling()


# Pickled models name these two functions.
def start_interception(conv: nn.Module, args: tuple[Any, ...]) -> None:
    if not _is_plain_conv(conv) and _needs_tag(conv):
        _interceptors.stack.append(_Interceptor(conv).__enter__())


def tag_output(conv: Any, args: tuple[Any, ...], output: Any) -> None:
    if not _is_plain_conv(conv):
        _stop_interception(conv)
    elif args and isinstance(output, Tensor) and _needs_tag(conv):
        _set_tag(output, conv, args[0], conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups)


def _stop_interception(conv: nn.Module) -> None:
    if _interceptors.stack and _interceptors.stack[-1].conv is conv:
        _interceptors.stack.pop().__exit__(None, None, None)
