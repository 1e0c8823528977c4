"""``--norm``, ``--backbone`` and ``--head``: the ``norm_cfg`` of each model part."""

import copy
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from mmengine.config import Config
from mmengine.registry import MODELS, init_default_scope
from torch import nn

from ..errors import SetupError
from ..norm import named_cbn_layers
from ..openmmlab import audit
from ..openmmlab.config_tree import walk_config
from .config import get_custom_imports, is_classifier
from .norm_names import BASE, MODEL_PARTS, SEGMENTATION_HEADS, resolve_norms_by_part

CONFIG_KEYS = {'backbone': 'backbone', 'neck': 'neck', 'box_head': 'bbox_head', 'mask_head': 'mask_head'}
_ALL_PARTS = (*MODEL_PARTS, *SEGMENTATION_HEADS)


def apply_norm_flags(cfg: Config, flags: Mapping[str, Any]) -> list[str]:
    """Apply the norm flags to ``cfg`` in place.

    Args:
        cfg: The config to modify.
        flags: The parsed arguments, with the keys ``norm``, ``backbone`` and ``head``.

    Returns:
        A note for each requested part that accepts no norm and is unchanged.
    """
    setter = NormSetter(cfg)
    requested = {part: norm for part, norm in _resolve_changes(flags).items() if setter.has_part(part)}
    applicable = {part: norm for part, norm in requested.items() if setter.accepts_norm(part)}
    for flag in ('norm', 'backbone', 'head'):
        parts = _resolve_changes({flag: flags[flag]}).keys()
        if parts and flags[flag] != 'none' and not parts & applicable.keys():
            raise SetupError(
                f'--{flag} {flags[flag]} matches no part of this model that accepts a norm. Remove the flag.'
            )
    setter.apply_norms(cfg, applicable)
    if applicable:
        _add_custom_import(cfg)
    return [
        f'{_get_config_key(part)}: unchanged, because {setter.find_type_without_norm(part)} accepts no norm'
        for part in requested
        if part not in applicable
    ]


class NormSetter:
    """Sets the norms in the config ``base``, or in copies of it."""

    def __init__(self, base: Config) -> None:
        self.base = base
        self._group_counts: dict[str, int] = {}
        init_default_scope(base.get('default_scope', 'mmdet'))

    def apply_norms(self, cfg: Config, norms: Mapping[str, str], **cbn_options: Any) -> None:
        """Set the norms in ``cfg`` in place.

        Args:
            cfg: The base config or a copy of it.
            norms: The norm name for each model part.
            **cbn_options: Options for the parts that get CBN.
        """
        changes = {part: norm for part, norm in norms.items() if norm != BASE}
        if any(norm == 'GN' and part not in self._group_counts for part, norm in changes.items()):
            self._group_counts |= self._count_groups(changes.keys())
        for part, norm in changes.items():
            _set_norm(cfg, part, self._build_norm_cfg(part, norm, cbn_options), frozen=norm == 'FrozenBN')
            audit.drop_cbn_variables(cfg)

    def has_part(self, part: str) -> bool:
        return bool(_find_part_cfgs(self.base, part))

    def accepts_norm(self, part: str) -> bool:
        """Return True if ``part`` builds layers from its ``norm_cfg``. A box head without convolutions does not."""
        return self.find_type_without_norm(part) is None

    def find_type_without_norm(self, part: str) -> str | None:
        """Return the type of the first module of ``part`` that accepts no norm, or None if all accept one."""
        cfg = copy.deepcopy(self.base)
        _set_norm(cfg, part, dict(type='CBN'), frozen=False)
        return next((str(node.get('type')) for node in _find_part_cfgs(cfg, part) if not _builds_cbn(node, part)), None)

    def check_parts_accept_norms(self, parts: Iterable[str]) -> None:
        """Raise SetupError if one of ``parts`` would not train the norm that it is given."""
        cfg = copy.deepcopy(self.base)
        for part in parts:
            _set_norm(cfg, part, dict(type='CBN'), frozen=False)
        audit.check_layers_train(MODELS.build(cfg.model).train(), cfg.model)

    def _build_norm_cfg(self, part: str, norm: str, cbn_options: dict[str, Any]) -> dict[str, Any] | None:
        if norm == 'CBN':
            return dict(type='CBN', **cbn_options)
        if norm == 'GN':
            return dict(type='GN', num_groups=self._group_counts[part])
        if norm == 'none':
            return dict(type='cbn_mmdet.openmmlab.no_norm.NoNorm') if part == 'backbone' else None
        if norm == 'FrozenBN' and part != 'backbone':
            raise SetupError(
                'FrozenBN needs pretrained statistics, which only a backbone has. Pass it to --backbone, '
                'and another norm to --head.'
            )
        special_cases: dict[str, dict[str, Any]] = {
            'FrozenBN': dict(type='BN', requires_grad=False),
            'IN': dict(type='IN', affine=True),
            'LN': dict(type='GN', num_groups=1),
        }
        return special_cases.get(norm, dict(type=norm))

    def _count_groups(self, parts: Collection[str]) -> dict[str, int]:
        """Return each part's GN group count: at most 32, a divisor of every width, with at least 2 channels a group."""
        cfg = copy.deepcopy(self.base)
        for part in parts:
            _set_norm(cfg, part, dict(type='BN'), frozen=False)
        layers = [
            (name.split('.'), layer.num_features)
            for name, layer in MODELS.build(cfg.model).named_modules()
            if isinstance(layer, nn.BatchNorm2d)
        ]
        return {
            part: max(1, math.gcd(64, *(width for path, width in layers if _get_config_key(part) in path)) // 2)
            for part in parts
        }


def _resolve_changes(flags: Mapping[str, Any]) -> dict[str, str]:
    return {part: norm for part, norm in resolve_norms_by_part(flags, _ALL_PARTS).items() if norm != BASE}


def _get_config_key(part: str) -> str:
    return CONFIG_KEYS.get(part, part)


def _builds_cbn(node: dict[str, Any], part: str) -> bool:
    try:
        module = MODELS.build(node)
    except TypeError as error:
        # Any other error is raised again, with its cause, when the whole model is built.
        return not re.search(r"argument '(norm_cfg|norm_eval)'", str(error))
    parents = [module.get_submodule(name.rpartition('.')[0]) for name, _ in named_cbn_layers(module)]
    if part in SEGMENTATION_HEADS and not all(map(_has_conv2d, parents)):
        return False  # the head applies its norm_cfg to tokens or points, as in Segmenter and PointRend
    return bool(parents)


def _has_conv2d(module: nn.Module) -> bool:
    return any(isinstance(child, nn.Conv2d) for child in module.children())


def _add_custom_import(cfg: Config) -> None:
    """Add this package to ``custom_imports``, so that mmdet's own tools can load the saved config."""
    names = list(dict.fromkeys([*get_custom_imports(cfg), 'cbn_mmdet']))
    cfg.custom_imports = {**(cfg.get('custom_imports') or {}), 'imports': names}


def _find_part_cfgs(cfg: Config, part: str) -> list[dict[str, Any]]:
    """Return the configs of ``part``. There are several if it is a list, as in Cascade R-CNN."""
    if part == 'neck' and is_classifier(cfg):  # a classifier's neck is only a pooling layer
        return []
    return [
        node
        for path, node in walk_config(cfg.model)
        if [key for key in path if isinstance(key, str)][-1:] == [_get_config_key(part)]
    ]


def _set_norm(cfg: Config, part: str, norm_cfg: dict[str, Any] | None, frozen: bool) -> None:
    for node in _find_part_cfgs(cfg, part):
        node['norm_cfg'] = copy.copy(norm_cfg)
        if part == 'backbone':
            node['norm_eval'] = frozen
