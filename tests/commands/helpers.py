"""Helpers that run whole commands in this process, on a very small detector."""

import itertools
import time
from pathlib import Path
from typing import ClassVar
from unittest.mock import Mock, patch

from mmengine.hooks import Hook

from cbn_mmdet.cli import main
from tests.openmmlab.helpers import FASTER_RCNN_CONFIG, format_cfg_options, get_image_size_options

SAVED_CONFIG_NAME = Path(FASTER_RCNN_CONFIG).name
SMALL_MODEL_OPTIONS = {
    **get_image_size_options(64),
    'randomness.seed': 0,
    'model.backbone.base_channels': 4,
    'model.backbone.stem_channels': 4,
    'model.neck.in_channels': [8, 16, 32],
    'model.train_cfg.rcnn.sampler.num': 8,
    'model.test_cfg.rpn.max_per_img': 20,
    'default_hooks.recorder.type': 'tests.commands.helpers.IterationRecorder',
}
NO_VALIDATION = {'train_cfg.val_begin': 10**6}
_fake_clock = itertools.count(10**9)


class IterationRecorder(Hook):
    """Records the learning rate and the images of each iteration of the latest run."""

    learning_rates: ClassVar[list[float]] = []
    images: ClassVar[list[str]] = []

    def before_train(self, runner):
        IterationRecorder.learning_rates, IterationRecorder.images = [], []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        IterationRecorder.learning_rates.append(runner.optim_wrapper.param_groups[0]['lr'])
        IterationRecorder.images += [Path(sample.img_path).name for sample in data_batch['data_samples']]


def run_cli(*arguments):
    with (
        # Config formatting and garbage collection would dominate the time of such a short run.
        patch('mmengine.config.config.FormatCode', lambda text, **_: (text, False)),
        patch('mmengine.dataset.base_dataset.gc'),
        # Runs that start in the same second would share their logger and message hub.
        patch('mmengine.runner.runner.time', Mock(wraps=time, time=lambda: next(_fake_clock))),
    ):
        main(list(map(str, arguments)))


def run_train(data, work_dir, iterations, *flags, config=FASTER_RCNN_CONFIG, **options):
    """Run the train command, and return the learning rate of each iteration."""
    length = {'train_cfg.max_iters': iterations} if iterations else {}
    options = format_cfg_options({**SMALL_MODEL_OPTIONS, **length, **options})
    run_cli('train', config, '--data', data, '--work-dir', work_dir, *flags, *options)
    return IterationRecorder.learning_rates


def write_epoch_based_config(directory):
    """Write an epoch-based config: four epochs of two iterations, the last at a tenth of the learning rate."""
    (config := directory / 'epochs.py').write_text(f"""
_base_ = {FASTER_RCNN_CONFIG!r}
train_cfg = dict(_delete_=True, type='EpochBasedTrainLoop', max_epochs=4, val_begin=100)
train_dataloader = dict(batch_size=4, sampler=dict(type='DefaultSampler'))
param_scheduler = [dict(type='MultiStepLR', begin=0, end=4, by_epoch=True, milestones=[3], gamma=0.1)]
default_hooks = dict(checkpoint=dict(by_epoch=True, interval=100))
""")
    return config


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}
