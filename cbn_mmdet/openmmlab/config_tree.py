"""Traversal of nested configs."""

from collections.abc import Iterator
from typing import Any

ConfigPath = tuple[str | int, ...]


def walk_config(node: Any, path: ConfigPath = ()) -> Iterator[tuple[ConfigPath, dict[str, Any]]]:
    """Traverse a config in pre-order.

    Args:
        node: A dict, list or tuple. Any other value yields nothing.
        path: The path of ``node`` itself.

    Returns:
        An iterator over each dict in ``node``, with the keys and indices that lead to it.
    """
    if isinstance(node, dict):
        yield path, node
        for key, child in list(node.items()):
            yield from walk_config(child, (*path, key))
    elif isinstance(node, (list, tuple)):
        for index, child in enumerate(node):
            yield from walk_config(child, (*path, index))


def format_config_path(path: ConfigPath) -> str:
    """Return ``path`` as a dotted key of ``--cfg-options``."""
    return '.'.join(map(str, path))
