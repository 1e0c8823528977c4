"""A run writes only to its own work directory, and overwrites no other run's files."""

import shutil

import pytest
from mmengine.config import Config

from cbn_mmdet.engine.work_dir import lock_work_dir
from cbn_mmdet.openmmlab.coco import CheckedCocoMetric
from tests.commands.helpers import NO_VALIDATION, SAVED_CONFIG_NAME, IterationRecorder, read_files, run_cli, run_train
from tests.openmmlab.helpers import FASTER_RCNN_CONFIG


@pytest.mark.parametrize('by_saved_config', [False, True])
def test_resuming_copy_keeps_original_unchanged(by_saved_config, scenes, finished_run, copied_run, monkeypatch):
    monkeypatch.setattr(CheckedCocoMetric, 'compute_metrics', lambda *_: {'bbox_mAP': 0.9})
    before = read_files(finished_run)
    if by_saved_config:
        run_cli('train', copied_run / SAVED_CONFIG_NAME, '--resume', '--cfg-options', 'train_cfg.max_iters=5')
    else:
        run_train(scenes, copied_run, 5, '--resume')
    assert 'best_coco_bbox_mAP_iter_4.pth' in before and read_files(finished_run) == before
    assert [path.name for path in copied_run.glob('best*')] == ['best_coco_bbox_mAP_iter_5.pth']


@pytest.mark.parametrize('from_elsewhere', [False, True])
def test_directory_with_checkpoints_is_rejected(from_elsewhere, scenes, finished_run, copied_run):
    before = read_files(copied_run)
    with pytest.raises(SystemExit, match='contains the checkpoints of an earlier run'):
        run_train(scenes, copied_run, 4, *['--resume', finished_run / 'iter_4.pth'] * from_elsewhere)
    assert read_files(copied_run) == before


def test_locked_directory_is_rejected(scenes, copied_run):
    before = read_files(copied_run)
    with lock_work_dir(str(copied_run)), pytest.raises(SystemExit, match='Another run is training in'):
        run_train(scenes, copied_run, 5, '--resume')
    assert read_files(copied_run) == before


def test_run_resumes_from_best_checkpoint_if_there_is_no_other(scenes, copied_run):
    for name in ('iter_4.pth', 'last_checkpoint'):
        (copied_run / name).unlink()
    assert len(run_train(scenes, copied_run, 5, '--resume', **NO_VALIDATION)) == 1


def test_user_config_in_work_dir_is_not_overwritten(scenes, tmp_path):
    config = shutil.copy(FASTER_RCNN_CONFIG, tmp_path / SAVED_CONFIG_NAME)
    text = config.read_text()
    run_train(scenes, tmp_path, 1, config=config, **NO_VALIDATION)
    assert config.read_text() == text and len(IterationRecorder.learning_rates) == 1
    assert Config.fromfile(tmp_path / 'faster-rcnn_tiny_cbn_saved.py').train_cfg.max_iters == 1
