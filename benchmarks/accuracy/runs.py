"""Tuning and running a study's arms, through ``cbn-mmdet ablate``."""

import re
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path

from cbn_mmdet import cli
from cbn_mmdet.ablation import report
from cbn_mmdet.ablation.statistics import Group, group_records, list_metric_names

from .splits import prepare_dataset
from .studies import Arm, Study, Task
from .tables import Result, Scores, select_best_factor

# Only the final weights count. An interrupted run starts again.
FINAL_VALIDATION_ONLY = 'train_cfg.val_interval=100000 default_hooks.checkpoint.interval=100000'


class Runs:
    def __init__(self, data: Path, out: Path, jobs: int) -> None:
        self.data, self.out, self.jobs = data, out, jobs

    def run_study(self, study: Study) -> list[Result]:
        """Return a result for each arm, then any reference's, whose scores are repeated for every batch size."""
        results = [self._run_arm(study.task, arm) for arm in study.arms]
        if study.reference:
            reference = self._run_arm(study.task, study.reference)
            (scores,) = reference.scores.values()
            results.append(reference._replace(scores=dict.fromkeys(results[0].scores, scores)))
        return results

    def _run_arm(self, task: Task, arm: Arm) -> Result:
        groups = self._run_ablation(task, arm, arm.lr_factors or task.lr_factors, tuning=True)
        trials = {group.settings['lr_factor']: _get_scores(group) for group in groups}
        groups = self._run_ablation(task, arm, [select_best_factor(trials)], tuning=False)
        return Result(arm.name, trials, {group.settings['batch_size']: _get_scores(group) for group in groups})

    def _run_ablation(self, task: Task, arm: Arm, factors: Iterable[float], tuning: bool) -> list[Group]:
        batch_sizes, seeds = ((arm.tuning_batch_size,), task.tuning_seeds) if tuning else (arm.batch_sizes, task.seeds)
        options = f'{FINAL_VALIDATION_ONLY} {task.options} {task.tuning_options if tuning else ""}'
        work_dir = self.out.joinpath(_make_slug(task.name), 'tuning' if tuning else 'report', _make_slug(arm.name))
        command = ['ablate', task.config, *arm.flags.split(), '--jobs', self.jobs, '--work-dir', work_dir]
        command += ['--data', prepare_dataset(self.data / task.data, tuning, self.out)]
        command += ['--batch-size', *batch_sizes, '--lr-factor', *factors, '--seeds', *seeds]
        command += ['--cfg-options', *options.split()]
        with redirect_stdout(sys.stderr):
            cli.main([str(word) for word in command])
        return group_records(report.load_results(work_dir / report.RESULTS_FILENAME))


def _get_scores(group: Group) -> Scores:
    return group.get_scores(list_metric_names(group.runs)[0])


def _make_slug(name: str) -> str:
    return re.sub(r'\W+', '-', name).strip('-')
