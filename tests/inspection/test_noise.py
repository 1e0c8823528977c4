"""The statistics noise, and the inspect command's advice."""

import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from cbn_mmdet.inspection.advice import format_advice, suggest_norm_flags
from cbn_mmdet.inspection.measurement import NoiseReport
from cbn_mmdet.inspection.noise import LayerNoise, calibrate_statistics, measure_noise
from tests.commands.helpers import SAVED_CONFIG_NAME, SMALL_MODEL_OPTIONS, run_cli
from tests.openmmlab.helpers import FASTER_RCNN_CONFIG, format_cfg_options
from tests.overrides.helpers import write_boxes


def normalize(x, source):
    variance, mean = torch.var_mean(source, 0, correction=0)
    return functional.batch_norm(x, mean, variance)


def flatten(tensors):
    return torch.cat([x.movedim(1, -1).flatten(0, -2) for x in tensors])


@pytest.mark.parametrize('level_count', [1, 3], ids=['one call', 'shared'])
def test_noise_matches_direct_computation(level_count):
    model = nn.Sequential(
        nn.Conv2d(3, 5, 1), nn.BatchNorm2d(5), nn.ReLU(), nn.Conv2d(5, 4, 1), nn.BatchNorm2d(4)
    ).eval()
    nn.init.zeros_(model[4].weight)  # as in a residual block, which must not hide its noise
    batches = [
        [torch.rand(2, 3, 1, 1) * torch.randn(2, 3, 2 + index % 3, 6 - level) + level for level in range(level_count)]
        for index in range(8)
    ]
    noise = measure_noise({'1': model[1], '4': model[4]}, lambda levels: list(map(model, levels)), batches, (1, 4))
    for name, (values, is_shared) in noise.items():
        assert is_shared == (level_count > 1)
        inputs = [[model[: int(name)](x).detach() for x in levels] for levels in batches]
        everything = flatten(x for levels in inputs for x in levels)
        for multiple, value in zip((1, 4), values, strict=True):
            calls = [
                flatten(levels[level] for levels in inputs[start : start + multiple])
                for start in range(0, 8, multiple)
                for level in range(level_count)
            ]
            differences = torch.cat([normalize(x, x) - normalize(x, everything) for x in calls])
            assert value == pytest.approx(differences.square().mean().sqrt().item(), rel=1e-4)


def test_calibrated_layers_pass_on_differences_between_images():
    model, images = (
        nn.Sequential(nn.BatchNorm2d(3), nn.BatchNorm2d(3)),
        torch.randn(32, 3, 1, 1) + torch.randn(32, 3, 4, 4),
    )
    layers = dict(model.named_children())
    calibrate_statistics(layers, model, images.split(1))
    torch.testing.assert_close(model[0](images), functional.batch_norm(images, None, None, training=True))
    first, second = measure_noise(layers, model, images.split(1), (1,)).values()
    assert first.values == pytest.approx(second.values, rel=1e-3) and first.values[0] > 0.5


@pytest.mark.parametrize(
    ('noise', 'frozen_parts', 'flags'),
    [
        (dict(backbone=0.5, neck=0.1, bbox_head=0.5), set(), '--norm CBN'),
        (dict(backbone=0.5, neck=0.1), set(), '--backbone CBN --head BN'),
        (dict(backbone=0.1, neck=0.5), {'backbone'}, '--head CBN'),
        (dict(backbone=0.5), {'backbone'}, '--backbone CBN'),
    ],
)
def test_flags_follow_the_noise_of_each_part(noise, frozen_parts, flags):
    report = NoiseReport(
        [2, 4], {part: [LayerNoise([value, value / 4], False)] for part, value in noise.items()}, frozen_parts, []
    )
    assert suggest_norm_flags(report) == flags.split()
    for part, value in noise.items():
        assert f'{part}: {"use CBN, or BN at batch size 4" if value == 0.5 else "BN is enough"}.' in format_advice(
            report
        )


def test_shared_layers_get_cbn_whatever_their_noise():
    report = NoiseReport([2], dict(backbone=[LayerNoise([0.1], False)], bbox_head=[LayerNoise([0.1], True)]), set(), [])
    assert suggest_norm_flags(report) == ['--backbone', 'BN', '--head', 'CBN']
    assert 'bbox_head: use CBN, whatever the noise' in format_advice(report)


@pytest.mark.parametrize(('brightness_range', 'advice'), [(0, 'BN is enough'), (200, 'use CBN')])
def test_inspect_advises_cbn_only_for_images_that_differ(brightness_range, advice, tmp_path, capsys):
    data = write_boxes(tmp_path / 'data', [(8, 8, 24, 24)], (64, 64))
    for index, path in enumerate(sorted(data.glob('train*.png'))):
        Image.fromarray((np.array(Image.open(path)) // 5 + index * brightness_range).astype(np.uint8)).save(path)
    options = {**SMALL_MODEL_OPTIONS, 'model.backbone.norm_eval': True}
    flags = ['--data', data, '--batch-size', 1, '--image-size', 256, '--work-dir', tmp_path / 'out']
    run_cli('inspect', FASTER_RCNN_CONFIG, *flags, *format_cfg_options(options))
    output = capsys.readouterr().out
    assert re.search(r'layers +batch 1 +batch 2 +batch 4 +batch 8\nbackbone +20 ', output)
    assert re.search(f'backbone: {advice}.*The config freezes its statistics', output)
    assert [path.name for path in (tmp_path / 'out').iterdir()] == ['noise.png']


@pytest.mark.slow
def test_inspect_measures_checkpoint_on_the_data_of_its_config(copied_run, capsys):
    def inspect(*flags):
        run_cli('inspect', copied_run / SAVED_CONFIG_NAME, '--batch-size', 1, *flags)
        return capsys.readouterr().out

    trained = inspect('--load-from', copied_run / 'iter_4.pth')
    assert re.search(r"which has (\d+) of the model's \1 weights", trained)
    untrained = inspect('--head', 'GN')
    assert 'neck: has no BatchNorm. To measure it, add --head BN.' in untrained
    assert (
        len({re.search(r'^backbone +20 .*', output, re.M)[0].replace(' ', '') for output in (trained, untrained)}) == 2
    )
