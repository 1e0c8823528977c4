import copy
import logging
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

pytest.importorskip('detectron2', reason='needs Detectron2; .ci/detectron2 installs it')

from detectron2 import model_zoo
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyCall, LazyConfig, instantiate
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer, SimpleTrainer, hooks
from detectron2.layers import Conv2d, FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import ResNet, build_model
from detectron2.modeling.backbone import BasicStem
from detectron2.modeling.roi_heads import FastRCNNConvFCHead
from detectron2.structures import Boxes, Instances, PolygonMasks
from detectron2.utils.events import EventStorage

from cbn_mmdet import convert_to_bn
from cbn_mmdet.detectron2 import CBN, register_norm
from cbn_mmdet.errors import SetupError
from cbn_mmdet.norm import named_cbn_layers
from cbn_mmdet.summary import is_pooling

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / 'examples' / 'detectron2'
ZOO_CONFIG = 'COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml'
SMALL = {
    'MODEL.DEVICE': 'cpu',
    'MODEL.WEIGHTS': '',
    'MODEL.RESNETS.NORM': 'CBN',
    'MODEL.RESNETS.DEPTH': 18,
    'MODEL.RESNETS.RES2_OUT_CHANNELS': 64,
    'MODEL.BACKBONE.FREEZE_AT': 0,
    'MODEL.FPN.OUT_CHANNELS': 16,
    'MODEL.RPN.POST_NMS_TOPK_TEST': 10,
    'MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE': 16,
    'MODEL.ROI_HEADS.SCORE_THRESH_TEST': 0.0,
    'MODEL.ROI_BOX_HEAD.CONV_DIM': 16,
    'MODEL.ROI_BOX_HEAD.FC_DIM': 32,
    'MODEL.ROI_MASK_HEAD.CONV_DIM': 16,
    'INPUT.MIN_SIZE_TRAIN': (96,),
    'INPUT.MIN_SIZE_TEST': 96,
    'TEST.DETECTIONS_PER_IMAGE': 5,
    'DATALOADER.NUM_WORKERS': 0,
}
ONE_LEVEL = {
    'MODEL.RPN.IN_FEATURES': ['res4'],
    'MODEL.ROI_HEADS.IN_FEATURES': ['res4'],
    'MODEL.ANCHOR_GENERATOR.SIZES': [[32]],
}
STEM_AND_RES2, BACKBONE, FPN, HEAD = 5, 20, 8, 4


def flatten_options(options):
    return [str(item) for pair in options.items() for item in pair]


def build_small_config(**options):
    cfg = model_zoo.get_config(ZOO_CONFIG)
    cfg.merge_from_file(str(EXAMPLES / 'mask_rcnn_R_50_FPN_cbn.yaml'))
    cfg.merge_from_list(flatten_options({**SMALL, **options}))
    return cfg


def iter_batches():
    generator = torch.Generator().manual_seed(0)
    while True:
        instances = Instances(
            (64, 64),
            gt_boxes=Boxes(torch.tensor([[8.0, 8, 56, 56]])),
            gt_classes=torch.tensor([0]),
            gt_masks=PolygonMasks([[[8, 8, 56, 8, 56, 56]]]),
        )
        yield [dict(image=255 * torch.rand(3, 64, 64, generator=generator), instances=instances)]


def build_trainer(model, data=None):
    return SimpleTrainer(model, data or iter_batches(), torch.optim.SGD(model.parameters(), lr=1e-4))


def get_window_lengths(model):
    return [min(layer.pooled_iterations, layer.window - 1) for _, layer in named_cbn_layers(model) if is_pooling(layer)]


def test_conv2d_with_cbn_matches_batchnorm_on_concatenated_window():
    conv = Conv2d(3, 4, 3, norm=CBN(4, window=3), activation=torch.relu).double()
    reference = convert_to_bn(copy.deepcopy(conv))
    images, direction = torch.randn(3, 2, 3, 8, 8).double(), torch.randn(2, 4, 6, 6).double()
    for batch in images:
        conv.zero_grad()
        output = conv(batch)
        output.backward(direction)
    expected = reference(images.flatten(0, 1))[-2:]
    expected.backward(direction)
    torch.testing.assert_close([output, conv.weight.grad], [expected, reference.weight.grad], atol=1e-9, rtol=0)


def test_no_torch_function_mode_is_active_inside_layer():
    conv, modes = Conv2d(3, 4, 3, norm=CBN(4)), []
    conv.norm.register_forward_hook(lambda *_: modes.append(torch._C._len_torch_function_stack()))
    conv(torch.randn(1, 3, 8, 8))
    assert modes == [0] and torch._C._len_torch_function_stack() == 0


@pytest.mark.parametrize('masks', [False, True])
def test_yaml_norm_name_applies_to_backbone_fpn_and_heads(masks):
    register_norm(window=3)
    model = build_model(build_small_config(**{'MODEL.MASK_ON': masks}))
    build_trainer(model).train(0, 3)
    assert get_window_lengths(model) == [2] * (BACKBONE + FPN + HEAD + HEAD * masks)


def test_invalid_options_raise_at_registration_and_other_norms_still_work():
    with pytest.raises(ValueError, match='window=0'):
        register_norm(window=0)
    register_norm()
    model = build_model(build_small_config(**{'MODEL.RESNETS.NORM': 'GN'}))
    assert isinstance(model.backbone.bottom_up.stem.conv1.norm, nn.GroupNorm)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'MODEL.ROI_BOX_HEAD.NUM_CONV': 0}, 'MODEL.ROI_BOX_HEAD specifies.*NUM_CONV: 4'),
        ({'MODEL.ROI_MASK_HEAD.NUM_CONV': 0}, 'MODEL.ROI_MASK_HEAD specifies.*NUM_CONV: 4'),
        ({'MODEL.BACKBONE.FREEZE_AT': 5}, 'MODEL.RESNETS specifies.*FREEZE_AT'),
        ({'MODEL.BACKBONE.NAME': 'build_resnet_backbone', **ONE_LEVEL}, 'MODEL.FPN specifies.*has this part'),
        ({'MODEL.RETINANET.NORM': 'CBN'}, 'MODEL.RETINANET specifies'),
        ({'MODEL.SEM_SEG_HEAD.NORM': 'CBN'}, 'MODEL.SEM_SEG_HEAD specifies'),
    ],
)
def test_yaml_part_without_cbn_raises_in_training_only(options, message):
    register_norm()
    model = build_model(build_small_config(**options))
    with pytest.raises(SetupError, match=message):
        build_trainer(model).train(0, 1)
    with torch.no_grad():
        assert len(model.eval()(next(iter_batches()))[0]['instances'])


def test_retinanet_gets_cbn_in_its_head():
    register_norm()
    cfg = model_zoo.get_config('COCO-Detection/retinanet_R_50_FPN_1x.yaml')
    cfg.merge_from_list(flatten_options({**SMALL, 'MODEL.RETINANET.NORM': 'CBN'}))
    model = build_model(cfg)
    build_trainer(model).train(0, 2)
    assert len(list(named_cbn_layers(model.head))) == 8


@pytest.mark.parametrize('norm', [CBN, 'CBN', partial(CBN, window=4), lambda channels: CBN(channels)])
def test_lazy_part_without_cbn_raises_in_training(norm):
    def build_head(conv_norm, conv_dims):
        shape = ShapeSpec(channels=4, height=3, width=3)
        return instantiate(
            LazyCall(FastRCNNConvFCHead)(input_shape=shape, conv_dims=conv_dims, fc_dims=[5], conv_norm=conv_norm)
        )

    register_norm()
    features = torch.randn(2, 4, 3, 3)
    assert build_head(norm, [4])(features).shape == build_head('BN', [])(features).shape == (2, 5)
    with pytest.raises(SetupError, match='FastRCNNConvFCHead specifies CBN'):
        build_head(norm, [])(features)
    frozen = instantiate(
        LazyCall(ResNet)(stem=LazyCall(BasicStem)(norm=norm), stages=[], freeze_at=1, out_features=['stem'])
    )
    with pytest.raises(SetupError, match='ResNet specifies CBN'):
        frozen(torch.randn(1, 3, 16, 16))


@pytest.mark.parametrize('gpus', [1, 4, 8])
def test_example_schedule_matches_model_zoo_in_images(gpus):
    def convert_to_image_counts(solver):
        lengths = solver.MAX_ITER, *solver.STEPS, solver.WARMUP_ITERS, solver.CHECKPOINT_PERIOD
        return [solver.BASE_LR / solver.IMS_PER_BATCH, *(length * solver.IMS_PER_BATCH for length in lengths)]

    solver = DefaultTrainer.auto_scale_workers(build_small_config(), gpus).SOLVER
    assert 2 * gpus == solver.IMS_PER_BATCH
    assert convert_to_image_counts(solver) == pytest.approx(
        convert_to_image_counts(model_zoo.get_config(ZOO_CONFIG).SOLVER)
    )


def test_frozen_stages_become_frozen_bn():
    register_norm(window=2)
    model = build_model(build_small_config(**{'MODEL.BACKBONE.FREEZE_AT': 2}))
    build_trainer(model).train(0, 2)
    assert sum(isinstance(module, FrozenBatchNorm2d) for module in model.modules()) == STEM_AND_RES2
    assert get_window_lengths(model) == [1] * (BACKBONE - STEM_AND_RES2 + FPN + 2 * HEAD)


@pytest.mark.parametrize('options', [dict(mode='paper'), dict(burnin_iters=2)])
def test_burnin_follows_trainer_from_later_start_iteration(options, caplog):
    register_norm(window=9, **options)
    caplog.set_level(logging.INFO, 'detectron2.cbn')
    model = build_model(build_small_config())
    build_trainer(model).train(1, 8)
    assert set(get_window_lengths(model)) == {6}
    assert 'burn-in ends after 2 iterations, in 36 layers' in caplog.text and '36 of 36 CBN layers' in caplog.text


def test_precise_bn_gives_the_statistics_of_all_its_batches():
    register_norm(window=3)
    model, inputs = build_model(build_small_config()), {}
    build_trainer(model).train(0, 3)
    layers = [layer for _, layer in named_cbn_layers(model.backbone)]
    for layer in layers:
        layer.register_forward_pre_hook(lambda layer, args: inputs.setdefault(layer, []).append(args[0].clone()))
    hooks.PreciseBN(0, model, iter_batches(), 4).update_stats()
    for layer in layers:
        var, mean = torch.var_mean(torch.cat(inputs[layer]), (0, 2, 3), correction=0)
        torch.testing.assert_close((layer.running_mean, layer.running_var), (mean, var), atol=1e-4, rtol=1e-3)


def test_autocast_fills_windows_with_finite_gradients(device):
    register_norm(window=3)
    model = build_model(build_small_config(**{'MODEL.DEVICE': device}))
    for batch, _ in zip(iter_batches(), range(3), strict=False):
        with EventStorage(), torch.autocast(device):
            loss = sum(model(batch).values())
        loss.backward()
    assert set(get_window_lengths(model)) == {2} and all(
        parameter.grad.isfinite().all() for parameter in model.parameters()
    )


def test_checkpoint_gives_same_predictions_in_bn_model(tmp_path):
    register_norm()
    model = build_model(build_small_config())
    build_trainer(model).train(0, 3)
    DetectionCheckpointer(model, str(tmp_path)).save('model')
    parts = ('RESNETS', 'FPN', 'ROI_BOX_HEAD', 'ROI_MASK_HEAD')
    plain = build_model(build_small_config(**{f'MODEL.{part}.NORM': 'BN' for part in parts}))
    DetectionCheckpointer(plain).load(str(tmp_path / 'model.pth'))
    with torch.no_grad():
        expected_instances, actual_instances = (
            each.eval()(next(iter_batches()))[0]['instances'] for each in (model, plain)
        )
    assert (
        len(expected_instances)
        and expected_instances.scores.equal(actual_instances.scores)
        and expected_instances.pred_masks.equal(actual_instances.pred_masks)
    )


def train_on_rank(rank, directory):
    """Train as DefaultTrainer does: every rank evaluates, and only rank 0 has a checkpoint hook."""
    torch.distributed.init_process_group('gloo', f'file://{directory}/rendezvous', rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), CBN(4))
    model.register_forward_hook(lambda _, __, output: output.square().mean())
    trainer, observed = build_trainer(model, (torch.rand(2, 3, 4, 4) + 5 * rank for _ in range(5))), {}

    def record(name):
        observed[name, trainer.iter] = model[1].running_mean.clone()

    saving = hooks.PeriodicCheckpointer(DetectionCheckpointer(model, str(directory)), 3) if rank == 0 else None
    evaluation = hooks.EvalHook(2, lambda: record('evaluated'))
    trainer.register_hooks([hooks.CallbackHook(after_step=lambda _: record('own')), saving, evaluation])
    trainer.train(0, 5)
    torch.save(observed, directory / f'rank{rank}.pt')
    os._exit(0)  # gloo's threads can abort during interpreter shutdown


def test_ranks_evaluate_and_save_the_mean_of_their_running_statistics(tmp_path):
    torch.multiprocessing.spawn(train_on_rank, (tmp_path,), nprocs=2)
    ranks = [torch.load(tmp_path / f'rank{rank}.pt') for rank in (0, 1)]
    means = [(ranks[0]['own', step] + ranks[1]['own', step]) / 2 for step in range(5)]
    assert not torch.allclose(ranks[0]['own', 2], means[2])
    for observed in ranks:
        torch.testing.assert_close([observed['evaluated', step] for step in (1, 3, 5)], [means[1], means[3], means[4]])
    saved = [torch.load(tmp_path / f'model_{name}.pth')['model']['1.running_mean'] for name in ('0000002', 'final')]
    torch.testing.assert_close(saved, [means[2], means[4]])


def test_lazy_example_trains_on_coco(real_data):
    cfg = LazyConfig.load(str(EXAMPLES / 'mask_rcnn_R_50_FPN_cbn_lazy.py'))
    cfg.model.backbone.bottom_up.stem.norm = cfg.model.backbone.bottom_up.stages.norm = partial(CBN, window=4)
    cfg.model.roi_heads.batch_size_per_image = 16
    coco, loader = real_data / 'coco', cfg.dataloader.train
    loader.mapper.augmentations[0].short_edge_length = (128,)
    loader.total_batch_size, loader.num_workers = 1, 0
    register_coco_instances('sample', {}, coco / 'annotations/instances_train2017.json', coco / 'train2017')
    loader.dataset.names = 'sample'
    model = instantiate(cfg.model)
    build_trainer(model, instantiate(loader)).train(0, 4)
    # res3 to res5 have window 4, and the rest the default, which four steps do not fill.
    assert sorted(get_window_lengths(model)) == [3] * (3 * (4 + 6 + 3) + 3) + [4] * (FPN + 2 * HEAD)


def test_example_script_trains_resumes_and_evaluates_on_coco(real_data, tmp_path):
    def run_example(iterations, *flags):
        options = {**SMALL, 'OUTPUT_DIR': tmp_path, 'SOLVER.MAX_ITER': iterations, 'SOLVER.STEPS': ()}
        options |= {'TEST.PRECISE_BN.ENABLED': True, 'TEST.PRECISE_BN.NUM_ITER': 2}
        result = subprocess.run(
            [sys.executable, EXAMPLES / 'train_net.py', *flags, *flatten_options(options)],
            env={**os.environ, 'DETECTRON2_DATASETS': str(real_data), 'PYTHONPATH': str(ROOT)},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr[-3000:]
        return result.stdout

    first, second = run_example(9), run_example(11, '--resume')
    assert '36 of 36 CBN layers train as CBN' in first and 'Running precise-BN' in first
    assert 'Starting training from iteration 9' in second and 'Evaluation results for segm' in second
