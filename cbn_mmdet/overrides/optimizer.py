"""Scaling the learning rate, and ``--auto-scale-lr``."""

from mmengine.config import Config

from ..errors import SetupError
from ..openmmlab.config_tree import walk_config

_ABSOLUTE_SCHEDULER_KEYS = ('eta_min', 'eta_max', 'min_value')


def scale_learning_rate(cfg: Config, factor: float) -> None:
    """Multiply the learning rate of every iteration by ``factor``, in place."""
    for path, node in walk_config(cfg.optim_wrapper):
        if path[-1:] == ('optimizer',) and 'lr' in node:
            node['lr'] *= factor
    for _, node in walk_config(cfg.get('param_scheduler')):
        type_name = getattr(node.get('type'), '__name__', str(node.get('type')))
        if type_name.endswith('LR') or node.get('param_name') == 'lr':
            for key in _ABSOLUTE_SCHEDULER_KEYS:
                if value := node.get(key):
                    node[key] = (
                        [each * factor for each in value] if isinstance(value, (list, tuple)) else value * factor
                    )


def enable_auto_scale_lr(cfg: Config) -> None:
    """Turn on ``auto_scale_lr`` in ``cfg``."""
    if 'base_batch_size' not in (cfg.get('auto_scale_lr') or {}):
        raise SetupError(
            '--auto-scale-lr requires the batch size that the learning rate was tuned for. Add '
            'auto_scale_lr = dict(base_batch_size=...) to the config.'
        )
    cfg.auto_scale_lr.enable = True


def apply_auto_scale_lr(cfg: Config, world_size: int) -> None:
    """Apply an enabled ``auto_scale_lr`` to ``cfg``. The Runner would not scale the schedulers' absolute values."""
    scaling = cfg.get('auto_scale_lr') or {}
    if scaling.get('enable') and 'base_batch_size' in scaling:
        total_batch_size = cfg.train_dataloader.get('batch_size', 1) * world_size
        scale_learning_rate(cfg, total_batch_size / scaling['base_batch_size'])
        scaling['base_batch_size'] = total_batch_size
