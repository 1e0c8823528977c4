"""The demo command: train, predict and export, with a tiny CBN Mask R-CNN on synthetic scenes."""

import itertools
from argparse import Namespace
from pathlib import Path

from ..data import synthetic
from ..engine.distributed import DistributedContext
from ..engine.runner import load_run_config
from ..engine.training import run_training
from ..engine.work_dir import has_checkpoints
from ..reporting.console import Console, format_relative_path
from ..reporting.hooks import CURVES_FILENAME
from . import export, predict
from .parser import build_parser

ITERATIONS = 1500
_TRAIN_IMAGE_COUNT, _VAL_IMAGE_COUNT = 300, 24


def run_command(args: Namespace) -> None:
    work_dir = Path(args.work_dir or _find_unused_directory())
    data_directory, prediction_directory, export_directory = (
        str(work_dir / name) for name in ('synthetic-data', 'predictions', 'plain')
    )
    console, parse_args = Console(), build_parser().parse_args
    # The images are large enough to draw captions on.
    synthetic.write_synthetic_dataset(Path(data_directory), _TRAIN_IMAGE_COUNT, _VAL_IMAGE_COUNT, size=320)
    console.print_lines(
        'Training a tiny Mask R-CNN with CBN on synthetic images of shapes, at one image per iteration.'
    )
    train_args = parse_args(['train', 'mask-rcnn_tiny_cbn', '--data', data_directory, '--work-dir', str(work_dir)])
    train_args.image_size = 160
    train_args.cfg_options = {
        'randomness.seed': 0,
        'train_cfg.max_iters': ITERATIONS,
        'train_cfg.val_interval': ITERATIONS // 5,
        'default_hooks.checkpoint': dict(interval=ITERATIONS // 5, max_keep_ckpts=1),
        'model.rpn_head.anchor_generator.scales': [4],
    }
    config, checkpoint = run_training(load_run_config(train_args), train_args, DistributedContext('none'), console)
    val_images = map(str, sorted(Path(data_directory, 'images').glob('val_*')))
    predict_flags = ['--out', prediction_directory, '--min-score', '0.7']
    with console.suppress_library_output():
        predict.run_command(parse_args(['predict', config, str(checkpoint), *val_images, *predict_flags]))
        export.run_command(parse_args(['export', config, str(checkpoint), '--out', export_directory]))
    console.print_lines(
        'Results:',
        f'  {format_relative_path(work_dir / CURVES_FILENAME)}: the curves of loss and AP',
        f'  {format_relative_path(prediction_directory)}: the predictions on {_VAL_IMAGE_COUNT} held-out images',
        f'  {format_relative_path(export_directory)}: the exported model, with plain BN and the same predictions',
    )


def _find_unused_directory() -> str:
    names = itertools.chain(['work_dirs/demo'], (f'work_dirs/demo-{number}' for number in itertools.count(2)))
    return next(name for name in names if not has_checkpoints(name))
