"""The files that commit 57db103 saved still load.

stored_run/ is the config and checkpoint of four iterations of a narrowed tiny Faster R-CNN, on the tests' scenes.
Only their paths were changed, to relative ones.
"""

import pickle
import shutil
from pathlib import Path

import pytest
from mmengine.utils import get_object_from_string

from cbn_mmdet.openmmlab.checkpoints import load_checkpoint_file

from .helpers import SAVED_CONFIG_NAME, IterationRecorder, run_cli


@pytest.fixture(autouse=True)
def copy_stored_run(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(scenes, 'scenes')
    shutil.copytree(Path(__file__).with_name('stored_run'), 'run')


def test_stored_checkpoint_gives_same_predictions():
    run_cli('test', f'run/{SAVED_CONFIG_NAME}', 'run/iter_4.pth', '--out', 'found.pkl')
    instances = pickle.loads(Path('found.pkl').read_bytes())[0]['pred_instances']
    assert instances['scores'][:3].tolist() == pytest.approx([0.25276, 0.25235, 0.25131], abs=1e-4)
    assert instances['bboxes'][0].tolist() == pytest.approx([37.34, 101.33, 69.32, 127.99], abs=0.05)


def test_stored_run_resumes():
    options = ['train_cfg.max_iters=8', 'default_hooks.recorder.type=tests.commands.helpers.IterationRecorder']
    run_cli('train', f'run/{SAVED_CONFIG_NAME}', '--resume', '--cfg-options', *options)
    assert len(IterationRecorder.learning_rates) == 4
    assert IterationRecorder.learning_rates[0] == pytest.approx(0.02 / 2)  # halfway along the cosine
    assert load_checkpoint_file('run/iter_8.pth')['state_dict']['backbone.bn1.num_batches_tracked'] == 8


@pytest.mark.parametrize(
    'name',
    [
        'cbn_mmdet.CBN',
        'cbn_mmdet.ablation.cell_config.NoNorm',
        'cbn_mmdet.ablation.hook.ResultHook',
        'cbn_mmdet.commands.ablation.hook.ResultHook',
        'cbn_mmdet.commands.resume.RemainingBatches',
        'cbn_mmdet.openmmlab.coco.CheckedCocoDataset',
        'cbn_mmdet.openmmlab.coco.CheckedCocoMetric',
        'cbn_mmdet.openmmlab.cpu.CpuAmpOptimWrapper',
        'cbn_mmdet.openmmlab.no_norm.NoNorm',
    ],
)
def test_class_names_in_saved_configs_resolve(name):
    assert get_object_from_string(name).__name__ == name.rpartition('.')[2]
