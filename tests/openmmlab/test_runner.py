"""CBN under mmengine's Runner, with no hook in the config."""

import gc

import pytest
import torch
from mmcv.cnn import ConvModule, build_norm_layer
from mmdet.registry import MODELS
from mmengine.model import BaseModel, convert_sync_batchnorm, initialize
from mmengine.registry import DefaultScope, init_default_scope
from mmengine.runner import Runner
from torch import nn

from cbn_mmdet import CBN
from cbn_mmdet.errors import SetupError
from cbn_mmdet.norm import named_cbn_layers
from cbn_mmdet.overrides.config import load_config
from tests.norm.helpers import assert_is_weighted_bn, assert_same, batches, loss_of, step

from .helpers import (
    DETERMINISTIC_OPTIONS,
    FASTER_RCNN_CONFIG,
    MASK_RCNN_CONFIG,
    build_test_runner,
    get_image_size_options,
    get_short_run_options,
    needs_mmcv_lite,
    read_log,
    train_and_observe,
    window_lengths,
)

HEAD = 'roi_head.bbox_head.shared_convs.0.bn'
EPOCH_LOOP_OPTIONS = {
    'train_cfg._delete_': True,
    'train_cfg.type': 'EpochBasedTrainLoop',
    'train_cfg.max_epochs': 2,
    'train_dataloader.sampler.type': 'DefaultSampler',
    'default_hooks.checkpoint.by_epoch': True,
}
NO_VALIDATION = {'train_cfg.val_begin': 10**6}


def get_head_window(runner):
    return window_lengths(runner.model)[HEAD][0]


def get_head_norm_options(**options):
    return {'model.roi_head.bbox_head.norm_cfg': dict(type='CBN', window=3, **options)}


@pytest.mark.parametrize('scope', ['mmdet', 'mmengine'])
@pytest.mark.parametrize(
    'norm_cfg', [dict(type='CBN'), dict(type='cbn_mmdet.CBN'), dict(type='CBN', _delete_=True, _scope_='mmdet')]
)
def test_build_norm_layer_returns_cbn_named_bn(scope, norm_cfg):
    with DefaultScope.overwrite_default_scope(scope):
        name, layer = build_norm_layer(norm_cfg, 4, postfix=1)
    assert name == 'bn1' and type(layer) is CBN  # another name would skip pretrained weights


@pytest.mark.parametrize('base', ['_BatchNorm', 'BatchNorm2d'])
def test_init_cfg_applies_to_cbn(base):
    model = nn.Sequential(CBN(4))
    initialize(model, dict(type='Constant', val=3, layer=base))
    assert model[0].weight.tolist() == [3] * 4


@pytest.mark.parametrize('conv', ['ConvWS', 'ConvAWS', 'Conv2dAdaptivePadding', 'Conv'])
@pytest.mark.parametrize('size', [7, 60])
def test_mmcv_convolutions_match_reference(conv, size):
    module = ConvModule(3, 4, 3, stride=2, conv_cfg=dict(type=conv), norm_cfg=dict(type='CBN', window=3)).double()
    assert_is_weighted_bn(nn.Sequential(module.conv, module.bn), batches(4, (2, 3, size, size + 1)))


def test_efficientnet_norm_eval_applies_to_cbn():
    init_default_scope('mmdet')
    backbone = MODELS.build(dict(type='EfficientNet', norm_cfg=dict(type='CBN'), norm_eval=True))
    backbone.train()
    assert {layer.training for _, layer in named_cbn_layers(backbone)} == {False}


@pytest.mark.parametrize(
    ('options', 'burnin'),
    [
        (get_short_run_options(12, **get_head_norm_options(burnin_iters=5)), 5),
        (get_short_run_options(12, **get_head_norm_options(burnin_epochs=0.5)), 4),  # 8 images at batch 1
        (get_short_run_options(12, **get_head_norm_options(mode='paper')), 3),
        ({**get_head_norm_options(burnin_epochs=1.25), **get_image_size_options(96), **EPOCH_LOOP_OPTIONS}, 10),
    ],
)
def test_burnin_follows_runner_and_survives_resume(options, burnin, scenes, tmp_path):
    by_epoch = 'train_cfg.max_epochs' in options
    options = {**options, 'default_hooks.checkpoint.interval': 1 if by_epoch else 2, **NO_VALIDATION}
    runner = build_test_runner(FASTER_RCNN_CONFIG, scenes, tmp_path, options)
    lengths = train_and_observe(runner, get_head_window)
    assert lengths == [0] * burnin + [1] + [2] * (len(lengths) - burnin - 1)
    assert read_log(runner).count('CBN layers:') == 1
    assert read_log(runner).count(f'CBN burn-in ends after {burnin} iterations, in 4 layers') == 1

    for checkpoint, start in [('epoch_1', 8)] if by_epoch else [('iter_2', 2), ('iter_8', 8)]:
        resumed = build_test_runner(
            FASTER_RCNN_CONFIG,
            scenes,
            tmp_path / checkpoint,
            {**options, 'resume': True, 'load_from': str(tmp_path / f'{checkpoint}.pth')},
        )
        assert train_and_observe(resumed, get_head_window)[:4] == ([0] * (burnin - start) + [1, 2, 2, 2])[:4]


def train_and_get_weights(options, scenes, work_dir, iterations=10):
    runner = build_test_runner(
        MASK_RCNN_CONFIG,
        scenes,
        work_dir,
        get_short_run_options(iterations, **{**NO_VALIDATION, **DETERMINISTIC_OPTIONS, **options}),
    )
    lengths = train_and_observe(runner, lambda runner: window_lengths(runner.model))[-1]
    assert lengths and all(length == [iterations] for length in lengths.values())
    return runner.model.state_dict()


@pytest.fixture(scope='module')
def baseline_weights(scenes, tmp_path_factory):
    return train_and_get_weights({}, scenes, tmp_path_factory.mktemp('plain'))


@pytest.mark.parametrize(
    'options',
    [{}, {'efficient_conv_bn_eval': ['backbone']}, {'activation_checkpointing': ['backbone.layer1']}],
    ids=str,
)
def test_seeded_run_is_bit_identical(options, baseline_weights, scenes, tmp_path):
    torch.testing.assert_close(train_and_get_weights(options, scenes, tmp_path), baseline_weights, rtol=0, atol=0)


@pytest.mark.parametrize('depth', [18, 50])
def test_with_cp_does_not_change_results(depth):
    """In float64: checkpointing reorders gradient sums, and a float32 detector magnifies that rounding."""
    init_default_scope('mmdet')
    plain, checkpointed = (
        MODELS.build(
            dict(
                type='ResNet',
                depth=depth,
                base_channels=4,
                norm_eval=False,
                with_cp=with_cp,
                norm_cfg=dict(type='CBN', window=3),
            )
        ).double()
        for with_cp in (False, True)
    )
    checkpointed.load_state_dict(plain.state_dict())

    def get_feature_function(backbone):
        return lambda x: torch.cat([level.flatten() for level in backbone(x)]) / 100

    for x in batches(5, (2, 3, 64, 64)):
        assert_same(
            step(checkpointed, x, 1e-5, get_feature_function(checkpointed)),
            step(plain, x, 1e-5, get_feature_function(plain)),
        )


class BackboneAndNeck(BaseModel):
    """No heads, since their sampling magnifies rounding."""

    def __init__(self):
        super().__init__()
        init_default_scope('mmdet')
        cfg = load_config(FASTER_RCNN_CONFIG).model
        self.backbone, self.neck = MODELS.build(cfg.backbone), MODELS.build(cfg.neck)

    def forward(self, inputs, mode):
        return dict(loss=sum(loss_of(level) for level in self.neck(self.backbone(inputs))))


@pytest.mark.slow
def test_compile_option_does_not_change_weights(tmp_path):
    torch.compiler.reset()
    data, weights, graphs = [dict(inputs=x[0]) for x in batches(4, (1, 3, 64, 64))], [], []

    def backend(graph, inputs):
        graphs.append(sum('cbn.advance' in str(node.target) for node in graph.graph.nodes))
        return torch._dynamo.lookup_backend('aot_eager')(graph, inputs)

    torch._dynamo.register_backend(backend, 'counting')
    for option in (False, dict(backend='counting')):
        torch.manual_seed(0)
        runner = Runner(
            BackboneAndNeck().double(),
            str(tmp_path / str(bool(option))),
            torch.utils.data.DataLoader(data),
            train_cfg=dict(by_epoch=False, max_iters=4),
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=1e-6)),
            randomness=dict(seed=0),
            cfg=dict(compile=option),
        )
        weights.append(runner.train().state_dict())
    assert_same(*weights)
    # All layers are in one graph, which mmengine's own step counter recompiles once.
    assert [layers for layers in graphs if layers] == [26, 26]


def test_validation_on_ema_weights_keeps_windows(scenes, tmp_path):
    runner = build_test_runner(
        FASTER_RCNN_CONFIG,
        scenes,
        tmp_path,
        get_short_run_options(
            9,
            **{
                'train_cfg.val_interval': 3,
                'custom_hooks': [dict(type='EMAHook', momentum=0.1, update_buffers=True), dict(type='SyncBuffersHook')],
            },
        ),
    )
    assert train_and_observe(runner, get_head_window) == list(range(1, 10))


@pytest.mark.parametrize(
    'options',
    [
        {'optim_wrapper.accumulative_counts': 4},
        pytest.param({'optim_wrapper.type': 'cbn_mmdet.openmmlab.cpu.CpuAmpOptimWrapper'}, marks=needs_mmcv_lite),
        {'optim_wrapper.optimizer': dict(_delete_=True, type='AdamW', lr=1e-3, fused=True)},
        {'model.backbone.with_cp': True},
        {'model.backbone.frozen_stages': 2},
        {'model.backbone.norm_eval': True, 'model.backbone.norm_cfg.requires_grad': False},
        {'model.backbone.frozen_stages': 4},
    ],
    ids=str,
)
def test_windows_fill_under_other_training_settings(options, scenes, tmp_path):
    assert all(value.isfinite().all() for value in train_and_get_weights(options, scenes, tmp_path, 8).values())


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'model.backbone.norm_eval': True}, r'model.backbone specifies CBN.* bn1.*Set model.backbone.norm_eval=False'),
        (
            {'model.roi_head.bbox_head.type': 'Shared2FCBBoxHead'},
            r'roi_head.bbox_head specifies CBN.*Shared4Conv1FCBBoxHead',
        ),
        (get_head_norm_options(burnin_iters=4), f'burn-in of {HEAD} lasts 4 iterations and training only 4'),
    ],
)
def test_cbn_that_would_never_train_raises(options, message, scenes, tmp_path):
    runner = build_test_runner(FASTER_RCNN_CONFIG, scenes, tmp_path, get_short_run_options(4, **options))
    runner.val()  # evaluation is allowed
    with pytest.raises(SetupError, match=message):
        runner.train()
    assert runner.iter == 0


def test_part_without_paired_convolution_raises(scenes, tmp_path):
    runner = build_test_runner(FASTER_RCNN_CONFIG, scenes, tmp_path, get_short_run_options(4))
    for module in runner.model.roi_head.bbox_head.shared_convs:
        module.order = ('conv', 'act', 'norm')
    with (
        pytest.warns(UserWarning, match='plain BatchNorm'),
        pytest.raises(SetupError, match=r'shared_convs\.0\.bn, directly'),
    ):
        runner.train()


def test_mmengine_syncbn_conversion_raises():
    with pytest.raises(RuntimeError, match='set sync_bn=None'):
        convert_sync_batchnorm(ConvModule(3, 4, 1, norm_cfg=dict(type='CBN')))


def measure_live_tensors():
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, nn.Parameter)]
    return len(tensors), sum(tensor.nbytes for tensor in tensors)


def test_memory_is_constant_over_5000_iterations():
    model = ConvModule(2, 4, 3, padding=1, norm_cfg=dict(type='CBN', window=3))
    optimizer, readings = torch.optim.SGD(model.parameters(), 0.01), []
    for iteration in range(1, 5001):
        optimizer.zero_grad()
        x = torch.randn(1, 2, 24 + iteration % 20, 24 + iteration % 25)  # as in multi-scale training
        (model(x).mean() + model(x[..., ::2, ::2]).mean()).backward()
        optimizer.step()
        if iteration in (500, 5000):
            readings.append((*measure_live_tensors(), len(gc.get_objects())))
    assert readings[1][:2] == readings[0][:2]
    assert readings[1][2] < readings[0][2] + 100
