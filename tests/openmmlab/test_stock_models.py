"""mmdet's own configs with CBN swapped in, each trained past a full window. docs/compatibility.md has the results."""

import re
import warnings
from collections import Counter

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import init_default_scope

from cbn_mmdet.engine.dummy_batch import compute_dummy_loss
from cbn_mmdet.norm import Clock, attach_clock, named_cbn_layers
from cbn_mmdet.openmmlab import audit
from cbn_mmdet.openmmlab.config_tree import walk_config
from cbn_mmdet.overrides.config import has_pipeline_flag

from .helpers import MMDET_FILES, ROOT, get_window_lengths

WINDOW = 3
ROW = re.compile(r'^\| (.+?) \| `(\S+)` \| (\d+) \| (\d+) \| (\d+) \|$', re.M)
MODEL_NAMES = [
    *('ResNet', 'ResNeXt', 'Res2Net', 'ResNeSt', 'HRNet', 'RegNet', 'MobileNetV2, YOLOv3', 'EfficientNet'),
    *('CSPDarknet, YOLOX', 'Cascade R-CNN', 'HTC', 'RetinaNet', 'FCOS', 'ATSS', 'RTMDet', 'NAS-FPN'),
    *('Weight standardisation', 'DCN'),
]
TABLE = ROW.findall((ROOT / 'docs' / 'compatibility.md').read_text())


def replace_norms_with_cbn(model_cfg):
    """Replace every norm, and give one to each neck and convolutional head that has none."""
    for path, node in walk_config(model_cfg):
        if node.get('type') == 'Shared2FCBBoxHead':
            node.update(type='Shared4Conv1FCBBoxHead', conv_out_channels=32, fc_out_channels=32)
        parts = [key for key in path if isinstance(key, str)]
        if 'norm_cfg' in node or (
            parts and parts[-1] in ('backbone', 'neck', 'bbox_head', 'mask_head') and 'type' in node
        ):
            node['norm_cfg'] = dict(type='CBN', window=WINDOW)
        if node.get('type') == 'HRFPN':  # takes a norm_cfg and ignores it
            del node['norm_cfg']
        if path == ('backbone',):
            node['norm_eval'] = False
        if 'init_cfg' in node and 'checkpoint' in str(node['init_cfg']):
            node['init_cfg'] = None
        if path[-1:] == ('sampler',) and 'num' in node:
            node['num'] = 8
    model_cfg.data_preprocessor.pop('batch_augments', None)
    return model_cfg


def test_table_has_one_row_for_each_model():
    assert [row[0] for row in TABLE] == MODEL_NAMES


@pytest.mark.slow
@pytest.mark.parametrize(('name', 'config', 'pooling', 'calls', 'plain'), TABLE, ids=[row[0] for row in TABLE])
def test_trains_past_a_full_window(name, config, pooling, calls, plain):
    init_default_scope('mmdet')
    cfg = Config.fromfile(next((MMDET_FILES / 'configs').glob(f'*/{config}.py')))
    model_cfg = replace_norms_with_cbn(cfg.model)
    model = MODELS.build(model_cfg)
    model.init_weights()
    audit.check_layers_train(model.train(), model_cfg)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    # As under a Runner. MobileNetV2's last layer is outside YOLOv3's loss, so no backward pass ends its iterations.
    attach_clock(model, clock := Clock())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter('always')
        for clock.iteration in range(WINDOW + 2):
            optimizer.zero_grad()
            compute_dummy_loss(model, has_pipeline_flag(cfg, 'with_mask')).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 35, error_if_nonfinite=True)
            optimizer.step()
    audit.check_layers_paired(model, model_cfg)
    lengths = list(get_window_lengths(model).values())
    assert {length for layer in lengths for length in layer} <= {WINDOW - 1, None} and all(lengths)
    max_call_count = max(layer.state.log.call_count for _, layer in named_cbn_layers(model))
    pools = Counter(None not in layer for layer in lengths)
    assert (pools[True], max_call_count, pools[False]) == (int(pooling), int(calls), int(plain))
    assert sum('trains as plain BatchNorm' in str(warning.message) for warning in caught) == int(plain)
    assert all(layer.running_var.isfinite().all() for _, layer in named_cbn_layers(model))
