"""The commands and scripts, as users call them."""

import json
import pickle
import re

import pytest
import torch

from cbn_mmdet.cli import main
from cbn_mmdet.data.synthetic import write_synthetic_dataset
from cbn_mmdet.openmmlab.checkpoints import load_checkpoint_file
from cbn_mmdet.reporting.metrics import select_summary_metrics
from tests.openmmlab.helpers import (
    FASTER_RCNN_CONFIG,
    HAS_COMPILED_OPS,
    MASK_RCNN_CONFIG,
    MMDET_FILES,
    format_cfg_options,
    get_short_run_options,
    needs_compiled_ops,
    run_script,
)
from tests.openmmlab.probes import SAVE_STATE, read_saved_windows


@pytest.fixture(scope='module')
def trained_run(scenes, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp('trained')
    log = run_script(
        'tools/train.py',
        FASTER_RCNN_CONFIG,
        '--data',
        scenes,
        '--work-dir',
        work_dir,
        '--auto-scale-lr',
        *format_cfg_options(get_short_run_options(3, **{'train_dataloader.batch_size': 2})),
    )
    assert 'with a learning rate of up to 0.04' in log and 'box AP' in log
    return work_dir


def test_test_command_saves_predictions_and_visualizations(trained_run, scenes, tmp_path):
    log = run_script(
        'tools/test.py',
        FASTER_RCNN_CONFIG,
        trained_run / 'iter_3.pth',
        '--data',
        scenes,
        '--work-dir',
        tmp_path,
        '--out',
        tmp_path / 'out.pkl',
        '--show-dir',
        tmp_path / 'shown',
    )
    assert 'box AP' in log and f'Visualizations: {tmp_path / "shown"}' in log
    assert len(pickle.loads((tmp_path / 'out.pkl').read_bytes())) == len(list(tmp_path.glob('shown/*.png'))) == 4
    assert {path.name for path in (tmp_path / 'shown').iterdir() if path.suffix != '.png'} == {'.cbn-mmdet-output'}


def test_resume_without_checkpoint_starts_from_load_from(trained_run, scenes, tmp_path):
    options = format_cfg_options(get_short_run_options(1, load_from=trained_run / 'iter_3.pth'))
    main(['train', FASTER_RCNN_CONFIG, '--data', str(scenes), '--work-dir', str(tmp_path), '--resume', *options])
    assert load_checkpoint_file(str(tmp_path / 'iter_1.pth'))['state_dict']['backbone.bn1.num_batches_tracked'] == 3 + 1


def test_amp_trains_or_reports_unsupported_ops(scenes, tmp_path):
    on_compiled_cpu = HAS_COMPILED_OPS and not torch.cuda.is_available()
    log = run_script(
        'tools/train.py',
        MASK_RCNN_CONFIG,
        '--data',
        scenes,
        '--work-dir',
        tmp_path,
        '--amp',
        '--verbose',
        *format_cfg_options(get_short_run_options(3)),
        succeeds=not on_compiled_cpu,
    )
    assert 'Remove --amp' in log if on_compiled_cpu else 'AmpOptimWrapper' in log and 'coco/segm_mAP' in log


def test_tta_runs_with_saved_config(trained_run, tmp_path, capsys):
    main(
        [
            'test',
            str(trained_run / 'faster-rcnn_tiny_cbn.py'),
            str(trained_run / 'iter_3.pth'),
            '--tta',
            '--work-dir',
            str(tmp_path),
        ]
    )
    log = next(tmp_path.glob('*/*.log')).read_text()
    assert 'DetTTAModel' in log and 'coco/bbox_mAP' in log


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (['train', 'absent.py'], 'The config absent.py does not exist'),
        (['train', FASTER_RCNN_CONFIG], 'Specify your dataset with --data DIR'),
        (['train', FASTER_RCNN_CONFIG, '--data', 'absent'], 'absent is not a directory'),
        (['train', FASTER_RCNN_CONFIG, '--cfg-options', 'seed'], 'Write KEY=VALUE'),
        (['test', FASTER_RCNN_CONFIG, 'absent.pth'], 'The checkpoint absent.pth does not exist'),
        (['test', FASTER_RCNN_CONFIG, '{checkpoint}', '--out', 'x.csv'], 'Use .json or .pkl'),
        (['test', MASK_RCNN_CONFIG, '{checkpoint}', '--data', '{data}'], 'has no roi_head.mask_head'),
        (['test', FASTER_RCNN_CONFIG, '{checkpoint}'], 'and --data if it was trained with that'),
        (['test', MASK_RCNN_CONFIG, '{checkpoint}', '--tta'], 'merges boxes only'),
        (['inspect', FASTER_RCNN_CONFIG, '--cfg-options', 'model.backbone.norm_eval=True'], 'norm_eval=False'),
    ],
)
def test_invalid_arguments_exit_with_message(arguments, message, trained_run, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=re.escape(message)):
        main([argument.format(checkpoint=trained_run / 'iter_3.pth', data=scenes) for argument in arguments])


def test_inspect_lists_cbn_layers(capsys):
    main(['inspect', 'mask-rcnn_r50_fpn_cbn-all_1x_coco'])
    table = capsys.readouterr().out
    assert re.search(r'^backbone.layer1.0.bn2 +backbone.layer1.0.conv2 +frozen', table, re.M)
    # One record in float32: Q of the weight's size, P, and 11 statistics for each channel.
    kib = (256 * 2304 + 2304 + 11 * 256) * 4 / 1024
    assert re.search(rf'mask_head.convs.3.bn +roi_head.mask_head.convs.3.conv +CBN \S+ +1 +64 +{kib:.1f}$', table, re.M)
    assert '58 of 69 CBN layers train as CBN' in table
    assert f'Back end: {"triton" if torch.cuda.is_available() else "torch"}, in 58 layers.' in table


@pytest.mark.parametrize(
    ('setup_code', 'message'),
    [
        ("sys.modules['mmengine'] = None", "Run: pip install 'mmcv-lite"),
        ("sys.modules['mmdet'] = None", "Run: pip install 'mmcv-lite"),
        ("import mmcv; mmcv.__version__ = '1.7.0'", 'MMCV==1.7.0 is used but incompatible'),
    ],
)
def test_missing_or_incompatible_package_is_reported(setup_code, message):
    output = run_script(
        '-c', f"import sys; {setup_code}; from cbn_mmdet.cli import main; main(['demo'])", succeeds=False
    )
    assert message in output and 'Traceback' not in output


def test_missing_libgl_is_reported(tmp_path):
    (tmp_path / 'cv2.py').write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from cbn_mmdet.cli import main; main(['demo'])"
    output = run_script('-c', script, succeeds=False)
    assert 'apt-get install libgl1' in output and 'Traceback' not in output


@pytest.mark.parametrize('custom_imports', [True, pytest.param(False, marks=needs_compiled_ops)])
def test_mmdet_train_script_trains_cbn(custom_imports, scenes, tmp_path):
    config = tmp_path / 'config.py'
    config.write_text(f"""
_base_ = {FASTER_RCNN_CONFIG!r}
custom_imports = {dict(imports=['cbn_mmdet']) if custom_imports else dict(imports=[])}
norm_cfg = dict(type={'CBN' if custom_imports else 'cbn_mmdet.CBN'!r}, window=3, mode='paper')
model = dict(backbone=dict(norm_cfg=norm_cfg), neck=dict(norm_cfg=norm_cfg),
             roi_head=dict(bbox_head=dict(norm_cfg=norm_cfg)))
train_dataloader = dict(dataset=dict(data_root={str(scenes)!r}, ann_file='annotations/train.json',
                                     data_prefix=dict(img='images'),
                                     metainfo=dict(classes=('disc', 'square', 'triangle'))))
val_cfg = val_dataloader = val_evaluator = None
train_cfg = dict(max_iters=8)
""")
    log = run_script(MMDET_FILES / 'tools' / 'train.py', config, '--work-dir', tmp_path / 'work')
    assert 'CBN burn-in ends after 2 iterations, in 30 layers' in log and '30 of 30 CBN layers train as CBN' in log


def test_distributed_training_with_one_rank_without_rois(scenes, tmp_path):
    options = get_short_run_options(
        9, **SAVE_STATE, **{'default_hooks.empty.type': 'tests.openmmlab.probes.NoObjectsOnRankOne'}
    )
    run_script(
        'tools/dist_train.sh',
        MASK_RCNN_CONFIG,
        2,
        '--data',
        scenes,
        '--work-dir',
        tmp_path,
        *format_cfg_options(options),
    )
    first, second = (torch.load(tmp_path / f'rank{rank}.pt') for rank in (0, 1))
    saved = load_checkpoint_file(str(tmp_path / 'iter_9.pth'))['state_dict']
    for key in first:  # the probe runs before the statistics are averaged
        assert first[key].isfinite().all()
        if key.endswith(('weight', 'bias')):
            assert torch.equal(first[key], second[key])
        elif '.running_' in key:
            torch.testing.assert_close(saved[key], (first[key] + second[key]) / 2)
    assert not torch.equal(first['backbone.bn1.running_mean'], second['backbone.bn1.running_mean'])
    windows = [read_saved_windows(tmp_path, rank)[-1]['windows'] for rank in (0, 1)]
    assert [rank['roi_head.mask_head.convs.0.bn'] for rank in windows] == [[9], []]
    assert [rank['backbone.bn1'] for rank in windows] == [[9], [9]]
    assert 'box AP' in run_script(
        'tools/dist_test.sh', MASK_RCNN_CONFIG, tmp_path / 'iter_9.pth', 2, '--data', scenes, '--work-dir', tmp_path
    )


@pytest.mark.slow
@pytest.mark.parametrize('use_ema', [False, True])
def test_score_logged_by_two_processes_equals_score_of_checkpoint(use_ema, tmp_path):
    write_synthetic_dataset(tmp_path / 'data', train=40, val=20)
    ema = {
        'default_hooks.ema.type': 'EMAHook',
        'default_hooks.ema.momentum': 0.2,
        'default_hooks.ema.update_buffers': True,
    }
    options = format_cfg_options(get_short_run_options(80, **(ema if use_ema else {})))
    run_script(
        'tools/dist_train.sh', FASTER_RCNN_CONFIG, 2, '--data', tmp_path / 'data', '--work-dir', tmp_path, *options
    )
    logged = select_summary_metrics(json.loads((tmp_path / 'scores.json').read_text())['80'])
    output = run_script('tools/test.py', tmp_path / 'faster-rcnn_tiny_cbn.py', tmp_path / 'iter_80.pth')
    assert logged['box AP50'] > 5 and f'box AP {logged["box AP"]:.1f}, box AP50 {logged["box AP50"]:.1f}' in output


@pytest.mark.parametrize('stage', ['checkpoint', 'pointer'])
def test_run_killed_while_saving_resumes(stage, scenes, tmp_path):
    command = [
        'tools/train.py',
        FASTER_RCNN_CONFIG,
        '--data',
        scenes,
        '--work-dir',
        tmp_path,
        *format_cfg_options(
            get_short_run_options(
                8,
                **SAVE_STATE,
                **{
                    'model.backbone.norm_cfg.burnin_iters': 5,
                    'default_hooks.checkpoint.interval': 3,
                    'default_hooks.checkpoint.max_keep_ckpts': 1,
                },
            )
        ),
    ]
    run_script(
        *command,
        'default_hooks.kill.type=tests.openmmlab.probes.KillWhileSaving',
        'default_hooks.kill.iteration=6',
        f'default_hooks.kill.stage={stage}',
        succeeds=False,
    )
    (tmp_path / 'windows0.jsonl').unlink()
    run_script(*command, '--resume')
    assert [(entry['iteration'], *entry['windows']['backbone.bn1']) for entry in read_saved_windows(tmp_path)] == [
        (3, 0),
        (4, 0),
        (5, 1),
        (6, 2),
        (7, 3),
    ]
    assert [path.name for path in tmp_path.glob('iter_*')] == ['iter_8.pth']


@pytest.mark.slow
def test_demo_reaches_minimum_ap(tmp_path):
    output = run_script('-m', 'cbn_mmdet', 'demo', '--work-dir', tmp_path)
    assert 'synthetic' in output
    best = re.search(r'Best validation.* box AP (\S+),.* mask AP (\S+),', output)
    assert min(map(float, best.groups())) > 50
    assert len(list((tmp_path / 'predictions').glob('*.png'))) == 24
    for name in ('curves.png', 'plain/config.py', 'plain/model.pth'):
        assert (tmp_path / name).exists() and str(tmp_path / name.partition('/')[0]) in output
