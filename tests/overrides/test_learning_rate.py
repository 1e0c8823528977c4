"""``--batch-size`` and ``--auto-scale-lr`` multiply the whole schedule by the linear rule's constant."""

import copy
import re
from argparse import Namespace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from mmengine.optim import OptimWrapper
from mmengine.registry import init_default_scope
from mmengine.runner import BaseLoop, Runner
from numpy.lib.stride_tricks import sliding_window_view

from cbn_mmdet.overrides import recipe, schedule
from cbn_mmdet.overrides.config import load_config
from tests.commands.helpers import NO_VALIDATION, run_train
from tests.openmmlab.helpers import MMDET_FILES

from .helpers import apply_flags, iter_stock_configs

YOLOX, RTMDET = 'mmdet::yolox/yolox_tiny_8xb8-300e_coco.py', 'mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py'


def simulate_schedule(cfg, epoch_length, world_size=1):
    """Return the learning rate of each iteration, from mmengine's own scaling and schedulers."""
    init_default_scope('mmdet')
    wrapper = OptimWrapper(torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=cfg.optim_wrapper.optimizer.lr))
    by_epoch = 'max_epochs' in cfg.train_cfg
    length = cfg.train_cfg.max_epochs * epoch_length if by_epoch else cfg.train_cfg.max_iters
    runner = SimpleNamespace(
        world_size=world_size,
        _train_dataloader=cfg.train_dataloader,
        train_dataloader=range(epoch_length),
        param_schedulers=None,
        logger=Mock(),
        _train_loop=Mock(spec=BaseLoop),
        max_epochs=cfg.train_cfg.get('max_epochs', 1),
        max_iters=length,
    )
    Runner.scale_lr(runner, wrapper, cfg.get('auto_scale_lr'))
    schedulers = Runner._build_param_scheduler(runner, copy.deepcopy(cfg.get('param_scheduler') or []), wrapper)
    wrapper.optimizer.step()
    learning_rates = []
    for iteration in range(1, length + 1):
        learning_rates.append(wrapper.get_lr()['lr'][0])
        for scheduler in sorted(schedulers, key=lambda scheduler: scheduler.by_epoch):
            if not scheduler.by_epoch or (by_epoch and iteration % epoch_length == 0):
                scheduler.step()
    return np.array(learning_rates)


@pytest.mark.parametrize('world_size', [1, 2])
def test_cosine_floor_scales_with_learning_rate(world_size):
    cfg, _ = apply_flags(YOLOX, '--batch-size', 2, '--auto-scale-lr', world_size=world_size)
    learning_rates = simulate_schedule(cfg, 4, world_size) / world_size
    assert learning_rates.max() == pytest.approx(3.125e-4)
    np.testing.assert_allclose(learning_rates, simulate_schedule(load_config(YOLOX), 4) * 2 / 64)


def test_only_learning_rate_schedulers_are_scaled(tmp_path):
    (config := tmp_path / 'config.py').write_text(f"""
_base_ = {YOLOX!r}
auto_scale_lr = dict(enable=True)
param_scheduler = [
    dict(type='OneCycleLR', eta_max=[0.64], total_steps=10),
    dict(type='ReduceOnPlateauLR', min_value=0.064),
    dict(type='CosineAnnealingParamScheduler', param_name='lr', eta_min=0.64),
    dict(type='CosineAnnealingMomentum', eta_min=0.8),
]""")
    schedulers = apply_flags(config)[0].param_scheduler
    values = [*schedulers[0].eta_max, schedulers[1].min_value, schedulers[2].eta_min, schedulers[3].eta_min]
    assert values == pytest.approx([0.08, 0.008, 0.08, 0.8])


@pytest.mark.parametrize(
    ('name', 'text', 'expected'),
    [
        ('mine.py', f'_base_ = {RTMDET!r}', 256),
        ('mine.py', f'_base_ = {RTMDET!r}\nauto_scale_lr = dict(base_batch_size=16)', 16),
        ('mine_1xb2.py', "_base_ = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'", 16),
        ('mine.py', "_base_ = 'mmdet::cityscapes/faster-rcnn_r50_fpn_1x_cityscapes.py'", 8),
    ],
    ids=['inherited', "the user's", "the user's file name", 'in a comment'],
)
def test_base_batch_size_is_that_of_the_recipe(name, text, expected, tmp_path):
    (tmp_path / name).write_text(text)
    assert load_config(str(tmp_path / name)).auto_scale_lr.base_batch_size == expected


def test_rtmdet_follows_linear_rule_also_from_a_clone(tmp_path):
    (tmp_path / 'configs').symlink_to(MMDET_FILES / 'configs')
    for config in (RTMDET, tmp_path / 'configs' / RTMDET.partition('::')[2]):
        cfg, _ = apply_flags(config, '--batch-size', 2, '--auto-scale-lr')
        assert cfg.optim_wrapper.optimizer.lr == pytest.approx(0.004 * 2 / 256)


def test_console_shows_the_scaled_learning_rate(scenes, tmp_path, capsys):
    options = {'auto_scale_lr.base_batch_size': 8, 'optim_wrapper.paramwise_cfg.norm_decay_mult': 0, **NO_VALIDATION}
    learning_rates = run_train(
        scenes, tmp_path, 2, '--auto-scale-lr', **options, **{'param_scheduler.0.start_factor': 1}
    )
    assert learning_rates[0] == pytest.approx(0.0025) and 'of up to 0.0025.' in capsys.readouterr().out


@pytest.mark.slow
def test_every_stock_schedule_is_multiplied_by_a_constant():
    count, seen = 0, set()
    for name, cfg in iter_stock_configs():
        count += 1
        batch_size, base = cfg.train_dataloader.batch_size, (cfg.get('auto_scale_lr') or {}).get('base_batch_size')
        if base and (stated := re.search(r'(\d+)xb(\d+)', name)):
            is_own = 'base_batch_size' in (MMDET_FILES / 'configs' / name).read_text()
            assert is_own or base == int(stated[1]) * int(stated[2]), name
        # Equal recipes are simulated once. The epochs are long enough for each warmup to end.
        recipe_key = repr([cfg.optim_wrapper.optimizer.lr, cfg.get('param_scheduler'), cfg.train_cfg, batch_size, base])
        if recipe_key in seen:
            continue
        seen.add(recipe_key)
        if 'max_iters' in cfg.train_cfg:
            schedule.set_epochs(cfg, 1, 2400)
        epoch_length = 2 * (1 + 1200 // cfg.train_cfg.get('max_epochs', 1))
        args = Namespace(amp=False, auto_scale_lr=bool(base), data=None, epochs=None)
        original = copy.deepcopy(cfg)
        original.auto_scale_lr = None
        expected = simulate_schedule(original, epoch_length)

        same_batch = copy.deepcopy(cfg)
        recipe.apply_optimization_flags(same_batch, args, None, 1, 0)
        constant = batch_size / base if base else 1
        np.testing.assert_allclose(
            simulate_schedule(same_batch, epoch_length), constant * expected, 1e-6, 0, err_msg=name
        )

        # With half the steps, each one lies between the original's rates around the same image.
        recipe.apply_optimization_flags(cfg, args, 2 * batch_size, 1, 0)
        actual = simulate_schedule(cfg, epoch_length // 2) / (2 * constant)
        neighbors = sliding_window_view(np.pad(expected, 3, 'edge'), 7)[::2]
        margin = 0.01 * neighbors.max(1) + 1e-4 * expected.max()
        assert (neighbors.min(1) - margin <= actual).all() and (actual <= neighbors.max(1) + margin).all(), name
    assert count > 750 and len(seen) > 50
