"""RoIs, priors and NMS under mixed precision, emulated on the CPU."""

import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.runner import Runner

from cbn_mmdet.engine.runner import build_runner
from cbn_mmdet.overrides.config import load_config

from .helpers import FASTER_RCNN_CONFIG, needs_mmcv_lite

# Its area overflows float16, which would assign it to the last level, not the second. bfloat16 would shift it.
ROI = torch.tensor([[0.0, 1001, 3, 1301, 303]])


def extract_roi_features(runner, dtype):
    """Extract ``ROI`` from feature maps that have the level index in the first channel, and stripes in the others."""
    levels = [(torch.arange(1344 // stride) % 4).repeat(1, 32, 40, 1).to(dtype) for stride in (8, 16, 32)]
    for index, level in enumerate(levels):
        level[:, 0] = index
    return runner.model.roi_head.bbox_roi_extractor(levels, ROI)


def build_runner_with_norm(norm, build, work_dir):
    parts = ('backbone', 'neck', 'roi_head.bbox_head')
    options = {f'model.{part}.norm_cfg.type': norm for part in parts} | {'norm_cfg.type': norm}
    cfg = load_config(FASTER_RCNN_CONFIG, {**options, 'model.roi_head.bbox_roi_extractor.finest_scale': 112})
    cfg.work_dir, cfg.experiment_name = str(work_dir), work_dir.name
    return build(cfg)


@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(('norm', 'build'), [('CBN', Runner.from_cfg), ('BN', build_runner)])
def test_half_precision_roi_features_match_float32(norm, build, dtype, tmp_path):
    runner = build_runner_with_norm(norm, build, tmp_path)
    expected = extract_roi_features(runner, torch.float32).to(dtype)
    runner.call_hook('before_run')
    output = extract_roi_features(runner, dtype)
    runner.call_hook('after_run')
    assert output[:, 0].unique().tolist() == [1] and output.equal(expected)
    assert 'forward' not in vars(runner.model.roi_head.bbox_roi_extractor)


@needs_mmcv_lite
def test_runner_without_cbn_keeps_mmdet_behavior(tmp_path):
    runner = build_runner_with_norm('BN', Runner.from_cfg, tmp_path)
    runner.call_hook('before_run')
    assert extract_roi_features(runner, torch.float16)[:, 0].unique().tolist() == [2]


def build_stock_head(config, work_dir, **options):
    """Return a Runner and its narrow head, whose box branch outputs exactly its bias in any precision."""
    head_options = dict(in_channels=32, feat_channels=32, stacked_convs=1, num_classes=32) | options
    cfg = load_config(f'mmdet::{config}', {f'model.bbox_head.{key}': value for key, value in head_options.items()})
    cfg.model.update(backbone=load_config(FASTER_RCNN_CONFIG).model.backbone, neck=None)
    cfg.model.test_cfg.update(nms_pre=10**5, max_per_img=10**5, score_thr=0)
    cfg.work_dir, cfg.experiment_name = str(work_dir), work_dir.name
    runner = build_runner(cfg)
    for name, parameter in runner.model.bbox_head.named_parameters():
        parameter.data.fill_(1 if 'scale' in name else 0.5 if 'bias' in name and 'offset' not in name else 0)
    return runner, runner.model.bbox_head.eval()


@pytest.mark.filterwarnings('ignore:torch.meshgrid')
@pytest.mark.parametrize(
    ('config', 'options'),
    [
        (
            'retinanet/retinanet_r50_fpn_1x_coco.py',
            {'anchor_generator.scales_per_octave': 1, 'anchor_generator.ratios': [1]},
        ),
        ('fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py', {}),
        pytest.param('tood/tood_r50_fpn_anchor-based_1x_coco.py', {}, marks=needs_mmcv_lite),
    ],
    ids=['anchors', 'points', 'resampled boxes'],
)
def test_boxes_under_autocast_match_float32(config, options, device, tmp_path):
    """In an image of this width, float16 overflows in the NMS offsets of the last classes."""
    runner, head = build_stock_head(config, tmp_path, **options)
    levels = [torch.zeros(1, 32, 1, 2176 // stride, device=device) for stride in (8, 16, 32, 64, 128)]
    sample = DetDataSample(metainfo=dict(img_shape=(400, 2176)))

    def predict_sorted_boxes(dtype=None):
        with torch.no_grad(), torch.autocast(device, dtype, enabled=dtype is not None):
            (result,) = head.to(device).predict(levels, [sample])
        return result.bboxes.sort(0).values

    expected = predict_sorted_boxes()
    runner.call_hook('before_run')
    boxes = [predict_sorted_boxes(dtype) for dtype in (torch.float16, torch.bfloat16)]
    runner.call_hook('after_run')
    assert expected.max() > 2048 and 'forward' not in vars(head)
    torch.testing.assert_close(boxes, [expected] * 2, rtol=0, atol=0.01)
