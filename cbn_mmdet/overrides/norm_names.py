"""The values of ``--norm``, ``--backbone`` and ``--head``. The parser imports this, so it must not need mmengine."""

from collections.abc import Mapping, Sequence
from typing import Any

BASE = 'base'
"""Keep the norm that the config specifies for that model part."""

NORMS = (BASE, 'none', 'FrozenBN', 'BN', 'SyncBN', 'GN', 'IN', 'LN', 'BRN', 'CBN')
MODEL_PARTS = ('backbone', 'neck', 'box_head', 'mask_head')
SEGMENTATION_HEADS = ('decode_head', 'auxiliary_head')
"""mmsegmentation's parts. The flags reach them, but they are not axes of a study."""


def resolve_norms_by_part(flags: Mapping[str, Any], parts: Sequence[str] = MODEL_PARTS) -> dict[str, str]:
    """Resolve the norm flags. The most specific flag takes precedence.

    Args:
        flags: Norm names by flag: ``norm`` (all parts), ``head`` (all but the backbone), or a model part.
        parts: The model parts to resolve.

    Returns:
        The norm name for each of ``parts``.
    """
    default = flags.get('norm') or BASE
    head = flags.get('head') or default
    return {part: flags.get(part) or (default if part == 'backbone' else head) for part in parts}
