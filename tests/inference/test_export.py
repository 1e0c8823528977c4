"""An exported model does not depend on this package."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from mmcv.cnn import fuse_conv_bn
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmengine.config import Config
from torch import nn

from cbn_mmdet import convert_to_bn
from cbn_mmdet.cli import main
from cbn_mmdet.inference import export
from cbn_mmdet.norm import named_cbn_layers
from tests.norm.helpers import HAS_TORCHSCRIPT
from tests.openmmlab.helpers import (
    HAS_COMPILED_OPS,
    MASK_RCNN_CONFIG,
    build_test_runner,
    get_short_run_options,
    get_window_lengths,
    run_script,
)

# With mmcv-lite, mmdet's two ops would come from this package, so only the features can be compared there.
INFER_WITHOUT_PACKAGE = """
import pkgutil, sys, types, torch
sys.modules['cbn_mmdet'] = None
config, checkpoint, image, out, compiled = sys.argv[1:]
if compiled == 'False':
    class NoOps(types.ModuleType):
        def __getattr__(self, name):
            return super().__getattribute__(name) if name.startswith('__') else None
    sys.modules['mmcv._ext'] = NoOps('mmcv._ext')
    pkgutil.find_loader = lambda _: None  # mmengine asks it for that module, and Python 3.14 lacks it
from mmdet.apis import inference_detector, init_detector
model = init_detector(config, checkpoint, device='cpu')
model.load_state_dict(torch.load(checkpoint, weights_only=True)['state_dict'], strict=True)
with torch.no_grad():
    result = dict(features=model.extract_feat(torch.linspace(-1, 1, 3 * 64 * 64).view(1, 3, 64, 64)))
if compiled == 'True':
    result['scores'] = inference_detector(model, image).pred_instances.scores
assert model.dataset_meta['classes'] == ('disc', 'square', 'triangle')
torch.save(result, out)
"""


@pytest.fixture(scope='module')
def trained(short_run, tmp_path_factory):
    """A model in evaluation mode with full windows, its checkpoint, its config and the exported config."""
    model, config, checkpoint = short_run
    out = tmp_path_factory.mktemp('plain')
    main(['export', config, checkpoint, '--out', str(out)])
    return model, checkpoint, Config.fromfile(config), str(out / 'config.py')


@pytest.fixture
def image(scenes):
    return str(next(path for path in sorted(scenes.rglob('*')) if path.suffix in ('.png', '.jpg')))


@pytest.fixture
def features(trained):
    """The backbone and neck with CBN, an input, and their output."""
    network, x = copy.deepcopy(nn.Sequential(trained[0].backbone, trained[0].neck)).eval(), torch.randn(1, 3, 64, 96)
    with torch.no_grad():
        return network, x, network(x)


def test_export_loads_strictly_and_predicts_same_without_package(trained, image, tmp_path):
    model, checkpoint, cfg, exported = trained
    run_script(
        '-c',
        INFER_WITHOUT_PACKAGE,
        exported,
        exported.replace('config.py', 'model.pth'),
        image,
        tmp_path / 'out.pt',
        HAS_COMPILED_OPS,
    )
    actual = torch.load(tmp_path / 'out.pt')
    with torch.no_grad():
        expected = dict(features=model.extract_feat(torch.linspace(-1, 1, 3 * 64 * 64).view(1, 3, 64, 64)))
    if HAS_COMPILED_OPS:
        expected['scores'] = inference_detector(
            init_detector(cfg, checkpoint, device='cpu'), image
        ).pred_instances.scores
    torch.testing.assert_close(expected, actual)


def test_export_references_neither_package_nor_local_paths(trained, scenes):
    directory = Path(trained[3]).parent
    assert sorted(path.name for path in directory.iterdir()) == ['.cbn-mmdet-checksums', 'config.py', 'model.pth']
    text = (directory / 'config.py').read_text()
    assert "type='BN'" in text and 'cbn' not in text.lower() and str(scenes) not in text
    assert b'cbn_mmdet' not in (directory / 'model.pth').read_bytes()


@pytest.mark.parametrize('norm', [dict(type='cbn_mmdet.CBN', window=4, mode='paper'), dict(type='BRN', ramp_iters=9)])
def test_export_takes_classes_from_checkpoint_and_keeps_eps(norm, trained, tmp_path):
    cfg = Config.fromfile(MASK_RCNN_CONFIG)  # with COCO's 80 classes
    cfg.model.neck.norm_cfg = dict(norm, eps=0.1)
    cfg.dump(tmp_path / 'other.py')
    main(['export', str(tmp_path / 'other.py'), trained[1], '--out', str(tmp_path)])
    exported = Config.fromfile(tmp_path / 'config.py')
    assert exported.model.neck.norm_cfg == dict(type='BN', eps=0.1)
    assert exported.test_dataloader.dataset.metainfo.classes == ('disc', 'square', 'triangle')


def test_export_with_different_predictions_writes_nothing(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(export, '_BN_OPTIONS', ())
    options = ['--cfg-options', 'model.roi_head.bbox_head.norm_cfg.eps=0.1']
    with pytest.raises(SystemExit, match='predicts differently'):
        main(['export', MASK_RCNN_CONFIG, trained[1], '--out', str(tmp_path), *options])
    assert not list(tmp_path.iterdir())


def test_export_keeps_class_names_as_text(trained, tmp_path, monkeypatch):
    monkeypatch.setenv('SAMPLE_WORD', 'from-the-environment')
    classes = ('{{$SAMPLE_WORD:x}}', '{{_base_.model}}', '{{ fileDirname }}')
    torch.save(
        dict(meta=dict(dataset_meta=dict(classes=classes)), state_dict=trained[0].state_dict()), tmp_path / 'a.pth'
    )
    main(['export', MASK_RCNN_CONFIG, str(tmp_path / 'a.pth'), '--out', str(tmp_path)])
    assert Config.fromfile(tmp_path / 'config.py').test_dataloader.dataset.metainfo.classes == classes


def test_det_inferencer_predicts_same_with_both_configs(trained, image):
    _, checkpoint, cfg, exported = trained
    expected, actual = (
        DetInferencer(config, checkpoint, 'cpu', show_progress=False)(image)['predictions']
        for config in (cfg, exported)
    )
    assert len(expected[0]['masks']) == 5 and expected == actual


def test_bn_checkpoint_loads_into_cbn_config_and_trains(trained, scenes, tmp_path):
    weights = trained[3].replace('config.py', 'model.pth')
    exported = init_detector(trained[3], weights, device='cpu')
    options = get_short_run_options(2, load_from=weights, **{'optim_wrapper.optimizer.lr': 0})
    model = build_test_runner(MASK_RCNN_CONFIG, scenes, tmp_path, options).train().cpu().train()
    assert model.state_dict().keys() == exported.state_dict().keys()
    torch.testing.assert_close(dict(model.named_parameters()), dict(exported.named_parameters()))
    assert get_window_lengths(model)['backbone.bn1'] == [2]


def test_fuse_conv_bn_preserves_features(features):
    network, x, expected = features
    fused = fuse_conv_bn(network)
    assert not any(named_cbn_layers(fused))
    torch.testing.assert_close(fused(x), expected, atol=1e-4, rtol=1e-4)


def test_torch_export_uses_only_aten_operators(features):
    network, x, expected = features
    program = torch.export.export(network, (x,))
    operators = {str(node.target).partition('.')[0] for node in program.graph.nodes if node.op == 'call_function'}
    assert operators == {'aten'}
    torch.testing.assert_close(program.module()(x), expected)


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason='this torch has no TorchScript')
@pytest.mark.filterwarnings('ignore::DeprecationWarning', 'ignore::FutureWarning', 'ignore::torch.jit.TracerWarning')
def test_torchscript_preserves_features(features):
    network, x, expected = features
    convert_to_bn(network)
    torch.testing.assert_close(torch.jit.trace(network, x)(x), expected)
    stem = nn.Sequential(network[0].conv1, network[0].bn1)  # mmdet's own modules cannot be scripted
    torch.testing.assert_close(torch.jit.script(stem)(x), stem(x))


@pytest.mark.slow
def test_onnx_export_preserves_features(features, tmp_path):
    onnxruntime = pytest.importorskip('onnxruntime')
    network, x, expected = features
    torch.onnx.export(network, (x,), tmp_path / 'model.onnx', input_names=['image'])
    outputs = onnxruntime.InferenceSession(tmp_path / 'model.onnx').run(None, dict(image=x.numpy()))
    for output, level in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(output, level, atol=1e-4, rtol=1e-4)
