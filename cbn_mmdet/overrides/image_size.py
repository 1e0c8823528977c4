"""``--image-size``: the sizes in the training, validation and test pipelines."""

import math
from typing import Any

from mmengine.config import Config

from ..errors import SetupError
from ..openmmlab.config_tree import walk_config
from .config import is_detector

_CANVAS_KEYS = ('crop_size', 'img_scale', 'size', 'random_size_range')  # of crops, mosaics, padding and batches
_MAX_STRIDE = 32
_TYPICAL_ASPECT_RATIO = 4 / 3


def set_image_size(cfg: Config, size: int) -> None:
    """Resize test images to a longer side of ``size`` pixels, and scale all other image sizes in proportion."""
    resize = find_resize(cfg.get('test_dataloader')) or find_resize(cfg.get('val_dataloader'))
    if not resize or not is_detector(cfg):
        raise SetupError(
            '--image-size requires a detector whose test pipeline has a Resize with a scale. Remove the flag, and set '
            "the pipelines' sizes in the config."
        )
    ratio = size / _get_longer_side(resize['scale'], _keeps_ratio(resize))
    entries = [cfg[key] for key in cfg if key != 'model']
    entries += [node for path, node in walk_config(cfg.model) if path[-1:] == ('data_preprocessor',)]
    for node in {id(node): node for _, node in walk_config(entries) if 'type' in node}.values():
        for key in node.keys() & {'scale', 'scales'} if 'Resize' in str(node['type']) else ():
            node[key] = _scale_resize(node[key], ratio, _keeps_ratio(node))
        for key in _CANVAS_KEYS:
            if _is_size(node.get(key)):
                node[key] = tuple(_scale_canvas(side, ratio) for side in node[key])
        if _is_size(node.get('border')):  # minus half of a mosaic's img_scale
            node['border'] = tuple(-_scale_canvas(-2 * side, ratio) // 2 for side in node['border'])


def find_resize(loader: Any) -> dict[str, Any] | None:
    """Return the first transform in the dataloader config ``loader`` that resizes to a fixed scale."""
    nodes = (node for _, node in walk_config(loader) if 'Resize' in str(node.get('type')))
    return next((node for node in nodes if _is_size(node.get('scale')) and 'ratio_range' not in node), None)


def compute_scale_factors(resize: dict[str, Any] | None, width: int, height: int) -> tuple[float, float]:
    """Return the horizontal and vertical factors by which the transform ``resize`` scales an image."""
    if not resize:
        return 1, 1
    if not _keeps_ratio(resize):
        return resize['scale'][0] / width, resize['scale'][1] / height
    factor = min(max(resize['scale']) / max(width, height), min(resize['scale']) / min(width, height))
    return factor, factor


def _keeps_ratio(resize: dict[str, Any]) -> bool:
    return bool(resize.get('keep_ratio', 'BatchResize' in str(resize['type'])))


def _is_size(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and len(value) == 2 and all(isinstance(side, int) for side in value)


def _get_longer_side(scale: Any, keep_ratio: bool) -> float:
    """Return the longer side of a typical image. A scale such as (1333, 800) limits both sides."""
    return min(max(scale), min(scale) * _TYPICAL_ASPECT_RATIO) if keep_ratio else max(scale)


def _scale_resize(scale: Any, ratio: float, keep_ratio: bool) -> Any:
    if not _is_size(scale):
        return [_scale_resize(each, ratio, keep_ratio) for each in scale] if isinstance(scale, (list, tuple)) else scale
    sides = [_get_longer_side(scale, keep_ratio)] * 2 if keep_ratio else scale
    return tuple(max(1, round(side * ratio)) for side in sides)


def _scale_canvas(side: int, ratio: float) -> int:
    """A side that the largest stride divides must stay divisible, or the pyramid levels would not align."""
    divisor = 1 if side % _MAX_STRIDE else _MAX_STRIDE
    return math.ceil(round(side * ratio) / divisor) * divisor
