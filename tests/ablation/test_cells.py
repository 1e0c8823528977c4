"""Grid expansion, cell configs and the result hook, without training."""

from types import SimpleNamespace

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.hooks import LoggerHook
from mmengine.runner import get_priority
from torch import nn

from cbn_mmdet import CBN
from cbn_mmdet.ablation import store, trials
from cbn_mmdet.ablation.base_norms import detect_base_norms
from cbn_mmdet.ablation.cell_config import CellConfigBuilder
from cbn_mmdet.ablation.grid import PRESETS, expand_grid
from cbn_mmdet.ablation.hook import ResultHook
from cbn_mmdet.commands.parser import build_parser
from cbn_mmdet.engine.dummy_batch import compute_dummy_loss
from cbn_mmdet.norm import named_cbn_layers
from cbn_mmdet.norm.renorm import BatchRenorm2d
from cbn_mmdet.overrides.config import load_config
from tests.openmmlab.helpers import MMDET_FILES


def create_builder(base):
    return CellConfigBuilder(base, build_parser().parse_args(['ablate', 'config']), image_count=0)


@pytest.fixture(scope='module')
def tiny_builder():
    return create_builder(load_config('mask-rcnn_tiny_cbn'))


def expand_single_cell(base_batch_size=1, **point):
    (cell,) = expand_grid({axis: [value] for axis, value in point.items()}, base_batch_size)
    return cell


def test_cbn_axes_do_not_multiply_cells_of_other_norms():
    cells = expand_grid(dict(norm=['BN', 'CBN'], window=[2, 4], seed=[0, 1]), 2)
    assert [(cell.neck, cell.window, cell.seed) for cell in cells] == [
        ('BN', None, 0),
        ('CBN', 2, 0),
        ('CBN', 4, 0),
        ('BN', None, 1),
        ('CBN', 2, 1),
        ('CBN', 4, 1),
    ]
    assert {name: len(expand_grid(axes, 1)) for name, axes in PRESETS.items()} == {
        'placement': 12,
        'batch-size': 20,
        'window': 15,
        'burn-in': 8,
    }


def test_default_window_depends_on_batch_size_only_in_paper_and_naive_modes():
    cells = expand_grid(dict(norm=['CBN'], mode=['differentiable', 'paper', 'naive'], batch_size=[1, 4, 32]), 1)
    assert [cell.window for cell in cells] == [16, 16, 16, 16, 4, 1, 16, 4, 1]


def test_most_specific_axis_takes_precedence():
    assert list(expand_single_cell(norm='BN', head='GN', mask_head='CBN').norms.values()) == ['BN', 'GN', 'GN', 'CBN']
    assert expand_single_cell(head='GN').backbone == 'base'


def test_pooled_bn_is_one_cell_at_pooled_batch_size():
    assert [cell.batch_size for cell in expand_grid(dict(norm=['BN-pooled'], batch_size=[1, 2, 4]), 1)] == [16]


@pytest.mark.parametrize(
    ('norm', 'layer_type'),
    [
        ('none', None),
        ('BN', nn.BatchNorm2d),
        ('GN', nn.GroupNorm),
        ('IN', nn.InstanceNorm2d),
        ('LN', nn.GroupNorm),
        ('BRN', BatchRenorm2d),
        ('CBN', CBN),
    ],
)
def test_each_norm_builds_and_backpropagates(norm, layer_type, tiny_builder):
    model = MODELS.build(tiny_builder.build_config(expand_single_cell(norm=norm)).model).train()
    model.init_weights()
    norms = [module for module in model.modules() if isinstance(module, (nn.modules.batchnorm._NormBase, nn.GroupNorm))]
    assert [type(module) for module in norms if module.training] == [layer_type] * (32 if layer_type else 0)
    if layer_type is nn.GroupNorm:
        assert {module.num_groups for module in norms} == ({8, 16} if norm == 'GN' else {1})
    compute_dummy_loss(model, with_masks=True).backward()
    assert all(parameter.grad.isfinite().all() for module in norms for parameter in module.parameters())


def test_batch_size_scales_schedule_to_same_image_count(tiny_builder):
    cfg = tiny_builder.build_config(expand_single_cell(norm='CBN', batch_size=4, burnin=0.2, lr_factor=0.5, seed=7))
    assert (cfg.train_cfg.max_iters, cfg.param_scheduler[0].end, cfg.randomness.seed) == (375, 25, 7)
    assert cfg.optim_wrapper.optimizer.lr == 0.04
    assert cfg.model.neck.norm_cfg == dict(type='CBN', window=16, mode='differentiable', burnin_iters=75)


def test_epoch_based_config_keeps_epochs_and_sets_burnin_epochs():
    builder = create_builder(load_config('faster-rcnn_r50_fpn_4conv1fc_1x_coco'))
    cfg = builder.build_config(
        expand_single_cell(backbone='FrozenBN', neck='GN', box_head='CBN', batch_size=2, burnin=0.25)
    )
    assert (cfg.train_cfg.max_epochs, cfg.param_scheduler[0].end, cfg.param_scheduler[1].milestones) == (
        12,
        1000,
        [8, 11],
    )
    assert cfg.model.backbone.norm_eval and cfg.model.neck.norm_cfg.num_groups == 32
    assert cfg.model.roi_head.bbox_head.norm_cfg.burnin_epochs == 3


def test_jobs_get_disjoint_gpus_and_multi_gpu_cells_use_torchrun(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, 'device_count', lambda: 4)
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '4,5,6,7')
    assert [environment['CUDA_VISIBLE_DEVICES'] for environment in trials.build_job_environments(2, 2)] == [
        '4,5',
        '6,7',
    ]
    assert {'cbn_mmdet.ablation.torchrun', '--nproc-per-node=2', '--launcher=pytorch'} <= set(
        trials.build_train_command(tmp_path, 2)
    )


@pytest.mark.parametrize(
    ('name', 'base_head_norm'),
    [('retinanet/retinanet_r50_fpn_1x_coco', 'none'), ('atss/atss_r50_fpn_1x_coco', 'GN')],
)
def test_one_stage_head_counts_as_box_head(name, base_head_norm):
    small = {'model.backbone.depth': 18, 'model.backbone.base_channels': 16, 'model.backbone.stem_channels': 16}
    small |= {'model.neck.in_channels': [16, 32, 64, 128], 'model.bbox_head.feat_channels': 32}
    base = load_config(str(MMDET_FILES / 'configs' / f'{name}.py'), small)
    builder, cell = create_builder(base), expand_single_cell(neck='GN', box_head='CBN')
    builder.check_parts_accept_norms([cell])
    model = MODELS.build(builder.build_config(cell).model)
    assert [key.split('.')[0] for key, _ in named_cbn_layers(model)] == ['bbox_head'] * 8
    assert detect_base_norms(base) == dict(backbone='FrozenBN', neck='none', box_head=base_head_norm, mask_head='none')


def test_peak_gpu_memory_covers_all_training_iterations(monkeypatch, tmp_path):
    """mmengine resets the peak at each log line."""
    gpu, hook = dict(peak=0), ResultHook()
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: True)
    monkeypatch.setattr(torch.cuda, 'max_memory_allocated', lambda: gpu['peak'] * 2**20)
    monkeypatch.setattr(torch.cuda, 'reset_peak_memory_stats', lambda: gpu.update(peak=0))
    runner = SimpleNamespace(iter=1, rank=0, work_dir=tmp_path, model=nn.Identity())
    hook.before_train(runner)
    for used in (300, 500, 400):
        hook.before_train_iter(runner, 0)
        gpu['peak'] = max(gpu['peak'], used)
        hook.after_train_iter(runner, 0)
        gpu['peak'] = 900  # the log line's reset, then validation
        hook.after_val_epoch(runner, {})
    hook.after_train(runner)
    assert get_priority(hook.priority) < get_priority(LoggerHook.priority)
    assert store.read_json(tmp_path / store.RESULT_FILENAME).items() >= dict(device='cuda', peak_mib=500).items()
