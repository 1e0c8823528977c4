"""The outputs of the test command: ``--out`` and ``--show-dir``."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mmdet.evaluation import DumpDetResults
from mmengine import dump
from mmengine.evaluator import BaseMetric
from mmengine.runner import Runner

from ..data.file_index import OUTPUT_MARKER
from ..data.predictions import convert_to_annotations, write_predictions
from ..errors import SetupError
from .output_files import check_overwritable, create_directory, stage_outputs


def create_writer_factory(name: str) -> Callable[[Runner], BaseMetric]:
    """Validate ``test --out`` before the test runs.

    Args:
        name: The output file, ending in .json, .pkl or .pickle.

    Returns:
        A function that takes the Runner, and returns the mmengine metric that writes the predictions.
    """
    if not name.endswith(('.json', '.pkl', '.pickle')):
        raise SetupError(f'--out {name} has an unsupported extension. Use .json or .pkl.')
    path = Path(name)
    check_overwritable([path])
    create_directory(path.parent)
    if name.endswith('.json'):
        return lambda runner: _CocoPredictionWriter(path, runner.test_dataloader.dataset)
    return lambda _: _PicklePredictionWriter(name)


def create_drawing_directory(path: Path) -> None:
    """Create ``path`` for drawings that have their images' names, and mark it so that ``--data`` never reads them."""
    create_directory(path)
    if not any(path.iterdir()):  # otherwise it may hold the user's own images
        (path / OUTPUT_MARKER).touch()


def check_images_not_overwritten(drawing_directory: Path, dataset: Any) -> None:
    """Raise SetupError if a drawing, which mmdet names like its image, would replace an image of ``dataset``."""
    for index in range(len(dataset)):
        image_path = Path(dataset.get_data_info(index).get('img_path') or '')
        if (drawing_path := drawing_directory / image_path.name).is_file() and drawing_path.samefile(image_path):
            raise SetupError(f'--show-dir would overwrite the image {image_path}. Choose another directory.')


class _PicklePredictionWriter(DumpDetResults):
    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        path = Path(self.out_file_path)
        with stage_outputs(path.parent) as staging_directory:
            dump(results, staging_directory / path.name)
        return {}


class _CocoPredictionWriter(BaseMetric):
    """Writes COCO JSON with the dataset's image and category ids, so that pycocotools can evaluate it."""

    default_prefix = 'out'

    def __init__(self, path: Path, dataset: Any) -> None:
        super().__init__()
        classes = dataset.metainfo['classes']
        self._path, self._image_directory = path, getattr(dataset, 'data_prefix', {}).get('img') or '.'
        self._categories = dict(zip(getattr(dataset, 'cat_ids', range(1, len(classes) + 1)), classes, strict=False))

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        for sample in data_samples:
            height, width = sample['ori_shape']
            name = os.path.relpath(sample['img_path'], self._image_directory)
            image = dict(id=sample['img_id'], file_name=name, width=width, height=height)
            self.results.append((image, convert_to_annotations(sample['pred_instances'])))

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        with stage_outputs(self._path.parent) as staging_directory:
            write_predictions(staging_directory / self._path.name, results, self._categories)
        return {}
