"""The flags of the predict and export commands."""

from argparse import ArgumentParser
from collections.abc import Callable


def add_inference_commands(add_command: Callable[..., ArgumentParser], config_flags: ArgumentParser) -> None:
    """Add both commands through ``add_command(name, summary, *parents)``."""
    predict = add_command('predict', 'Detect objects in images, and draw them.', config_flags)
    predict.usage = '%(prog)s (config checkpoint | MODEL.onnx) images [images ...] [options]'
    predict.add_argument('checkpoint', help='omitted after an ONNX file, which replaces the config too')
    # After MODEL.onnx the first image is parsed as the checkpoint. nargs='*' would reject images that follow a flag.
    predict.add_argument('images', nargs='+', default=[], help='image files or directories').required = False
    predict.add_argument('--out', metavar='DIR', default='found', help='output directory (default: %(default)s)')
    predict.add_argument('--min-score', type=float, default=0.3, help='score threshold (default: %(default)s)')

    export = add_command('export', 'Write a model that runs without this package.', config_flags)
    export.add_argument('checkpoint')
    export.add_argument(
        '--format',
        choices=['mmdet', 'onnx'],
        default='mmdet',
        help='a config and weights for mmdet, or one ONNX file with box decoding and NMS (default: %(default)s)',
    )
    export.add_argument('--out', metavar='DIR', default='plain', help='output directory (default: %(default)s)')
