"""The dataset and the backbone that cifar_config.py names."""

from itertools import pairwise
from typing import Any

import numpy as np
from mmcv.cnn import ConvModule
from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS, MODELS
from torch import Tensor, nn

WIDTHS = (3, 32, 32, 64, 64, 64, 64)


@DATASETS.register_module()
class PackedImages(BaseDataset):
    """The arrays ``images`` and ``labels`` of an npz file, so that no run decodes them again."""

    def load_data_list(self) -> list[dict[str, Any]]:
        with np.load(self.ann_file) as arrays:
            pairs = zip(arrays['images'], arrays['labels'].tolist(), strict=True)
            return [dict(img=image, gt_label=label) for image, label in pairs]


@MODELS.register_module()
class PlainNet(nn.Module):
    """Six 3x3 convolutions, each with a norm and a ReLU. Every other one halves the map."""

    def __init__(self, norm_cfg: dict[str, Any], norm_eval: bool = False) -> None:
        assert not norm_eval, 'It has no pretrained statistics to freeze.'
        super().__init__()
        self.layers = nn.Sequential()
        for index, widths in enumerate(pairwise(WIDTHS)):
            self.layers.append(ConvModule(*widths, 3, stride=2 - index % 2, padding=1, norm_cfg=norm_cfg))

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (self.layers(images),)
