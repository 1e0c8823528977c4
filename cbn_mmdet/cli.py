"""The ``cbn-mmdet`` command. The scripts in tools/ call it too."""

import signal
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import Any, NoReturn

from .commands.parser import build_parser
from .engine.gpu import check_gpu_usable
from .engine.installation import check_installation
from .errors import ERROR_PREFIX, SetupError
from .reporting.streams import ignore_output_errors


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. Expected errors exit with a message instead of a traceback.

    Args:
        argv: The arguments after the program name. Defaults to ``sys.argv[1:]``.
    """
    args = build_parser().parse_args(argv)
    # Raised in mmengine; we pin setuptools.
    warnings.filterwarnings('ignore', 'pkg_resources is deprecated')
    try:
        check_installation()
        if args.command not in ('inspect', 'export'):  # these need no GPU
            check_gpu_usable()
        _dispatch_command(args)
    except SetupError as error:
        _exit_with_error(error, error.exit_status)
    except OSError as error:
        if not error.strerror:  # only a system error, such as a full disk, has a complete message
            raise
        _exit_with_error(error, 1)
    except KeyboardInterrupt:
        print('\ncbn-mmdet: Interrupted.', file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def _exit_with_error(error: Exception, exit_status: int) -> NoReturn:
    message = f'{ERROR_PREFIX}{error}'
    print(message, file=sys.stderr)
    system_exit = SystemExit(message)  # in-process callers of main() can still read the message
    system_exit.code = exit_status
    raise system_exit


def _dispatch_command(args: Namespace) -> None:
    # Imported here, so that --help works without mmengine.
    from .openmmlab.checkpoints import enforce_weights_only

    if getattr(args, 'val_fraction', None) is not None and not args.data:
        raise SetupError('--val-fraction splits the dataset of --data. Pass --data DIR too.')
    if getattr(args, 'cfg_options', None):
        args.cfg_options = _parse_cfg_options(args.cfg_options)
    is_long_run = args.command in ('train', 'ablate', 'demo')
    with enforce_weights_only(), ignore_output_errors() if is_long_run else nullcontext():
        import_module(f'{__package__}.commands.{args.command}').run_command(args)


def _parse_cfg_options(pairs: list[str]) -> dict[str, Any]:
    from mmengine.config import DictAction

    if malformed := [pair for pair in pairs if '=' not in pair]:
        raise SetupError(f'--cfg-options got {malformed[0]!r}. Write KEY=VALUE, with no spaces around the equals sign.')
    return {key: DictAction._parse_iterable(value) for key, value in (pair.split('=', 1) for pair in pairs)}
