"""The graph in eager mode against mmdet's own inference, and the errors for other models. Needs no ONNX package."""

import sys

import mmcv
import numpy as np
import pytest
import torch
from mmdet.apis import inference_detector
from mmdet.models import RetinaHead
from mmdet.registry import MODELS
from mmengine.registry import init_default_scope

from benchmarks.onnx_export import build_random_model
from cbn_mmdet.inference.onnx_graph import DetectorGraph
from cbn_mmdet.overrides.config import load_config
from tests.commands.helpers import run_cli
from tests.openmmlab.helpers import format_cfg_options

SMALL_OPTIONS = {'test_dataloader.dataset.pipeline.1.scale': (100, 100)}
RCNN_OPTIONS = {'model.roi_head.bbox_head.num_classes': 3, 'model.test_cfg.rpn.max_per_img': 30}
MASK_OPTIONS = {**RCNN_OPTIONS, 'model.roi_head.mask_head.num_classes': 3, 'model.test_cfg.rcnn.max_per_img': 10}
VARIANTS = [
    ('retinanet', {'model.test_cfg.nms_pre': 50, 'model.test_cfg.min_bbox_size': 60}),
    ('atss', {'model.test_cfg.score_thr': 0.7, 'model.data_preprocessor.bgr_to_rgb': False}),
    ('fcos', {'model.test_cfg.nms.class_agnostic': True, 'model.data_preprocessor.pad_value': 3}),
    ('faster-rcnn', {**RCNN_OPTIONS, 'model.roi_head.bbox_head.reg_class_agnostic': True}),
    ('faster-rcnn', {**RCNN_OPTIONS, 'model.roi_head.bbox_head.bbox_coder.clip_border': False}),
    ('mask-rcnn', {**MASK_OPTIONS, 'model.roi_head.bbox_roi_extractor.finest_scale': 8}),
    ('mask-rcnn', {**MASK_OPTIONS, 'model.roi_head.mask_head.class_agnostic': True}),
]


class CustomRetinaHead(RetinaHead):
    pass


@pytest.mark.parametrize(('family', 'options'), VARIANTS)
def test_graph_matches_mmdet(family, options):
    model = build_random_model(f'{family}_tiny_cbn', options)
    model.cfg = load_config(f'{family}_tiny_cbn', SMALL_OPTIONS)
    pixels = np.random.default_rng(0).integers(0, 256, (131, 187, 3), np.uint8)
    expected = inference_detector(model, pixels).pred_instances
    image = torch.from_numpy(mmcv.bgr2rgb(mmcv.imrescale(pixels, (100, 100))))
    threshold = torch.tensor(model.test_cfg.get('rcnn', model.test_cfg).score_thr)
    with torch.no_grad():
        boxes, scores, labels, *masks = DetectorGraph(model)(image, torch.tensor([187, 131]), threshold)
    assert len(expected) >= 10 and len(masks) == ('masks' in expected)
    torch.testing.assert_close((scores, labels), (expected.scores, expected.labels))
    torch.testing.assert_close(boxes, expected.bboxes, atol=1e-3, rtol=0)
    if masks:
        assert (masks[0] != expected.masks).sum() < 0.001 * expected.masks.sum()


@pytest.mark.parametrize(
    ('family', 'options', 'message'),
    [
        ('retinanet', {'model.type': 'FSAF'}, 'FSAF, only FasterRCNN, MaskRCNN, RetinaNet, ATSS, FCOS'),
        ('retinanet', {'model.bbox_head.type': f'{__name__}.CustomRetinaHead'}, 'CustomRetinaHead in model.bbox_head'),
        ('retinanet', {'model.bbox_head.bbox_coder.type': 'TBLRBBoxCoder'}, 'TBLRBBoxCoder in model.bbox_head.bbox_c'),
        ('retinanet', {'model.test_cfg.nms.type': 'soft_nms'}, 'nms=.*soft_nms'),
        ('retinanet', {'model.test_cfg.nms.offset': 1}, 'nms=.*offset'),
        ('retinanet', {'model.test_cfg.nms_pre': -1}, 'nms_pre=-1'),
        ('fcos', {'model.bbox_head.dcn_on_last_conv': True}, "mmcv's op ModulatedDeformConv2dPack"),
        ('fcos', {'test_dataloader.dataset.pipeline.1.keep_ratio': False}, 'keep_ratio=False'),
        ('fcos', {'test_dataloader.dataset.pipeline.1.type': 'FixScaleResize'}, r'.*\[FixScaleResize\]'),
        ('mask-rcnn', {'model.roi_head.mask_roi_extractor.roi_layer.pool_mode': 'max'}, 'RoIAlign.*pool_mode=max'),
        ('mask-rcnn', {'model.rpn_head.loss_cls.use_sigmoid': False}, 'a RPNHead whose loss_cls has use_sigmoid=False'),
    ],
)
def test_unsupported_model_gives_error_and_writes_nothing(family, options, message, tmp_path):
    config, checkpoint = f'{family}_tiny_cbn', tmp_path / 'model.pth'
    init_default_scope('mmdet')
    torch.save(dict(state_dict=MODELS.build(load_config(config, options).model).state_dict()), checkpoint)
    with pytest.raises(SystemExit, match=f'--format onnx does not support {message}'):
        run_cli(
            'export', config, checkpoint, '--format', 'onnx', '--out', tmp_path / 'out', *format_cfg_options(options)
        )
    assert list(tmp_path.iterdir()) == [checkpoint]


def test_missing_onnxruntime_gives_install_command(short_run, scenes, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, 'onnxruntime', None)
    for arguments in ['export', *short_run[1:], '--format', 'onnx'], ['predict', 'model.onnx', scenes]:
        with pytest.raises(SystemExit, match='pip install onnxruntime onnxscript'):
            run_cli(*arguments, '--out', tmp_path / 'out')
    assert not list(tmp_path.iterdir())
