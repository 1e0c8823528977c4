"""The hook that records the progress, costs and result of a cell, in the training process."""

import resource
import statistics
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner

from . import store

_PROGRESS_INTERVAL = 10  # iterations


class ResultHook(Hook):
    def before_train(self, runner: Runner) -> None:
        self.step_seconds: deque[float] = deque(maxlen=1000)
        self.metrics: dict[str, float] | None = None
        self.peak_bytes = 0

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self.step_start_time = time.perf_counter()

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.step_seconds.append(time.perf_counter() - self.step_start_time)
        # LoggerHook runs after this hook, and resets the GPU's peak memory whenever it logs.
        self.peak_bytes = max(self.peak_bytes, _get_peak_bytes())
        self.metrics = None  # only a validation of the final weights counts
        if runner.iter % _PROGRESS_INTERVAL == 0:
            self._write_file(runner, store.PROGRESS_FILENAME, dict(done=runner.iter / runner.max_iters))

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()  # validation is the same for every norm
        self.metrics = {
            name.split('/')[-1]: float(value) / (100 if name.endswith('top1') else 1)  # mmpretrain's is a percentage
            for name, value in (metrics or {}).items()
            if name.endswith(('mAP', 'mAP_50', 'top1'))
        }

    def after_train(self, runner: Runner) -> None:
        if self.metrics is None:
            runner.val_loop.run()
        self._write_file(
            runner,
            store.RESULT_FILENAME,
            dict(
                status='done',
                metrics=self.metrics,
                device='cuda' if torch.cuda.is_available() else 'cpu',
                peak_mib=self.peak_bytes / 2**20 or None,
                step_seconds=statistics.median(self.step_seconds) if self.step_seconds else None,
            ),
        )

    def _write_file(self, runner: Runner, name: str, content: dict[str, Any]) -> None:
        if runner.rank == 0:
            store.write_json(Path(runner.work_dir, name), content)


def _get_peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == 'darwin' else 2**10)
