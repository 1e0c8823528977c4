"""A synthetic dataset of colored shapes on noisy backgrounds, for the demo and the tests."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as mask_utils

_CORNER_COUNTS = {'disc': 32, 'square': 4, 'triangle': 3}


def write_synthetic_dataset(root: Path, train: int, val: int, size: int = 128) -> None:
    """Write ``annotations/{train,val}.json`` and ``images/``. The same arguments give the same files.

    Args:
        root: The dataset directory.
        train: The number of training images.
        val: The number of validation images.
        size: The side of each image, in pixels.
    """
    random = np.random.default_rng(0)
    for directory in ('annotations', 'images'):
        (root / directory).mkdir(parents=True, exist_ok=True)
    for split, count in (('train', train), ('val', val)):
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for image_id in range(1, count + 1):
            image, objects = _generate_scene(random, size)
            images.append(dict(id=image_id, file_name=f'{split}_{image_id:04}.png', width=size, height=size))
            image.save(root / 'images' / images[-1]['file_name'])
            for entry in objects:
                annotations.append(dict(entry, id=len(annotations) + 1, image_id=image_id))
        content = dict(
            info=dict(description='Synthetic shapes'),
            images=images,
            annotations=annotations,
            categories=[dict(id=key, name=name) for key, name in enumerate(_CORNER_COUNTS, 1)],
        )
        (root / 'annotations' / f'{split}.json').write_text(json.dumps(content))


def _generate_scene(random: np.random.Generator, size: int) -> tuple[Image.Image, list[dict[str, Any]]]:
    background = random.integers(0, 110, 3) + random.normal(0, 12, (size, size, 3))
    image = Image.fromarray(background.clip(0, 255).astype(np.uint8))
    objects = []
    half = size // 2
    for quadrant in random.permutation(4)[: random.integers(2, 5)]:  # one shape a quadrant, so none overlap
        category = int(random.integers(len(_CORNER_COUNTS)))
        corners = list(_CORNER_COUNTS.values())[category]
        radius = random.uniform(14, 28) * size / 128
        center = np.array(divmod(quadrant, 2)) * half + random.uniform(radius, half - radius, 2)
        angles = 2 * np.pi * (np.arange(corners) / corners + random.random())
        polygon = (center + radius * np.stack([np.cos(angles), np.sin(angles)], 1)).round(1).ravel().tolist()
        rle = mask_utils.frPyObjects([polygon], size, size)[0]
        color = tuple(random.integers(120, 256, 3).tolist())
        ImageDraw.Draw(image).bitmap((0, 0), Image.fromarray(mask_utils.decode(rle) * 255), color)
        objects.append(
            dict(
                category_id=category + 1,
                segmentation=[polygon],
                iscrowd=0,
                bbox=mask_utils.toBbox(rle).tolist(),
                area=float(mask_utils.area(rle)),
            )
        )
    return image, objects
