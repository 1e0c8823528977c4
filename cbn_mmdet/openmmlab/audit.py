"""Checks that a config which specifies CBN also trains it."""

from collections.abc import Iterator
from typing import Any

from mmengine.config import Config
from mmengine.registry import MODELS
from torch import nn

from ..errors import SetupError
from ..norm import CBN, named_cbn_layers
from .config_tree import ConfigPath, walk_config


def iter_cbn_config_paths(model_cfg: Any) -> Iterator[ConfigPath]:
    """Yield the path of each dict in ``model_cfg`` whose ``type`` resolves to CBN."""
    for path, node in walk_config(model_cfg):
        norm_type = node.get('type')
        if isinstance(norm_type, str) and norm_type.split('.')[-1] == 'CBN':
            with MODELS.switch_scope_and_registry(None) as registry:
                norm_type = registry.get(norm_type)  # the name can be registered to a user's layer
        if norm_type is CBN:
            yield path


def specifies_cbn(cfg: Config) -> bool:
    """Return True if any entry of ``cfg`` has the type CBN."""
    return any(iter_cbn_config_paths(cfg.to_dict()))


def drop_cbn_variables(cfg: Config) -> None:
    """Remove top-level CBN variables such as ``norm_cfg``, which are stale once the model's norms are replaced."""
    for name in _find_cbn_variables(cfg):
        cfg.pop(name)


def check_variables_used(model: nn.Module, cfg: Config) -> None:
    """Raise SetupError if the config has a top-level CBN variable, but the model has no CBN.

    Args:
        model: The built model.
        cfg: The whole config.
    """
    names = _find_cbn_variables(cfg)
    if names and not any(named_cbn_layers(model)) and not any(iter_cbn_config_paths(cfg.get('model'))):
        raise SetupError(
            f"The config's {names[0]} specifies CBN, but nothing in its model uses that variable. Pass it to each "
            'part, as in model = dict(neck=dict(norm_cfg=norm_cfg)), or train with --norm CBN. '
            f'For a model without CBN, set {names[0]} = None.'
        )


def check_layers_train(model: nn.Module, model_cfg: Any) -> None:
    """Raise SetupError if a part that specifies CBN builds no CBN layer, or unintentionally freezes all of them.

    Args:
        model: The built model, in training mode.
        model_cfg: The config of ``model``.
    """
    for path in iter_cbn_config_paths(model_cfg):
        name, parts = _resolve_modules(model, path)
        layers = _list_cbn_layers(parts)
        if not layers:
            raise SetupError(
                f'{name} specifies CBN, but its {type(parts[0]).__name__} builds no norm layer. Use a variant '
                "with convolutions (for a box head, type='Shared4Conv1FCBBoxHead'), or remove its norm_cfg."
            )
        if any(layer.training for _, layer in layers):
            continue
        # Frozen norm parameters show that a part is frozen intentionally, unless no CBN layer in the model trains.
        # Caffe-style configs freeze them by default, so they show no intent there.
        trainable_names = [key for key, layer in layers if any(p.requires_grad for p in layer.parameters())]
        is_caffe = any(getattr(part, 'style', None) == 'caffe' for part in parts)
        if trainable_names or is_caffe or not any(layer.training for _, layer in named_cbn_layers(model)):
            raise SetupError(
                f'{name} specifies CBN, but all of its {len(layers)} CBN layers, '
                f'such as {(trainable_names or layers[0])[0]}, stay in evaluation mode. Set {name}.norm_eval=False'
                f'{"" if trainable_names else " and, in its norm_cfg, requires_grad=True"}; '
                "or, to freeze them, use type='BN'."
            )


def check_layers_paired(model: nn.Module, model_cfg: Any) -> None:
    """Raise SetupError if a part that specifies CBN has no CBN layer that is paired with a convolution.

    Args:
        model: The built model, after a training forward pass.
        model_cfg: The config of ``model``.
    """
    for path in iter_cbn_config_paths(model_cfg):
        name, parts = _resolve_modules(model, path)
        called_layers = {key: layer for key, layer in _list_cbn_layers(parts) if layer.calls.count}
        if called_layers and all(layer.history is None for layer in called_layers.values()):
            raise SetupError(
                f'{name} specifies CBN, but none of its CBN layers, such as {next(iter(called_layers))}, directly '
                "follows a Conv2d, so all would train as plain BatchNorm. Use type='GN' or 'BN' there."
            )


def _find_cbn_variables(cfg: Config) -> list[str]:
    """Return the top-level keys such as ``norm_cfg = dict(type='CBN')`` or ``norm = dict(norm_cfg=...)``."""
    return [
        name
        for name, value in cfg.to_dict().items()
        if name != 'model' and any(len(path) <= 1 for path in iter_cbn_config_paths(value))
    ]


def _resolve_modules(model: nn.Module, path: ConfigPath) -> tuple[str, list[nn.Module]]:
    """Return the name and the deepest modules along ``path``. A wrapper can build one config as student and teacher."""
    names, parts = ['model'], [model]
    for key, next_key in zip(map(str, path), (*path[1:], None), strict=True):
        children = [child for part in parts for name, child in part.named_children() if name == key]
        # A wrapper's child names can differ from its config keys.
        if not children and isinstance(next_key, str):
            children = [child for part in parts for child in part.children() if next_key in child._modules]
        if not children:
            break
        names, parts = [*names, key], children
    return '.'.join(names), parts


def _list_cbn_layers(parts: list[nn.Module]) -> list[tuple[str, CBN]]:
    return [named_layer for part in parts for named_layer in named_cbn_layers(part)]
