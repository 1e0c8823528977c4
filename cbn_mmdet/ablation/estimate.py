"""Estimating how long a study takes, from a few steps of each of its settings."""

import copy
import math
import statistics
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any

import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import IterBasedTrainLoop, Runner

from ..engine.error_translation import translate_errors
from ..engine.runner import build_temporary_runner
from ..openmmlab.config_tree import walk_config
from ..overrides.optimizer import scale_learning_rate
from ..reporting.console import Console
from .grid import Cell

_TIMED_STEPS = 9


def estimate_seconds(configs: Mapping[Cell, Config], job_count: int, gpus: int, thread_count: int) -> float:
    """Estimate the wall time of running the cells from their start.

    Args:
        configs: The config of each cell.
        job_count: The number of parallel jobs.
        gpus: GPUs per cell.
        thread_count: CPU threads per job.

    Returns:
        The time in seconds.
    """
    startup_seconds = time.process_time()  # each trial repeats this process's imports and reading of the labels
    seconds_by_setting: dict[Cell, float] = {}
    job_seconds, original_thread_count = [0.0] * job_count, torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        for cell, cfg in configs.items():
            setting = replace(cell, seed=0, lr_factor=1)
            if setting not in seconds_by_setting:
                seconds_by_setting[setting] = _time_run(copy.deepcopy(cfg), gpus)
            job_seconds[job_seconds.index(min(job_seconds))] += startup_seconds + seconds_by_setting[setting]
    finally:
        torch.set_num_threads(original_thread_count)
    return max(job_seconds)


def _time_run(cfg: Config, gpus: int) -> float:
    for _, node in walk_config(cfg.model):
        if isinstance(node.get('init_cfg'), dict) and 'checkpoint' in node['init_cfg']:
            node['init_cfg'] = None  # a dry run downloads nothing
    scale_learning_rate(cfg, 0)  # without those weights it could diverge
    cfg.load_from = None
    hook = _TimingHook(gpus)
    with Console(silent=True).suppress_library_output(), translate_errors(cfg), build_temporary_runner(cfg) as runner:
        runner.register_hook(hook)
        with suppress(_TimingFinished):
            runner.train()
    return hook.run_seconds


class _TimingFinished(Exception):
    """Ends a run, which an epoch-based loop cannot do within an epoch."""


class _TimingHook(Hook):
    def __init__(self, gpus: int) -> None:
        self.gpus, self.run_seconds, self.end_times = gpus, 0.0, [time.perf_counter()]

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.end_times.append(time.perf_counter())
        if runner.iter + 1 < min(_TIMED_STEPS, runner.max_iters):
            return
        loop, val_times = runner.train_loop, [time.perf_counter()]
        is_iteration_based = isinstance(loop, IterBasedTrainLoop)
        length = runner.max_iters if is_iteration_based else runner.max_epochs
        iteration_count = runner.max_iters / (1 if is_iteration_based else self.gpus)
        runner.model.eval()
        for index, batch in enumerate(islice(runner.val_dataloader, _TIMED_STEPS)):
            runner.val_loop.run_iter(index, batch)
            val_times.append(time.perf_counter())
        val_step_count = math.ceil(length / loop.val_interval) * len(runner.val_dataloader) / self.gpus
        self.run_seconds = iteration_count * _get_step_seconds(self.end_times) + val_step_count * _get_step_seconds(
            val_times
        )
        raise _TimingFinished


def _get_step_seconds(end_times: list[float]) -> float:
    """The median ignores the first steps, which start the workers and fill the caches."""
    return statistics.median(later - earlier for earlier, later in pairwise(end_times))
