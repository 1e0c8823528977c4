"""``--data`` and ``--image-size`` on stock configs that are not written for COCO's boxes."""

import pytest
import torch
from mmengine.registry import DATASETS, METRICS, init_default_scope

from cbn_mmdet.errors import SetupError

from .helpers import apply_flags


@pytest.mark.parametrize('config', ['openimages/retinanet_r50_fpn_32xb2-1x_openimages.py', 'dsdl/coco.py'])
def test_options_of_the_replaced_dataset_type_are_removed(config, scenes):
    cfg, _ = apply_flags(f'mmdet::{config}', '--data', scenes)
    init_default_scope('mmdet')
    assert len(DATASETS.build(cfg.val_dataloader.dataset)) == 4


def test_perfect_proposals_have_full_recall(scenes):
    cfg, _ = apply_flags('mmdet::rpn/rpn_r50_fpn_1x_coco.py', '--data', scenes)
    init_default_scope('mmdet')
    dataset, metric = DATASETS.build(cfg.val_dataloader.dataset), METRICS.build(cfg.val_evaluator)
    metric.dataset_meta = dataset.metainfo
    for image in map(dataset.get_data_info, range(len(dataset))):
        boxes = torch.tensor([instance['bbox'] for instance in image['instances']])
        proposals = dict(bboxes=boxes, scores=torch.ones(len(boxes)), labels=torch.zeros(len(boxes), dtype=torch.long))
        metric.process({}, [dict(img_id=image['img_id'], ori_shape=(128, 128), pred_instances=proposals)])
    assert metric.evaluate(len(dataset))['coco/AR@100'] == 1


def test_mask2former_predicts_the_classes_of_the_dataset(scenes):
    model = apply_flags('mmdet::mask2former/mask2former_r50_8xb2-lsj-50e_coco.py', '--data', scenes)[0].model
    assert model.panoptic_head.num_things_classes == model.panoptic_fusion_head.num_things_classes == 3
    assert model.panoptic_head.loss_cls.class_weight == [1, 1, 1, 0.1]


@pytest.mark.parametrize(
    ('config', 'message'),
    [
        ('panoptic_fpn/panoptic-fpn_r50_fpn_1x_coco.py', 'needs panoptic segmentation maps, which --data'),
        ('ocsort/ocsort_yolox_x_8xb4-amp-80e_crowdhuman-mot20train_test-mot20test.py', 'needs videos'),
        ('reid/reid_r50_8xb32-6e_mot15train80_test-mot15val20.py', 'needs identity labels'),
        ('soft_teacher/soft-teacher_faster-rcnn_r50-caffe_fpn_180k_semi-0.1-coco.py', 'needs unlabeled images'),
        ('crowddet/crowddet-rcnn_r50_fpn_8xb2-30e_crowdhuman.py', 'one class, but the dataset has 3'),
        ('ssd/ssd300_coco.py', '--image-size does not apply to SSD'),
    ],
)
def test_config_that_cannot_use_the_flags_is_rejected(config, message, scenes):
    with pytest.raises(SetupError, match=message):
        apply_flags(f'mmdet::{config}', '--data', scenes, '--image-size', 128)
