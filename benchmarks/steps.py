"""Whole training iterations, hooks and optimizer included, through mmengine's Runner."""

import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
from mmdet.models import MobileNetV2, ResNet
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.config import Config
from mmengine.dataset import default_collate, pseudo_collate
from mmengine.model import BaseModel
from mmengine.runner import Runner
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.utils.data import DataLoader

from cbn_mmdet.norm.conv_hooks import register_conv_hooks
from cbn_mmdet.openmmlab.config_tree import walk_config
from cbn_mmdet.overrides.amp import enable_amp
from cbn_mmdet.overrides.config import load_config

from .harness import FILL_ITERATIONS, NORMS, Benchmark, Step, get_window_bytes

_SCALES = [(800, 1333), (672, 1008), (736, 981), (640, 1138)]  # as mmdet's multi-scale training draws them
# A config or a backbone; the batch; the sizes, which alternate; the objects in an image.
MODELS: dict[str, tuple[Any, int, list[tuple[int, int]], int]] = {
    'mask-r50-head': ('mask-rcnn_r50_fpn_cbn-head_1x_coco', 2, _SCALES, 8),
    'mask-r50-all': ('mask-rcnn_r50_fpn_cbn-all_1x_coco', 2, _SCALES, 8),
    'faster-r50-head': ('faster-rcnn_r50_fpn_cbn-head_1x_coco', 2, _SCALES, 8),
    'faster-r50-all': ('faster-rcnn_r50_fpn_cbn-all_1x_coco', 2, _SCALES, 8),
    'tiny-detector': ('faster-rcnn_tiny_cbn', 1, [(192, 256), (256, 256), (256, 170), (144, 256)], 8),
    'resnet18': (partial(ResNet, 18, out_indices=(3,)), 2, [(224, 224)], 0),
    'resnet18-compiled': (partial(ResNet, 18, out_indices=(3,)), 2, [(224, 224)], 0),
    'resnet50': (partial(ResNet, 50, out_indices=(3,)), 2, [(224, 224)], 0),
    'mobilenet-v2': (partial(MobileNetV2, out_indices=(7,)), 2, [(224, 224)], 0),
}


class Classifier(BaseModel):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        last_conv = [module for module in backbone.modules() if isinstance(module, nn.Conv2d)][-1]
        self.backbone, self.fc = backbone, nn.Linear(last_conv.out_channels, 1000)

    def forward(self, inputs: Tensor, data_samples: Tensor, mode: str) -> dict[str, Tensor]:
        return dict(loss=nn.functional.cross_entropy(self.fc(self.backbone(inputs)[0].mean((2, 3))), data_samples))


def time_steps(benchmark: Benchmark, models: list[str], norms: list[str]) -> Iterator[dict[str, Any]]:
    for name in models:
        with tempfile.TemporaryDirectory() as work_dir:
            # The authors' method calls autograd in its forward pass, which no compiler traces.
            supported_norms = [norm for norm in norms if not (norm == 'authors' and name.endswith('compiled'))]
            built = {norm: _build_training_step(benchmark, name, norm, work_dir) for norm in supported_norms}
            # Measuring memory warms up too.
            memory = {
                norm: dict(peak_bytes=benchmark.measure_peak_bytes(step), window_bytes=get_window_bytes(model))
                for norm, (model, step) in built.items()
            }
            times = benchmark.time_interleaved({norm: step for norm, (_, step) in built.items()})
        yield dict(kind='step', name=name, norms={norm: times[norm] | memory[norm] for norm in supported_norms})


def _build_training_step(benchmark: Benchmark, name: str, norm: str, work_dir: str) -> tuple[nn.Module, Step]:
    config, batch_size, sizes, object_count = MODELS[name]
    torch.manual_seed(0)
    cfg = Config(dict(optim_wrapper=dict(optimizer=dict(type='SGD', lr=1e-6, momentum=0.9, weight_decay=1e-4))))
    if benchmark.dtype != torch.float32:
        enable_amp(cfg)
        if benchmark.device == 'cuda' and benchmark.dtype == torch.bfloat16:
            cfg.optim_wrapper.dtype = 'bfloat16'
    if isinstance(config, str):
        model, collate = _load_detector_config(config, NORMS[norm], object_count), pseudo_collate
        small, *large = [[_create_sample(64, 64, 1)] * batch_size] + [
            [_create_sample(*size, object_count) for _ in range(batch_size)] for size in sizes
        ]
    else:
        model, collate = Classifier(config(norm_cfg=NORMS[norm], norm_eval=False)), default_collate
        small, *large = (
            [dict(inputs=torch.randn(3, *size), data_samples=label) for label in range(batch_size)]
            for size in [(64, 64), *sizes]
        )
    runner = Runner(
        model,
        work_dir,
        # One pass, since mmengine sleeps for two seconds between passes.
        DataLoader(small * FILL_ITERATIONS, batch_size, collate_fn=collate),  # type: ignore[arg-type]
        train_cfg=dict(by_epoch=False, max_iters=FILL_ITERATIONS),
        optim_wrapper=cfg.optim_wrapper,
        default_hooks=dict(checkpoint=None, logger=None),
        default_scope='mmdet',
        log_level='ERROR',
        experiment_name=f'{name} {norm} {benchmark.setting}',
        randomness=dict(seed=0),
    )
    runner.model.to(memory_format=benchmark.memory_format)
    if norm == 'authors':
        register_conv_hooks(runner.model)
    runner.train()
    if name.endswith('compiled'):
        runner.model.backbone.compile(fullgraph=True)
    batches = cycle(map(collate, large))

    def step() -> None:
        runner.train_loop.run_iter(next(batches))

    if name.endswith('compiled'):
        step()
    return runner.model, step


def _load_detector_config(config: str, norm_cfg: dict[str, Any], object_count: int) -> Any:
    model = load_config(config).model
    for _, node in walk_config(model):
        if node.get('norm_cfg', {}).get('type') == 'CBN':
            node['norm_cfg'] = dict(norm_cfg)
    model.backbone.init_cfg = None
    model.data_preprocessor.pad_mask = False  # on a GPU, padding the masks would hide a norm's cost
    # The labelled boxes alone fill the quota, so that the heads get as many RoIs under every norm.
    sampler = model.train_cfg.rcnn.sampler
    sampler.pos_fraction = object_count / sampler.num
    return model


def _create_sample(height: int, width: int, object_count: int) -> dict[str, Any]:
    corners = torch.rand(object_count, 2) * 0.6
    boxes = torch.cat([corners, corners + 0.05 + torch.rand(object_count, 2) * 0.3], 1) * torch.tensor(
        [width, height] * 2
    )
    sample = DetDataSample(metainfo=dict(img_shape=(height, width), ori_shape=(height, width)))
    sample.gt_instances = InstanceData(
        bboxes=boxes,
        labels=torch.randint(80, (object_count,)),
        masks=BitmapMasks(np.ones((object_count, height, width), np.uint8), height, width),
    )
    return dict(inputs=torch.randint(256, (3, height, width), dtype=torch.uint8), data_samples=sample)
