"""The built wheel, installed outside the checkout."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import Distribution
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_wheel_is_complete_requires_only_torch_and_trains_bundled_config(scenes, tmp_path):
    source, site = tmp_path / 'source', tmp_path / 'site'
    for name in ('cbn_mmdet', 'configs'):
        shutil.copytree(ROOT / name, source / name)
    for name in ('pyproject.toml', 'README.md', 'LICENSE'):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, '-m', 'pip', 'install', '-q', '--no-deps', '--target', site, source], check=True)

    def list_modules(directory):
        return {path.relative_to(directory) for path in directory.rglob('*.py')}

    configs = {'configs' / path for path in list_modules(ROOT / 'configs')}
    assert list_modules(site / 'cbn_mmdet') == list_modules(ROOT / 'cbn_mmdet') | configs
    assert (site / 'cbn_mmdet' / 'py.typed').exists()
    (distribution,) = Distribution.discover(path=[str(site)])
    assert [requirement for requirement in distribution.requires if 'extra ==' not in requirement] == ['torch']

    command = [site / 'bin' / 'cbn-mmdet', 'train', 'faster-rcnn_tiny_cbn', '--data', scenes]
    command += ['--cfg-options', 'train_cfg.max_iters=2']
    subprocess.run(command, cwd=tmp_path, env={**os.environ, 'PYTHONPATH': str(site)}, check=True)
    assert (tmp_path / 'work_dirs' / 'faster-rcnn_tiny_cbn' / 'iter_2.pth').exists()
