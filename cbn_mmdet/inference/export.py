"""Exporting a config and weights that need only mmdet."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config

from ..errors import SetupError
from ..openmmlab.config_text import EscapedConfig
from ..openmmlab.config_tree import walk_config
from ..overrides.config import get_custom_imports
from .output_files import stage_outputs
from .predictor import Predictor
from .visualization import get_class_color

MMDET_FILENAMES = 'config.py', 'model.pth'
_HEADER = '# A detector for inference and testing with MMDetection. Its weights are in model.pth.\n'
_EXPORTED_KEYS = (
    *('default_scope', 'env_cfg', 'model', 'visualizer'),
    *('test_cfg', 'test_dataloader', 'test_evaluator', 'tta_model', 'tta_pipeline'),
)
_CUSTOM_NORMS = ('CBN', 'BRN', 'BatchRenorm2d')
_BN_OPTIONS = ('eps', 'momentum', 'affine', 'track_running_stats', 'requires_grad')
_PACKAGE_NAME = 'cbn_mmdet'


def export_detector(detector: Predictor, output_directory: Path) -> int:
    """Write ``config.py`` and ``model.pth``, after verifying that they give the same outputs as ``detector``.

    Args:
        detector: The model to export.
        output_directory: The destination, which is created if necessary.

    Returns:
        The number of predictions that were compared.
    """
    meta = dict(classes=detector.classes, palette=[get_class_color(label) for label in range(len(detector.classes))])
    text = _HEADER + EscapedConfig(_build_export_config(detector.cfg, meta)).pretty_text
    if package_references := [line.strip() for line in text.splitlines() if _PACKAGE_NAME in line]:
        raise SetupError(
            f'The config has {package_references[0]} which has no equivalent in mmdet. '
            'Remove that entry to export the model.'
        )
    buffer = io.BytesIO()  # torch.save does not report the cause of a failed write to a file
    torch.save(dict(meta=dict(dataset_meta=meta), state_dict=dict(detector.model.state_dict())), buffer)
    with stage_outputs(output_directory) as staging_directory:
        config, checkpoint = (staging_directory / name for name in MMDET_FILENAMES)
        config.write_text(text, encoding='utf-8')
        checkpoint.write_bytes(buffer.getvalue())
        return _compare_outputs(detector, Predictor(Config.fromfile(config), str(checkpoint)))


def _build_export_config(cfg: Config, meta: dict[str, Any]) -> dict[str, Any]:
    entries = cfg.to_dict()
    exported = {key: entries[key] for key in _EXPORTED_KEYS if key in entries}
    if visualization := entries.get('default_hooks', {}).get('visualization'):
        exported['default_hooks'] = dict(visualization=visualization)  # for --show-dir
    if other_imports := [name for name in get_custom_imports(cfg) if _PACKAGE_NAME not in name]:
        exported['custom_imports'] = dict(entries['custom_imports'], imports=other_imports)
    for _, node in walk_config(exported):
        type_name = str(node.get('type')).rpartition('.')[2]
        if type_name in _CUSTOM_NORMS:
            _reset_node(node, _BN_OPTIONS, type='BN')
        # The labels can be in a format that mmdet cannot read, and their path is specific to this machine.
        elif type_name == 'CheckedCocoDataset':
            _reset_node(
                node, ('pipeline', 'test_mode'), type='CocoDataset', ann_file='test.json', data_prefix=dict(img='')
            )
        elif type_name == 'CheckedCocoMetric':
            _reset_node(node, ('metric', 'classwise'), type='CocoMetric', ann_file='test.json')
        if 'pipeline' in node and 'ann_file' in node:
            node['metainfo'] = {**(node.get('metainfo') or {}), **meta}
        if isinstance(node.get('init_cfg'), dict) and 'checkpoint' in node['init_cfg']:
            node['init_cfg'] = None
    return exported


def _reset_node(node: dict[str, Any], kept_keys: tuple[str, ...], **entries: Any) -> None:
    for key in node.keys() - set(kept_keys):
        del node[key]
    node.update(entries)


def _compare_outputs(original: Predictor, exported: Predictor) -> int:
    """Return the number of predictions on a random image, or raise SetupError if the outputs differ."""
    pixels = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8).repeat(20, 0).repeat(20, 1)
    expected, actual = _compute_outputs(original, pixels), _compute_outputs(exported, pixels)
    try:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    except AssertionError as error:
        raise SetupError(
            f'The exported model predicts differently ({str(error).splitlines()[0]}), so nothing was written. '
            'Check that the model has no layer that is random in evaluation.'
        ) from None
    return len(expected['scores'])


def _compute_outputs(detector: Predictor, pixels: np.ndarray) -> dict[str, Any]:
    detector.disable_score_thresholds()  # otherwise both models would return no predictions
    features: list[Any] = []
    detector.model.backbone.register_forward_hook(lambda _module, _inputs, output: features.append(output))
    return dict(detector(pixels).items(), features=features)
