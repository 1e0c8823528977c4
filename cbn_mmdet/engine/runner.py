"""Building the Runner for the train and test commands."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mmengine.config import Config
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from ..data.annotations import SplitAnnotations
from ..openmmlab.coco import bind_labels
from ..openmmlab.hook import register_hook_once
from ..openmmlab.rois import register_float32_rois_hook
from ..openmmlab.saving import SafeSavingHook
from ..openmmlab.synchronization import SyncStatisticsHook
from ..openmmlab.workarounds import patch_attribute
from ..overrides.config import is_detector, load_config
from ..reporting.console import format_command, format_relative_path
from .work_dir import get_default_work_dir


def load_run_config(args: Namespace) -> Config:
    """Load ``args.config``, and set its work directory and launcher from ``args``."""
    cfg = load_config(args.config, args.cfg_options)
    cfg.work_dir = args.work_dir or (args.cfg_options or {}).get('work_dir') or get_default_work_dir(cfg)
    cfg.launcher = args.launcher
    return cfg


def build_runner(
    cfg: Config, train_dataset: Any = None, labels: Mapping[str, SplitAnnotations] | None = None
) -> Runner:
    """Build a Runner with atomic checkpoints, synchronized statistics and float32 RoIs.

    Args:
        cfg: The config of the run.
        train_dataset: The training dataset of ``cfg``, if it is already built.
        labels: Already parsed labels by loop name, for the datasets and evaluators that the Runner builds.

    Returns:
        The Runner.
    """
    # A Runner would overwrite the config that an earlier run saved, even for a test.
    with patch_attribute(Runner, 'dump_config', lambda *_: None):
        runner = RUNNERS.build(cfg) if 'runner_type' in cfg else Runner.from_cfg(cfg)
    if train_dataset is not None:
        runner._train_dataloader = {**runner._train_dataloader, 'dataset': train_dataset}
    for loop, loop_labels in (labels or {}).items():
        # These are the Runner's copies of the configs, so the labels stay out of runner.cfg and the checkpoints.
        for attribute in (f'_{loop}_dataloader', f'_{loop}_evaluator'):
            if node := getattr(runner, attribute, None):
                setattr(runner, attribute, bind_labels(node, loop_labels))
    register_hook_once(runner, SafeSavingHook)
    register_hook_once(runner, SyncStatisticsHook)
    register_float32_rois_hook(runner)
    return runner


@contextmanager
def build_temporary_runner(cfg: Config, labels: Mapping[str, SplitAnnotations] | None = None) -> Iterator[Runner]:
    """Build a Runner for a measurement, as :func:`build_runner` does. It leaves no files and reports to no tracker."""
    with TemporaryDirectory() as cfg.work_dir:
        cfg.experiment_name = Path(cfg.work_dir).name  # Runners of one name share their logger and visualizer
        cfg.visualizer, cfg.resume, cfg.launcher = None, False, 'none'
        yield build_runner(cfg, labels=labels)


def get_log_path(runner: Runner) -> str:
    """Return the path of mmengine's log file, for display."""
    return format_relative_path(Path(runner.log_dir, f'{runner.timestamp}.log'))


def suggest_next_commands(cfg: Config, config: str, checkpoint: str) -> list[str]:
    """Build the command lines to show after a run.

    Args:
        cfg: The config of the run.
        config: The path of that config.
        checkpoint: The path of the checkpoint.

    Returns:
        The predict and export commands, or an empty list if the model is not a detector.
    """
    if not is_detector(cfg):
        return []
    return [format_command('predict', config, checkpoint, 'IMAGES'), format_command('export', config, checkpoint)]
