"""Writing a config as text, and reading the text that a checkpoint stores."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from mmengine.config import Config


class EscapedConfig(Config):
    """A Config whose text loads to the same values."""

    @property
    def pretty_text(self) -> str:
        # mmengine expands {{...}} before it parses a file, even in a string. Only strings can contain that pair.
        return re.sub(r'(?<=\{)\{', r'\\x7b', super().pretty_text)


def parse_saved_config(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config in ``checkpoint``, without executing it. A value that is no literal becomes its source text."""
    text = (checkpoint.get('meta') or {}).get('cfg')
    try:
        statements = ast.parse(text).body if isinstance(text, str) else []
    except SyntaxError:  # mmengine writes arbitrary objects with str()
        return {}
    return {ast.unparse(each.targets[0]): _evaluate(each.value) for each in statements if isinstance(each, ast.Assign)}


def _evaluate(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == 'dict':
        return dict(*map(_evaluate, node.args), **{str(entry.arg): _evaluate(entry.value) for entry in node.keywords})
    if isinstance(node, ast.Dict):
        return {_evaluate(key): _evaluate(value) for key, value in zip(node.keys, node.values, strict=True) if key}
    if isinstance(node, (ast.List, ast.Tuple)):
        return (list if isinstance(node, ast.List) else tuple)(map(_evaluate, node.elts))
    try:
        return ast.literal_eval(node)
    except ValueError:
        return ast.unparse(node)
