import contextlib
import os
import pickle
import re
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread
from unittest.mock import Mock
from urllib.error import URLError

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.hooks import CheckpointHook
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader

from cbn_mmdet.cli import main
from cbn_mmdet.errors import SetupError
from cbn_mmdet.openmmlab.checkpoints import enforce_weights_only
from cbn_mmdet.openmmlab.saving import SafeSavingHook

from .helpers import FASTER_RCNN_CONFIG, build_test_runner, get_short_run_options


class PickledCall:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.fixture(params=['file', 'url'])
def load(request, tmp_path, monkeypatch):
    """Loads tmp_path/model.pth through mmengine, as the commands do."""
    with enforce_weights_only():
        yield from yield_loader(request, tmp_path, monkeypatch)


def yield_loader(request, tmp_path, monkeypatch):
    monkeypatch.setenv('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '1')  # the commands must ignore this
    if request.param == 'file':
        yield partial(CheckpointLoader.load_checkpoint, str(tmp_path / 'model.pth'))
        return
    monkeypatch.setenv('TORCH_HOME', str(tmp_path / 'cache'))
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    with HTTPServer(('127.0.0.1', 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield partial(CheckpointLoader.load_checkpoint, f'http://127.0.0.1:{server.server_port}/model.pth')
        server.shutdown()


def test_log_buffers_load(load, tmp_path):
    torch.save({'loss': HistoryBuffer([1.0, 3.0], [1, 1])}, tmp_path / 'model.pth')
    assert load()['loss'].statistics('mean') == 2
    assert HistoryBuffer not in torch.serialization.get_safe_globals()


@pytest.mark.parametrize('payload', ['mkdir', 'getattr'])
def test_checkpoint_that_executes_code_is_rejected(payload, load, tmp_path):
    content = (
        PickledCall(os.mkdir, str(tmp_path / 'ran'))
        if payload == 'mkdir'
        else PickledCall(getattr, HistoryBuffer, '__init__')
    )
    torch.save({'state_dict': content}, tmp_path / 'model.pth')
    with pytest.raises(SetupError, match=f'would run code .*{payload}'):
        load()
    assert not (tmp_path / 'ran').exists()


@pytest.mark.parametrize('kept_fraction', [0, 0.01, 0.5, 0.99])
def test_truncated_checkpoint_is_reported(kept_fraction, load, tmp_path):
    path = tmp_path / 'model.pth'
    torch.save({'state_dict': {'weight': torch.ones(5000)}}, path)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(SetupError, match=r'model.pth cannot be read: it is truncated'):
        load()


def test_resume_does_not_execute_config_in_checkpoint(scenes, tmp_path):
    build_test_runner(FASTER_RCNN_CONFIG, scenes, tmp_path, get_short_run_options(1)).train()
    checkpoint = CheckpointLoader.load_checkpoint(str(tmp_path / 'iter_1.pth'))
    checkpoint['meta']['config'] = f'x = open({str(tmp_path / "ran")!r}, "w").close()'
    torch.save(checkpoint, tmp_path / 'iter_1.pth')
    runner = build_test_runner(FASTER_RCNN_CONFIG, scenes, tmp_path, get_short_run_options(2, resume=True))
    runner.train()
    assert not (tmp_path / 'ran').exists() and (tmp_path / 'iter_2.pth').exists()


def test_hub_file_is_requested_once(tmp_path, monkeypatch):
    torch.save({'weight': torch.ones(1)}, tmp_path / 'weights.pth')
    monkeypatch.setattr('huggingface_hub.hf_hub_download', download := Mock(return_value=str(tmp_path / 'weights.pth')))
    for _ in range(2):
        assert CheckpointLoader.load_checkpoint('hf://owner/once/weights.pth')['weight'] == 1
    download.assert_called_once_with('owner/once', 'weights.pth')


def test_hub_weights_with_other_key_names_are_rejected(scenes, tmp_path, monkeypatch):
    from safetensors.torch import save_file

    save_file({'resnet.embedder.weight': torch.ones(1)}, tmp_path / 'model.safetensors')
    monkeypatch.setattr('huggingface_hub.hf_hub_download', lambda repository, file: str(tmp_path / file))
    with pytest.raises(SystemExit, match=r"hf://owner/name has no conv1\.weight .* torchvision's key names"):
        main(
            [
                'train',
                'faster-rcnn_r50_fpn_cbn-head_1x_coco',
                '--data',
                str(scenes),
                '--work-dir',
                str(tmp_path),
                '--cfg-options',
                'model.backbone.init_cfg.checkpoint=hf://owner/name',
            ]
        )


def get_download_error(name, tmp_path, monkeypatch):
    monkeypatch.setenv('TORCH_HOME', str(tmp_path))
    monkeypatch.setattr(torch.hub, 'download_url_to_file', Mock(side_effect=URLError('no network')))
    with enforce_weights_only(), pytest.raises(SetupError, match='cannot be downloaded') as error:
        CheckpointLoader.load_checkpoint(name)
    return str(error.value)


@pytest.mark.parametrize(
    ('name', 'backbone'),
    [
        *((f'torchvision://resnet{depth}', dict(type='ResNet', depth=depth)) for depth in (18, 34, 50, 101, 152)),
        *(
            (f'open-mmlab://resnext{depth}_{groups}x4d', dict(type='ResNeXt', depth=depth, groups=groups))
            for depth, groups in ((50, 32), (101, 32), (101, 64))
        ),
    ],
)
def test_failed_download_suggests_weights_that_fit_the_backbone(name, backbone, tmp_path, monkeypatch):
    timm = pytest.importorskip('timm')
    (repository,) = re.findall(r'checkpoint=hf://(\S+)$', get_download_error(name, tmp_path, monkeypatch))
    with torch.device('meta'):
        models = timm.create_model(repository.removeprefix('timm/'), num_classes=0), MODELS.build(backbone)
    suggested, expected = ({key: value.shape for key, value in model.state_dict().items()} for model in models)
    assert suggested == expected and models[0].pretrained_cfg['hf_hub_id'] == repository
    assert models[0].pretrained_cfg['mean'] == (0.485, 0.456, 0.406)


@pytest.mark.parametrize('name', ['detectron2/resnet50_caffe', 'jhu/resnet50_gn_ws', 'resnet50_v1c', 'regnetx_3.2gf'])
def test_failed_download_of_other_backbone_suggests_no_weights(name, tmp_path, monkeypatch):
    assert 'hf://' not in get_download_error(f'open-mmlab://{name}', tmp_path, monkeypatch)


def test_previous_best_checkpoint_is_removed_only_after_new_one_is_saved(scenes, tmp_path, monkeypatch):
    options = {'default_hooks.checkpoint.save_best': 'score', 'default_hooks.checkpoint.rule': 'greater'}
    runner = build_test_runner(FASTER_RCNN_CONFIG, scenes, tmp_path, get_short_run_options(1, **options))
    saving_hooks = [hook for hook in runner.hooks if isinstance(hook, (CheckpointHook, SafeSavingHook))]
    for hook in saving_hooks:
        hook.before_train(runner)

    def validate_and_list_best(iteration, score):
        runner.train_loop._iter = iteration
        with contextlib.suppress(OSError):
            for hook in saving_hooks:
                hook.after_val_epoch(runner, metrics={'score': score})
        return [path.name for path in tmp_path.glob('best*')]

    assert validate_and_list_best(1, 0.1) == validate_and_list_best(1, 0.2) == ['best_score_iter_1.pth']
    assert validate_and_list_best(2, 0.3) == ['best_score_iter_2.pth']
    monkeypatch.setattr(runner, 'save_checkpoint', Mock(side_effect=OSError('the disk is full')))
    assert validate_and_list_best(3, 0.4) == ['best_score_iter_2.pth']


def test_mmengine_loader_accepts_log_buffers_and_rejects_getattr(tmp_path):
    torch.save({'loss': HistoryBuffer([1.0, 3.0], [1, 1])}, tmp_path / 'model.pth')
    assert CheckpointLoader.load_checkpoint(str(tmp_path / 'model.pth'))['loss'].statistics('mean') == 2
    torch.save(PickledCall(getattr, HistoryBuffer, '__init__'), tmp_path / 'model.pth')
    with pytest.raises(pickle.UnpicklingError, match='getattr is not allowed'):
        CheckpointLoader.load_checkpoint(str(tmp_path / 'model.pth'))
