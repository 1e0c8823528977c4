"""Converting a model's BatchNorm layers to CBN, and back."""

import sys
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd

from .assembly import FROZEN_OPTIONS, record_parents, remove_model_hooks
from .conv_hooks import register_conv_hooks
from .layer import CBN, named_cbn_layers

_FUSED = 'timm.layers.BatchNormAct2d'
_SYNC_FUSED = 'timm.layers.SyncBatchNormAct'
_FROZEN_FUSED = 'timm.layers.FrozenBatchNormAct2d'
_TENSOR_NAMES = ('weight', 'bias', 'running_mean', 'running_var')


def convert_to_cbn(model: nn.Module, *, thaw: bool = False, **options: Any) -> nn.Module:
    """Replace each BatchNorm layer with a :class:`CBN`, in place. One warning names each norm that is left.

    It takes ``nn.BatchNorm2d``, ``nn.SyncBatchNorm`` and timm's versions with an activation, which is kept. Other
    subclasses may compute something else. Parameters and buffers are shared with the old layers, so an existing
    optimizer stays valid.

    Args:
        model: Any module.
        thaw: Also convert frozen BatchNorm layers, except after a frozen convolution. Their scales and shifts become
            new parameters, so build the optimizer afterwards.
        options: The keyword arguments of :class:`CBN`.

    Returns:
        ``model``, or its replacement if it is itself a norm.
    """
    CBN(1, **options)  # invalid options fail before anything is replaced
    replacements, skipped, previous = {}, defaultdict(list), None
    for name, module in model.named_modules():
        if isinstance(module, (_ConvNd, nn.Linear)):
            previous = module
        elif not isinstance(module, CBN) and _is_norm(module):
            if reason := _get_skip_reason(module, previous, thaw):
                skipped[f'{type(module).__name__}, {reason}'].append(name)
            else:
                replacements[module] = _build_cbn(module, options)
    description = ''.join(f'\n  {reason}: {", ".join(names)}' for reason, names in skipped.items())
    if not replacements and not any(named_cbn_layers(model)):
        raise ValueError(
            f'convert_to_cbn found no nn.BatchNorm2d in this {type(model).__name__}. Build the model with it.'
            + (f' These norms cannot be converted:{description}' if skipped else '')
        )
    if skipped:
        warnings.warn(f'convert_to_cbn left these norms unchanged:{description}', stacklevel=2)
    model = _replace_modules(model, replacements)
    record_parents(model.modules())
    register_conv_hooks(model)
    return model


def convert_to_bn(model: nn.Module) -> nn.Module:
    """Replace each :class:`CBN` with BatchNorm, in place, and remove this package's hooks.

    Args:
        model: Any module.

    Returns:
        ``model``, or its replacement if it is itself a CBN layer.
    """
    fused = _get_imported_class(_FUSED)
    replacements: dict[nn.Module, nn.Module] = {
        layer: _rebuild_layer(layer, fused if fused and isinstance(layer, fused) else nn.BatchNorm2d, {})
        for _, layer in named_cbn_layers(model)
    }
    model = _replace_modules(model, replacements)
    remove_model_hooks(model)
    for module in model.modules():
        vars(module).pop(FROZEN_OPTIONS, None)
    return model


def restore_cbn(unfrozen: nn.Module, options: dict[str, Any]) -> nn.Module:
    """Convert the BatchNorm that a library built from a frozen CBN layer. Any other module is returned unchanged."""
    return _build_cbn(unfrozen, options) if _is_plain_batchnorm(unfrozen) else unfrozen


def _is_norm(module: nn.Module) -> bool:
    return isinstance(module, (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)) or _is_frozen_batchnorm(module)


def _is_frozen_batchnorm(module: nn.Module) -> bool:
    """Each library has its own class, with these buffers."""
    return not isinstance(module, _NormBase) and all(module._buffers.get(name) is not None for name in _TENSOR_NAMES)


def _is_plain_batchnorm(module: nn.Module) -> bool:
    return type(module) in (nn.BatchNorm2d, nn.SyncBatchNorm) or _has_type(module, _FUSED, _SYNC_FUSED)


def _get_skip_reason(norm: nn.Module, previous: nn.Module | None, thaw: bool) -> str | None:
    """``previous`` is the last convolution or linear layer that was registered before ``norm``."""
    if isinstance(norm, nn.SyncBatchNorm) and isinstance(previous, (nn.Linear, nn.Conv1d, nn.Conv3d)):
        return f'after a {type(previous).__name__}'
    if not _is_frozen_batchnorm(norm):
        return None if _is_plain_batchnorm(norm) else 'not a plain 2-dimensional BatchNorm'
    if not thaw:
        return 'frozen (pass thaw=True to train it as CBN, and build the optimizer afterwards)'
    if previous is not None and not any(parameter.requires_grad for parameter in previous.parameters()):
        return 'after a frozen convolution (set its requires_grad=True to train this stage)'
    return None if _has_type(norm, _FROZEN_FUSED) or _computes_batchnorm(norm) else "whose output is not BatchNorm's"


@torch.no_grad()
def _computes_batchnorm(frozen: Any) -> bool:
    """Compare the outputs at the running mean, and one standard deviation to either side of it."""
    steps = frozen.running_mean.new_tensor([-1, 0, 1])
    x = (frozen.running_mean[:, None] + frozen.running_var.sqrt()[:, None] * steps)[None, :, None]
    expected = _thaw_layer(frozen).eval()(x)
    return bool((frozen.forward(x) - expected).norm() <= max(1e-3, 8 * torch.finfo(x.dtype).eps) * expected.norm())


def _get_imported_class(class_name: str) -> Any:
    """Return None if the class's library has not been imported, and so is in no model."""
    module, _, name = class_name.rpartition('.')
    return getattr(sys.modules.get(module), name, None)


def _has_type(module: nn.Module, *class_names: str) -> bool:
    return type(module) in map(_get_imported_class, class_names)


def _build_cbn(old: nn.Module, options: dict[str, Any]) -> nn.Module:
    layer_type = CBN
    if _has_type(old, _FUSED, _SYNC_FUSED, _FROZEN_FUSED):
        from .fused import CBNAct2d

        layer_type = CBNAct2d
    return _rebuild_layer(old, layer_type, options)


def _rebuild_layer(old: nn.Module, new_type: type[_BatchNorm], options: dict[str, Any]) -> nn.Module:
    source: Any = _thaw_layer(old) if _is_frozen_batchnorm(old) else old
    arguments = {name: getattr(source, name) for name in ('eps', 'momentum', 'affine', 'track_running_stats')}
    new = new_type(source.num_features, **{**arguments, **options})
    for name in (*_TENSOR_NAMES, 'num_batches_tracked'):
        setattr(new, name, getattr(source, name))
    for name, child in old.named_children():  # timm's dropout and activation
        setattr(new, name, child)
    for name in vars(new):
        if name.startswith(('_forward_hooks', '_forward_pre_hooks')):  # feature extractors rely on them
            vars(new)[name] = vars(old)[name]
    new.training = old.training
    return new


def _replace_modules(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> nn.Module:
    """Each layer has one replacement, so a layer with two parents stays shared."""
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child is not None and child in replacements:
                setattr(parent, name, replacements[child])
    return replacements.get(model, model)


@torch.no_grad()
def _thaw_layer(frozen: Any) -> nn.BatchNorm2d:
    layer = nn.BatchNorm2d(len(frozen.weight), device=frozen.weight.device, dtype=frozen.weight.dtype)
    for name in _TENSOR_NAMES:
        getattr(layer, name).copy_(getattr(frozen, name))
    if eps := getattr(frozen, 'eps', layer.eps):
        layer.eps = eps
    else:  # as in torchvision's first COCO weights. Training needs an eps, and the scale compensates for it.
        layer.weight.mul_((1 + layer.eps / frozen.running_var).sqrt())
    return layer
