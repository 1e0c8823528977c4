"""Exporting a whole detector to one ONNX file, and verifying that file in onnxruntime."""

import copy
import io
import json
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmcv.cnn import fuse_conv_bn
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..errors import SetupError
from .onnx_graph import DetectorGraph
from .onnx_predictor import INPUT_NAMES, METADATA_KEYS, OUTPUT_NAMES, OnnxPredictor, import_onnx_package
from .onnx_support import check_onnx_support
from .output_files import stage_outputs
from .predictor import Predictor

ONNX_FILENAME = 'model.onnx'
_OPSET_VERSION = 18
_EXAMPLE_SHAPE = 601, 811, 3  # torch.export specializes on sizes of 1, so every pyramid level must be larger
_CHECK_SHAPES = (301, 457, 3), (389, 211, 3)
_MIN_MATCHED_FRACTION = 0.95  # rounding can reorder nearly equal scores, and so change which boxes NMS keeps


def export_onnx(detector: Predictor, output_directory: Path) -> tuple[int, int]:
    """Write ``model.onnx``, after verifying that it predicts what ``detector`` does.

    Args:
        detector: The model to export. Its score thresholds are set to 0.
        output_directory: The destination, which is created if necessary.

    Returns:
        The number of matching predictions, and the number that were compared.
    """
    check_onnx_support(detector)
    import_onnx_package('onnxruntime')  # fail before the slow conversion
    content = convert_to_onnx(detector)
    counts = compare_predictions(detector, OnnxPredictor(content))
    with stage_outputs(output_directory) as staging_directory:
        (staging_directory / ONNX_FILENAME).write_bytes(content)
    return counts


def convert_to_onnx(detector: Predictor) -> bytes:
    """Return the serialized ONNX model of a ``detector`` that passes :func:`check_onnx_support`."""
    ir = import_onnx_package('onnxscript').ir
    model = detector.model
    roi_head = getattr(model, 'roi_head', None)
    example = torch.zeros(_EXAMPLE_SHAPE, dtype=torch.uint8), torch.tensor([640, 480]), torch.tensor(0.05)
    try:
        with torch.no_grad(), redirect_stderr(io.StringIO()):  # a failed trace prints its whole graph
            program: Any = torch.onnx.export(
                DetectorGraph(_fold_norms(model)).eval(),
                example,
                input_names=INPUT_NAMES,
                output_names=OUTPUT_NAMES if roi_head and roi_head.with_mask else OUTPUT_NAMES[:-1],
                dynamic_shapes=({0: 'height', 1: 'width'}, None, None),
                opset_version=_OPSET_VERSION,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition('\n')[0]
        raise SetupError(
            f'torch {torch.__version__} cannot convert this model to ONNX ({cause}). Export it without --format.'
        ) from error
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)  # stack traces, with local paths
    dimensions = ['count', 4], ['count'], ['count'], ['count', 'original_height', 'original_width']
    for output, shape in zip(program.model.graph.outputs, dimensions, strict=False):
        output.shape = ir.Shape(shape)  # instead of expressions in torch's internal symbols
    scale = next(transform.scale for transform in detector.pipeline if hasattr(transform, 'scale'))
    values = detector.classes, max(scale), min(scale), (roi_head or model.bbox_head).test_cfg.get('score_thr', 0)
    program.model.metadata_props.update(zip(METADATA_KEYS, map(json.dumps, values), strict=True))
    return program.model_proto.SerializeToString()


def _fold_norms(model: nn.Module) -> nn.Module:
    """Return a folded copy. The exporter's own folding skips a convolution that pyramid levels share."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, _BatchNorm) and not layer.affine:  # fuse_conv_bn requires both parameters
            layer.weight = nn.Parameter(torch.ones(layer.num_features))
            layer.bias = nn.Parameter(torch.zeros(layer.num_features))
    return fuse_conv_bn(model)


def compare_predictions(original: Predictor, exported: OnnxPredictor) -> tuple[int, int]:
    """Return the matched and total counts of predictions on random images, or raise SetupError if too few match."""
    original.disable_score_thresholds()  # a trained model finds nothing in noise
    exported.score_threshold = 0.0
    random = np.random.default_rng(0)
    matched_count = total_count = 0
    for shape in _CHECK_SHAPES:
        # Blobs with noise: a flat region would give exactly equal scores, whose order is unspecified.
        blobs = cv2.resize(random.uniform(0, 220, (9, 9, 3)), shape[1::-1], interpolation=cv2.INTER_NEAREST)
        pixels = (blobs + random.uniform(0, 35, shape)).astype(np.uint8)
        expected, actual = original(pixels), exported(pixels)
        matched_count += _count_matches(expected, actual)
        total_count += max(len(expected), len(actual))
    if not total_count or matched_count < _MIN_MATCHED_FRACTION * total_count:
        raise SetupError(
            f"Only {matched_count} of {total_count} predictions in onnxruntime match the checkpoint's, so nothing was "
            'written. Check that the model is trained and has no custom layers, or export it without --format.'
        )
    return matched_count, total_count


def _count_matches(expected: Any, actual: Any) -> int:
    """Count the expected detections in ``actual``, within 0.1 pixels, 0.1% of the score and 1% of the mask."""
    is_match = expected.labels[:, None] == actual.labels
    is_match &= ((expected.bboxes[:, None] - actual.bboxes).abs() <= 0.1).all(2)
    is_match &= torch.isclose(actual.scores, expected.scores[:, None], rtol=1e-3, atol=1e-6)
    if 'masks' in expected:
        for row, column in is_match.nonzero().tolist():
            mask = expected.masks[row]
            is_match[row, column] = (mask != actual.masks[column]).count_nonzero() <= 1 + 0.01 * mask.count_nonzero()
    return int(is_match.any(1).sum())
