"""Patching Detectron2's functions."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any


def patch_in_all_modules(function: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    """Replace ``function`` in every module that has imported it by name.

    Args:
        function: The function to replace.
        wrapper: Called as ``wrapper(function, *args, **kwargs)`` instead.
    """
    original = getattr(function, '_cbn_original', function)  # a second wrapper replaces the first

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(wrapped)['_cbn_original'] = original
    for module in list(sys.modules.values()):
        if getattr(module, '__dict__', {}).get(function.__name__) is function:
            module.__dict__[function.__name__] = wrapped
