"""The train command on configs that need a missing op or a GPU."""

import pytest
import torch

from cbn_mmdet.engine.error_translation import translate_errors
from cbn_mmdet.errors import SetupError
from cbn_mmdet.openmmlab.checkpoints import load_checkpoint_file
from cbn_mmdet.overrides.config import load_config
from tests.commands.helpers import SAVED_CONFIG_NAME, IterationRecorder, run_train

from .helpers import FASTER_RCNN_CONFIG, needs_mmcv_lite

ROI_LAYER = 'model.roi_head.bbox_roi_extractor.roi_layer'
GPU_AMP_OPTIONS = {'optim_wrapper.type': 'AmpOptimWrapper', 'optim_wrapper.loss_scale': 512.0}
needs_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason='needs a machine without a GPU')


@needs_mmcv_lite
@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'model.test_cfg.rcnn.nms.type': 'nms_rotated'}, r'model\.test_cfg\.rcnn\.nms needs .* op nms_rotated,'),
        ({f'{ROI_LAYER}.pool_mode': 'max'}, r"roi_layers\.0 needs .* op roi_align with pool_mode='max',"),
        (
            {f'{ROI_LAYER}.type': 'DeformRoIPoolPack', f'{ROI_LAYER}.output_channels': 1},
            r'model\.roi_head\.bbox_roi_extractor\.roi_layers\.0 needs .* op deform_roi_pool,',
        ),
        ({'model.neck.norm_cfg.type': 'MMSyncBN'}, r'model\.neck\.norm_cfg\.type=MMSyncBN, .* --head CBN'),
    ],
)
def test_missing_op_is_reported_before_training(options, message, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(IterationRecorder, 'images', None)
    with pytest.raises(SystemExit, match=message):
        run_train(scenes, tmp_path, 1, **options)
    assert IterationRecorder.images is None


@needs_cpu
def test_config_with_gpu_amp_trains_on_cpu_as_in_float32(scenes, tmp_path, capsys):
    run_train(scenes, tmp_path / 'amp', 2, **GPU_AMP_OPTIONS)
    assert 'Training in float32' in capsys.readouterr().out
    assert load_config(str(tmp_path / 'amp' / SAVED_CONFIG_NAME)).optim_wrapper.type == 'AmpOptimWrapper'
    run_train(scenes, tmp_path / 'float32', 2)
    torch.testing.assert_close(read_weights(tmp_path / 'amp'), read_weights(tmp_path / 'float32'), rtol=0, atol=0)


@needs_cpu
@needs_mmcv_lite
def test_amp_flag_replaces_gpu_amp_and_validates_under_autocast_with_soft_nms(scenes, tmp_path, capsys):
    options = {'val_cfg.fp16': True, 'model.test_cfg.rcnn.nms.type': 'soft_nms', 'model.test_cfg.rcnn.score_thr': 0.0}
    run_train(scenes, tmp_path, 2, '--amp', **GPU_AMP_OPTIONS, **options)
    output = capsys.readouterr().out
    assert 'box AP' in output and 'float32' not in output
    assert load_config(str(tmp_path / SAVED_CONFIG_NAME)).optim_wrapper.type.endswith('CpuAmpOptimWrapper')


def read_weights(work_dir):
    return load_checkpoint_file(str(work_dir / 'iter_2.pth'))['state_dict']


def test_missing_optional_package_is_reported(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr('mmdet.datasets.transforms.transforms.Compose', None)  # as without albumentations
    transform = dict(type='Albu', transforms=[])
    (config := tmp_path / 'albu.py').write_text(
        f'_base_ = {FASTER_RCNN_CONFIG!r}\n_base_.train_dataloader.dataset.pipeline[3] = {transform}'
    )
    with pytest.raises(SystemExit, match='requires a package that is not installed: albumentations'):
        run_train(scenes, tmp_path, 1, config=config)


def test_image_with_fewer_positions_than_queries_is_reported():
    cfg = load_config('mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py')
    with pytest.raises(SetupError, match=r'Raise --image-size, or lower model\.num_queries=900'), translate_errors(cfg):
        torch.zeros(1, 340).topk(cfg.model.num_queries, dim=1)  # as DINO does for 128 by 128 pixels
