"""The benchmark compares like with like, and the claims about memory hold."""

import copy
import json
import re

import pytest
import torch
from torch import nn

from benchmarks import layers, premise
from benchmarks.authors import AuthorsCBN
from benchmarks.harness import Bench, window_bytes
from tests.openmmlab.helpers import ROOT, run_script

from .norm.helpers import assert_same, batches, block, step


def with_authors_method(model):
    twin = copy.deepcopy(model)
    twin[1] = AuthorsCBN(model[1].num_features, window=model[1].options.window).to(model[1].weight.dtype)
    twin.load_state_dict(model.state_dict())
    return twin


def test_the_baseline_computes_the_papers_method():
    model = block(nn.Conv2d(3, 4, 3, bias=False), mode='paper', burnin_iters=0)
    twin = with_authors_method(model)
    for x in batches(6):
        ours, theirs = step(model, x, 1e-2), step(twin, x, 1e-2)
        for name in ('output', 'input', '0.weight', '1.weight'):
            assert_same(ours[name], theirs[name])


@pytest.mark.parametrize('window', [4, 8, 16])
@pytest.mark.parametrize('geometry', [(64, 64, 1), (256, 256, 3)])
def test_windows_take_under_a_fifth_of_the_authors_memory(window, geometry):
    model = block(nn.Conv2d(*geometry, bias=False), torch.float32, window=window)
    twin = with_authors_method(model)
    for x in batches(window, (2, geometry[0], 4, 4), torch.float32):
        step(model, x), step(twin, x)
    assert 0 < window_bytes(model) <= window_bytes(twin) / 5


def test_no_more_activations_are_saved_than_by_batchnorm():
    counts = next(layers.count(Bench('cpu', 'fp32-nchw', 1, 0), ['BN', 'CBN', 'authors']))['norms']
    assert counts['CBN']['saved_bytes'] == counts['BN']['saved_bytes'] < counts['authors']['saved_bytes']


def test_the_operators_of_a_layer_on_the_gpu_branch_are_those_that_the_docs_give():
    *_, on_gpu = layers.count(Bench('cpu', 'fp32-nchw', 1, 0), ['CBN'])
    documented = re.search(r'^\| Operators.*\| (\d+) \|$', (ROOT / 'docs' / 'performance.md').read_text(), re.M)
    assert round(on_gpu['norms']['CBN']['operators']) == int(documented[1])


def test_the_command(tmp_path):
    output = run_script(
        '-m',
        'benchmarks',
        '--layers',
        'host',
        '--steps',
        'tiny-detector',
        '--norms',
        'GN',
        'CBN',
        'authors',
        '--settings',
        'fp32-nchw',
        '--rounds',
        1,
        '--seconds',
        0,
        '--out',
        tmp_path,
    )
    words = ' '.join(output.split())
    rows = {
        row['name']: row['norms'] for row in map(json.loads, next(tmp_path.glob('*.jsonl')).read_text().splitlines())
    }
    bn, _, cbn, authors = rows['tiny-detector'].values()
    assert cbn['ratio'] == pytest.approx(cbn['seconds'] / bn['seconds'])
    assert 0 == bn['window_bytes'] < cbn['window_bytes'] < authors['window_bytes'] / 5
    assert f'| {cbn["ratio"]:.2f} (' in words and f'| {authors["ratio"]:.2f} (' in words and '| host (1)' in words


def test_the_premise_measures_no_error_where_compensation_is_exact():
    """Only the measured layer's weights change, by a factor: the default is then exact, and the others are not."""
    then = nn.Sequential(nn.Conv2d(1, 2, 3, bias=False), nn.ReLU(), nn.Conv2d(2, 2, 3, bias=False)).double()
    now = copy.deepcopy(then)
    now[2].weight.data *= 2
    ((naive, paper, default),) = premise.compute_errors(then, now, torch.randn(2, 1, 8, 8).double())
    assert naive[1] == pytest.approx(0.5) and naive[0] > 0.01 and paper[0] < 1e-9 < paper[1] and default.max() < 1e-9
