"""The reuse and archiving of study results. No cell is trained here."""

import gc
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from mmengine.config import Config

import cbn_mmdet
from cbn_mmdet.ablation import report, store, trials
from cbn_mmdet.cli import main
from cbn_mmdet.data.annotations import SplitAnnotations
from tests.commands.helpers import run_cli
from tests.openmmlab.helpers import FASTER_RCNN_CONFIG

# Format version 1: BN at two batch sizes, with three seeds.
STORED_STUDY = Path(__file__).with_name('stored_study')


@pytest.fixture
def run_ablate(scenes, tmp_path, monkeypatch, capsys):
    """Return a function that runs ``ablate --data .`` in a copy of the data, and returns the number of pending
    cells.
    """

    def run_trials(directories, *_):
        for directory in directories:
            result = dict(status='done', metrics=dict(bbox_mAP=0.5), peak_mib=1.0, step_seconds=1.0)
            store.write_json(directory / store.RESULT_FILENAME, result)

    def run(*arguments):
        main(['ablate', FASTER_RCNN_CONFIG, '--data', '.', '--work-dir', 'study', *arguments])
        return int(re.search(r'(\d+) to run', capsys.readouterr().out)[1])

    monkeypatch.chdir(shutil.copytree(scenes, tmp_path / 'data'))
    monkeypatch.setattr(trials, 'run_trials', run_trials)
    monkeypatch.setattr('cbn_mmdet.ablation.study.estimate_seconds', lambda *_: 0)
    return run


def test_unlisted_images_do_not_invalidate_results(run_ablate):
    for path in Path('images').iterdir():  # the image directory now contains the study too
        path.rename(path.name)
    assert run_ablate() == 1
    shutil.copy('study/results.png', 'found.png')
    assert run_ablate('--dry-run') == 0
    shutil.copy('train_0001.png', 'train_0002.png')
    assert run_ablate('--dry-run') == 1
    assert report.load_results(Path('study/results.json'))[0]['base_norms'] == dict(
        backbone='CBN', neck='CBN', box_head='CBN'
    )


def test_package_or_custom_module_change_invalidates_results(run_ablate, tmp_path, monkeypatch):
    package = shutil.copytree(cbn_mmdet.__path__[0], tmp_path / 'package')
    monkeypatch.setattr(cbn_mmdet, '__path__', [str(package)])
    custom_module = tmp_path / 'own_parts.py'
    custom_module.write_text('WIDTH = 1')
    monkeypatch.syspath_prepend(tmp_path)
    options = '--cfg-options', 'custom_imports.imports=[own_parts]'
    assert run_ablate(*options) == 1
    for file in (package / 'norm' / 'layer.py', custom_module):
        original = file.read_text()
        file.write_text(f'{original}\nWIDTH = 2')
        assert run_ablate('--dry-run', *options) == 1
        file.write_text(original)
    assert run_ablate('--dry-run', *options) == 0
    monkeypatch.setattr(sys.modules['mmdet'], '__version__', '3.4.0')
    assert run_ablate('--dry-run', *options) == 1


def test_annotations_are_freed_while_trials_run(run_ablate, monkeypatch):
    def find_live_labels():
        gc.collect()
        return [
            item
            for item in gc.get_objects()
            if issubclass(type(item), SplitAnnotations) and Path.cwd() in item.path.parents
        ]

    live_labels, run_trials = [], trials.run_trials
    monkeypatch.setattr(trials, 'run_trials', lambda *args: live_labels.extend(find_live_labels()) or run_trials(*args))
    assert run_ablate() == 1 and not live_labels


def test_cell_has_the_recipe_that_train_runs(run_ablate, finished_run):
    flags = ['--epochs', '1', '--auto-scale-lr', '--image-size', '64', '--batch-size', '4', '--norm', 'GN']
    flags += ['--load-from', str(finished_run / 'iter_4.pth'), '--cfg-options', 'auto_scale_lr.base_batch_size=8']
    run_ablate(*flags)
    run_cli('train', FASTER_RCNN_CONFIG, '--data', '.', '--work-dir', 'run', *flags)
    cell, run = (Config.fromfile(next(Path().glob(pattern))) for pattern in ('study/cells/*/config.py', 'run/*.py'))
    assert (cell.train_cfg.max_iters, cell.optim_wrapper.optimizer.lr) == (2, 0.01)
    keys = ('model', 'optim_wrapper', 'param_scheduler', 'auto_scale_lr', 'train_cfg', 'train_dataloader', 'load_from')
    assert [cell[key] for key in keys] == [run[key] for key in keys]


def test_stored_study_loads_and_is_archived_by_next_study(run_ablate, capsys):
    def print_study(directory):
        main(['ablate', str(directory / 'results.json')])
        return ' '.join(capsys.readouterr().out.split())

    study = shutil.copytree(STORED_STUDY, Path('study'))
    table = print_study(study)
    assert 'BN BN 1 53.2 ± 1.2 83.2 ± 1.5 38 3 baseline BN BN 2 49.8 ± 0.5 77.4 ± 1.4 57 3 -3.4 (' in table
    assert 'Verdict: BN, batch size 1 ' in table
    first = json.loads((STORED_STUDY / 'results.json').read_text())['cells'][0]
    assert store.read_json(study / first['folder'] / store.RESULT_FILENAME).items() <= first.items()

    assert run_ablate('--norm', 'BN', '--lr-factor', '0.5') == 1
    (earlier,) = (study / 'earlier').iterdir()
    assert (
        print_study(earlier) == table
        and (earlier / 'results.md').read_bytes() == (STORED_STUDY / 'results.md').read_bytes()
    )
    assert trials.is_complete(study / first['folder'])
