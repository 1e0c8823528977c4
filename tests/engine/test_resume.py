"""Resuming, fine-tuning and testing accept only matching checkpoints, and the schedule comes from the config."""

import json
import shutil
from unittest.mock import Mock

import mmcv
import pytest
import torch

from cbn_mmdet.openmmlab.checkpoints import load_checkpoint_file
from tests.commands.helpers import (
    NO_VALIDATION,
    SAVED_CONFIG_NAME,
    IterationRecorder,
    read_files,
    run_cli,
    run_train,
    write_epoch_based_config,
)

LR_KEY = 'optim_wrapper.optimizer.lr'


def copy_with_class_names(scenes, directory, names):
    shutil.copytree(scenes, directory)
    for path in (directory / 'annotations').iterdir():
        labels = json.loads(path.read_text())
        labels['categories'] = [dict(id=key, name=name) for key, name in enumerate(names, 1)]
        for annotation in labels['annotations']:
            annotation['category_id'] = min(annotation['category_id'], len(names))
        path.write_text(json.dumps(labels))
    return directory


def test_extended_run_matches_long_run_and_decodes_no_finished_image(scenes, copied_run, tmp_path, monkeypatch):
    learning_rates, images = run_train(scenes, tmp_path / 'whole', 10, **NO_VALIDATION), IterationRecorder.images
    decoded, decode = [], mmcv.imfrombytes
    monkeypatch.setattr(mmcv, 'imfrombytes', lambda *args, **kwargs: decoded.append(1) or decode(*args, **kwargs))
    assert run_train(scenes, copied_run, 10, '--resume', **NO_VALIDATION) == pytest.approx(learning_rates[4:])
    assert IterationRecorder.images == images[4:] and len(decoded) == 6 and learning_rates[4] > 0.01


def test_interrupted_run_continues_its_schedule(scenes, tmp_path):
    options = {'default_hooks.checkpoint.interval': 3, **NO_VALIDATION}
    learning_rates = run_train(scenes, tmp_path, 6, **options)
    assert run_train(scenes, tmp_path, 6, '--resume', tmp_path / 'iter_3.pth', **options) == learning_rates[3:]
    lowered = run_train(scenes, tmp_path, 6, '--resume', tmp_path / 'iter_3.pth', **options, **{LR_KEY: 0.002})
    assert lowered == pytest.approx([learning_rate / 10 for learning_rate in learning_rates[3:]])


@pytest.mark.parametrize(
    ('flags', 'options'), [(['--epochs', 8], {}), ([], {'train_cfg.max_epochs': 8})], ids=['--epochs', 'max_epochs']
)
def test_more_epochs_move_milestones(flags, options, scenes, tmp_path):
    config = write_epoch_based_config(tmp_path)
    assert run_train(scenes, tmp_path / 'run', None, config=config) == pytest.approx([0.02] * 6 + [0.002] * 2)
    learning_rates = run_train(scenes, tmp_path / 'run', None, '--resume', *flags, config=config, **options)
    assert learning_rates == pytest.approx([0.02] * 4 + [0.002] * 4)


@pytest.mark.parametrize(
    ('classes', 'flags', 'options', 'message'),
    [
        (['disc', 'square'], [], {}, 'other classes'),
        (['square', 'disc', 'triangle'], [], {}, 'in another order'),
        (None, [], {'model.backbone.depth': 34}, r'has no backbone\.layer1\.2'),
        (None, ['--backbone', 'BN'], {}, 'other norms'),
        (None, [], {'optim_wrapper.optimizer._delete_': True, 'optim_wrapper.optimizer.type': 'AdamW'}, 'optimizer'),
    ],
    ids=['classes', 'order', 'depth', 'norm', 'optimizer'],
)
def test_incompatible_checkpoint_is_not_resumed(classes, flags, options, message, scenes, copied_run, tmp_path):
    data = copy_with_class_names(scenes, tmp_path / 'data', classes) if classes else scenes
    before = read_files(copied_run)
    with pytest.raises(SystemExit, match=f'{message}.*load_from'):
        run_train(data, copied_run, 6, '--resume', *flags, **options)
    assert read_files(copied_run) == before


def test_resume_reads_checkpoint_once(scenes, copied_run, monkeypatch):
    load = Mock(wraps=torch.load)
    monkeypatch.setattr(torch, 'load', load)
    assert len(run_train(scenes, copied_run, 5, '--resume', **NO_VALIDATION)) == 1
    assert [call.args[0] for call in load.call_args_list] == [str(copied_run / 'iter_4.pth')]


def test_load_from_fine_tunes_on_other_classes(scenes, finished_run, tmp_path, capsys):
    data = copy_with_class_names(scenes, tmp_path / 'data', ['bolt', 'nut'])
    options = {LR_KEY: 0, **NO_VALIDATION}
    pretrained = {'model.backbone.init_cfg._delete_': True, 'model.backbone.init_cfg.type': 'Pretrained'}
    pretrained['model.backbone.init_cfg.checkpoint'] = tmp_path / 'not-needed.pth'
    run_train(data, tmp_path, 1, '--load-from', finished_run / 'iter_4.pth', **options, **pretrained)
    before, after = (
        load_checkpoint_file(str(finished_run / 'iter_4.pth')),
        load_checkpoint_file(str(tmp_path / 'iter_1.pth')),
    )
    assert torch.equal(*(checkpoint['state_dict']['backbone.conv1.weight'] for checkpoint in (before, after)))
    assert after['state_dict']['roi_head.bbox_head.fc_cls.bias'].shape == (3,)
    assert after['meta']['dataset_meta']['classes'] == ('bolt', 'nut')
    assert 'New layers: roi_head.bbox_head.fc_cls, roi_head.bbox_head.fc_reg.' in capsys.readouterr().out


def test_load_from_rejects_checkpoint_without_matching_weights(scenes, tmp_path):
    torch.save({'conv1.weight': torch.ones(1)}, tmp_path / 'backbone.pth')
    with pytest.raises(SystemExit, match='has none of the weights of this model'):
        run_train(scenes, tmp_path, 1, '--load-from', tmp_path / 'backbone.pth')


def test_test_command_rejects_checkpoint_with_unexpected_weights(scenes, tmp_path):
    run_train(scenes, tmp_path, 1, **{'model.backbone.depth': 34}, **NO_VALIDATION)
    with pytest.raises(SystemExit, match=r'96 weights that the model lacks, such as backbone\.layer1\.2'):
        run_cli(
            'test', tmp_path / SAVED_CONFIG_NAME, tmp_path / 'iter_1.pth', '--cfg-options', 'model.backbone.depth=18'
        )


def test_test_command_reads_checkpoint_once_and_keeps_work_dir_unchanged(copied_run, monkeypatch):
    loaded_paths, load, before = [], torch.load, read_files(copied_run)
    monkeypatch.setattr(torch, 'load', lambda path, **options: loaded_paths.append(path) or load(path, **options))
    run_cli('test', copied_run / SAVED_CONFIG_NAME, copied_run / 'iter_4.pth')
    assert loaded_paths == [str(copied_run / 'iter_4.pth')] and read_files(copied_run) == before
