"""The hook that ties CBN layers to a Runner. It is registered without a config line."""

import math
from typing import Any

from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import IterBasedTrainLoop, Runner
from torch import nn

from ..norm import Clock, named_cbn_layers
from ..tables import format_plain_table
from ..training import TrainingRun
from . import audit


def uses_cbn(runner: Runner) -> bool:
    return any(named_cbn_layers(runner.model)) or audit.specifies_cbn(runner.cfg)


def register_hook_once(runner: Runner, kind: type[Hook]) -> None:
    if not any(isinstance(hook, kind) for hook in runner.hooks):
        runner.register_hook(kind())


class CBNHook(Hook):
    priority = 'HIGH'

    def before_train(self, runner: Runner) -> None:
        model = get_unwrapped_model(runner).train()
        audit.check_variables_used(model, runner.cfg)
        audit.check_layers_train(model, _model_cfg(runner))
        clock = Clock(runner.iter, runner.max_iters, _iters_per_epoch(runner))
        self.run = TrainingRun(model, clock, _batch_size(runner), runner.logger.info, format_plain_table)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self.run.before_iteration(runner.iter)

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.run.after_iteration()
        if self.run.is_first_iteration:
            audit.check_layers_paired(self.run.model, _model_cfg(runner))

    def after_train(self, runner: Runner) -> None:
        self.run.end()


def get_unwrapped_model(runner: Runner) -> nn.Module:
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def _model_cfg(runner: Runner) -> Any:
    return runner.cfg.get('model')


def _batch_size(runner: Runner) -> int:
    loader = runner.train_dataloader
    return loader.batch_size or getattr(loader.batch_sampler, 'batch_size', 1)


def _iters_per_epoch(runner: Runner) -> int:
    if isinstance(runner.train_loop, IterBasedTrainLoop):  # an infinite sampler's length ignores the other ranks
        return math.ceil(len(runner.train_dataloader.dataset) / (_batch_size(runner) * runner.world_size))
    return len(runner.train_dataloader)
