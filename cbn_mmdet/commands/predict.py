"""The predict command."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmengine.device import get_device

from ..data.images import load_image
from ..data.predictions import convert_to_annotations, write_predictions
from ..data.summary import format_count
from ..errors import SetupError
from ..inference.image_paths import find_images, get_visualization_path, is_video
from ..inference.onnx_predictor import OnnxPredictor
from ..inference.output_files import check_overwritable, stage_outputs
from ..inference.predictor import Predictor
from ..inference.visualization import draw_predictions
from ..reporting.console import Console

_PREDICTIONS_FILENAME = 'predictions.json'
_INCOMPLETE_DIRECTORY = 'incomplete'
_Predictions = list[tuple[dict[str, Any], list[dict[str, Any]]]]


def run_command(args: Namespace) -> None:
    output_directory, console = Path(args.out), Console()
    root, image_paths = find_images(_get_input_paths(args))
    names = {path: os.path.relpath(path, root) for path in image_paths}
    output_names = [Path(_PREDICTIONS_FILENAME), *(get_visualization_path(Path(name)) for name in names.values())]
    check_overwritable(output_directory / name for name in output_names)
    with console.suppress_library_output():
        detector = _load_detector(args)
        with stage_outputs(output_directory) as staging_directory:
            predictions = _predict_images(detector, names, args.min_score, staging_directory, console)
            skipped_count = len(names) - len(predictions)
            failure = SetupError(f'{skipped_count:,} of {len(names):,} files were skipped. See the messages above.')
            if not predictions:
                raise failure
            write_predictions(
                staging_directory / _PREDICTIONS_FILENAME, predictions, dict(enumerate(detector.classes, 1))
            )
            if skipped_count and (output_directory / _PREDICTIONS_FILENAME).exists():
                console.print_lines(f'The earlier results in {output_directory} are kept, as files were skipped.')
                _move_into_subdirectory(staging_directory, _INCOMPLETE_DIRECTORY)
                output_directory /= _INCOMPLETE_DIRECTORY
    objects = format_count(sum(len(annotations) for _, annotations in predictions), 'object')
    console.print_lines(
        f'Found {objects} with a score of {args.min_score:g} or more in {format_count(len(predictions), "image")}.',
        f'Visualizations and {_PREDICTIONS_FILENAME}: {output_directory}',
    )
    if skipped_count:
        raise failure


def _is_onnx_model(args: Namespace) -> bool:
    return args.config.lower().endswith('.onnx')


def _get_input_paths(args: Namespace) -> list[str]:
    if _is_onnx_model(args):
        return [args.checkpoint, *args.images]
    if not args.images or args.checkpoint.lower().endswith('.onnx'):
        raise SetupError('predict takes either CONFIG CHECKPOINT IMAGES or MODEL.onnx IMAGES.')
    return args.images


def _load_detector(args: Namespace) -> Predictor | OnnxPredictor:
    if _is_onnx_model(args):
        if args.cfg_options:
            raise SetupError('--cfg-options cannot change an ONNX file. Pass them to export instead.')
        return OnnxPredictor(Path(args.config), args.min_score)
    detector = Predictor.from_arguments(args)
    detector.model.to(get_device())
    return detector


def _predict_images(
    detector: Predictor | OnnxPredictor, names: dict[str, str], min_score: float, directory: Path, console: Console
) -> _Predictions:
    """Draw each image into ``directory``, and return the COCO entries. ``names`` maps paths to output names."""
    predictions: _Predictions = []
    for index, (path, name) in enumerate(names.items()):
        console.update_progress(index, len(names), 'images')
        try:
            pixels, instances = _predict_file(detector, path)
        except SetupError as error:
            console.print_lines(f'Skipped: {error}')
            continue
        annotations = convert_to_annotations(instances[instances.scores >= min_score])
        height, width = pixels.shape[:2]
        predictions.append((dict(id=len(predictions) + 1, file_name=name, width=width, height=height), annotations))
        visualization_path = directory / get_visualization_path(Path(name))
        visualization_path.parent.mkdir(parents=True, exist_ok=True)
        draw_predictions(pixels, annotations, detector.classes).save(visualization_path, quality=90, compress_level=1)
    return predictions


def _predict_file(detector: Predictor | OnnxPredictor, path: str) -> tuple[np.ndarray, Any]:
    """Return the loaded image and its ``pred_instances``, or raise SetupError if it cannot be read or resized."""
    if is_video(path):
        raise SetupError(f'{path!r} is a video, and videos are not read. Extract its frames as images, as with ffmpeg.')
    pixels = load_image(path, detector.color_type)
    try:
        return pixels, detector(pixels)
    except cv2.error:  # for example, resizing gives a side of 0 pixels
        raise SetupError(
            f"{path!r} has {pixels.shape[1]}x{pixels.shape[0]} pixels, which the config's test pipeline cannot "
            'resize. Pad it, or cut it into tiles.'
        ) from None


def _move_into_subdirectory(directory: Path, name: str) -> None:
    moved_directory = directory.rename(f'{directory}.moved')  # first, because it can contain an entry called `name`
    directory.mkdir()
    moved_directory.rename(directory / name)
