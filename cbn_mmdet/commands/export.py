"""The export command."""

from argparse import Namespace
from pathlib import Path

from ..data.summary import format_count
from ..errors import SetupError
from ..inference.export import MMDET_FILENAMES, export_detector
from ..inference.onnx_export import ONNX_FILENAME, export_onnx
from ..inference.output_files import check_overwritable
from ..inference.predictor import Predictor
from ..reporting.console import Console, format_command


def run_command(args: Namespace) -> None:
    output_directory, console = Path(args.out), Console()
    paths = [output_directory / name for name in ([ONNX_FILENAME] if args.format == 'onnx' else MMDET_FILENAMES)]
    check_overwritable(paths)
    with console.suppress_library_output():
        detector = Predictor.from_arguments(args)
        if nan_keys := [key for key, value in detector.model.state_dict().items() if value.isnan().any()]:
            raise SetupError(f'The checkpoint {args.checkpoint} has NaN in {nan_keys[0]}. Export an earlier one.')
        summary = f'Exported {" and ".join(map(str, paths))}, with {format_count(len(detector.classes), "class")}.'
        if args.format == 'onnx':
            matched_count, prediction_count = export_onnx(detector, output_directory)
            console.print_lines(
                summary,
                f'On random images, {matched_count} of {prediction_count} predictions in onnxruntime match the '
                "checkpoint's.",
                'Next:',
                format_command('predict', str(paths[0]), 'IMAGES'),
            )
        else:
            prediction_count = export_detector(detector, output_directory)
            console.print_lines(
                f'{summary} They need only mmdet with a compiled mmcv.',
                f"On a random image, the features and all {prediction_count} predictions equal the original's.",
            )
