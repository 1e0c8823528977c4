"""Copies and pickles, including those of earlier releases."""

import copy
import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch

from cbn_mmdet import CBN
from cbn_mmdet.norm import named_cbn_layers

from .helpers import assert_is_weighted_bn, assert_same, build_deep_block, create_batches, run_step

pytestmark = pytest.mark.usefixtures('unbounded')
MODE_OPTIONS = [{}, dict(mode='paper', burnin_iters=1)]


def save_and_load(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize('options', MODE_OPTIONS)
@pytest.mark.parametrize('duplicate', [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), save_and_load])
def test_copy_matches_original_and_has_independent_state(duplicate, options):
    model, xs = build_deep_block(**options), create_batches(6)
    for x in xs[:2]:
        run_step(model, x, 1e-3)
    replica = duplicate(model)
    assert_same([run_step(replica, x, 1e-3) for x in xs[2:]], [run_step(model, x, 1e-3) for x in xs[2:]])


@pytest.mark.parametrize('version', ['0_1', '0_2'])
def test_pickle_of_an_earlier_release_opens_with_empty_windows(version):
    stored = torch.load(Path(__file__).with_name(f'pickled_by_{version}.pt'), weights_only=False)
    model = stored['model']
    assert_same(model.eval()(stored['input']), stored['output'])
    assert (model[0][1].window, model[2][1].mode) == (3, 'paper')
    assert all(vars(layer).keys() == vars(CBN(1)).keys() for _, layer in named_cbn_layers(model))
    assert_is_weighted_bn(model[0].train(), create_batches(5))
    assert run_step(model.train(), stored['input'])['2.0.weight'].any()
    assert model[2][1].pooled_iterations == 1  # the burn-in did not restart


@pytest.mark.parametrize('options', MODE_OPTIONS)
def test_pickle_names_only_the_layer_and_its_hooks(options):
    model = build_deep_block(**options)
    for x in create_batches(3):
        run_step(model, x)
    names = {name for opcode, name, _ in pickletools.genops(pickle.dumps(model, 2)) if opcode.name == 'GLOBAL'}
    assert {name for name in names if 'cbn_mmdet' in name} == {
        'cbn_mmdet.norm.layer CBN',
        'cbn_mmdet.norm.conv_hooks start_interception',
        'cbn_mmdet.norm.conv_hooks tag_output',
    }


def test_pickle_of_a_later_version_raises():
    state = CBN(1).__getstate__()
    state['pickle_version'] += 1
    with pytest.raises(RuntimeError, match='Upgrade cbn-mmdet'):
        CBN.__new__(CBN).__setstate__(state)
