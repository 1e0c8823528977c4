"""Whole studies of very short runs."""

import itertools
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from cbn_mmdet.ablation import estimate
from cbn_mmdet.cli import main
from tests.commands.helpers import SMALL_MODEL_OPTIONS, run_cli
from tests.openmmlab.helpers import FASTER_RCNN_CONFIG, ROOT, format_cfg_options, get_short_run_options, run_script


def load_cells(work_dir):
    content = json.loads((work_dir / 'results.json').read_text())
    assert content['format_version'] == 1
    return content['cells']


def test_results_are_reused_until_config_or_data_changes(scenes, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr('cbn_mmdet.ablation.study.estimate_seconds', lambda *_: 0)
    data, work_dir = shutil.copytree(scenes, tmp_path / 'data'), tmp_path / 'study'
    command = [
        FASTER_RCNN_CONFIG,
        '--data',
        data,
        '--work-dir',
        work_dir,
        '--norm',
        'GN',
        'CBN',
        '--lr-factor',
        1,
        1e30,
        '--jobs',
        2,
        *format_cfg_options(get_short_run_options(3)),
    ]
    output = run_script('tools/ablate.py', *command)
    assert '0, 1 diverged' in output and re.search(r'\[\d/4\] GN_\S+: (bbox_mAP \d|no detections)', output)
    assert [cell['status'] for cell in load_cells(work_dir)] == ['done', 'diverged'] * 2
    assert re.fullmatch(r'Training diverged by iteration \d: \S+ is not finite', load_cells(work_dir)[1]['error'])
    assert all((work_dir / f'results.{kind}').stat().st_size for kind in ('md', 'csv', 'png'))
    log = (work_dir / load_cells(work_dir)[2]['folder'] / 'output.log').read_text()
    assert '30 of 30 CBN layers train as CBN' in log
    assert load_cells(work_dir)[2]['metrics']['bbox_mAP'] == float(re.search(r'coco/bbox_mAP: (\S+)', log)[1])

    def count_pending_cells(*arguments):
        main(['ablate', *map(str, command), *arguments, '--dry-run'])
        return int(re.search(r'(\d+) to run', capsys.readouterr().out)[1])

    assert count_pending_cells() == 0
    assert count_pending_cells('--seeds', '0', '1') == count_pending_cells('optim_wrapper.optimizer.momentum=0.5') == 4
    labels = data / 'annotations' / 'val.json'
    original = labels.read_text()
    labels.write_text(original.replace('"category_id": 1', '"category_id": 2', 1))
    assert count_pending_cells() == 4
    labels.write_text(original)
    assert count_pending_cells() == 0
    shutil.copy(data / 'images' / 'train_0001.png', data / 'images' / 'train_0002.png')
    assert count_pending_cells() == 4


def test_dry_run_estimates_total_time_and_writes_nothing(scenes, tmp_path, capsys, monkeypatch):
    ticks = itertools.count()  # every training and validation step takes a second
    monkeypatch.setattr(estimate, 'time', SimpleNamespace(perf_counter=lambda: next(ticks), process_time=lambda: 12))
    options = {**SMALL_MODEL_OPTIONS, 'train_cfg.max_iters': 1000, 'model.backbone.init_cfg._delete_': True}
    options |= {'model.backbone.init_cfg.type': 'Pretrained', 'model.backbone.init_cfg.checkpoint': 'absent.pth'}
    flags = ['--batch-size', 1, 2, '--seeds', 0, 1, 2, 3, '--jobs', 2, '--dry-run', *format_cfg_options(options)]
    run_cli('ablate', FASTER_RCNN_CONFIG, '--data', scenes, '--work-dir', tmp_path, *flags)
    seconds = 4 * (1000 + 500 + 2 * (12 + 2 * 4)) / 2  # each run validates twice, on four images
    assert f'Estimated time with --jobs 2: {math.ceil(seconds / 60)} min' in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_failed_cell_does_not_affect_other_cells(scenes, tmp_path):
    output = run_script(
        'tools/ablate.py',
        FASTER_RCNN_CONFIG,
        '--data',
        scenes,
        '--work-dir',
        tmp_path,
        '--norm',
        'BRN',
        'GN',
        '--jobs',
        2,
        *format_cfg_options(get_short_run_options(2, **{'model.backbone.with_cp': True})),
        succeeds=False,
    )
    assert '1 of 2 cells failed' in output and 'BRN cannot be checkpointed' in output
    assert [cell['status'] for cell in load_cells(tmp_path)] == ['failed', 'done']


@pytest.mark.parametrize(('worker_status', 'expected_status'), [(3, 3), (2, 1)])
def test_torchrun_wrapper_propagates_divergence_status(worker_status, expected_status, tmp_path):
    (worker := tmp_path / 'worker.py').write_text(f"import os; os._exit({worker_status} * int(os.environ['RANK']))")
    command = [sys.executable, '-m', 'cbn_mmdet.ablation.torchrun', '--standalone', '--nproc-per-node=2', worker]
    assert subprocess.run(command, cwd=ROOT, timeout=300).returncode == expected_status


@pytest.mark.parametrize('kill', [os.killpg, os.kill], ids=['process group', 'parent only'])
def test_killed_study_resumes(kill, scenes, tmp_path):
    command = [
        'tools/ablate.py',
        FASTER_RCNN_CONFIG,
        '--data',
        scenes,
        '--work-dir',
        tmp_path,
        '--norm',
        'BN',
        *format_cfg_options(get_short_run_options(120, **{'default_hooks.checkpoint.interval': 20})),
    ]
    with subprocess.Popen([sys.executable, *map(str, command)], cwd=ROOT, start_new_session=True) as study:
        while study.poll() is None and not list(tmp_path.glob('cells/*/last_checkpoint')):
            time.sleep(0.05)
        kill(study.pid, signal.SIGKILL)
    run_script(*command)
    (cell,) = load_cells(tmp_path)
    log = (tmp_path / cell['folder'] / 'output.log').read_text()
    assert cell['status'] == 'done' and log.count('Saving checkpoint at 120') == 1
    assert ('resumed epoch' in log) == (kill is os.killpg)


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ('--norm SyncBN', 'On one device SyncBN is plain BN.*BN-pooled'),
        ('--norm SyncBN --gpus 99', 'more GPUs than'),
        ('--norm FrozenBN', 'only a backbone has'),
        ('--window 2 4', 'Add --norm CBN'),
        ('--mask-head BN GN', 'no mask head'),
        ('--head GN --cfg-options model.roi_head.bbox_head.type=Shared2FCBBoxHead', 'builds no norm layer'),
    ],
)
def test_invalid_grid_is_rejected(arguments, message, scenes, tmp_path):
    with pytest.raises(SystemExit, match=message):
        main(['ablate', FASTER_RCNN_CONFIG, '--data', str(scenes), '--work-dir', str(tmp_path), *arguments.split()])
    assert not list(tmp_path.iterdir())
