"""The mmengine functions that are patched on import, each with its reason. Models without CBN are unaffected."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import mmengine.model.efficient_conv_bn_eval as conv_bn_eval
from mmengine.runner import Runner
from mmengine.utils.dl_utils import misc
from torch import Tensor, nn

from ..norm import CBN
from .hook import CBNHook, register_hook_once, uses_cbn
from .rois import register_float32_rois_hook
from .saving import SafeSavingHook
from .synchronization import SyncStatisticsHook

Original = Callable[..., Any]


def install_patches() -> None:
    """Apply the patches that last for the whole process."""
    Runner.register_hooks = wrap_function(Runner.register_hooks, _add_cbn_hooks)
    conv_bn_eval.efficient_conv_bn_eval_control = wrap_function(
        conv_bn_eval.efficient_conv_bn_eval_control, _call_conv_with_hooks
    )
    misc.pkgutil = SimpleNamespace(find_loader=_find_loader)  # type: ignore[assignment]


@contextmanager
def patch_attribute(owner: Any, name: str, wrapper: Original) -> Iterator[None]:
    """Patch a function for the duration of the block.

    Args:
        owner: The class or module that has the function.
        name: The attribute name of the function.
        wrapper: Called as ``wrapper(original, *args, **kwargs)`` instead of the function.
    """
    original = getattr(owner, name)
    setattr(owner, name, wrap_function(original, wrapper))
    try:
        yield
    finally:
        setattr(owner, name, original)


def wrap_function(original: Original, wrapper: Original) -> Original:
    """Return a replacement for ``original`` that calls ``wrapper(original, *args, **kwargs)``."""
    return wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _find_loader(name: str) -> object:
    """Replace ``pkgutil.find_loader``, which Python 3.14 removed. Every Runner calls it to detect a compiled mmcv."""
    return getattr(find_spec(name), 'loader', None)


def _add_cbn_hooks(original: Original, runner: Runner, *args: Any, **kwargs: Any) -> None:
    """Register the hooks automatically. A layer cannot access its Runner, and a config entry is easy to omit."""
    original(runner, *args, **kwargs)
    if uses_cbn(runner):
        register_hook_once(runner, CBNHook)
        register_hook_once(runner, SafeSavingHook)
        register_hook_once(runner, SyncStatisticsHook)
        register_float32_rois_hook(runner)


def _call_conv_with_hooks(original: Original, bn: nn.Module, conv: nn.Module, x: Tensor) -> Tensor:
    """The ``efficient_conv_bn_eval`` option bypasses the hooks by which CBN finds its convolution."""
    return bn(conv(x)) if isinstance(bn, CBN) and bn.training else original(bn, conv, x)
