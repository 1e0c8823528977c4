"""Checks that a config which specifies CBN also trains it.

Many scripts train without a trainer, and a trainer may not have the config. So a model is checked when it is built,
and raises at its first training forward pass. Evaluation still works.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from detectron2.config import CfgNode
from omegaconf import ListConfig
from torch import nn

from ..errors import SetupError
from ..norm import CBN, named_cbn_layers

NORM_NAME = 'CBN'

_FIXES = {
    'MODEL.RESNETS': 'Lower MODEL.BACKBONE.FREEZE_AT if that freezes every stage, or',
    'MODEL.ROI_BOX_HEAD': 'With StandardROIHeads, set NUM_CONV: 4 and NUM_FC: 1, or',
    'MODEL.ROI_MASK_HEAD': 'Set NUM_CONV: 4, or',
}


class _TaggedNormName(str):
    """The string "CBN", tagged with the config path that contains it."""

    config_path: str


def record_config_path(layer: CBN, name: str) -> None:
    """Record on ``layer`` the config path that ``name`` is tagged with, if any."""
    if isinstance(name, _TaggedNormName):
        vars(layer)['requested_by'] = name.config_path


def build_and_check_model(original: Callable[[CfgNode], nn.Module], cfg: CfgNode) -> nn.Module:
    """Build and check a YAML config. Each "CBN" entry is traced to its layers, so custom modules are checked too.

    Args:
        original: Detectron2's ``build_model``.
        cfg: The config.

    Returns:
        The model.
    """
    tagged_cfg = cfg.clone()
    config_paths = list(_tag_norm_names(tagged_cfg.MODEL, 'MODEL'))
    if not config_paths:
        return original(cfg)
    model = original(tagged_cfg)
    built_paths = {getattr(layer, 'requested_by', None) for _, layer in named_cbn_layers(model)}
    if not cfg.MODEL.MASK_ON:  # the usual way to turn a Mask R-CNN config into Faster R-CNN
        built_paths.add('MODEL.ROI_MASK_HEAD')
    for config_path in config_paths:
        if config_path not in built_paths:
            _register_training_error(
                model,
                f'{config_path} specifies CBN, but has no convolution to normalize. '
                f'{_FIXES.get(config_path, "Choose an architecture that has this part, or")} give it another norm.',
            )
    return model


def _tag_norm_names(node: CfgNode, config_path: str) -> Iterator[str]:
    for key, value in node.items():
        if isinstance(value, dict):
            yield from _tag_norm_names(value, f'{config_path}.{key}')
        elif value == NORM_NAME:
            node[key] = _TaggedNormName(NORM_NAME)
            node[key].config_path = config_path
            yield config_path


def instantiate_and_check(original: Callable[[Any], Any], cfg: Any) -> Any:
    """Instantiate and check one node of a LazyConfig. Detectron2 calls this recursively.

    Args:
        original: Detectron2's ``instantiate``.
        cfg: The node.

    Returns:
        The instantiated object.
    """
    built = original(cfg)
    is_module_config = isinstance(cfg, Mapping) and isinstance(built, nn.Module)
    if is_module_config and not any(named_cbn_layers(built)) and _specifies_cbn(cfg):
        _register_training_error(
            built,
            f'A {type(built).__name__} specifies CBN, but has no convolution to normalize. Give a head convolutions '
            'in conv_dims, lower the freeze_at of a backbone, or give it another norm.',
        )
    return built


def _specifies_cbn(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_specifies_cbn, value.values()))
    if isinstance(value, (list, ListConfig)):
        return any(map(_specifies_cbn, value))
    if isinstance(value, partial):
        return _specifies_cbn(value.func)
    if isinstance(value, type):
        return issubclass(value, CBN)
    if getattr(value, '__name__', None) == '<lambda>':
        return NORM_NAME in value.__code__.co_names
    return isinstance(value, str) and value == NORM_NAME


def _register_training_error(module: nn.Module, message: str) -> None:
    module.register_forward_pre_hook(partial(_raise_in_training, message))


def _raise_in_training(message: str, module: nn.Module, inputs: Any) -> None:
    if module.training:
        raise SetupError(message)
