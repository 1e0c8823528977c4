"""Predictions that raise in mmdet 3.3.0, after the patches that every command applies."""

import pytest
import torch
from mmdet.models import FCNMaskHead
from mmdet.structures import DetDataSample
from mmengine.config import ConfigDict
from mmengine.registry import MODELS, init_default_scope
from mmengine.structures import InstanceData

from cbn_mmdet.engine.installation import check_installation
from cbn_mmdet.overrides.config import load_config


@pytest.fixture(autouse=True)
def start_command():
    check_installation()
    init_default_scope('mmdet')


def test_ssd_head_predicts():
    model = load_config('mmdet::ssd/ssd300_coco.py', {'model.bbox_head.num_classes': 1}).model
    head = MODELS.build({**model.bbox_head, 'test_cfg': model.test_cfg})
    levels = [torch.zeros(1, channels, 1, 1) for channels in model.bbox_head.in_channels]
    (result,) = head.predict(levels, [DetDataSample(metainfo=dict(img_shape=(300, 300)))])
    assert len(result) and result.scores.tolist() == pytest.approx([0.5] * len(result), abs=0.05)


def test_box_outside_the_image_gets_an_empty_mask():
    boxes = torch.tensor([[2.0, 2, 6, 6], [2, 20, 6, 24], [-9, 2, -5, 6]])
    (result,) = FCNMaskHead(num_convs=0, num_classes=1).predict_by_feat(
        [torch.full((3, 1, 28, 28), 9.0)],
        [InstanceData(bboxes=boxes, labels=torch.zeros(3, dtype=torch.long))],
        [dict(ori_shape=(10, 10), scale_factor=(1.0, 1.0))],
        ConfigDict(mask_thr_binary=0.5),
    )
    assert result.masks.sum((1, 2)).tolist() == [16, 0, 0]
