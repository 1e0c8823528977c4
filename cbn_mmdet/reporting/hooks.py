"""The hooks that report the progress and results of a run."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import nn

from ..files import write_text
from ..norm import named_cbn_layers
from ..openmmlab.coco_evaluation import OperatingPoint, find_best_f1
from ..openmmlab.hook import get_unwrapped_model
from ..summary import get_part_name, is_pooling
from .console import Console
from .curves import plot_curves
from .metrics import (
    Metrics,
    format_class_table,
    format_metric,
    format_metrics,
    select_numeric_metrics,
    select_summary_metrics,
)

CURVES_FILENAME, SCORES_FILENAME = 'curves.png', 'scores.json'
_LOSS_SMOOTHING_WINDOW = 50  # iterations


class TrainingReportHook(Hook):
    """Prints training progress, and writes the metrics and curves to the work directory. Both survive a resume."""

    priority = 'LOWEST'  # save the checkpoint before spending time on plots

    def __init__(self, console: Console) -> None:
        self.console = console
        self.validations: dict[int, Metrics] = {}
        self.latest_metric = ''

    def before_run(self, runner: Runner) -> None:
        self.console.print_lines(_describe_device(runner))

    def before_train(self, runner: Runner) -> None:
        self.start_iteration, self.work_dir = runner.iter, Path(runner.work_dir)
        self.validations = read_validations(self.work_dir, runner.iter)
        if self.start_iteration >= runner.max_iters:
            self.console.print_lines(
                f'The run has completed its {runner.max_iters:,} iterations. To continue, increase --epochs.'
            )
        elif self.start_iteration:
            self.console.print_lines(f'Resuming after iteration {self.start_iteration:,}.')

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if runner.iter == self.start_iteration:
            self.console.print_lines(*_describe_cbn_layers(get_unwrapped_model(runner)), *_describe_schedule(runner))
        loss = runner.message_hub.log_scalars.get('train/loss')
        description = f'loss {loss.mean(_LOSS_SMOOTHING_WINDOW):.3f}' if loss else ''
        self.console.update_progress(runner.iter + 1, runner.max_iters, description + self.latest_metric)

    def after_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.console.update_progress(
            runner.iter, runner.max_iters, f'validating {batch_idx + 1}/{len(runner.val_dataloader)}'
        )

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        values = self.validations[runner.iter] = select_numeric_metrics(metrics or {})
        self.latest_metric = ''.join(
            f'  {format_metric(name, value)}' for name, value in list(select_summary_metrics(values).items())[:1]
        )
        self.console.print_if_no_bar(f'Iteration {runner.iter:,}: {format_metrics(values)}')
        self._save_results(runner)

    def after_train(self, runner: Runner) -> None:
        if runner.iter not in self.validations:
            self._save_results(runner)
        if self.validations:
            best_iteration = max(
                self.validations, key=lambda step: list(select_summary_metrics(self.validations[step]).values())[:1]
            )
            self.console.print_lines(
                f'Best validation, at iteration {best_iteration:,}: {format_metrics(self.validations[best_iteration])}',
                format_class_table(self.validations[best_iteration], runner.cfg.get('val_evaluator')),
            )

    def _save_results(self, runner: Runner) -> None:
        write_validations(self.work_dir, self.validations)
        if loss := runner.message_hub.log_scalars.get('train/loss'):
            summaries = {step: select_summary_metrics(step_metrics) for step, step_metrics in self.validations.items()}
            plot_curves(loss.data[0][-runner.iter :], runner.iter, summaries, self.work_dir / CURVES_FILENAME)


class TestReportHook(Hook):
    """Prints the progress and the metrics of a test."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.best_point: OperatingPoint | None = None

    def record_evaluation(self, evaluation: Any) -> None:
        """Keep the best F1 of a ``COCOeval`` of classified boxes."""
        if evaluation.params.iouType == 'bbox' and evaluation.params.useCats:
            self.best_point = find_best_f1(evaluation)

    def before_run(self, runner: Runner) -> None:
        self.console.print_lines(_describe_device(runner))

    def after_test_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.console.update_progress(batch_idx + 1, len(runner.test_dataloader), 'testing')

    def after_test_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        evaluator = runner.cfg.get('test_evaluator')
        values = select_numeric_metrics(metrics or {})
        if values or not (isinstance(evaluator, dict) and evaluator.get('format_only')):
            self.console.print_lines(format_metrics(values), format_class_table(values, evaluator))
        if point := self.best_point:
            self.console.print_lines(
                f'Best F1 {100 * point.f1:.1f} with --min-score {point.threshold:g}: precision '
                f'{100 * point.precision:.1f}, recall {100 * point.recall:.1f} (boxes at IoU 0.5)'
            )


def read_validations(work_dir: str | Path, last_iteration: int) -> dict[int, Metrics]:
    """Return the metrics of a run's completed validations up to ``last_iteration``, by iteration."""
    path = Path(work_dir, SCORES_FILENAME)
    saved = json.loads(path.read_bytes()) if last_iteration and path.is_file() else {}
    return {int(step): metrics for step, metrics in saved.items() if int(step) <= last_iteration}


def write_validations(work_dir: str | Path, validations: dict[int, Metrics]) -> None:
    """Save what :func:`read_validations` reads."""
    write_text(Path(work_dir, SCORES_FILENAME), json.dumps(validations, indent=1))


def _describe_device(runner: Runner) -> str:
    name = torch.cuda.get_device_name() if get_device() == 'cuda' else get_device().upper()
    threads = f' (threads: {torch.get_num_threads()})' if name == 'CPU' else ''
    return f'Device: {name}{threads}' + (f', in each of {runner.world_size} processes' if runner.distributed else '')


def _describe_cbn_layers(model: nn.Module) -> list[str]:
    parts = defaultdict(list)
    for name, layer in named_cbn_layers(model):
        parts[get_part_name(name)].append(layer)
    lines = []
    for part, layers in parts.items():
        frozen_count = sum(not layer.training for layer in layers)
        windows = ', '.join(map(str, sorted({layer.window for layer in layers})))
        lines.append(
            f'{part}: {sum(map(is_pooling, layers))} of {len(layers)} CBN layers train as CBN, with window {windows}'
            + (f'; {frozen_count} are frozen' if frozen_count else '')
        )
    return lines


def _describe_schedule(runner: Runner) -> Iterator[str]:
    group = runner.optim_wrapper.param_groups[-1]  # if the groups differ, mmengine appends the base values
    peak = group.get('max_lr') or group.get('initial_lr', group['lr'])  # OneCycleLR starts below its peak
    batch_size, scaling = runner.cfg.train_dataloader.batch_size, runner.auto_scale_lr or {}
    devices = f' on each of {runner.world_size} devices' if runner.world_size > 1 else ''
    yield (
        f'{runner.max_iters:,} iterations at batch size {batch_size}{devices}, '
        f'with a learning rate of up to {peak:.3g}.'
    )
    if not scaling.get('enable') and scaling.get('base_batch_size', 0) > batch_size * runner.world_size:
        yield f'That learning rate is for a batch of {scaling["base_batch_size"]:g}; --auto-scale-lr would lower it.'
