"""The digests that decide whether a stored result is still valid for a cell."""

import hashlib
import io
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.registry import DATASETS
from mmengine.utils import import_modules_from_strings

from ..openmmlab.config_tree import walk_config

_CHUNK_BYTES = 2**20
_LIBRARIES = ('torch', 'torchvision', 'mmengine', 'mmcv')


def compute_inputs_digest(cfg: Config) -> str:
    """Return the SHA-256 hex digest of the code that a run of ``cfg`` executes and the files that it reads."""
    digest = hashlib.sha256()
    for source in (
        _iter_code_bytes(cfg),
        _iter_file_bytes(cfg),
        _iter_sample_bytes(cfg.train_dataloader),
        _iter_sample_bytes(cfg.val_dataloader),
    ):
        for chunk in source:
            digest.update(chunk)
    return digest.hexdigest()


def compute_fingerprint(config_text: str, input_digest: str, world_size: int) -> str:
    """Compute the suffix of a cell's directory name.

    Args:
        config_text: The config of the cell.
        input_digest: The result of :func:`compute_inputs_digest`.
        world_size: The number of processes per cell.

    Returns:
        12 hex digits.
    """
    return hashlib.sha256(f'{config_text}{input_digest}{world_size}'.encode()).hexdigest()[:12]


def _iter_code_bytes(cfg: Config) -> Iterator[bytes]:
    """Yield the source of this package and of ``custom_imports``, and the versions of the frameworks."""
    custom_modules = import_modules_from_strings(**cfg.get('custom_imports') or dict(imports=None))
    for module in dict.fromkeys(
        filter(
            None,
            [sys.modules['cbn_mmdet'], *(custom_modules if isinstance(custom_modules, list) else [custom_modules])],
        )
    ):
        files = [
            file for directory in getattr(module, '__path__', []) for file in sorted(Path(directory).rglob('*.py'))
        ]
        for file in files or [Path(str(module.__file__))]:
            yield file.read_bytes()
    for name in (*_LIBRARIES, cfg.get('default_scope') or 'mmdet'):
        yield getattr(sys.modules.get(name), '__version__', '').encode()


def _iter_file_bytes(cfg: Config) -> Iterator[bytes]:
    """Yield the content of the annotation and weight files."""
    files = {
        os.path.join(node.get('data_root') or '', node[key])
        for path, node in walk_config(cfg.to_dict())
        if path[:1] not in (('test_dataloader',), ('test_evaluator',))
        for key in ('ann_file', 'checkpoint', 'load_from')
        if isinstance(node.get(key), str)
    }
    for name in sorted(filter(os.path.isfile, files)):
        with open(name, 'rb') as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk


def _iter_sample_bytes(loader: dict[str, Any]) -> Iterator[bytes]:
    """Yield the path, size and mtime of each listed image. Its directory can contain other files, even this study."""
    for sample in _list_samples(loader['dataset']):
        for key, value in sample.items():
            if key.endswith('_path') and isinstance(value, str) and os.path.isfile(value):
                stat = os.stat(value)
                yield os.fsencode(f'{value} {stat.st_size} {stat.st_mtime_ns}\n')
            elif key in ('img', 'gt_label'):  # a classification dataset can be a single archive
                yield np.asarray(value).tobytes()
            elif key == 'instances':  # the config does not name VOC and YOLO label files
                yield repr(value).encode()


def _list_samples(dataset: dict[str, Any]) -> list[dict[str, Any]]:
    if wrapped := dataset.get('datasets') or ('dataset' in dataset and [dataset['dataset']]):
        return [sample for inner_dataset in wrapped for sample in _list_samples(inner_dataset)]
    with redirect_stdout(io.StringIO()):  # pycocotools prints progress
        return DATASETS.build({**dataset, 'pipeline': [], 'lazy_init': True}).load_data_list()
