"""The recipe flags, which ``train``, ``ablate`` and ``inspect`` apply to a config in the same way."""

import math
import os
from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import Any

from mmengine.config import Config
from mmengine.registry import DATASETS, init_default_scope

from ..data.annotations import SplitAnnotations
from ..openmmlab.coco import bind_labels
from . import fitting, schedule
from .amp import enable_amp
from .config import check_annotation_files
from .dataset import apply_training_data
from .optimizer import apply_auto_scale_lr, enable_auto_scale_lr


def apply_data_flags(
    cfg: Config, args: Namespace, report: Callable[[str], None], resumed: Mapping[str, Any] | None = None
) -> dict[str, SplitAnnotations]:
    """Apply ``--data``, ``--val-fraction`` and ``--image-size``, and fit the anchors and limits to the data.

    Args:
        cfg: The config to modify.
        args: The parsed arguments.
        report: Called with the dataset summary, and with a note on each fitted setting.
        resumed: The checkpoint to resume, if any. Its run keeps the settings that it started with.

    Returns:
        The labels that ``--data`` parsed, by loop name.
    """
    init_default_scope(cfg.get('default_scope') or 'mmdet')
    option_keys = args.cfg_options or ()
    data = apply_training_data(cfg, args.data, args.val_fraction, resumed) if args.data else None
    if data:
        report(data.summary)
    check_annotation_files(cfg.train_dataloader)
    if resumed:
        fitting.restore_fitted_settings(cfg, option_keys, resumed)
    if args.image_size:
        fitting.fit_image_size(cfg, args.image_size)
    if data and data.labels and not resumed:
        notes = fitting.fit_anchors(cfg, option_keys, data.labels['train'])
        for note in notes + fitting.fit_limits(cfg, option_keys, data.max_object_count):
            report(note)
    return data.labels if data else {}


def apply_load_from_flag(cfg: Config, args: Namespace) -> None:
    """Apply ``--load-from``. A path becomes absolute, so that the saved config works in any directory."""
    if args.load_from:
        cfg.load_from = os.path.abspath(args.load_from) if os.path.exists(args.load_from) else args.load_from


def build_train_dataset(cfg: Config, labels: SplitAnnotations | None) -> Any:
    """Build the training dataset of ``cfg``, from ``labels`` if they are already parsed."""
    return DATASETS.build(bind_labels(cfg.train_dataloader.dataset, labels))


def needs_dataset_length(args: Namespace) -> bool:
    """Return True if :func:`apply_optimization_flags` requires ``image_count``."""
    return bool(args.data or args.epochs)


def apply_optimization_flags(
    cfg: Config, args: Namespace, batch_size: int | None, world_size: int, image_count: int
) -> None:
    """Apply ``--amp``, the batch size, ``--auto-scale-lr`` and ``--epochs``, and limit the warmup.

    Args:
        cfg: The config to modify.
        args: The parsed arguments.
        batch_size: Images per device, or None for the config's.
        world_size: The number of devices.
        image_count: The length of the training dataset.
    """
    if args.amp:
        enable_amp(cfg)
    if args.auto_scale_lr:
        enable_auto_scale_lr(cfg)
    if batch_size:
        schedule.set_batch_size(cfg, batch_size)
    apply_auto_scale_lr(cfg, world_size)
    if needs_dataset_length(args):
        epoch_length = math.ceil(image_count / (cfg.train_dataloader.get('batch_size', 1) * world_size))
        if args.epochs:
            schedule.set_epochs(cfg, args.epochs, epoch_length)
        if not any(key.startswith('param_scheduler') for key in args.cfg_options or ()):
            schedule.limit_warmup(cfg, epoch_length)
