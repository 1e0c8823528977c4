import re

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.utils.dl_utils.parrots_wrapper import SyncBatchNorm
from torch import nn

from cbn_mmdet import CBN
from cbn_mmdet.openmmlab import audit

from .helpers import ROOT

CONFIGS = sorted((ROOT / 'configs').glob('*/*.py'))
DETECTORS = [path for path in CONFIGS if path.parent.name != 'classification']
NORMS = {'cbn': CBN, 'bn': nn.BatchNorm2d, 'syncbn': SyncBatchNorm, 'gn': nn.GroupNorm}


def get_expected_norms(name):
    """Return the norm class and the number of its trainable layers, derived from the architecture."""
    if 'rcnn' not in name:  # the FPN's eight, with a tiny ResNet-18 and two towers of two, or two towers of four
        return CBN, 8 + (20 + 4 if 'tiny' in name else 8)
    if 'tiny' in name or 'r18' in name:  # ResNet-18, three FPN levels, four box and two mask convolutions
        frozen = 5 * ('r18' in name)  # the stem and the first stage of a pretrained one
        return CBN, 20 - frozen + 6 + 4 + 2 * name.startswith('mask')
    if '4conv1fc' in name:
        return None, 0
    norm, placement = re.search(r'fpn_([a-z]+)(?:-paper)?-(head|all)', name).groups()
    blocks = 4 + (23 if 'r101' in name else 6) + 3  # the first stage is frozen
    return NORMS[norm], 8 + 4 + 4 * name.startswith('mask') + (3 * blocks + 3) * (placement == 'all')


@pytest.mark.parametrize('path', DETECTORS, ids=lambda path: path.stem)
def test_each_config_trains_norms_in_its_name(path):
    init_default_scope('mmdet')
    cfg = Config.fromfile(path)
    with torch.device('meta'):
        model = MODELS.build(cfg.model).train()
    audit.check_layers_train(model, cfg.model)
    training = [
        type(module)
        for module in model.modules()
        if isinstance(module, tuple(NORMS.values())) and module.training and module.weight.requires_grad
    ]
    norm, count = get_expected_norms(path.stem)
    assert training == [norm] * count
    for layer in model.modules():
        if isinstance(layer, CBN):
            assert layer.options.mode == ('paper' if 'paper' in path.stem else 'differentiable')
            assert layer.window == (16 // cfg.train_dataloader.batch_size if 'paper' in path.stem else 16)


def test_readme_lists_every_config():
    readme = (ROOT / 'configs' / 'README.md').read_text()
    assert sorted(ROOT / 'configs' / link for link in set(re.findall(r'\]\((\S+\.py)\)', readme))) == CONFIGS
