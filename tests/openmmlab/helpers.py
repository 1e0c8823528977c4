"""Helpers for short training runs."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import mmdet
import pytest
import torch
from mmengine.hooks import Hook

from cbn_mmdet.engine.runner import build_runner
from cbn_mmdet.norm import named_cbn_layers
from cbn_mmdet.overrides.config import load_config
from cbn_mmdet.overrides.dataset import apply_training_data

ROOT = Path(__file__).parents[2]
MMDET_FILES = Path(mmdet.__file__).parent / '.mim'
FASTER_RCNN_CONFIG, MASK_RCNN_CONFIG = (
    str(ROOT / 'configs' / 'tiny' / f'{name}-rcnn_tiny_cbn.py') for name in ('faster', 'mask')
)
DETERMINISTIC_OPTIONS = {'randomness.deterministic': True} if torch.cuda.is_available() else {}
HAS_COMPILED_OPS = find_spec('mmcv._ext').loader is not None
needs_compiled_ops = pytest.mark.skipif(not HAS_COMPILED_OPS, reason='needs a compiled mmcv')
needs_mmcv_lite = pytest.mark.skipif(HAS_COMPILED_OPS, reason='needs mmcv-lite')


def get_image_size_options(size):
    return {
        'train_dataloader.dataset.pipeline.2.scale': (size, size),
        'val_dataloader.dataset.pipeline.1.scale': (size, size),
        'test_dataloader.dataset.pipeline.1.scale': (size, size),
    }


def get_short_run_options(iterations, **options):
    return {'train_cfg.max_iters': iterations, 'randomness.seed': 0, **get_image_size_options(96), **options}


def format_cfg_options(options):
    return ['--cfg-options', *(f'{key}={value}'.replace(' ', '') for key, value in options.items())]


def build_test_runner(config, data, work_dir, options):
    cfg = load_config(config, {'work_dir': str(work_dir), **options})
    return build_runner(cfg, labels=apply_training_data(cfg, str(data)).labels)


def run_script(*command, succeeds=True):
    """Run a script from the project root, and return its stdout and stderr."""
    interpreter = 'bash' if str(command[0]).endswith('.sh') else sys.executable
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get('PYTHONPATH')]))
    environment = {**os.environ, 'PYTHONPATH': path, 'PYTHON': sys.executable}
    if interpreter == 'bash':
        environment['CUDA_VISIBLE_DEVICES'] = ''  # two processes must not require two GPUs
    result = subprocess.run(
        [interpreter, *map(str, command)],
        cwd=ROOT,
        text=True,
        timeout=900,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
    )
    assert (result.returncode == 0) == succeeds, result.stdout[-5000:]
    return result.stdout


def window_lengths(model):
    """For each training layer: [the old iterations that it would pool next], [None] if it cannot, [] if not called."""
    return {
        name: [layer.history and min(layer.history.age, layer.window - 1)] if layer.calls.count else []
        for name, layer in named_cbn_layers(model)
        if layer.training
    }


class ObserverHook(Hook):
    def __init__(self, observe):
        self.observe, self.observations = observe, []

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.observations.append(self.observe(runner))


def train_and_observe(runner, observe):
    hook = ObserverHook(observe)
    runner.register_hook(hook)
    runner.train()
    return hook.observations


def read_log(runner):
    return next(Path(runner.log_dir).glob('*.log')).read_text()
