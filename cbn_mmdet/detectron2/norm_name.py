"""Registering "CBN" as a norm name in Detectron2."""

from collections.abc import Callable
from typing import Any

from detectron2 import layers, modeling
from torch import nn

from ..norm import CBN
from . import audit
from .patching import patch_in_all_modules


def register_norm(**options: Any) -> None:
    """Make ``NORM: "CBN"`` build a :class:`~cbn_mmdet.CBN`. Call this in each process.

    Args:
        **options: The keyword arguments of each CBN layer.
    """
    CBN(1, **options)  # validate the options now, not while a model is built

    def get_norm(original: Callable[..., Any], norm: Any, out_channels: int) -> nn.Module | None:
        if norm != audit.NORM_NAME:
            return original(norm, out_channels)
        layer = CBN(out_channels, **options)
        audit.record_config_path(layer, norm)
        return layer

    patch_in_all_modules(layers.get_norm, get_norm)  # its table of norms is a local variable
    patch_in_all_modules(modeling.build_model, audit.build_and_check_model)
