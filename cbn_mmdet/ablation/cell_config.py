"""Building the config of a cell from the base config."""

import copy
from argparse import Namespace

from mmengine.config import Config

from ..openmmlab.no_norm import NoNorm
from ..overrides import recipe
from ..overrides.norm_names import BASE, MODEL_PARTS
from ..overrides.norms import NormSetter
from ..overrides.optimizer import scale_learning_rate
from ..overrides.schedule import is_iteration_based
from .grid import POOLED_BN, Cell

__all__ = ['CellConfigBuilder', 'NoNorm']  # the configs of stored studies import NoNorm from this module


class CellConfigBuilder:
    """Builds the config that ``train`` would run with a cell's settings.

    Args:
        base: The config, with the data flags applied.
        args: The parsed arguments of the ablate command.
        image_count: The length of the training dataset.
    """

    def __init__(self, base: Config, args: Namespace, image_count: int) -> None:
        self.base, self.args, self.image_count, self.norms = base, args, image_count, NormSetter(base)

    def build_config(self, cell: Cell) -> Config:
        """Return a copy of the base config with the settings of ``cell``."""
        cfg = copy.deepcopy(self.base)
        recipe.apply_optimization_flags(cfg, self.args, cell.batch_size, self.args.gpus, self.image_count)
        scale_learning_rate(cfg, cell.lr_factor)
        cfg.randomness = {**cfg.get('randomness', {}), 'seed': cell.seed}
        norms = {part: 'BN' if norm == POOLED_BN else norm for part, norm in cell.norms.items()}
        self.norms.apply_norms(cfg, norms, window=cell.window, mode=cell.mode, **_get_burnin_options(cfg, cell.burnin))
        cfg.default_hooks.ablation = dict(type='cbn_mmdet.ablation.hook.ResultHook')
        cfg.default_hooks.checkpoint.update(max_keep_ckpts=1, save_best=None)
        return cfg

    def check_parts_accept_norms(self, cells: list[Cell]) -> None:
        """Raise SetupError if one of ``cells`` sets a norm in a model part that would not train it."""
        self.norms.check_parts_accept_norms(
            part for part in MODEL_PARTS if any(cell.norms[part] not in (BASE, 'none') for cell in cells)
        )


def _get_burnin_options(cfg: Config, fraction: float | None) -> dict[str, float]:
    if fraction is None:
        return {}
    if is_iteration_based(cfg):
        return dict(burnin_iters=round(fraction * cfg.train_cfg.max_iters))
    return dict(burnin_epochs=fraction * cfg.train_cfg.max_epochs)
