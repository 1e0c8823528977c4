"""Equal running statistics on all ranks whenever a model is validated or saved."""

from typing import Any

from mmengine.hooks import CheckpointHook, EMAHook, Hook
from mmengine.runner import Runner

from ..training import average_running_statistics


class SyncStatisticsHook(Hook):
    """Averages the running statistics over the ranks, so that the saved model is the validated one.

    mmengine's ``SyncBuffersHook`` misses checkpoints that are saved by iteration, and an EMA's buffers.
    """

    priority = 'LOW'  # after an EMA's update, and before the checkpoint hook

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        hooks = (hook for hook in runner.hooks if isinstance(hook, CheckpointHook) and not hook.by_epoch)
        if runner.distributed and any(
            self.every_n_train_iters(runner, hook.interval, hook.save_begin) or self.is_last_train_iter(runner)
            for hook in hooks
        ):
            self._average(runner)

    def _average(self, runner: Runner) -> None:
        for model in [runner.model, *(hook.ema_model for hook in runner.hooks if isinstance(hook, EMAHook))]:
            average_running_statistics(model)

    after_train_epoch = before_val_epoch = _average
