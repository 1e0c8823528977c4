"""``--data DIR``: the datasets, evaluators and class count of a detector, or the ``data_root`` of another model."""

import inspect
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mmdet.datasets import BaseDetDataset, CocoDataset
from mmengine.config import Config
from mmengine.dataset import BaseDataset

from ..data import summary
from ..data.annotations import SplitAnnotations
from ..data.directory import DatasetDirectory, get_class_names
from ..data.faults import UnlabeledSplitError
from ..data.splits import DEFAULT_VAL_FRACTION
from ..errors import SetupError
from ..openmmlab.coco import DATASET_TYPE, METRIC_TYPE, count_max_objects
from ..openmmlab.config_text import parse_saved_config
from ..openmmlab.config_tree import walk_config
from .config import has_pipeline_flag, is_detector
from .evaluator import is_coco_metric

_HEADS_WITH_OWN_CLASSES = {'rpn_head', 'semantic_head', 'backbone'}
_DATASET_SPECIFIC_OPTIONS = ('split', 'with_masks', 'val_fraction')  # a saved config has those of another dataset
_COMMON_DATASET_OPTIONS = {*inspect.signature(BaseDataset).parameters, *inspect.signature(BaseDetDataset).parameters}
_UNSUPPORTED_DATA_BY_TRANSFORM = {
    'LoadPanopticAnnotations': 'panoptic segmentation maps',
    'LoadEmptyAnnotations': 'unlabeled images',
    'PackReIDInputs': 'identity labels',
    'PackTrackInputs': 'videos with object tracks',
}


class AppliedData(NamedTuple):
    """The result of applying ``--data``.

    Attributes:
        summary: A description of the dataset, for the console.
        labels: The parsed labels by loop name. Pass them to ``build_runner``, so that no file is parsed twice.
        max_object_count: The most objects in one image, of any split that was read.
    """

    summary: str
    labels: dict[str, SplitAnnotations]
    max_object_count: int = 0


def apply_training_data(
    cfg: Config, path: str, val_fraction: float | None = None, checkpoint: Mapping[str, Any] | None = None
) -> AppliedData:
    """Configure ``cfg`` in place to train on the dataset in ``path``.

    Args:
        cfg: The config to modify.
        path: The dataset directory.
        val_fraction: The value of ``--val-fraction``, if given.
        checkpoint: The checkpoint to resume, whose run keeps its split.

    Returns:
        The dataset summary, and the parsed labels of the train and val loops.
    """
    if not is_detector(cfg):
        return _set_data_root(cfg, path, val_fraction)
    directory = _open_directory(cfg, path, ['train', 'val'])
    run_fraction = _get_run_val_fraction(cfg, checkpoint, ['train_dataloader'], DEFAULT_VAL_FRACTION)
    splits = directory.read_training_splits(run_fraction if val_fraction is None else val_fraction)
    notes = summary.get_training_notes(directory, splits, _get_filter_cfg(cfg.train_dataloader))
    if val_fraction is not None and 'val' in splits and not splits['val'].val_fraction:
        notes.append('--val-fraction has no effect, as the dataset has its own val split')
    elif checkpoint and val_fraction not in (None, run_fraction or 0):
        raise SetupError(
            f'--val-fraction {val_fraction:g} would change the split of the resumed run, which used '
            f'{run_fraction or 0:g}. Remove the flag, or start a new run.'
        )
    classes = get_class_names(splits.values(), _get_configured_classes(cfg))
    set_class_count(cfg, len(classes))
    for split, labels in splits.items():
        _configure_loop(cfg, directory, split, split, labels, classes)
    if 'val' not in splits:
        cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    if 'test' not in splits:
        fallback_split = list(splits)[-1]
        _configure_loop(cfg, directory, 'test', fallback_split, splits[fallback_split], classes)
    _enable_bitmap_masks(cfg, splits['train'])
    used_labels = {split: labels for split, labels in splits.items() if split != 'test'}
    max_object_count = max(map(count_max_objects, splits.values()))
    return AppliedData(summary.format_summary(directory, splits, classes, notes), used_labels, max_object_count)


def apply_test_data(
    cfg: Config,
    path: str,
    classes: Sequence[str] | None,
    val_fraction: float | None = None,
    checkpoint: Mapping[str, Any] | None = None,
) -> AppliedData:
    """Configure ``cfg`` in place to test on the first labeled split of test, val and train.

    Args:
        cfg: The config to modify.
        path: The dataset directory.
        classes: The class names of the checkpoint, or None to take them from the dataset.
        val_fraction: The value of ``--val-fraction``, if given.
        checkpoint: The checkpoint to test. The images that its run held out are the val split.

    Returns:
        The dataset summary, and the parsed labels of the test loop.
    """
    if not is_detector(cfg):
        return _set_data_root(cfg, path, val_fraction)
    directory = _open_directory(cfg, path, ['test'])
    if val_fraction is None:
        val_fraction = _get_run_val_fraction(cfg, checkpoint, ['val_dataloader', 'test_dataloader'], None)
    split, labels = directory.read_test_split(val_fraction)
    if not classes:
        splits = [labels]
        for other in {'train', 'val'} & directory.sources.keys():
            with suppress(UnlabeledSplitError):
                splits.insert(0 if other == 'train' else -1, directory.read_split(other))
        classes = get_class_names(splits, _get_configured_classes(cfg))
    set_class_count(cfg, len(classes))
    _configure_loop(cfg, directory, 'test', split, labels, tuple(classes))
    return AppliedData(
        summary.format_summary(directory, {split: labels}, classes, []), {'test': labels}, count_max_objects(labels)
    )


def _get_run_val_fraction(
    cfg: Config, checkpoint: Mapping[str, Any] | None, loaders: list[str], default: float | None
) -> float | None:
    """Return the fraction in ``loaders`` of the checkpoint's config, or else of ``cfg``. None changes no split."""
    saved = parse_saved_config(checkpoint or {})
    has_saved_data = any(node.get('type') == DATASET_TYPE for _, node in walk_config(saved))
    nodes = walk_config([(saved if has_saved_data else cfg).get(loader) for loader in loaders])
    return next(
        (node['val_fraction'] for _, node in nodes if 'val_fraction' in node), None if has_saved_data else default
    )


def _enable_bitmap_masks(cfg: Config, labels: SplitAnnotations) -> None:
    """With ``poly2mask=False``, mmdet silently ignores every object whose mask is an RLE."""
    for _, node in walk_config(cfg.train_dataloader):
        if node.get('with_mask') and node.get('poly2mask') is False:
            objects = (annotation for annotation in labels.annotations if not annotation['iscrowd'])
            node['poly2mask'] = any(isinstance(annotation['segmentation'], dict) for annotation in objects)


def set_class_count(cfg: Config, count: int) -> None:
    """Set the class count in every head that predicts the dataset's classes.

    Args:
        cfg: The config to modify.
        count: The number of classes, without the background.
    """
    for path, node in walk_config(cfg.model):
        if node.get('type') == 'MultiInstanceBBoxHead' and count > 1:
            raise SetupError(
                f"CrowdDet's box head supports one class, but the dataset has {count}. Use another config."
            )
        if 'num_classes' in node and not _HEADS_WITH_OWN_CLASSES.intersection(path):
            node['num_classes'] = count
        if node.get('num_stuff_classes') == 0:  # MaskFormer's heads, for instance segmentation
            node['num_things_classes'] = count
            weights = (node.get('loss_cls') or {}).get('class_weight')
            if weights and len(weights) != count + 1:  # the last is for the background
                node['loss_cls']['class_weight'] = [1.0] * count + [weights[-1]]


def get_color_type(cfg: Config) -> str:
    """Return the ``color_type`` of ``LoadImageFromFile``. 'unchanged' keeps 16 bits and ignores EXIF orientation."""
    nodes = walk_config(cfg.get('test_dataloader') or cfg.get('train_dataloader'))
    return next((node['color_type'] for _, node in nodes if 'color_type' in node), 'color')


def _set_data_root(cfg: Config, path: str, val_fraction: float | None) -> AppliedData:
    if val_fraction is not None:
        raise SetupError('--val-fraction applies to detectors only. Remove it.')
    root = os.path.abspath(path)
    if not os.path.isdir(root):
        raise SetupError(f"{root} is not a directory. Pass the config's data_root directory to --data.")
    for split in ('train', 'val', 'test'):
        for _, node in walk_config(cfg.get(f'{split}_dataloader')):
            if 'data_root' in node:
                node['data_root'] = root
    return AppliedData(f'Data: {root}', {})


def _open_directory(cfg: Config, path: str, loops: Sequence[str]) -> DatasetDirectory:
    for _, node in walk_config([cfg.get(f'{loop}_dataloader') for loop in loops]):
        if required_data := _UNSUPPORTED_DATA_BY_TRANSFORM.get(str(node.get('type'))):
            raise SetupError(
                f'This config needs {required_data}, which --data does not supply. Use a config for object '
                'detection or instance segmentation, or set the paths in the config.'
            )
    if has_pipeline_flag(cfg, 'with_seg'):
        raise SetupError(
            'This config trains on semantic segmentation maps, which --data does not supply. Use a '
            'config without them, such as htc-without-semantic, or set the paths in the config.'
        )
    return DatasetDirectory(Path(path), get_color_type(cfg), has_pipeline_flag(cfg, 'with_mask'))


def _configure_loop(
    cfg: Config, directory: DatasetDirectory, loop: str, split: str, labels: SplitAnnotations, classes: Sequence[str]
) -> None:
    """Configure the dataloader and the evaluator of ``loop`` ('train', 'val' or 'test') to read ``split``."""
    if not cfg.get(f'{loop}_dataloader'):
        return
    root, read_options = str(directory.root), directory.get_reader_options(split, labels)
    image_directory = root if 'split' in read_options else labels.image_directory or root
    for dataset in _collect_dataset_cfgs(cfg[f'{loop}_dataloader']):
        for key in dataset.keys() - _COMMON_DATASET_OPTIONS:  # such as the label_file of Open Images
            del dataset[key]
        dataset.update(type=DATASET_TYPE, data_root=root, ann_file=os.path.relpath(labels.path, root), **read_options)
        dataset['data_prefix'] = dict(img=os.path.relpath(image_directory, root))
        dataset['metainfo'] = dict(classes=classes, palette=None)
    if loop != 'train':
        evaluator = cfg.get(f'{loop}_evaluator')
        inherited = evaluator if is_coco_metric(evaluator) else {}
        if inherited.get('metric') == 'proposal_fast':  # fails on numpy 1.24 or later if the object counts differ
            inherited['metric'] = 'proposal'
        cfg[f'{loop}_evaluator'] = {
            'metric': ['bbox', 'segm'] if has_pipeline_flag(cfg, 'with_mask') else 'bbox',
            **{key: value for key, value in inherited.items() if key not in _DATASET_SPECIFIC_OPTIONS},
            **dict(type=METRIC_TYPE, ann_file=str(labels.path), image_folder=image_directory, **read_options),
        }


def _get_filter_cfg(loader: dict[str, Any]) -> dict[str, Any]:
    return next((dataset.get('filter_cfg') or {} for dataset in _collect_dataset_cfgs(loader)), {})


def _collect_dataset_cfgs(loader: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the dataset configs inside any wrappers. A concatenation is cut to its first, as all would be equal."""
    for _, node in walk_config(loader):
        if 'datasets' in node:
            node['datasets'] = node['datasets'][:1]
    return [node for _, node in walk_config(loader) if 'ann_file' in node]


def _get_configured_classes(cfg: Config) -> Sequence[str]:
    class_lists = (node['classes'] for _, node in walk_config(cfg.get('train_dataloader')) if 'classes' in node)
    return next(class_lists, CocoDataset.METAINFO['classes'])
