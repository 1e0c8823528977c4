"""The ablate command's flags."""

import math
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from typing import Any, get_args

from ..ablation.grid import NORMS, POOLED_BN, POOLED_IMAGE_COUNT, PRESETS
from ..norm.options import DEFAULT_WINDOWS, Mode
from ..overrides.norm_names import MODEL_PARTS


def add_ablate_arguments(parser: ArgumentParser) -> None:
    """Add the flags of a study to ``parser``. The destination of each axis flag is its name in ``grid.AXES``."""
    positive_int = _create_number_parser(int, lambda value: value >= 1, 'a positive integer')
    parser.add_argument('--preset', choices=list(PRESETS), help='a predefined grid; axis flags override its axes')
    parser.add_argument('--jobs', type=positive_int, default=1, help='cells to run in parallel (default: 1)')
    parser.add_argument('--gpus', type=positive_int, default=1, help='GPUs for each cell (default: 1, or the CPU)')
    parser.add_argument('--dry-run', action='store_true', help='list the cells, estimate their total time and exit')

    grid = parser.add_argument_group(
        'axes', f'Each takes several values, of which the first is the baseline. Norms: {", ".join(NORMS)}.'
    )
    help_by_flag = {
        'norm': 'in all model parts',
        'head': 'in the neck and both heads',
        **{part: 'in that part' for part in MODEL_PARTS},
    }
    for flag, help_text in help_by_flag.items():
        grid.add_argument(f'--{flag.replace("_", "-")}', nargs='+', choices=NORMS, metavar='NORM', help=help_text)
    grid.add_argument('--batch-size', nargs='+', type=positive_int, help='images per device')
    grid.add_argument(
        '--window',
        nargs='+',
        type=positive_int,
        help=f'default: {DEFAULT_WINDOWS["differentiable"]}, but {POOLED_IMAGE_COUNT} / batch size '
        f'for paper, naive and {POOLED_BN}',
    )
    grid.add_argument('--mode', nargs='+', choices=get_args(Mode))
    grid.add_argument(
        '--burnin',
        nargs='+',
        type=_create_number_parser(float, lambda value: 0 <= value < 1, 'a fraction below 1'),
        help='as a fraction of training',
    )
    grid.add_argument(
        '--lr-factor',
        nargs='+',
        type=_create_number_parser(float, lambda value: 0 < value < math.inf, 'a positive finite number'),
        help='multiplies the learning rate',
    )
    grid.add_argument(
        '--seeds',
        dest='seed',
        nargs='+',
        help='default: 0',
        type=_create_number_parser(int, lambda value: 0 <= value < 2**31, 'a non-negative 32-bit integer'),
    )


def _create_number_parser(number_type: type, is_valid: Callable[[Any], bool], expected: str) -> Callable[[str], Any]:
    def parse_number(text: str) -> Any:
        if not is_valid(number_type(text)):
            raise ArgumentTypeError(f'{text} is not {expected}')
        return number_type(text)

    return parse_number
