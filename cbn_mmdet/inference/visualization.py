"""Drawing predictions. mmdet's visualizer uses random colors, and parses ``$`` in a class name as mathtext."""

import colorsys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import matplotlib
import numpy as np
import torch
from PIL import Image, ImageFont
from pycocotools import mask as mask_tools
from torch import Tensor
from torchvision.utils import draw_bounding_boxes, draw_segmentation_masks

_FONT_PATH = str(Path(matplotlib.get_data_path(), 'fonts', 'ttf', 'DejaVuSans.ttf'))


def get_class_color(label: int) -> tuple[int, ...]:
    """Return the RGB color of a class index. Hues step by the golden angle, which spreads any number of them evenly."""
    saturation, value = ((1.0, 1.0), (0.45, 1.0), (0.85, 0.75))[label % 3]
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.1 + label * 0.381966) % 1, saturation, value))


def draw_predictions(pixels: np.ndarray, annotations: Sequence[dict[str, Any]], classes: Sequence[str]) -> Image.Image:
    """Draw masks, boxes and captions. Predictions with higher scores are drawn on top.

    Args:
        pixels: The image as loaded: grayscale of shape (H, W), or BGR or BGRA of shape (H, W, C), in any dtype.
        annotations: COCO annotations with a ``score``, and the class index as ``category_id``.
        classes: The class names.

    Returns:
        An 8-bit RGB image of the same size.
    """
    if pixels.dtype != np.uint8:
        pixels = cv2.normalize(pixels, pixels, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if pixels.ndim == 3 else cv2.COLOR_GRAY2RGB)
    if not annotations:
        return Image.fromarray(pixels)
    annotations = sorted(annotations, key=lambda annotation: annotation['score'])
    colors = [get_class_color(annotation['category_id']) for annotation in annotations]
    boxes = torch.tensor([annotation['bbox'] for annotation in annotations])
    boxes[:, 2:] += boxes[:, :2]
    captions = [f'{classes[annotation["category_id"]]} {annotation["score"]:.2f}' for annotation in annotations]
    image = _draw_masks(torch.from_numpy(pixels).permute(2, 0, 1), annotations)
    image = draw_bounding_boxes(image, boxes, colors=colors, width=max(2, max(image.shape) // 400))
    return Image.fromarray(_draw_captions(image, boxes, captions, colors).permute(1, 2, 0).numpy())


def _draw_masks(image: Tensor, annotations: Sequence[dict[str, Any]]) -> Tensor:
    """torchvision draws overlaps in black, so each pixel gets the class of the last mask that covers it."""
    label_map = np.full(image.shape[1:], -1, np.int32, 'F')  # the memory order of pycocotools' masks
    labels = set()
    for annotation in annotations:
        if annotation['segmentation']:
            label_map[mask_tools.decode(annotation['segmentation']) > 0] = annotation['category_id']
            labels.add(annotation['category_id'])
    if not labels:
        return image
    masks = torch.from_numpy(np.stack([label_map == label for label in labels]))
    return draw_segmentation_masks(image, masks, 0.5, [get_class_color(label) for label in labels])


def _draw_captions(image: Tensor, boxes: Tensor, captions: list[str], colors: list[tuple[int, ...]]) -> Tensor:
    """torchvision draws a label inside its box, where it hides a small object. Anchor it above, on an empty box."""
    font_size = max(10, max(image.shape) // 64)
    font = ImageFont.truetype(_FONT_PATH, font_size)
    max_left = torch.tensor([image.shape[2] - font.getlength(caption) - 2 for caption in captions])
    anchors = torch.stack([boxes[:, 0].minimum(max_left), boxes[:, 1] - font_size - 2], 1).clamp(min=0)
    return draw_bounding_boxes(
        image,
        anchors.repeat(1, 2),
        captions,
        colors,
        width=0,
        font=_FONT_PATH,
        font_size=font_size,
        label_colors=['black' if colorsys.rgb_to_yiq(*color)[0] > 110 else 'white' for color in colors],
        fill_labels=True,
    )
