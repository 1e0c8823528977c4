"""The norms of the base config, for the model parts that a study does not change."""

import copy
from collections import Counter
from typing import Any

from mmengine.config import Config
from mmengine.registry import MODELS
from torch import nn

from ..norm import CBN
from ..norm.renorm import BatchRenorm2d
from ..overrides.norms import CONFIG_KEYS

_NORM_NAMES: dict[type[nn.Module], str] = {  # subclasses first
    CBN: 'CBN',
    BatchRenorm2d: 'BRN',
    nn.SyncBatchNorm: 'SyncBN',
    nn.BatchNorm2d: 'BN',
    nn.GroupNorm: 'GN',
    nn.InstanceNorm2d: 'IN',
    nn.LayerNorm: 'LayerNorm',
}


def detect_base_norms(cfg: Config) -> dict[str, str]:
    """Return the norm name of each part, from the built model, as a part without ``norm_cfg`` has a default."""
    layers: list[tuple[list[str], Any]] = [
        (name.split('.'), layer)
        for name, layer in MODELS.build(copy.deepcopy(cfg.model)).train().named_modules()
        if isinstance(layer, tuple(_NORM_NAMES))
    ]
    return {
        part: _get_most_common_norm([layer for path, layer in layers if key in path])
        for part, key in CONFIG_KEYS.items()
    }


def _get_most_common_norm(layers: list[nn.Module]) -> str:
    names = Counter(
        next(name for layer_type, name in _NORM_NAMES.items() if isinstance(layer, layer_type))
        for layer in layers
        if layer.training or getattr(layer, 'running_mean', None) is None
    )
    if not names:
        return 'FrozenBN' if layers else 'none'
    return names.most_common(1)[0][0]
