"""The hooks that connect CBN layers to a Detectron2 trainer."""

import logging
from functools import partial, wraps
from typing import Any

from detectron2.engine import EvalHook, HookBase, PeriodicCheckpointer, TrainerBase
from detectron2.utils import comm
from tabulate import tabulate  # type: ignore[import-untyped]

from ..norm import Clock, named_cbn_layers
from ..training import TrainingRun, average_running_statistics


class CBNHook(HookBase):
    run: TrainingRun | None = None

    def before_train(self) -> None:
        trainer = self.trainer
        batch_size = getattr(getattr(trainer, 'data_loader', None), 'batch_size', None)
        log = logging.getLogger('detectron2.cbn').info  # Detectron2 gives handlers to its own loggers only
        render = partial(
            tabulate, headers='firstrow', tablefmt='plain', disable_numparse=True
        )  # Detectron2 has no rich
        self.run = TrainingRun(trainer.model, Clock(trainer.iter, trainer.max_iter), batch_size, log, render)

    def before_step(self) -> None:
        assert self.run
        self.run.start_iteration(self.trainer.iter)

    def after_step(self) -> None:
        assert self.run
        self.run.finish_iteration()

    def after_train(self) -> None:
        if self.run:  # Detectron2 calls this after a failed before_train too
            self.run.detach_clock()


class SyncStatisticsHook(HookBase):
    """Averages the running statistics over the ranks before each evaluation and checkpoint."""

    def before_train(self) -> None:
        hooks = self.trainer._hooks
        periods = [hook.period for hook in hooks if isinstance(hook, PeriodicCheckpointer)]
        periods += [hook._period for hook in hooks if isinstance(hook, EvalHook)]
        # Only the main process has a checkpoint hook.
        self.periods = {period for rank_periods in comm.all_gather(periods) for period in rank_periods if period > 0}

    def after_step(self) -> None:
        step_count = self.trainer.iter + 1
        if step_count == self.trainer.max_iter or any(step_count % period == 0 for period in self.periods):
            average_running_statistics(self.trainer.model)


def install() -> None:
    """A layer cannot reach its trainer, and a forgotten hook would restart the burn-in at each resume."""
    original = TrainerBase.train

    @wraps(original)
    def train(trainer: Any, start_iter: int, max_iter: int) -> None:
        uses_cbn = hasattr(trainer, 'model') and any(named_cbn_layers(trainer.model))
        if uses_cbn and not any(isinstance(hook, CBNHook) for hook in trainer._hooks):
            trainer.register_hooks([CBNHook()])
        if uses_cbn and not any(isinstance(hook, SyncStatisticsHook) for hook in trainer._hooks):
            hooks = trainer._hooks
            trainer.register_hooks([SyncStatisticsHook()])
            # After PreciseBN, which precedes the hooks that read the statistics.
            readers = (EvalHook, PeriodicCheckpointer, SyncStatisticsHook)
            hooks.insert(next(index for index, hook in enumerate(hooks) if isinstance(hook, readers)), hooks.pop())
        original(trainer, start_iter, max_iter)

    TrainerBase.train = train
