"""Running an exported ONNX file in onnxruntime."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import mmcv
import numpy as np
import torch
from mmengine.structures import InstanceData

from ..errors import SetupError

INPUT_NAMES = 'image', 'original_size', 'score_threshold'
OUTPUT_NAMES = 'boxes', 'scores', 'labels', 'masks'
METADATA_KEYS = 'classes', 'long_side', 'short_side', 'score_threshold'


def import_onnx_package(name: str) -> Any:
    """Return the module ``name`` of the extra 'onnx', or raise SetupError."""
    try:
        return import_module(name)
    except ImportError as error:
        raise SetupError(
            f'ONNX models need {name}, which cannot be imported ({error}). Run: pip install onnxruntime onnxscript '
            '(onnxruntime 1.32 needs Python 3.14 or earlier)'
        ) from None


class OnnxPredictor:
    """A detector that ``export --format onnx`` wrote, on the CPU.

    Args:
        model: The file, or its content.
        min_score: Detections below this score may be omitted, which saves computing their masks.
    """

    color_type = 'color'

    def __init__(self, model: Path | bytes, min_score: float = 0.0) -> None:
        onnxruntime = import_onnx_package('onnxruntime')
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()  # onnxruntime ignores OMP_NUM_THREADS
        name = model if isinstance(model, Path) else 'The exported model'
        try:
            self._session = onnxruntime.InferenceSession(model, options, providers=['CPUExecutionProvider'])
        except Exception as error:  # onnxruntime's errors have no common base class
            raise SetupError(
                f'{name} cannot be loaded ({" ".join(str(error).split())}). Pass a file from export --format onnx.'
            ) from None
        metadata = self._session.get_modelmeta().custom_metadata_map
        input_names = tuple(node.name for node in self._session.get_inputs())
        if input_names != INPUT_NAMES or not metadata.keys() >= set(METADATA_KEYS):
            raise SetupError(
                f'{name} lacks the inputs or metadata of cbn-mmdet. Pass a file from export --format onnx.'
            )
        self.classes, long_side, short_side, score_threshold = (json.loads(metadata[key]) for key in METADATA_KEYS)
        self.scale = long_side, short_side
        self.score_threshold = max(score_threshold, min_score)

    def __call__(self, pixels: np.ndarray) -> InstanceData:
        """Return the equivalent of mmdet's ``pred_instances`` for a BGR image of shape (H, W, 3)."""
        image = mmcv.bgr2rgb(mmcv.imrescale(pixels, self.scale))
        inputs = image, np.array(pixels.shape[1::-1], np.int64), np.array(self.score_threshold, np.float32)
        outputs = self._session.run(None, dict(zip(INPUT_NAMES, inputs, strict=True)))
        fields = zip(('bboxes', *OUTPUT_NAMES[1:]), map(torch.from_numpy, outputs), strict=False)  # masks are optional
        return InstanceData(**dict(fields))
