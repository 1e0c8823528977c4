"""Exported ONNX files in onnxruntime, against the test command."""

import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.onnx_export import ITERATIONS, build_random_model, compare_accuracy, train_and_export, write_datasets
from cbn_mmdet.inference import onnx_export
from tests.commands.helpers import run_cli
from tests.inference.test_onnx_graph import MASK_OPTIONS, SMALL_OPTIONS
from tests.openmmlab.helpers import ROOT, format_cfg_options

onnx, _, _ = (pytest.importorskip(name) for name in ('onnx', 'onnxruntime', 'onnxscript'))
pytestmark = pytest.mark.slow


@pytest.fixture(scope='module')
def datasets(tmp_path_factory):
    return write_datasets(tmp_path_factory.mktemp('data'), val_count=10)


@pytest.fixture(scope='module')
def get_run(datasets, tmp_path_factory):
    """Return a function from a family to its config and checkpoint, which are next to its model.onnx."""

    @cache
    def train(family):
        iterations = 120 if family == 'mask-rcnn' else 70  # the documented example needs a score above 0.3
        return train_and_export(family, iterations, datasets[0], tmp_path_factory.mktemp(family))

    return train


def count_operators(path):
    model = onnx.load(path)
    onnx.checker.check_model(model)
    assert not model.functions and {node.domain for node in model.graph.node} == {''}
    return Counter(node.op_type for node in model.graph.node)


@pytest.mark.parametrize('family', ITERATIONS)
def test_file_has_no_norms_and_matches_test_command(family, get_run, datasets):
    config, checkpoint = get_run(family)
    operators = count_operators(config.parent / 'model.onnx')
    assert operators['NonMaxSuppression'] and not [name for name in operators if 'Normalization' in name]
    assert b'site-packages' not in (config.parent / 'model.onnx').read_bytes()
    for data in datasets:
        metrics = compare_accuracy(config, checkpoint, data)
        assert metrics['box AP'][0] > 2 and ('mask AP' in metrics) == (family == 'mask-rcnn')
        for expected, actual in metrics.values():
            assert actual == pytest.approx(expected, abs=0.2)


def test_group_norm_and_non_affine_cbn_export_and_return_empty_outputs(datasets, tmp_path):
    options = {**MASK_OPTIONS, **SMALL_OPTIONS, 'model.neck.norm_cfg.affine': False}
    for head in ('bbox_head', 'mask_head'):
        options |= {f'model.roi_head.{head}.norm_cfg.type': 'GN', f'model.roi_head.{head}.norm_cfg.num_groups': 4}
    weights = build_random_model('mask-rcnn_tiny_cbn', options).state_dict()
    torch.save(dict(meta=dict(dataset_meta=dict(classes=['a', 'b', '猫'])), state_dict=weights), tmp_path / 'a.pth')
    flags = ['--format', 'onnx', '--out', tmp_path, *format_cfg_options(options)]
    run_cli('export', 'mask-rcnn_tiny_cbn', tmp_path / 'a.pth', *flags)
    operators = count_operators(tmp_path / 'model.onnx')
    assert (operators['InstanceNormalization'], operators['BatchNormalization']) == (6, 0)
    Image.new('RGB', (400, 9)).save(tmp_path / 'thin.png')  # every pyramid level has one row
    images = tmp_path / 'thin.png', datasets[0] / 'images' / 'val_empty.png'
    run_cli('predict', tmp_path / 'model.onnx', *images, '--min-score', 1, '--out', tmp_path)
    content = json.loads((tmp_path / 'predictions.json').read_text())
    assert (len(content['images']), content['annotations'], content['categories'][2]['name']) == (2, [], '猫')


@pytest.mark.parametrize('layer', ['bbox_head.fc_cls', 'bbox_head.fc_reg', 'mask_head.conv_logits'])
def test_different_predictions_write_nothing(layer, get_run, tmp_path, monkeypatch):
    config, checkpoint = get_run('mask-rcnn')
    monkeypatch.setattr(onnx_export, 'convert_to_onnx', lambda _: (config.parent / 'model.onnx').read_bytes())
    content = torch.load(checkpoint, weights_only=False)
    content['state_dict'][f'roi_head.{layer}.bias'][0] += 0.5
    torch.save(content, tmp_path / 'changed.pth')
    # With this threshold the checkpoint finds nothing, so the check must not use it.
    flags = ['--format', 'onnx', '--out', tmp_path / 'out', '--cfg-options', 'model.test_cfg.rcnn.score_thr=1']
    with pytest.raises(SystemExit, match=r"Only \d+ of [1-9]\d+ predictions in onnxruntime match the checkpoint's"):
        run_cli('export', config, tmp_path / 'changed.pth', *flags)
    assert not (tmp_path / 'out').exists()
    run_cli('export', config, checkpoint, *flags)


def test_untraceable_model_gives_one_line(get_run, tmp_path, monkeypatch):
    monkeypatch.setattr('mmdet.models.FCOS.extract_feat', lambda _, image: image.numpy())
    with pytest.raises(SystemExit, match=r'^[^\n]*cannot convert this model to ONNX[^\n]*$'):
        run_cli('export', *get_run('fcos'), '--format', 'onnx', '--out', tmp_path / 'out')
    assert not list(tmp_path.iterdir())


def test_predict_rejects_other_onnx_files(get_run, datasets, tmp_path):
    model = onnx.load(get_run('fcos')[0].parent / 'model.onnx')
    del model.metadata_props[:]
    onnx.save(model, tmp_path / 'foreign.onnx')
    (tmp_path / 'corrupt.onnx').write_bytes(model.SerializeToString()[:1000])
    for name, message in dict(
        foreign='lacks the inputs', corrupt='cannot be loaded', absent='cannot be loaded'
    ).items():
        with pytest.raises(SystemExit, match=f'{name}.onnx {message}'):
            run_cli('predict', tmp_path / f'{name}.onnx', datasets[0], '--out', tmp_path / 'out')


def test_documented_example_matches_predict_without_torch(get_run, datasets, tmp_path):
    (example,) = re.findall(r'^```py\n(.*?)^```', (ROOT / 'docs' / 'export.md').read_text(), re.M | re.S)
    assert len(example.splitlines()) <= 10
    config, checkpoint = get_run('mask-rcnn')
    shutil.copy(config.parent / 'model.onnx', tmp_path)
    Image.open(datasets[1] / 'images' / 'val_0001.png').save(tmp_path / 'photo.jpg')
    blocked = dict.fromkeys(['cbn_mmdet', 'torch', 'mmcv', 'mmdet', 'cv2', 'onnx'])
    script = f'import sys; sys.modules.update({blocked})\n{example}np.savez("out", boxes, labels, *masks)'
    output = subprocess.check_output([sys.executable, '-c', script], cwd=tmp_path, text=True)
    run_cli('predict', config, checkpoint, tmp_path / 'photo.jpg', '--out', tmp_path)
    content = json.loads((tmp_path / 'predictions.json').read_text())
    expected, (boxes, labels, masks) = content['annotations'][0], np.load(tmp_path / 'out.npz').values()
    assert [*boxes[0, :2], *(boxes[0, 2:] - boxes[0, :2])] == pytest.approx(expected['bbox'], abs=0.5)
    assert masks.shape[1:] == (160, 232) and masks[0].sum() == pytest.approx(expected['area'], rel=0.03)
    assert labels[0] + 1 == expected['category_id'] and output.startswith(content['categories'][labels[0]]['name'])
