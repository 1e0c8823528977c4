"""The examples in the manual run, its links resolve, and the messages that it quotes exist."""

import ast
import re
from pathlib import Path

import pytest
import torch
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, init_default_scope

from cbn_mmdet import Clock, attach_clock
from cbn_mmdet.engine.dummy_batch import compute_dummy_loss
from cbn_mmdet.norm import named_cbn_layers
from cbn_mmdet.openmmlab import audit
from cbn_mmdet.overrides.config import has_pipeline_flag, is_detector, load_config
from cbn_mmdet.summary import pools

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / 'README.md', ROOT / 'configs' / 'README.md', *sorted((ROOT / 'docs').glob('*.md'))]
EXAMPLES = {page: re.findall(r'^```python\n(.*?)^```', page.read_text(), re.M | re.S) for page in PAGES}
CONFIGS = [
    pytest.param(example, id=page.name)
    for page, examples in EXAMPLES.items()
    for example in examples
    if 'norm_cfg' in example and not re.search(r'^(from|import) ', example, re.M)
]
DETECTOR = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'
SEGMENTOR = 'mmseg::fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py'


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of a Markdown file."""
    prose = re.sub(r'^```.*?^```', '', page.read_text(), flags=re.M | re.S)
    return [re.sub(r'[^\w\- ]', '', title.lower()).replace(' ', '-') for title in re.findall(r'^#+ (.+)', prose, re.M)]


def find_broken_links(page, text):
    broken_links = []
    for link in re.findall(r'\]\((?!http)([^)]+)', text):
        path, _, anchor = link.partition('#')
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize('page', PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run_and_link_targets_exist(page):
    text, names = page.read_text(), {}
    for example in EXAMPLES[page]:
        exec(example, names)
    assert not find_broken_links(page, text)


def test_link_check_detects_missing_file_and_missing_anchor(tmp_path):
    (page := tmp_path / 'page.md').write_text('# The `--data` flag, explained\n```sh\n# comment\n```\n')
    text = '[a](page.md#the---data-flag-explained) [b](#the---data-flag-explained) [c](#comment) [d](absent.md)'
    assert find_broken_links(page, text) == ['#comment', 'absent.md']


@pytest.mark.parametrize('example', CONFIGS)
def test_config_examples_train_cbn_for_one_step(example, tmp_path):
    if 'decode_head' in example:
        pytest.importorskip('mmseg')
    if not re.search(r'^_base_ =', example, re.M):
        example = f'_base_ = {SEGMENTOR if "decode_head" in example else DETECTOR!r}\n{example}'
    if not re.search(r'^model =', example, re.M):  # it shows the options only
        example += 'model = dict(neck=dict(norm_cfg=norm_cfg))\n'
    (config := tmp_path / 'example.py').write_text(example)
    cfg = load_config(str(config), {'model.train_cfg.rcnn.sampler.num': 4} if 'rcnn' in example else {})
    init_default_scope(cfg.default_scope)
    model = revert_sync_batchnorm(MODELS.build(cfg.model)).train()
    audit.check_layers_train(model, cfg.model)
    attach_clock(model, Clock(99, max_iters=100, iters_per_epoch=10))  # after any burn-in
    if is_detector(cfg):
        loss = compute_dummy_loss(model, has_pipeline_flag(cfg, 'with_mask'), size=64)
    else:
        loss = model(torch.randn(2, 3, 32, 32)).square().mean()
    loss.backward()
    layers = [layer for _, layer in named_cbn_layers(model) if pools(layer)]
    before = torch.cat([layer.bias for layer in layers])
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    after = torch.cat([layer.bias for layer in layers])
    assert after.isfinite().all() and not torch.equal(after, before)


@pytest.mark.parametrize(('page', 'min_count'), [('troubleshooting.md', 20), ('data.md', 10)])
def test_quoted_messages_exist_in_source(page, min_count):
    literals = [
        node.value
        for path in (ROOT / 'cbn_mmdet').rglob('*.py')
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    quotes = re.findall(r'^\| `(.+?)` \|', (ROOT / 'docs' / page).read_text(), re.M)
    pieces = [piece.strip() for quote in quotes for piece in quote.split('…')]
    assert len(quotes) > min_count and not [
        piece for piece in pieces if not any(piece in literal for literal in literals)
    ]
