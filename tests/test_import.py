"""Imports point towards ``norm/``, and importing the package does not affect models without CBN."""

import ast
import json
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SHARED = {'errors', 'files', 'tables'}
FOR_TRAINERS = {'norm', 'summary', 'training', *SHARED}
APPLICATION = {'ablation', 'engine', 'inference', 'inspection', 'overrides', 'reporting'}
MAY_IMPORT = {
    'norm': set(),
    'data': SHARED,
    'detectron2': FOR_TRAINERS,
    'openmmlab': {'data', *FOR_TRAINERS},
    'overrides': {'data', 'norm', 'openmmlab', *SHARED},
    'reporting': {'openmmlab', 'overrides', *FOR_TRAINERS},
    'engine': {'data', 'openmmlab', 'overrides', 'reporting', *SHARED},
    'inference': {'data', 'engine', 'openmmlab', 'overrides', *SHARED},
    'inspection': {'engine', 'openmmlab', 'overrides', 'reporting', 'summary', *SHARED},
    'ablation': {'engine', 'norm', 'openmmlab', 'overrides', 'reporting', *SHARED},
    'commands': {'data', 'openmmlab', *APPLICATION, *FOR_TRAINERS},
    'cli': {'commands', 'engine', 'openmmlab', 'reporting', *SHARED},
    '__init__': {'norm', 'openmmlab'},
    '__main__': {'cli'},
    'training': {'norm', 'summary', 'errors'},
    'summary': {'norm'},
    **{name: set() for name in SHARED},
}


def collect_imports():
    imports = {}
    for path in (ROOT / 'cbn_mmdet').rglob('*.py'):
        parts = path.relative_to(ROOT).with_suffix('').parts
        names = imports.setdefault(parts[1], set())
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name('.' * node.level + (node.module or ''), '.'.join(parts[:-1]))
                names.update(f'{module}.{alias.name}' for alias in node.names)
    return imports


def test_imports_point_towards_norm():
    imports = collect_imports()
    assert imports.keys() == MAY_IMPORT.keys()
    for part, names in imports.items():
        assert {name.split('.')[1] for name in names if name.startswith('cbn_mmdet.')} <= {part, *MAY_IMPORT[part]}
    libraries = {name.partition('.')[0] for name in imports['norm']} - sys.stdlib_module_names
    assert libraries <= {'cbn_mmdet', 'torch', 'timm', 'triton'}  # the last two only on demand


@pytest.fixture(scope='module')
def observed(tmp_path_factory):
    directory = tmp_path_factory.mktemp('import')
    subprocess.run([sys.executable, '-m', 'tests.around_import', directory], cwd=ROOT, check=True)
    return json.loads((directory / 'observed.json').read_text())


def test_import_does_not_change_torch_or_mmengine_behavior(observed):
    assert observed['after'] == observed['before']
    assert observed['before']['loads'] == {
        'the config in meta': True,
        "the user's safe globals": True,
        'in threads': True,
        'with TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD': True,
        'from the download cache': True,
        'a missing file': 'FileNotFoundError',
        'a foreign class': 'UnpicklingError',
    }


def test_import_patches_only_documented_attributes(observed):
    assert observed['replaced'] == ['Runner.register_hooks', 'efficient_conv_bn_eval_control', 'pkgutil']
    assert observed['pkgutil_patched_in'] == ['mmengine.utils.dl_utils.misc'] and observed['stdlib_pkgutil_unchanged']
    prefixes = ('mmdet', 'torchvision', *(f'cbn_mmdet.{package}' for package in ('commands', *APPLICATION)))
    assert not [name for name in observed['modules'] if name.startswith(prefixes)]
