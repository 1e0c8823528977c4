"""Opening models that versions 0.1 and 0.2 pickled. Their windows are discarded."""

import sys
from types import ModuleType
from typing import Any

from .conv_hooks import start_interception, tag_output

PICKLE_VERSION = 3
_REMOVED_MODULES = ('calls', 'outliers', 'pairing', 'patches', 'record', 'statistics', 'window')


class _RemovedClass:
    """Accepts the arguments and the state of any class that those versions had."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> '_RemovedClass':
        instance = super().__new__(cls)
        instance.arguments = arguments
        return instance


def _get_removed_name(name: str) -> Any:
    if name[0].isupper():
        return _RemovedClass
    if hook := {'_before_conv': start_interception, '_after_conv': tag_output}.get(name):
        return hook
    raise AttributeError(name)


def register_removed_modules() -> None:
    for name in _REMOVED_MODULES:
        module = sys.modules[f'{__package__}.{name}'] = ModuleType(f'{__package__}.{name}')
        vars(module)['__getattr__'] = _get_removed_name


def migrate_state(state: dict[str, Any]) -> None:
    """Bring the ``state`` of an unpickled layer to ``PICKLE_VERSION``, in place."""
    version = state.setdefault('pickle_version', 1 if 'windows' in state else 2)
    if version > PICKLE_VERSION:
        raise RuntimeError(
            f'This CBN layer was pickled in format version {version}, and this cbn-mmdet reads up to version '
            f'{PICKLE_VERSION}. Upgrade cbn-mmdet, or transfer the state dict instead.'
        )
    if version < PICKLE_VERSION:
        iteration = state['_calls'].iteration if version == 1 else state['calls'].arguments[0]
        for name in ('windows', '_calls', 'calls', 'history', '_sources', '_warned', '_has_released_hooks', 'clock'):
            state.pop(name, None)
        state.update(options=vars(state['options']), state=dict(iteration=iteration, source=None, window=None))
    del state['pickle_version']
