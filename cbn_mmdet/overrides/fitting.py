"""The settings that ``train`` derives from the data. A checkpoint needs them, so they are recorded in its config."""

from collections.abc import Iterable, Mapping
from typing import Any

from mmengine.config import Config

from ..data.annotations import SplitAnnotations
from ..openmmlab.config_text import parse_saved_config
from ..openmmlab.config_tree import ConfigPath, format_config_path, walk_config
from .anchors import propose_anchor_scales
from .image_size import set_image_size
from .limits import propose_limits
from .sources import is_set_by_user

_RECORD_KEY = 'fitted_settings'
"""A top-level entry with ``image_size`` and the changed model entries, by dotted name."""


def fit_image_size(cfg: Config, size: int) -> None:
    """Apply ``--image-size`` to ``cfg``, and record it."""
    set_image_size(cfg, size)
    _record_settings(cfg, dict(image_size=size))


def fit_anchors(cfg: Config, option_keys: Iterable[str], labels: SplitAnnotations) -> list[str]:
    """Rescale anchors that match few boxes of ``labels``, unless the user set them. Return notes on what was done."""
    entries, reason = propose_anchor_scales(cfg, labels)
    is_fixed = any(is_set_by_user(cfg, option_keys, path) for path in entries)  # they must all scale together
    return _apply_entries(cfg, entries, reason, entries if is_fixed else ())


def fit_limits(cfg: Config, option_keys: Iterable[str], object_count: int, is_trained: bool = False) -> list[str]:
    """Raise the limits for an image with ``object_count`` objects, unless the user set them. Return notes."""
    entries, reason = propose_limits(cfg, object_count, is_trained)
    return _apply_entries(cfg, entries, reason, [path for path in entries if is_set_by_user(cfg, option_keys, path)])


def restore_fitted_settings(cfg: Config, option_keys: Iterable[str], checkpoint: Mapping[str, Any]) -> None:
    """Apply the settings that were fitted for ``checkpoint``, if ``cfg`` is not the config that its run saved.

    Args:
        cfg: The config to modify.
        option_keys: The keys of ``--cfg-options``, which take precedence.
        checkpoint: The loaded checkpoint.
    """
    record = parse_saved_config(checkpoint).get(_RECORD_KEY)
    if not record or _RECORD_KEY in cfg:
        return
    if 'image_size' in record and not any(key.startswith('test_dataloader.dataset.pipeline') for key in option_keys):
        fit_image_size(cfg, record['image_size'])
    paths = [(*path, key) for path, node in walk_config(cfg.model, ('model',)) for key in node]
    entries = {path: record[name] for path in paths if (name := format_config_path(path)) in record}
    _apply_entries(cfg, entries, '', [path for path in entries if is_set_by_user(cfg, option_keys, path)])


def _apply_entries(cfg: Config, entries: dict[ConfigPath, Any], reason: str, fixed: Iterable[ConfigPath]) -> list[str]:
    kept = {format_config_path(path): entries[path] for path in fixed}
    changed = {name: value for path, value in entries.items() if (name := format_config_path(path)) not in kept}
    notes = []
    if changed:
        cfg.merge_from_dict(changed)
        _record_settings(cfg, changed)
        notes.append(f'{reason}. Set {_format_options(changed)}')
    if kept:
        notes.append(f'{reason}. Your own setting is kept; to change it: --cfg-options {_format_options(kept)}')
    return notes


def _record_settings(cfg: Config, settings: dict[str, Any]) -> None:
    cfg[_RECORD_KEY] = {**cfg.get(_RECORD_KEY, {}), **settings}


def _format_options(options: dict[str, Any]) -> str:
    return ' '.join(f'{name}={value}'.replace(' ', '') for name, value in options.items())
