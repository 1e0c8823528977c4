"""For test_import.py: records what torch and mmengine do, before and after ``import cbn_mmdet``, in one process."""

import json
import os
import pickle
import pkgutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from mmengine.model import BaseModel
from mmengine.runner import CheckpointLoader, Runner
from torch import nn


class Net(BaseModel):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))

    def forward(self, inputs, mode):
        return dict(loss=self.layers(inputs).pow(3).mean())


def get_result_or_error(action):
    try:
        return action()
    except Exception as error:
        return type(error).__name__


def record_loads(directory):
    def load(content, name='model.pth'):
        torch.save(content, directory / name)
        return CheckpointLoader.load_checkpoint(str(directory / name))

    def load_with_user_globals(count):
        user_globals = [np.ndarray, np.dtype, np.empty(0).__reduce__()[0], np.dtypes.Float64DType]
        with torch.serialization.safe_globals(user_globals), ThreadPoolExecutor(count) as pool:
            loaded = list(pool.map(lambda index: load([np.ones(3)] * 50, f'{index}.pth'), range(5 * count)))
            return len(loaded) == 5 * count and set(user_globals) <= set(torch.serialization.get_safe_globals())

    def load_unrestricted():
        with patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD='1'):
            return load(Fraction(1, 3)) == Fraction(1, 3)

    def load_from_cache():
        (cache := directory / 'hub' / 'checkpoints').mkdir(parents=True)
        torch.save(Fraction(1, 3), cache / 'cached.pth')
        with patch.dict(os.environ, TORCH_HOME=str(directory)), patch('torch.hub.download_url_to_file', None):
            return CheckpointLoader.load_checkpoint('https://example.invalid/cached.pth') == Fraction(1, 3)

    actions = {
        'the config in meta': lambda: load(dict(meta=dict(config='a = 1')))['meta'] == dict(config='a = 1'),
        "the user's safe globals": lambda: load_with_user_globals(1),
        'in threads': lambda: load_with_user_globals(4),
        'with TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD': load_unrestricted,
        'from the download cache': load_from_cache,
        'a missing file': lambda: CheckpointLoader.load_checkpoint(str(directory / 'absent.pth')),
        'a foreign class': lambda: load(Fraction(1, 3)),
    }
    return {name: get_result_or_error(action) for name, action in actions.items()}


def record_training(directory):
    torch.manual_seed(0)
    runner = Runner(
        Net(),
        str(directory),
        train_dataloader=torch.utils.data.DataLoader([dict(inputs=x) for x in torch.randn(4, 1, 3, 3)], 2),
        train_cfg=dict(by_epoch=True, max_epochs=2),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', interval=1, max_keep_ckpts=1)),
        experiment_name=directory.name,
    )
    model = runner.train()
    return dict(
        hooks=[type(hook).__name__ for hook in runner.hooks],
        attributes=sorted(vars(runner)),
        weights=[value.tolist() for value in model.state_dict().values()],
        checkpoints=[path.name for path in directory.glob('epoch_*')],
        pickle_names_the_package=b'cbn_mmdet' in pickle.dumps(model),
    )


def record_behavior(directory):
    directory.mkdir()
    return dict(
        loads=record_loads(directory),
        trains=record_training(directory),
        safe_globals=sorted(map(repr, torch.serialization.get_safe_globals())),
        global_hooks={name: len(hooks) for name, hooks in vars(nn.modules.module).items() if name.endswith('_hooks')},
    )


def collect_patchable_attributes():
    """Return the callables and imported modules in the modules and classes of torch and mmengine."""
    attributes = {}
    for name, module in list(sys.modules.items()):
        if name.partition('.')[0] in ('torch', 'mmengine'):
            for key, value in list(vars(module).items()):
                attributes[name, key] = value
                if type(value) is type or issubclass(type(value), type):
                    attributes |= {
                        (name, f'{key}.{member}'): member_value for member, member_value in vars(value).items()
                    }
    return {
        key: value
        for key, value in attributes.items()
        if callable(value) or isinstance(value, (ModuleType, SimpleNamespace))
    }


if __name__ == '__main__':
    warnings.simplefilter('ignore')
    root = Path(sys.argv[1])
    with patch('pkgutil.find_loader', lambda _: None, create=True):  # mmengine alone cannot train on Python 3.14
        before = record_behavior(root / 'before')
    originals, modules, pkgutil_attributes = collect_patchable_attributes(), set(sys.modules), dict(vars(pkgutil))
    import cbn_mmdet  # noqa: F401

    replaced = [key for key, value in collect_patchable_attributes().items() if originals.get(key, value) is not value]
    observed = dict(
        modules=sorted(set(sys.modules) - modules),
        replaced=sorted({name for _, name in replaced}),
        pkgutil_patched_in=[module for module, name in replaced if name == 'pkgutil'],
        stdlib_pkgutil_unchanged=vars(pkgutil) == pkgutil_attributes,
        before=before,
        after=record_behavior(root / 'after'),
    )
    (root / 'observed.json').write_text(json.dumps(observed))
