"""A run that cannot continue exits with a one-line error that names the cause."""

import errno
import os
import shutil
from pathlib import Path
from urllib.error import URLError

import pytest
import torch
from mmengine.fileio import LocalBackend
from mmengine.hooks import Hook

from cbn_mmdet.engine.distributed import DistributedContext
from cbn_mmdet.engine.divergence import MAX_NONFINITE_ITERATIONS
from cbn_mmdet.errors import SetupError
from cbn_mmdet.openmmlab.checkpoints import load_checkpoint_file
from tests.commands.helpers import NO_VALIDATION, IterationRecorder, read_files, run_train, write_epoch_based_config


def raises_one_line_error(pattern):
    return pytest.raises(SystemExit, match=rf'\Acbn-mmdet: .*{pattern}.*\Z')


class InjectNanGradient(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == 3:
            runner.model.roi_head.bbox_head.fc_cls.bias.register_hook(lambda gradient: gradient * torch.nan)


class SkipSteps(Hook):
    """Emulates a loss scaler: the loss is not finite, but the weights are."""

    priority = 'HIGHEST'

    def __init__(self, count):
        self.count = count

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter < self.count:
            outputs['loss'] = torch.tensor(torch.inf)


class TruncateImages(Hook):
    def __init__(self, directory):
        self.directory = Path(directory)

    def before_train(self, runner):
        for path in self.directory.iterdir():
            path.write_bytes(b'')


def get_hook_options(class_name, **options):
    return {
        f'default_hooks.test.{key}': value for key, value in dict(type=f'{__name__}.{class_name}', **options).items()
    }


@pytest.mark.parametrize(('iterations', 'interval', 'last_valid'), [(30, 3, 3), (30, 2, 2), (4, 3, 3)], ids=str)
def test_divergence_exits_with_status_3_and_saves_no_nan(iterations, interval, last_valid, scenes, tmp_path):
    with raises_one_line_error(
        rf'Training diverged by iteration [45]: .* last valid checkpoint is \S+/iter_{last_valid}\.pth'
    ) as raised:
        run_train(
            scenes,
            tmp_path,
            iterations,
            **get_hook_options('InjectNanGradient'),
            **{'default_hooks.checkpoint.interval': interval},
        )
    assert raised.value.code == 3
    (saved,) = tmp_path.glob('*.pth')
    assert all(weight.isfinite().all() for weight in load_checkpoint_file(str(saved))['state_dict'].values())


def test_nonfinite_loss_is_divergence_only_after_consecutive_limit(scenes, tmp_path):
    assert len(run_train(scenes, tmp_path / 'few', 6, **get_hook_options('SkipSteps', count=5), **NO_VALIDATION)) == 6
    with raises_one_line_error(
        f'not finite in {MAX_NONFINITE_ITERATIONS} consecutive iterations. No checkpoint was saved'
    ):
        run_train(scenes, tmp_path / 'all', 100, **get_hook_options('SkipSteps', count=100))
    assert len(IterationRecorder.learning_rates) == MAX_NONFINITE_ITERATIONS


def test_full_disk_keeps_existing_checkpoints(scenes, copied_run, monkeypatch):
    def put(backend, content, path):
        Path(path).write_bytes(content[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(LocalBackend, 'put', put)
    before = read_files(copied_run)
    with raises_one_line_error(r'iter_5\.pth cannot be saved \(No space left on device\)'):
        run_train(scenes, copied_run, 5, '--resume')
    assert (
        read_files(copied_run).keys() == before.keys() and read_files(copied_run)['iter_4.pth'] == before['iter_4.pth']
    )


@pytest.mark.parametrize(
    ('by_epoch', 'options', 'message'),
    [
        (True, {'train_cfg.max_iters': 3}, r'train_cfg\.max_iters.*counts in train_cfg\.max_epochs; --epochs'),
        (False, {'train_cfg.max_epochs': 3}, r'train_cfg\.max_epochs.*counts in train_cfg\.max_iters'),
        (False, {'model.neck.depth': 3}, r'has model\.neck\.depth, which FPN does not accept'),
        (False, {'model.rpn_head.norm': 3}, r'has model\.rpn_head\.norm, which'),
        (False, {'optim_wrapper.optimizer.rate': 3}, r'has optim_wrapper\.optimizer\.rate, which SGD'),
        (False, {'model.neck.type': 'FNP'}, r'model\.neck\.type=FNP, which is not registered'),
        (False, {'param_scheduler.5.end': 3}, '--cfg-options does not match the config: Index 5 exceeds'),
    ],
    ids=str,
)
def test_invalid_config_entry_is_reported(by_epoch, options, message, scenes, tmp_path):
    config = dict(config=write_epoch_based_config(tmp_path)) if by_epoch else {}
    with raises_one_line_error(message) as raised:
        run_train(scenes, tmp_path, None, **config, **options)
    assert raised.value.code == 1


@pytest.mark.parametrize('workers', [0, 1])
def test_image_corrupted_during_run_is_reported(workers, scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / 'data')
    options = {'train_dataloader.num_workers': workers, **get_hook_options('TruncateImages', directory=data / 'images')}
    with raises_one_line_error(r'The image \S+/train_000\d\.png cannot be read \(it is corrupt'):
        run_train(data, tmp_path, None, config=write_epoch_based_config(tmp_path), **options)


def test_failed_download_is_reported(scenes, tmp_path, monkeypatch):
    def download(*args, **kwargs):
        raise URLError('no network')

    monkeypatch.setenv('TORCH_HOME', str(tmp_path))
    monkeypatch.setattr(torch.hub, 'download_url_to_file', download)
    weights = dict(_delete_=True, type='Pretrained', checkpoint='torchvision://resnet18')
    with raises_one_line_error(r'resnet18-\w+\.pth cannot be downloaded \(.*no network.*Put a copy in .*hf://timm'):
        run_train(scenes, tmp_path, 1, **{f'model.backbone.init_cfg.{key}': value for key, value in weights.items()})


@pytest.mark.parametrize(
    ('launcher', 'variables'),
    [
        ('mpi', dict(OMPI_COMM_WORLD_RANK=6, OMPI_COMM_WORLD_SIZE=8, OMPI_COMM_WORLD_LOCAL_RANK=2, LOCAL_RANK=0)),
        ('slurm', dict(SLURM_PROCID=6, SLURM_NTASKS=8, SLURM_LOCALID=2, LOCAL_RANK=0)),
        ('pytorch', dict(RANK=6, WORLD_SIZE=8, LOCAL_RANK=2)),
    ],
)
def test_launcher_environment_sets_rank_and_device(launcher, variables, monkeypatch):
    with pytest.raises(SetupError, match='Start the command with that launcher'):
        DistributedContext(launcher)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    context = DistributedContext(launcher)
    assert (context.rank, context.world_size, os.environ['LOCAL_RANK']) == (6, 8, '2')
