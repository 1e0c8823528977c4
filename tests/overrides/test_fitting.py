"""``--image-size``, and the anchors and limits that follow ``--data``."""

import contextlib
import copy
import json
import re

import numpy as np
import pytest
import torch
from mmdet.registry import DATASETS, METRICS, TASK_UTILS
from mmengine.config import Config
from mmengine.registry import init_default_scope
from torchvision.ops import box_iou

from cbn_mmdet.data.directory import DatasetDirectory
from cbn_mmdet.errors import SetupError
from cbn_mmdet.openmmlab.checkpoints import load_checkpoint_file
from cbn_mmdet.openmmlab.coco import count_max_objects
from cbn_mmdet.overrides import fitting
from cbn_mmdet.overrides.config import load_config
from tests.commands.helpers import SAVED_CONFIG_NAME, SMALL_MODEL_OPTIONS, run_cli, run_train
from tests.openmmlab.helpers import format_cfg_options

from .helpers import apply_flags, iter_stock_configs, write_boxes

TINY = 'faster-rcnn_tiny_r18-pretrained_cbn'
RETINANET, DETR = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py', 'mmdet::detr/detr_r50_8xb2-150e_coco.py'
ANCHOR_SCALES = 'model.rpn_head.anchor_generator.scales'
LARGE_BOXES = [(10, 20, 150, 160), (30, 5, 220, 130), (100, 60, 90, 170), (0, 0, 100, 100)]
SMALL_BOXES = [(7 + 29 * index, 3 + 31 * index, 5, 4 + index % 3) for index in range(8)]
DENSE_BOXES = [(x + 2, y + 2, 12, 12) for y in range(0, 160, 16) for x in range(0, 256, 16)]


def count_matched_boxes(generator_cfg, boxes, side):
    """Count by comparing each box with every anchor that mmdet generates."""
    generator = TASK_UTILS.build(generator_cfg)
    anchors = torch.cat(generator.grid_priors([(side // s[0] + 1,) * 2 for s in generator.strides], device='cpu'))
    corners = torch.tensor([[x, y, x + width, y + height] for x, y, width, height in boxes]) * side / 256
    return int((box_iou(corners, anchors).amax(1) >= 0.5).sum())


@pytest.mark.parametrize(
    ('config', 'head', 'boxes', 'side'),
    [(TINY, 'rpn_head', LARGE_BOXES, 256), (RETINANET, 'bbox_head', SMALL_BOXES, 800)],
)
def test_anchors_that_match_few_boxes_are_rescaled(config, head, boxes, side, tmp_path):
    cfg, (note,) = apply_flags(config, '--data', write_boxes(tmp_path, boxes))
    before, after = (
        count_matched_boxes(each.model[head].anchor_generator, boxes, side) for each in (load_config(config), cfg)
    )
    assert before < len(boxes) / 2 < after
    assert f'match {before / len(boxes):.0%} of' in note and f'and {after / len(boxes):.0%} at' in note


@pytest.mark.parametrize('in_file', [False, True])
def test_explicit_anchors_are_kept_and_reported(in_file, tmp_path):
    (config := tmp_path / 'mine.py').write_text(
        f'_base_ = {load_config(TINY).filename!r}\n'
        + 'model = dict(rpn_head=dict(anchor_generator=dict(scales=[2])))' * in_file
    )
    options = None if in_file else {ANCHOR_SCALES: [2]}
    cfg, (note,) = apply_flags(config, '--data', write_boxes(tmp_path / 'data', LARGE_BOXES), options=options)
    assert cfg.model.rpn_head.anchor_generator.scales == [2] and f'--cfg-options {ANCHOR_SCALES}=[' in note


def test_perfect_predictions_of_dense_image_score_100(tmp_path):
    cfg, (note,) = apply_flags(TINY, '--data', write_boxes(tmp_path, DENSE_BOXES, (256, 160)))
    assert 'An image has 160 objects' in note
    assert min(cfg.model.test_cfg.rcnn.max_per_img, cfg.model.test_cfg.rpn.max_per_img / 2) >= 160
    init_default_scope('mmdet')
    boxes = torch.tensor([[x, y, x + width, y + height] for x, y, width, height in DENSE_BOXES]).float()
    instances = dict(bboxes=boxes, scores=torch.linspace(0.99, 0.9, 160), labels=torch.zeros(160).long())
    metric = METRICS.build(cfg.val_evaluator)
    metric.dataset_meta = dict(classes=('object',))
    metric.process({}, [dict(img_id=0, ori_shape=(160, 256), pred_instances=instances)])
    assert metric.evaluate(1)['coco/bbox_mAP'] == 1


def test_limits_cover_the_test_split(tmp_path):
    data, dense = (
        write_boxes(tmp_path / 'data', DENSE_BOXES[:5]),
        write_boxes(tmp_path / 'dense', DENSE_BOXES, (256, 160)),
    )
    (data / 'test.json').write_text((dense / 'val.json').read_text().replace('val0', 'test0'))
    (dense / 'val0.png').rename(data / 'test0.png')
    assert apply_flags(TINY, '--data', data)[0].model.test_cfg.rcnn.max_per_img == 200


def test_test_command_raises_limits_for_denser_data(copied_run, tmp_path, capsys):
    data = write_boxes(tmp_path / 'dense', DENSE_BOXES, (256, 160), names=('disc',))
    options = format_cfg_options({key: value for key, value in SMALL_MODEL_OPTIONS.items() if key.startswith('model.')})
    run_cli('test', SAVED_CONFIG_NAME, copied_run / 'iter_4.pth', '--data', data, '--work-dir', tmp_path, *options)
    assert re.search(r'160 objects\. Set .*model.test_cfg.rcnn.max_per_img=200', capsys.readouterr().out)


def test_queries_follow_the_data_and_explicit_limit_is_kept(tmp_path):
    data = write_boxes(tmp_path, DENSE_BOXES, (256, 160))
    model = apply_flags(DETR, '--data', data)[0].model
    assert model.num_queries == model.test_cfg.max_per_img == 200
    cfg, notes = apply_flags(TINY, '--data', data, options={'model.test_cfg.rcnn.max_per_img': 50})
    assert (cfg.model.test_cfg.rcnn.max_per_img, cfg.model.test_cfg.rpn.max_per_img) == (50, 400)
    assert notes[-1].endswith('--cfg-options model.test_cfg.rcnn.max_per_img=200')


@pytest.mark.parametrize(
    'config',
    [RETINANET, DETR, 'mmdet::yolox/yolox_tiny_8xb8-300e_coco.py', 'mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py'],
)
def test_image_size_sets_all_pipelines(config, tmp_path):
    cfg, _ = apply_flags(config, '--data', write_boxes(tmp_path, LARGE_BOXES, (400, 300)), '--image-size', 160)
    init_default_scope('mmdet')
    np.random.seed(0)
    for loader in (cfg.val_dataloader, cfg.test_dataloader):
        assert DATASETS.build(loader.dataset)[0]['data_samples'].scale_factor == (0.4, 0.4)
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    sides = [max(dataset[0]['inputs'].shape) for _ in range(10)]
    assert min(sides) >= 90 and 120 <= max(sides) <= 256  # YOLOX-tiny trains at 640 and tests at 416


def test_image_size_without_resize_is_rejected():
    with pytest.raises(SetupError, match='--image-size requires'):
        fitting.fit_image_size(load_config('mmdet::centernet/centernet_r18_8xb16-crop512-140e_coco.py'), 256)


def test_checkpoint_keeps_its_fitted_settings_under_the_original_config(tmp_path):
    data, work_dir = write_boxes(tmp_path / 'data', LARGE_BOXES), tmp_path / 'run'
    common = [SAVED_CONFIG_NAME, '--data', data, '--work-dir', work_dir]
    options = ['--cfg-options', 'train_cfg.val_begin=9', 'model.train_cfg.rcnn.sampler.num=8']
    run_cli('train', *common, '--image-size', 288, *options, 'train_cfg.max_iters=1')
    first = Config.fromfile(work_dir / SAVED_CONFIG_NAME)
    assert first.model.rpn_head.anchor_generator.scales[0] > 3

    for name, config in (('saved', work_dir / SAVED_CONFIG_NAME), ('original', SAVED_CONFIG_NAME)):
        arguments = [config, work_dir / 'iter_1.pth']
        run_cli('test', *arguments, '--data', data, '--work-dir', work_dir, '--out', tmp_path / f'{name}.json')
        run_cli('predict', *arguments, data / 'val0.png', '--out', tmp_path / name)
    for pattern in ('{}.json', '{}/predictions.json'):
        saved, original = (json.loads((tmp_path / pattern.format(name)).read_text()) for name in ('saved', 'original'))
        assert saved['annotations'] and original == saved

    write_boxes(data, SMALL_BOXES)
    run_cli('train', *common, '--resume', *options, 'train_cfg.max_iters=2')
    resumed = Config.fromfile(work_dir / SAVED_CONFIG_NAME)
    assert resumed.model == first.model and resumed.test_dataloader.dataset.pipeline[1].scale == (288, 288)


def test_class_names_stay_text_in_saved_configs(tmp_path, monkeypatch):
    monkeypatch.setenv('SAMPLE_WORD', 'from-the-environment')
    names = ('{{$SAMPLE_WORD:x}}', '{{ fileDirname }}', '{{{_base_.model}}}', '\\{{\'"', '$x_{$')
    data = write_boxes(tmp_path / 'data', LARGE_BOXES + SMALL_BOXES[:1], names=names)
    run_train(data, tmp_path, 1, **{'default_hooks.visualization.draw': True})
    (tmp_path / 'stored.py').write_text(load_checkpoint_file(str(tmp_path / 'iter_1.pth'))['meta']['cfg'])
    for path in (tmp_path / SAVED_CONFIG_NAME, tmp_path / 'stored.py', *tmp_path.glob('*/vis_data/config.py')):
        assert Config.fromfile(path).train_dataloader.dataset.metainfo.classes == names


@pytest.mark.slow
def test_coco_changes_no_stock_config(real_data):
    labels = DatasetDirectory(real_data / 'coco', 'color', False).read_training_splits(0)
    resized_count, count = 0, max(map(count_max_objects, labels.values()))
    for name, cfg in iter_stock_configs():
        model = copy.deepcopy(cfg.model)
        assert not fitting.fit_anchors(cfg, (), labels['train']) + fitting.fit_limits(cfg, (), count), name
        assert cfg.model == model
        with contextlib.suppress(SetupError):
            fitting.fit_image_size(cfg, 320)
            resized_count += 1
    assert resized_count > 700
