"""Predictions as a COCO dataset whose annotations have scores."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pycocotools import mask as mask_utils

from ..files import write_text
from .geometry import encode_rle

_INFO = dict(description='Predictions of cbn-mmdet')
_FIRST_BYTES = json.dumps(dict(info=_INFO))[:-1].encode()


def convert_to_annotations(instances: Any) -> list[dict[str, Any]]:
    """Convert the predictions for one image.

    Args:
        instances: mmdet's ``pred_instances``.

    Returns:
        COCO annotations with a ``score``, and with the class index as ``category_id``.
    """
    annotations = []
    rows = zip(*(instances[key].tolist() for key in ('bboxes', 'labels', 'scores')), strict=True)
    for index, ((left, top, right, bottom), label, score) in enumerate(rows):
        box = [left, top, right - left, bottom - top]
        mask: Any = []
        area = box[2] * box[3]
        if 'masks' in instances:
            bitmap = instances['masks'][index].cpu().numpy()
            mask = encode_rle(bitmap, *bitmap.shape[::-1])
            area = float(mask_utils.area(mask))
            if not any(box):  # as from SOLO, which predicts masks only
                box = mask_utils.toBbox(mask).tolist()
        annotations.append(dict(category_id=label, bbox=box, area=area, segmentation=mask, iscrowd=0, score=score))
    return annotations


def write_predictions(
    path: str | Path, results: Iterable[tuple[dict[str, Any], list[dict[str, Any]]]], categories: Mapping[int, str]
) -> None:
    """Write a COCO file of predictions atomically.

    Args:
        path: The file.
        results: Each image's entry, with its result of :func:`convert_to_annotations`.
        categories: The name of each category id, in the order of the model's classes.
    """
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    ids = list(categories)
    for image, objects in results:
        images.append(image)
        for entry in objects:
            annotations.append(
                dict(entry, id=len(annotations) + 1, image_id=image['id'], category_id=ids[entry['category_id']])
            )
    names = [dict(id=key, name=name, supercategory='') for key, name in categories.items()]
    write_text(
        path, json.dumps(dict(info=_INFO, licenses=[], categories=names, images=images, annotations=annotations))
    )


def is_predictions_file(path: str | Path) -> bool:
    """Return True if :func:`write_predictions` wrote the file ``path``."""
    with open(path, 'rb') as file:
        return file.read(len(_FIRST_BYTES)) == _FIRST_BYTES
