"""A training forward pass that needs no dataset."""

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.model import BaseModel
from mmengine.structures import InstanceData, PixelData


def compute_dummy_loss(model: BaseModel, with_masks: bool, size: int = 128) -> torch.Tensor:
    """Compute a detector's loss on two random images with one object each.

    Args:
        model: An mmdet detector.
        with_masks: Whether the objects have instance masks.
        size: The height and width of the images.

    Returns:
        The total loss, a scalar.
    """
    samples = []
    for _ in range(2):
        sample = DetDataSample(metainfo=dict(img_shape=(size, size), ori_shape=(size, size), scale_factor=(1.0, 1.0)))
        sample.gt_instances = InstanceData(bboxes=torch.tensor([[0.2, 0.2, 0.8, 0.8]]) * size, labels=torch.tensor([0]))
        if with_masks:
            sample.gt_instances.masks = BitmapMasks(np.ones((1, size, size), np.uint8), size, size)
        sample.gt_sem_seg = PixelData(sem_seg=torch.zeros(1, size, size, dtype=torch.long))
        samples.append(sample)
    images = list(torch.randint(256, (2, 3, size, size), dtype=torch.uint8))
    batch = model.data_preprocessor(dict(inputs=images, data_samples=samples), True)
    return model.parse_losses(model(**batch, mode='loss'))[0]
