"""The commands and their flags. Nothing here imports mmengine, so that ``--help`` always works."""

from argparse import ArgumentParser, ArgumentTypeError

from ..overrides.norm_names import NORMS
from .ablate_arguments import add_ablate_arguments
from .inference_arguments import add_inference_commands

_MIN_IMAGE_SIZE, _MAX_IMAGE_SIZE = 32, 16384


def build_parser() -> ArgumentParser:
    """Return the parser. ``args.command`` is the name of the module in this package that runs the command."""
    parser = ArgumentParser('cbn-mmdet', description='Cross-Iteration Batch Normalization for MMDetection.')
    commands = parser.add_subparsers(dest='command', required=True)

    def add_command(name: str, summary: str, *parents: ArgumentParser) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, parents=parents)

    config_flags = ArgumentParser(add_help=False)
    config_flags.add_argument('config', help='a config file, the name of a bundled config, or mmdet::DIRECTORY/FILE.py')
    config_flags.add_argument(
        '--cfg-options',
        nargs='+',
        action='extend',
        metavar='KEY=VALUE',
        help='override config entries, such as randomness.seed=0 or optim_wrapper.optimizer.lr=0.005',
    )
    data_flags = ArgumentParser(add_help=False, parents=[config_flags])
    data_flags.add_argument(
        '--data', metavar='DIR', help='a dataset directory with COCO, Pascal VOC, YOLO or LabelMe labels'
    )
    data_flags.add_argument(
        '--val-fraction',
        type=_parse_fraction,
        metavar='FRACTION',
        help="images to hold out if --data has no val split; 0 trains on all (default: 0.2, or the saved run's)",
    )
    data_flags.add_argument('--work-dir', help='output directory for logs and checkpoints (default: under work_dirs/)')
    input_flags = ArgumentParser(add_help=False)
    input_flags.add_argument(
        '--image-size',
        type=_parse_image_size,
        metavar='PIXELS',
        help="an image's longer side in validation and testing; the training sizes scale in proportion",
    )
    input_flags.add_argument(
        '--load-from', metavar='CHECKPOINT', help='start from this detector, whose classes may differ'
    )
    recipe_flags = ArgumentParser(add_help=False, parents=[input_flags])
    recipe_flags.add_argument(
        '--epochs', type=_parse_positive_int, help='passes over the training set; scales the schedule'
    )
    recipe_flags.add_argument('--amp', action='store_true', help='mixed precision: float16 on a GPU, bfloat16 on a CPU')
    recipe_flags.add_argument(
        '--auto-scale-lr', action='store_true', help='scale the learning rate to the total batch size'
    )
    runner_flags = ArgumentParser(add_help=False, parents=[data_flags])
    runner_flags.add_argument('--launcher', choices=['none', 'pytorch', 'slurm', 'mpi'], default='none')
    runner_flags.add_argument('--local-rank', '--local_rank', type=int, default=0, help='set by the launcher')
    runner_flags.add_argument('--verbose', action='store_true', help="print mmengine's full log")
    norm_flags = ArgumentParser(add_help=False)
    norms = norm_flags.add_argument_group('norms', f'One of {", ".join(NORMS)}.')
    help_by_flag = dict(norm='in all model parts', backbone='in the backbone', head='in the neck and the heads')
    for flag, help_text in help_by_flag.items():
        norms.add_argument(f'--{flag}', choices=NORMS, metavar='NORM', help=help_text)

    demo = add_command('demo', 'Train a tiny Mask R-CNN with CBN on synthetic images.')
    demo.add_argument('--work-dir', help='output directory (default: work_dirs/demo, then demo-2 and so on)')

    train = add_command('train', 'Train a detector.', runner_flags, recipe_flags, norm_flags)
    train.add_argument(
        '--batch-size', type=_parse_positive_int, help='images per device; scales the learning rate and the schedule'
    )
    train.add_argument(
        '--resume',
        nargs='?',
        const='auto',
        metavar='CHECKPOINT',
        help='resume from this checkpoint, or from the latest in the work directory',
    )

    test = add_command('test', 'Evaluate a checkpoint.', runner_flags)
    test.add_argument('checkpoint')
    test.add_argument('--out', metavar='FILE', help="save the predictions, as COCO (.json) or as mmdet's pickle (.pkl)")
    test.add_argument('--show-dir', help='save visualizations of the predictions, under WORK_DIR/TIMESTAMP if relative')
    test.add_argument('--show', action='store_true', help='show the predictions in a window')
    test.add_argument('--wait-time', type=float, default=2, help='seconds per image with --show')
    test.add_argument('--tta', action='store_true', help='test-time augmentation')

    add_inference_commands(add_command, config_flags)
    inspect = add_command(
        'inspect',
        "With --data or --batch-size, measure whether CBN would help. Otherwise, list a config's CBN layers.",
        data_flags,
        input_flags,
        norm_flags,
    )
    inspect.add_argument('--batch-size', type=_parse_positive_int, help="images per device (default: the config's)")
    add_ablate_arguments(add_command('ablate', 'Train a grid of norms and compare them.', data_flags, recipe_flags))
    return parser


def _parse_fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise ArgumentTypeError(f'{text} is not a fraction from 0 to below 1, such as 0.2')
    return float(text)


def _parse_image_size(text: str) -> int:
    if not text.isdecimal() or not _MIN_IMAGE_SIZE <= int(text) <= _MAX_IMAGE_SIZE:
        raise ArgumentTypeError(f'{text} is not one integer from {_MIN_IMAGE_SIZE} to {_MAX_IMAGE_SIZE}, such as 640')
    return int(text)


def _parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError(f'{text} is not a positive integer')
    return int(text)
