"""mmpretrain and mmsegmentation."""

import json
import struct

import numpy as np
import pytest
from mmengine.registry import MODELS, init_default_scope
from mmengine.utils.dl_utils.parrots_wrapper import SyncBatchNorm
from PIL import Image
from torch import nn

from cbn_mmdet.ablation.fingerprint import compute_inputs_digest
from cbn_mmdet.cli import main
from cbn_mmdet.norm import CBN
from cbn_mmdet.overrides.config import load_config
from cbn_mmdet.overrides.dataset import apply_training_data
from cbn_mmdet.overrides.norms import apply_norm_flags

from .helpers import build_test_runner, format_cfg_options, get_window_lengths, run_script

TINY = 'resnet_tiny_cbn_fashion-mnist'


def get_no_worker_options(**options):
    loaders = [f'{split}_dataloader' for split in ('train', 'val')]
    workers = {f'{loader}.{key}': 0 for loader in loaders for key in ('num_workers', 'persistent_workers')}
    return {**workers, 'randomness.seed': 0, **options}


def save_noise(path, shape, high=256):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(0).integers(high, size=shape, dtype=np.uint8)).save(path)


@pytest.fixture
def stripes(tmp_path):
    """Two classes in MNIST's file format: horizontal and vertical stripes."""
    pytest.importorskip('mmpretrain')
    labels = np.arange(40, dtype=np.uint8) % 2
    pattern = np.tile(np.arange(28) // 4 % 2 * 255, (28, 1)).astype(np.uint8)
    images = np.stack([pattern.T if label else pattern for label in labels])
    (root := tmp_path / 'stripes').mkdir()
    for split in ('train', 't10k'):
        (root / f'{split}-images-idx3-ubyte').write_bytes(struct.pack('>4i', 2051, *images.shape) + images.tobytes())
        (root / f'{split}-labels-idx1-ubyte').write_bytes(struct.pack('>2i', 2049, len(labels)) + labels.tobytes())
    return root


@pytest.mark.parametrize('mode', ['', '-paper'])
def test_imagenet_configs_train_on_image_directory(mode, tmp_path):
    pytest.importorskip('mmpretrain')
    for split in ('train', 'val'):
        for index in range(8):
            directory = tmp_path / split / f'class{index % 2}'
            directory.mkdir(parents=True, exist_ok=True)
            Image.new('RGB', (48, 40), ('red', 'blue')[index % 2]).save(directory / f'{index}.jpg')
    options = {f'{split}_dataloader.dataset.classes': ['class0', 'class1'] for split in ('train', 'val')}
    options |= {'train_cfg.max_epochs': 3, 'train_cfg.val_interval': 3, 'train_dataloader.dataset.pipeline.1.scale': 64}
    # Two colors are learned in six steps, given a high momentum for the running statistics.
    options |= {'val_dataloader.dataset.pipeline.1.scale': 64, 'val_dataloader.dataset.pipeline.2.crop_size': 64}
    options |= {'model.backbone.norm_cfg.momentum': 0.9, 'optim_wrapper.optimizer.lr': 0.002}
    options |= {'model.backbone.norm_cfg.burnin_epochs': 2} if mode else {}
    runner = build_test_runner(
        f'resnet18_cbn{mode}_8xb4_in1k', tmp_path, tmp_path / 'work', get_no_worker_options(**options)
    )
    model = runner.train().train()
    assert list(get_window_lengths(model).values()) == [[2 if mode else 6]] * 20
    assert runner.message_hub.get_scalar('val/accuracy/top1').current() == 100


def test_classification_study_reports_top1(stripes, tmp_path):
    options = format_cfg_options({'train_cfg.max_iters': 100, 'param_scheduler.0.end': 10})
    main(['ablate', TINY, '--data', str(stripes), '--norm', 'CBN', '--work-dir', str(tmp_path), *options])
    (cell,) = json.loads((tmp_path / 'results.json').read_text())['cells']
    assert cell['metrics'] == dict(top1=1.0) and 'neck' not in cell


def test_digest_detects_change_in_dataset_without_annotation_file(stripes):
    cfg = load_config(TINY)
    init_default_scope(cfg.default_scope)
    apply_training_data(cfg, str(stripes))
    before = compute_inputs_digest(cfg)
    labels = stripes / 'train-labels-idx1-ubyte'
    labels.write_bytes(labels.read_bytes()[:-1] + bytes([0]))
    assert compute_inputs_digest(cfg) != before


def test_inspect_accepts_classifier(capsys):
    pytest.importorskip('mmpretrain')
    main(['inspect', TINY])
    assert '10 of 10 CBN layers train as CBN' in capsys.readouterr().out


def apply_segmentor_flags(config, options=None, **flags):
    pytest.importorskip('mmseg')
    cfg = load_config(f'mmseg::{config}', options)
    return cfg, apply_norm_flags(cfg, dict(norm=None, backbone=None, head=None) | flags)


@pytest.mark.parametrize(
    ('flags', 'expected_types'),
    [(dict(norm='CBN'), [CBN] * 3), (dict(head='GN'), [SyncBatchNorm, nn.GroupNorm, nn.GroupNorm])],
)
def test_norm_flags_reach_segmentation_heads(flags, expected_types):
    options = {'model.auxiliary_head.channels': 24}  # 32 groups do not divide it
    cfg, notes = apply_segmentor_flags('fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py', options, **flags)
    model = MODELS.build(cfg.model)
    types = [
        {type(layer) for layer in part.modules() if hasattr(layer, 'affine')}
        for part in (model.backbone, model.decode_head, model.auxiliary_head)
    ]
    assert types == [{expected_type} for expected_type in expected_types] and not notes


def test_norm_flags_report_segmentation_head_without_2d_convolutions():
    cfg, notes = apply_segmentor_flags('point_rend/pointrend_r50_4xb2-80k_cityscapes-512x1024.py', head='CBN')
    assert notes == ['decode_head: unchanged, because PointHead accepts no norm']
    assert cfg.model.neck.norm_cfg.type == 'CBN' and 'CBN' not in str(cfg.model.decode_head)


@pytest.mark.slow
def test_pspnet_trains_at_batch_size_1(tmp_path):
    """BatchNorm cannot: the pyramid's first level has one value per channel."""
    pytest.importorskip('mmseg')
    for split in ('training', 'validation'):
        save_noise(tmp_path / 'images' / split / 'a.jpg', (64, 64, 3))
        save_noise(tmp_path / 'annotations' / split / 'a.png', (64, 64), high=4)
    (config := tmp_path / 'pspnet.py').write_text(
        "_base_ = 'mmseg::pspnet/pspnet_r50-d8_4xb4-80k_ade20k-512x512.py'\n"
        "norm = dict(norm_cfg=dict(type='CBN', window=3))\n"
        'model = dict(pretrained=None, backbone=norm, decode_head=norm, auxiliary_head=norm)\n'
    )
    options = {
        'train_dataloader.batch_size': 1,
        'train_dataloader.dataset.pipeline.3.crop_size': (64, 64),
        'val_dataloader.dataset.pipeline.1.scale': (64, 64),
        'model.data_preprocessor.size': (64, 64),
        'train_cfg.max_iters': 4,
        'train_cfg.val_interval': 4,
    }
    arguments = [
        '--data',
        tmp_path,
        '--work-dir',
        tmp_path / 'work',
        *format_cfg_options(get_no_worker_options(**options)),
    ]
    output = run_script('tools/train.py', config, '--verbose', *arguments)
    assert '61 of 61 CBN layers train as CBN' in output and 'mIoU' in output and 'loss: nan' not in output
