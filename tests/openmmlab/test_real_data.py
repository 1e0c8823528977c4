"""Whole runs on real images."""

import json
import re

import pytest

from cbn_mmdet.data.synthetic import write_synthetic_dataset

from .helpers import FASTER_RCNN_CONFIG, MASK_RCNN_CONFIG, format_cfg_options, get_image_size_options, run_script
from .probes import SAVE_STATE, read_saved_windows

pytestmark = pytest.mark.slow


def parse_last_metric(metric, log):
    return float(re.findall(rf'coco/{metric}: (\S+)', log)[-1])


@pytest.mark.parametrize(
    ('name', 'layers', 'window'),
    [
        ('faster-rcnn_r50_fpn_cbn-all', 54, 16),
        ('mask-rcnn_r50_fpn_cbn-all', 58, 16),
        ('faster-rcnn_r50_fpn_cbn-paper-all', 54, 4),
        ('mask-rcnn_r50_fpn_cbn-paper-head', 16, 4),
    ],
)
def test_r50_trains_validates_resumes_and_tests_on_coco(name, layers, window, real_data, tmp_path):
    config = f'configs/cbn/{name}_1x_coco.py'
    parts = ['neck', 'roi_head.bbox_head', *['backbone'] * ('all' in name), *['roi_head.mask_head'] * ('mask' in name)]
    common = [
        '--verbose',
        '--data',
        real_data / 'coco',
        '--work-dir',
        tmp_path,
        *format_cfg_options(
            {
                **get_image_size_options(160),
                **SAVE_STATE,
                **{f'model.{part}.norm_cfg.burnin_epochs': 0.25 for part in parts if 'paper' in name},
                'model.backbone.init_cfg.checkpoint': 'hf://timm/resnet50.a1_in1k',
                'randomness.seed': 0,
                'model.train_cfg.rcnn.sampler.num': 16,
                'model.test_cfg.rpn.max_per_img': 10,
                'model.test_cfg.rcnn.max_per_img': 5,
                'model.test_cfg.rcnn.score_thr': 0.0,
            }
        ),
    ]
    log = run_script('tools/train.py', config, *common, 'train_cfg.max_epochs=1')
    assert 'load model from: hf://' in log and 'missing keys' not in log and 'num_classes=80' in log
    losses = [entry['loss'] for entry in read_saved_windows(tmp_path)]
    assert losses[-1] < losses[0] * 2 / 3  # Mask R-CNN with BN gets to 0.52 of it in these 11 steps
    epoch = len(read_saved_windows(tmp_path))
    log = run_script('tools/train.py', config, *common, 'train_cfg.max_epochs=2', '--resume')
    history = read_saved_windows(tmp_path)
    assert [entry['iteration'] for entry in history] == list(range(len(history))) and len(history) > epoch
    for entry in (history[epoch - 1], history[-1]):
        assert list(entry['windows'].values()) == [[min(window - 1, epoch)]] * layers
    test_log = run_script('tools/test.py', config, tmp_path / 'epoch_2.pth', '--out', tmp_path / 'found.json', *common)
    annotations = json.loads((tmp_path / 'found.json').read_text())['annotations']
    assert len(annotations) == 50 * 5 and all(0 < entry['score'] < 1 for entry in annotations)
    metric = 'segm_mAP' if 'mask' in name else 'bbox_mAP'
    assert parse_last_metric(metric, test_log) == parse_last_metric(metric, log)


@pytest.mark.parametrize(
    ('config', 'data', 'metric'),
    [(FASTER_RCNN_CONFIG, 'chess', 'bbox_mAP_50'), (MASK_RCNN_CONFIG, 'nuclei', 'segm_mAP_50')],
)
def test_tiny_detectors_reach_minimum_ap(config, data, metric, real_data, tmp_path):
    log = run_script(
        'tools/train.py',
        config,
        '--verbose',
        '--data',
        real_data / data,
        '--work-dir',
        tmp_path,
        '--cfg-options',
        'randomness.seed=0',
    )
    assert parse_last_metric(metric, log) >= 0.5


def test_shared_head_reaches_minimum_ap_on_scenes(tmp_path):
    """A window for each pyramid level scored under 0.15 here, and GN in the head scores about 0.5."""
    write_synthetic_dataset(tmp_path / 'scenes', train=200, val=40)
    options = format_cfg_options({**get_image_size_options(192), 'train_cfg.max_iters': 500, 'randomness.seed': 0})
    options.append('model.neck.norm_cfg=None')  # so that the levels' statistics differ widely
    data = ['--data', tmp_path / 'scenes', '--work-dir', tmp_path / 'run']
    assert (
        parse_last_metric('bbox_mAP', run_script('tools/train.py', 'atss_tiny_cbn', '--verbose', *data, *options))
        >= 0.4
    )
