"""Which checkpoints a run keeps, and what a resume does with its earlier results."""

import json

import pytest

from cbn_mmdet.openmmlab.coco import CheckedCocoMetric
from tests.commands.helpers import NO_VALIDATION, SAVED_CONFIG_NAME, read_files, run_train, write_epoch_based_config

EVERY_STEP = {'train_cfg.val_interval': 1, 'train_cfg.val_begin': 1, 'default_hooks.checkpoint.interval': 1}


@pytest.fixture
def scores(monkeypatch):
    """The box AP of the next validations. A validation without one is interrupted."""
    queue = []

    def compute_metrics(*_):
        if not queue:
            raise KeyboardInterrupt
        return {'bbox_mAP': queue.pop(0)}

    monkeypatch.setattr(CheckedCocoMetric, 'compute_metrics', compute_metrics)
    return queue


def list_checkpoints(directory):
    return sorted(path.stem.removeprefix('best_coco_bbox_mAP') for path in directory.glob('*.pth'))


def read_scores(directory):
    return [metrics['coco/bbox_mAP'] for metrics in json.loads((directory / 'scores.json').read_text()).values()]


@pytest.mark.parametrize(
    ('limit', 'kept'), [({}, [2, 3]), ({'default_hooks.checkpoint.max_keep_ckpts': -1}, [1, 2, 3])]
)
def test_last_two_checkpoints_and_best_are_kept_by_default(limit, kept, scenes, tmp_path, scores):
    scores += [0.3, 0.2, 0.1]
    run_train(scenes, tmp_path, 3, **EVERY_STEP, **limit)
    assert list_checkpoints(tmp_path) == ['_iter_1', *(f'iter_{step}' for step in kept)]


@pytest.mark.parametrize(('unit', 'length'), [('iter', 2), ('iter', 3), ('epoch', 3)])
def test_resume_runs_interrupted_validation_once(unit, length, scenes, tmp_path, scores):
    options = {**EVERY_STEP, f'train_cfg.max_{unit}s': length}
    if unit == 'epoch':
        options['config'] = write_epoch_based_config(tmp_path)
    scores.append(0.1)
    with pytest.raises(SystemExit):
        run_train(scenes, tmp_path, None, **options)
    scores += [0.9, 0.2][: length - 1]
    for _ in range(2):  # another validation would be interrupted
        run_train(scenes, tmp_path, None, '--resume', **options)
        assert read_scores(tmp_path) == [0.1, 0.9, 0.2][:length]
        assert [name for name in list_checkpoints(tmp_path) if name.startswith('_')] == [f'_{unit}_2']


def test_resume_from_earlier_checkpoint_keeps_later_ones(scenes, tmp_path, scores, capsys):
    scores += [0.1, 0.2, 0.9, 0.05]
    run_train(scenes, tmp_path, 3, **EVERY_STEP)
    before = read_files(tmp_path)
    run_train(
        scenes, tmp_path, 3, '--resume', tmp_path / 'iter_2.pth', **EVERY_STEP, **{'optim_wrapper.optimizer.lr': 0}
    )
    (archive,) = (tmp_path / 'earlier').iterdir()
    names = ['iter_3.pth', 'best_coco_bbox_mAP_iter_3.pth', SAVED_CONFIG_NAME, 'scores.json', 'curves.png']
    assert read_files(archive) == {name: before[name] for name in names}
    assert f'Moved 2 later checkpoints to {archive}' in capsys.readouterr().out
    assert read_scores(tmp_path) == [0.1, 0.2, 0.05] and read_files(tmp_path)['iter_2.pth'] == before['iter_2.pth']


@pytest.mark.parametrize('has_regular_checkpoint', [True, False])
def test_resume_from_best_restores_optimizer_or_says_so(
    has_regular_checkpoint, scenes, copied_run, capsys, monkeypatch
):
    if not has_regular_checkpoint:
        (copied_run / 'iter_4.pth').unlink()
    loaded_states = []
    monkeypatch.setattr('mmengine.optim.OptimWrapper.load_state_dict', lambda _, state: loaded_states.append(state))
    run_train(scenes, copied_run, 5, '--resume', copied_run / 'best_coco_bbox_mAP_iter_4.pth', **NO_VALIDATION)
    assert len(loaded_states) == has_regular_checkpoint
    assert ('has no optimizer state' in capsys.readouterr().out) != has_regular_checkpoint
