"""A fallback for mmcv's compiled extension, so that mmdet runs on mmcv-lite.

The ops have the names and signatures of mmcv's, and write their results in place where those do.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any, NoReturn

from torch import nn

from . import deformable_ops, nms_ops, torchvision_ops, unfold_ops
from .config_tree import format_config_path, walk_config
from .op_helpers import raise_unavailable

_EXTENSION = 'mmcv._ext'
_OPS = (*torchvision_ops.OPS, *deformable_ops.OPS, *nms_ops.OPS, *unfold_ops.OPS)
_UNAVAILABLE_NMS_TYPES = ('nms_rotated', 'nms_quadri')
_SUPPORTED_MODULES = {  # of mmcv.ops
    *('carafe', 'deform_conv', 'focal_loss', 'masked_conv', 'modulated_deform_conv'),
    *('multi_scale_deform_attn', 'roi_align', 'roi_pool'),
}


def build_fallback() -> ModuleType:
    """Return a module with the interface of ``mmcv._ext``. An op without a fallback raises SetupError when called."""
    # The spec has no loader, so mmcv and mmengine still detect that the compiled ops are missing.
    extension = module_from_spec(ModuleSpec(_EXTENSION, None))
    vars(extension).update({op.__name__: op for op in _OPS}, __getattr__=_get_unavailable_op)
    return extension


def install_fallback() -> None:
    """Provide ``mmcv._ext`` unless mmcv has a compiled one."""
    if find_spec('mmcv') is not None and find_spec(_EXTENSION) is None:
        sys.modules[_EXTENSION] = build_fallback()


def is_fallback_active() -> bool:
    """Return True if ``mmcv._ext`` is this fallback."""
    return getattr(sys.modules.get(_EXTENSION), 'nms', None) is nms_ops.nms


def check_ops_available(model: nn.Module, model_cfg: Any) -> None:
    """Raise SetupError if a layer or an NMS setting needs an op that has no fallback, in training or in validation.

    Args:
        model: The built model.
        model_cfg: The config of ``model``.
    """
    if not is_fallback_active():
        return
    for name, layer in model.named_modules(prefix='model'):
        if op_name := _find_unavailable_op(layer):
            raise_unavailable(op_name, name)
    for path, node in walk_config(model_cfg, ('model',)):
        if node.get('type') in _UNAVAILABLE_NMS_TYPES:
            raise_unavailable(node['type'], format_config_path(path))


def _find_unavailable_op(layer: nn.Module) -> str | None:
    for layer_type in type(layer).__mro__:
        package, _, name = layer_type.__module__.rpartition('.')
        if package != 'mmcv.ops':
            continue
        if name == 'roi_align' and layer.pool_mode != 'avg':
            return torchvision_ops.MAX_ROI_ALIGN
        if name not in _SUPPORTED_MODULES and hasattr(sys.modules[layer_type.__module__], 'ext_module'):
            return name
    return None


def _get_unavailable_op(name: str) -> Callable[..., NoReturn]:
    if name.startswith('__'):
        raise AttributeError(name)
    return lambda *args, **kwargs: raise_unavailable(name)
