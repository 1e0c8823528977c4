"""``--batch-size`` and ``--epochs``: the batch size, the run length, and the entries that depend on them."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from mmengine.config import Config

from ..openmmlab.config_tree import walk_config
from .optimizer import scale_learning_rate

Node = dict[str, Any]

_DURATION_KEYS = (
    *('max_iters', 'max_epochs', 'val_begin', 'val_interval', 'interval'),
    *('begin', 'end', 'T_max', 'step_size', 'num_last_epochs', 'switch_epoch'),
)
_MAX_WARMUP_FRACTION = 0.1


def is_iteration_based(cfg: Config) -> bool:
    """Return True if the run length is given in iterations, not in epochs."""
    return 'max_epochs' not in cfg.train_cfg


def has_builtin_iteration_loop(cfg: Config) -> bool:
    """Return True if ``cfg`` uses mmengine's own ``IterBasedTrainLoop``."""
    return cfg.train_cfg.get('type') == 'IterBasedTrainLoop' or cfg.train_cfg.get('by_epoch') is False


def set_batch_size(cfg: Config, batch_size: int) -> None:
    """Set the batch size in place. The learning rate scales linearly, and the number of images seen is unchanged.

    Args:
        cfg: The config to modify.
        batch_size: Images per device.
    """
    ratio = Fraction(batch_size, cfg.train_dataloader.batch_size)
    cfg.train_dataloader.batch_size = batch_size
    scale_learning_rate(cfg, float(ratio))
    if 'base_batch_size' in (cfg.get('auto_scale_lr') or {}):
        cfg.auto_scale_lr.base_batch_size *= float(ratio)  # prevents a second scaling
    _scale_schedulers(cfg, by_epoch=False, ratio=1 / ratio)
    if is_iteration_based(cfg):
        _scale_durations([cfg.train_cfg, *_get_checkpoint_hooks(cfg)], 1 / ratio)


def set_epochs(cfg: Config, epochs: int, epoch_length: int) -> None:
    """Set the run length in place.

    Schedule milestones keep their relative positions. Validation and checkpoint intervals never grow.

    Args:
        cfg: The config to modify.
        epochs: The new length, in epochs.
        epoch_length: Iterations per epoch.
    """
    length = epochs * epoch_length if is_iteration_based(cfg) else epochs
    ratio = Fraction(length, _get_run_length(cfg))
    _scale_schedule(cfg, ratio)
    intervals = [(cfg.train_cfg, 'val_interval'), (cfg.train_cfg, 'val_begin')]
    intervals += [(hook, 'interval') for hook in _get_checkpoint_hooks(cfg)]
    original_intervals = [(node, key, node[key]) for node, key in intervals if key in node]
    _scale_durations([cfg.train_cfg, *_get_checkpoint_hooks(cfg)], ratio)
    for node, key, original in original_intervals:
        node[key] = min(node[key], original)


def extend_schedule(cfg: Config) -> None:
    """Scale a schedule that ends before the run does, as it would after an increase of ``max_epochs``."""
    ends = [
        node.get('end') or node.get('begin', 0) + (node.get('T_max') or _get_run_length(cfg))
        for node in _get_schedulers(cfg, by_epoch=not is_iteration_based(cfg))
        if node is not _find_warmup(cfg)
    ]
    if ends and max(ends) < _get_run_length(cfg):
        _scale_schedule(cfg, Fraction(_get_run_length(cfg)) / Fraction(max(ends)))


def limit_warmup(cfg: Config, epoch_length: int) -> None:
    """Limit the warmup to a tenth of the run.

    Args:
        cfg: The config to modify.
        epoch_length: Iterations per epoch.
    """
    if warmup := _find_warmup(cfg):
        iterations = _get_run_length(cfg) * (1 if is_iteration_based(cfg) else epoch_length)
        _set_warmup_end(cfg, min(warmup['end'], round(_MAX_WARMUP_FRACTION * iterations)))


def _get_run_length(cfg: Config) -> int:
    return int(cfg.train_cfg['max_iters' if is_iteration_based(cfg) else 'max_epochs'])


def _get_checkpoint_hooks(cfg: Config) -> list[Node]:
    hook = (cfg.get('default_hooks') or {}).get('checkpoint')
    return [hook] if hook else []


def _get_schedulers(cfg: Config, by_epoch: bool) -> list[Node]:
    nodes = walk_config(cfg.get('param_scheduler'))
    return [node for _, node in nodes if 'type' in node and node.get('by_epoch', True) == by_epoch]


def _find_warmup(cfg: Config) -> Node | None:
    """Return the first increasing, iteration-based scheduler. An epoch-based warmup already scales with the dataset."""
    for node in _get_schedulers(cfg, by_epoch=False):
        type_name = str(node['type'])
        is_increasing = 'Warmup' in type_name or (
            'LinearLR' in type_name and node.get('start_factor', 0) < node.get('end_factor', 1)
        )
        if is_increasing and not node.get('begin') and 'end' in node:
            return node
    return None


def _set_warmup_end(cfg: Config, end: int) -> None:
    """Set the end of the warmup, and the beginning of the schedulers that follow it."""
    if warmup := _find_warmup(cfg):
        end = max(end, 2)  # a one-step LinearLR would stay at its start_factor
        for node in _get_schedulers(cfg, by_epoch=False):
            if node.get('begin') == warmup['end'] and end < node.get('end', math.inf):
                if node.get('T_max'):
                    node['T_max'] = max(1, node['T_max'] + node['begin'] - end)
                node['begin'] = end
        warmup['end'] = end


def _scale_schedule(cfg: Config, ratio: Fraction) -> None:
    """Scale the schedule by ``ratio``, in the loop's own unit. The warmup keeps its length."""
    warmup = _find_warmup(cfg)
    end = warmup and warmup['end']
    _scale_schedulers(cfg, not is_iteration_based(cfg), ratio)
    if end:
        _set_warmup_end(cfg, end)
    if not is_iteration_based(cfg):  # YOLOX and RTMDet switch their augmentation by epoch
        hooks = cfg.get('custom_hooks') or []
        _scale_durations([hook for hook in hooks if hook.keys() & {'num_last_epochs', 'switch_epoch'}], ratio)


def _scale_schedulers(cfg: Config, by_epoch: bool, ratio: Fraction) -> None:
    nodes = _get_schedulers(cfg, by_epoch)
    full_period_nodes = [node for node in nodes if node.get('T_max') == node.get('end', 0) - node.get('begin', 0)]
    _scale_durations(nodes, ratio)
    for node in nodes:
        # mmengine rejects an interval that rounding made empty.
        if node.get('begin', 0) >= node.get('end', math.inf):
            node['end'] = node['begin'] + 1
    for node in full_period_nodes:
        node['T_max'] = node['end'] - node.get('begin', 0)
    if warmup := _find_warmup(cfg):
        _set_warmup_end(cfg, warmup['end'])


def _scale_durations(nodes: Iterable[Node], ratio: Fraction) -> None:
    for node in nodes:
        for key in _DURATION_KEYS:
            if (node.get(key) or 0) > 0:
                node[key] = math.ceil(node[key] * ratio)
        if 'milestones' in node:
            node['milestones'] = [math.ceil(milestone * ratio) for milestone in node['milestones']]
        if node.get('dynamic_intervals'):
            node['dynamic_intervals'] = [
                (math.ceil(start * ratio), interval) for start, interval in node['dynamic_intervals']
            ]
