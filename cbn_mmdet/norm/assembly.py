"""Tracking models as they are assembled, so that a CBN layer needs no setup call."""

import gc
import weakref
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from .conv_hooks import has_conv_hooks, paired_convs, register_conv_hooks, remove_conv_hooks

FROZEN_OPTIONS = '_cbn_options'
"""The attribute in which a frozen layer keeps the options of the CBN that it replaced, for timm's ``unfreeze``."""

# Each module's parents and its name in them, oldest first. A slice of a Sequential is a short-lived second parent.
_parents: weakref.WeakKeyDictionary[nn.Module, weakref.WeakKeyDictionary[nn.Module, str]] = weakref.WeakKeyDictionary()
_hooked_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # they contain a CBN, and all their convs have hooks


@cache
def install_registration_hook(layer_type: type[nn.Module]) -> None:
    """From now on, register the convolution hooks in every module that contains a ``layer_type``."""

    def on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> nn.Module | None:
        if not isinstance(child, nn.Module):
            return None
        replaced: Any = parent._modules.get(name)
        if isinstance(replaced, layer_type) and 'SyncBatchNorm' in type(child).__name__:
            raise RuntimeError(
                f'A SyncBN conversion is about to replace the CBN layer {get_qualified_name(replaced)}. '
                "Remove the conversion (in a config, set sync_bn=None), or use type='SyncBN'."
            )
        if isinstance(replaced, layer_type) and 'Frozen' in type(child).__name__:
            vars(child)[FROZEN_OPTIONS] = dict(vars(vars(replaced)['options']))
        elif options := getattr(replaced, FROZEN_OPTIONS, None):
            from .convert import restore_cbn  # which imports this module

            child = restore_cbn(child, options)
        _set_parent(child, parent, name)
        # A container may be filled after it has joined its own parent, so all ancestors count.
        ancestors = list(iter_ancestors(parent))
        if any(isinstance(module, layer_type) for module in child.modules()):
            register_conv_hooks(child)
            for ancestor in ancestors:
                if ancestor not in _hooked_modules:
                    _hooked_modules.add(ancestor)
                    register_conv_hooks(ancestor)
        elif any(ancestor in _hooked_modules for ancestor in ancestors) or (
            replaced is not None and any(map(has_conv_hooks, replaced.modules()))
        ):
            register_conv_hooks(child)
        return child

    # The first layer's model may be half built. Installing the hook on import instead would affect every model.
    record_parents(each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    register_module_module_registration_hook(on_registration)  # type: ignore[arg-type]


def record_parents(modules: Iterable[nn.Module]) -> None:
    """Record each of ``modules`` as its children's parent. A copied or unpickled model was never assembled."""
    for parent in modules:
        for name, child in vars(parent).get('_modules', {}).items():
            if isinstance(child, nn.Module):
                _set_parent(child, parent, name)


def _set_parent(child: nn.Module, parent: nn.Module, name: str) -> None:
    _parents.setdefault(child, weakref.WeakKeyDictionary())[parent] = name


def iter_ancestors(module: nn.Module) -> Iterator[nn.Module]:
    """Yield ``module``, then its newest parent, and so on."""
    seen = set()
    current: nn.Module | None = module
    while current is not None and current not in seen:
        seen.add(current)
        yield current
        current = [None, *_parents.get(current, ())][-1]


def get_qualified_name(module: nn.Module) -> str:
    """Return the quoted dotted name of ``module`` in its model, or its ``repr`` if the model is unknown."""
    ancestors = list(iter_ancestors(module))
    names = [_parents[child][parent] for child, parent in pairwise(ancestors)]
    return repr('.'.join(reversed(names))) if names else repr(module)


def remove_model_hooks(model: nn.Module, uncalled_layers: Collection[nn.Module] | None = None) -> None:
    """Remove the hooks of the convolutions in ``model``.

    Given ``uncalled_layers``, keep those of paired convolutions and those that these layers may yet need.
    """
    needed: set[nn.Module] = set() if uncalled_layers is None else set(paired_convs)
    for layer in uncalled_layers or ():
        parts = (part for part in iter_ancestors(layer) if any(isinstance(each, nn.Conv2d) for each in part.modules()))
        needed.update(next(parts, layer).modules())
    _hooked_modules.difference_update(model.modules())
    remove_conv_hooks(module for module in model.modules() if module not in needed)
