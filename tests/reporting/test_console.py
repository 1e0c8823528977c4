"""The console output and the result files of a run."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import torch
from PIL import Image

from cbn_mmdet.openmmlab.coco import CheckedCocoMetric
from cbn_mmdet.reporting.console import Console
from cbn_mmdet.reporting.metrics import format_class_table, format_metrics, select_numeric_metrics
from tests.commands.helpers import SAVED_CONFIG_NAME, run_cli, run_train
from tests.openmmlab.helpers import FASTER_RCNN_CONFIG, ROOT, format_cfg_options, get_short_run_options


def test_training_reports_summary_best_checkpoint_and_curves(scenes, tmp_path, capsys, monkeypatch):
    metrics = iter([{}, {'bbox_mAP': 0.5, 'disc_precision': 0.25}, {'bbox_mAP': 0.4, 'disc_precision': 0.75}])
    work_dir = tmp_path / 'a [red] directory'
    with monkeypatch.context() as patch:
        patch.setattr(CheckedCocoMetric, 'compute_metrics', lambda *_: next(metrics))
        run_train(scenes, work_dir, 3, **{'train_cfg.val_interval': 1})
    output = capsys.readouterr().out
    assert len(output.splitlines()) <= 24 and 'mmengine' not in output
    assert re.search(f'^Device: {torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"}', output, re.M)
    assert 'Iteration 1: nothing was detected' in output and re.search(r'^1/3  loss \d', output, re.M)
    assert re.search(r'Best validation, at iteration 2: box AP 50.0\nclass +box AP\ndisc +25.0\n', output)
    assert '30 of 30 CBN layers train as CBN' in next(work_dir.glob('*/*.log')).read_text()
    assert list(json.loads((work_dir / 'scores.json').read_text())) == ['1', '2', '3']
    assert Image.open(work_dir / 'curves.png').size == (1100, 396)

    _, *suggested = shlex.split(re.search('cbn-mmdet test .*', output)[0])
    assert suggested[1:3] == [str(work_dir / SAVED_CONFIG_NAME), str(work_dir / 'best_coco_bbox_mAP_iter_2.pth')]
    run_cli(*suggested)
    output, log = capsys.readouterr().out, max(work_dir.glob('*/*.log')).read_text()
    assert (
        re.search(r'box AP (\S+),', output)[1] == f'{100 * float(re.search(r"coco/bbox_mAP: ([0-9.]+)", log)[1]):.1f}'
    )
    assert re.search(r'^disc +\d+\.\d +square +\d+\.\d +triangle +\d+\.\d$', output, re.M)


def test_verbose_prints_log_and_resume_keeps_scores(scenes, copied_run, capsys):
    run_train(scenes, copied_run, 5, '--resume', '--verbose')
    assert 'Saving checkpoint at 5 iterations' in capsys.readouterr().out
    assert list(json.loads((copied_run / 'scores.json').read_text())) == ['4', '5']


@pytest.mark.parametrize('is_terminal', [False, True])
def test_progress_is_bar_on_terminal_and_lines_otherwise(is_terminal, capsys, monkeypatch):
    monkeypatch.setenv('TTY_COMPATIBLE', str(int(is_terminal)))
    monkeypatch.setenv('TERM', 'xterm')
    console = Console()
    with console.suppress_library_output():
        for completed in range(1, 71):
            monkeypatch.setattr('cbn_mmdet.reporting.console.monotonic', lambda now=completed: now)
            console.update_progress(completed, 100, 'loss 1.5')
    output = capsys.readouterr().out
    if is_terminal:
        assert '━' in output and '70/100  loss 1.5  0:00:30 left' in output and output.count('\n') <= 1
    else:
        assert output == '1/100  loss 1.5\n31/100  loss 1.5  0:01:09 left\n61/100  loss 1.5  0:00:39 left\n'


def test_scores_of_all_projects_are_shown_in_percent():
    metrics = {'coco/bbox_mAP': 0.5, 'pascal_voc/AP50': 0.25, 'coco/AR@100': 0.125, 'coco_panoptic/PQ': 40.0}
    metrics |= {'accuracy/top1': 0.8, 'multi-label/mAP': 70.0, 'mIoU': 60.0, 'val_loss': 0.0123}
    values = re.findall(r' ([\d.]+)(?:,|$)', format_metrics(metrics))
    assert values == ['50.0', '25.0', '12.5', '40.0', '0.8', '70.0', '60.0', '0.012']


def test_closed_stdout_does_not_end_training(scenes, tmp_path):
    command = [sys.executable, '-m', 'cbn_mmdet', 'train', FASTER_RCNN_CONFIG, '--data', scenes, '--work-dir', tmp_path]
    command += ['--verbose', *format_cfg_options(get_short_run_options(2))]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.close()
    assert process.returncode == 0 and list(json.loads((tmp_path / 'scores.json').read_text())) == ['2']


def test_class_names_are_escaped_and_not_parsed_as_markup():
    metrics = select_numeric_metrics({'coco/[b]a/b\x1b[2J\n_precision': 0.5, 'coco/absent_precision': float('nan')})
    table = format_class_table(metrics, dict(type='CocoMetric'))
    assert table.splitlines()[1:] == [r'[b]a/b\x1b[2J\n   50.0']
