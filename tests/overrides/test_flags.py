"""The flags that override config entries."""

import re

import pytest
import torch
from mmengine.config import Config

from cbn_mmdet.openmmlab.checkpoints import load_checkpoint_file
from cbn_mmdet.overrides import schedule
from cbn_mmdet.overrides.config import load_config
from tests.commands.helpers import NO_VALIDATION, SAVED_CONFIG_NAME, IterationRecorder, run_cli, run_train
from tests.openmmlab.helpers import DETERMINISTIC_OPTIONS, format_cfg_options

RETINANET = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'
ONE_GPU = 'faster-rcnn_r50_fpn_cbn-head_1xb2-1x_coco'
NARROW = {
    'model.backbone.base_channels': 4,
    'model.backbone.stem_channels': 4,
    'model.backbone.init_cfg': None,
    'model.neck.in_channels': [16, 32, 64, 128],
}


def test_mmdet_config_trains_cbn_and_saved_config_reproduces_run(scenes, tmp_path, capsys):
    options = {
        **NARROW,
        **NO_VALIDATION,
        **DETERMINISTIC_OPTIONS,
        **{f'model.{key}': 8 for key in ('neck.out_channels', 'bbox_head.in_channels', 'bbox_head.feat_channels')},
        **{
            f'{split}_dataloader.{key}': 0
            for split in ('train', 'val')
            for key in ('num_workers', 'persistent_workers')
        },
        'train_dataloader.dataset.pipeline.2.scale': (64, 64),
        'default_hooks.recorder.type': 'tests.commands.helpers.IterationRecorder',
    }
    flags = ['--norm', 'CBN', '--data', scenes, '--batch-size', 4, '--epochs', 2]
    run_cli('train', RETINANET, *flags, '--work-dir', tmp_path / 'first', *format_cfg_options(options))
    assert re.findall(r'^(\w+): (\d+) of (\d+) CBN layers train as CBN', capsys.readouterr().out, re.M) == [
        ('backbone', '42', '53'),  # the stem and the first stage stay frozen
        ('neck', '8', '8'),
        ('bbox_head', '8', '8'),
    ]
    assert IterationRecorder.learning_rates == pytest.approx([0.02 * 0.001, 0.02, 0.02, 0.02])
    saved = tmp_path / 'first' / 'retinanet_r50_fpn_1x_coco.py'
    assert Config.fromfile(saved).custom_imports.imports == ['cbn_mmdet']
    run_cli('train', saved, '--work-dir', tmp_path / 'second')
    first, second = (
        load_checkpoint_file(str(tmp_path / run / 'epoch_2.pth'))['state_dict'] for run in ('first', 'second')
    )
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def test_epochs_and_batch_size_apply_to_iteration_based_loop(scenes, tmp_path):
    learning_rates = run_train(
        scenes, tmp_path, None, '--batch-size', 4, '--epochs', 3, '--norm', 'BN', **NO_VALIDATION
    )
    assert len(learning_rates) == 6 and sorted(IterationRecorder.images) == sorted(
        [f'train_000{n}.png' for n in range(1, 9)] * 3
    )
    assert max(learning_rates) == pytest.approx(4 * 0.02 * 0.933, rel=1e-3)  # a sixth of the way along the cosine
    assert 'CBN' not in (tmp_path / SAVED_CONFIG_NAME).read_text()


@pytest.mark.parametrize(('images', 'end'), [(117_266, 4000), (200, 120)], ids=['COCO', 'small'])
def test_warmup_is_limited_to_tenth_of_run(images, end):
    cfg = load_config(ONE_GPU)
    schedule.limit_warmup(cfg, images // 2)
    assert cfg.param_scheduler[0].end == end


def test_data_flag_limits_warmup_unless_overridden(scenes, tmp_path):
    assert run_train(scenes, tmp_path / 'fitted', 3, **NO_VALIDATION)[1] == pytest.approx(0.02 * 0.75)
    assert run_train(scenes, tmp_path / 'given', 3, **{'param_scheduler.0.end': 100}, **NO_VALIDATION)[1] < 0.001


@pytest.mark.parametrize(
    ('name', 'intervals'),
    [
        (RETINANET, [(0, 500), (0, 20)]),
        ('mmdet::yolox/yolox_s_8xb8-300e_coco', [(0, 1), (1, 19), (19, 20)]),
        ('mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco', [(0, 1000), (10, 20)]),
    ],
)
def test_epochs_flag_scales_all_schedulers(name, intervals):
    cfg = load_config(name)
    schedule.set_epochs(cfg, 20, 100)
    assert [
        (scheduler.begin, scheduler.end) for scheduler in cfg.param_scheduler
    ] == intervals and cfg.train_cfg.max_epochs == 20
    assert cfg.param_scheduler[1].get('milestones', [14, 19]) == [14, 19]


def test_inspect_applies_norm_flags_and_reports_unchanged_part(capsys):
    name = 'mmdet::faster_rcnn/faster-rcnn_r50-caffe_fpn_1x_coco'
    narrow = {**NARROW, 'model.roi_head.bbox_head.fc_out_channels': 8}
    run_cli('inspect', name, '--backbone', 'CBN', '--head', 'GN', *format_cfg_options(narrow))
    output = capsys.readouterr().out
    assert 'bbox_head: unchanged, because Shared2FCBBoxHead accepts no norm' in output
    assert '42 of 53 CBN layers train as CBN' in output


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (['mmdet::retinanet/retinanet_r50_fpn_1x.py'], f'does not exist.*such as {RETINANET}'),
        (['absent::a.py'], 'requires a package that is not installed: absent'),
        (['mmdet::swin/retinanet_swin-t-p4-w7_fpn_1x_coco.py', '--backbone', 'CBN'], '--backbone CBN matches no part'),
    ],
)
def test_invalid_config_name_or_norm_flag_is_reported(arguments, message):
    with pytest.raises(SystemExit, match=message):
        run_cli('inspect', *arguments)
