"""Configs that specify CBN but would not train it."""

import pytest
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import init_default_scope

from cbn_mmdet.errors import SetupError
from cbn_mmdet.openmmlab import audit
from cbn_mmdet.overrides.config import load_config

from .helpers import FASTER_RCNN_CONFIG, build_test_runner, get_short_run_options

PARTS = ('backbone', 'neck', 'roi_head.bbox_head')


def check_model_cfg(model_cfg):
    init_default_scope('mmdet')
    audit.check_layers_train(MODELS.build(model_cfg).train(), model_cfg)


@pytest.mark.parametrize('variable', [dict(norm_cfg=dict(type='CBN')), dict(norm=dict(norm_cfg=dict(type='CBN')))])
def test_unused_cbn_variable_is_reported(variable, scenes, tmp_path):
    options = {f'model.{part}.norm_cfg.type': 'BN' for part in PARTS} | {'norm_cfg': None} | variable
    options = {key: {'_delete_': True, **value} if isinstance(value, dict) else value for key, value in options.items()}
    with pytest.raises(SetupError, match=f'{next(iter(variable))} specifies CBN, but nothing in its model uses'):
        build_test_runner(FASTER_RCNN_CONFIG, scenes, tmp_path, get_short_run_options(1, **options)).train()


@pytest.mark.parametrize('neck', [None, dict(type='CBN')])
def test_frozen_caffe_style_backbone_is_reported(neck, tmp_path):
    (config := tmp_path / 'caffe.py').write_text(f"""
_base_ = 'mmdet::retinanet/retinanet_r50-caffe_fpn_1x_coco.py'
model = dict(
    backbone=dict(norm_cfg=dict(type='CBN'), base_channels=4),
    neck=dict(norm_cfg={neck}, in_channels=[16, 32, 64, 128]))
""")
    model_cfg = Config.fromfile(config).model
    with pytest.raises(SetupError, match=r'all of its 53 CBN layers.*norm_eval=False.*requires_grad=True'):
        check_model_cfg(model_cfg)
    model_cfg.backbone.update(norm_eval=False, norm_cfg=dict(requires_grad=True))
    check_model_cfg(model_cfg)


def test_frozen_backbone_in_wrapped_detector_is_reported():
    detector = load_config(FASTER_RCNN_CONFIG).model
    model_cfg = dict(
        type='SoftTeacher',
        detector=detector,
        semi_train_cfg=Config(dict(freeze_teacher=True)),
        data_preprocessor=dict(type='MultiBranchDataPreprocessor', data_preprocessor=detector.data_preprocessor),
    )
    check_model_cfg(model_cfg)
    detector.backbone.norm_eval = True
    with pytest.raises(SetupError, match=r'Set model\.detector\.backbone\.norm_eval=False'):
        check_model_cfg(model_cfg)
