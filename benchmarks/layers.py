"""A convolution and its norm, forward and backward."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from mmcv.cnn import build_norm_layer
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from cbn_mmdet.norm.conv_hooks import register_conv_hooks

from .harness import FILL_ITERATIONS, NORMS, ROUND_STEPS, Benchmark, Step, get_window_bytes


class Layer(NamedTuple):
    kernel: int
    inputs: int
    outputs: int
    size: tuple[int, int, int]  # batch, height and width of the input
    stride: int = 1
    groups: int = 1

    def __str__(self) -> str:
        stride = f' /{self.stride}' if self.stride > 1 else ''
        return f'{self.kernel}x{self.kernel}{stride} {self.inputs}>{self.outputs}, {"x".join(map(str, self.size))}'


def _list_resnet50_layers(batch: int, height: int, width: int) -> list[Layer]:
    layers, inputs = [Layer(7, 3, 64, (batch, height, width), 2)], 64
    for stage in range(4):
        planes, stride = 64 * 2**stage, 2 if stage else 1
        size = (batch, height // 2 ** (stage + 2), width // 2 ** (stage + 2))
        before = (batch, size[1] * stride, size[2] * stride)
        layers += [
            Layer(1, inputs, planes, before),
            Layer(3, planes, planes, before, stride),
            Layer(1, planes, planes * 4, size),
            Layer(1, planes * 4, planes, size),
            Layer(3, planes, planes, size),
            Layer(1, inputs, planes * 4, before, stride),
        ]
        inputs = planes * 4
    return layers


def _list_fpn_layers(widths: list[int], outputs: int, batch: int, height: int, width: int) -> list[Layer]:
    sizes = [(batch, height // 2**level, width // 2**level) for level in range(len(widths))]
    return [
        layer
        for inputs, size in zip(widths, sizes, strict=True)
        for layer in (Layer(1, inputs, outputs, size), Layer(3, outputs, outputs, size))
    ]


GROUPS = {
    'reference': [
        Layer(1, 64, 256, (2, 100, 168)),
        Layer(3, 128, 128, (2, 100, 168)),
        Layer(1, 1024, 256, (2, 50, 84)),
        Layer(3, 512, 512, (2, 25, 42)),
        Layer(3, 256, 256, (512, 7, 7)),
    ],
    'detection': [
        *_list_resnet50_layers(2, 800, 1344),
        *_list_fpn_layers([256, 512, 1024, 2048], 256, 2, 200, 336),  # 1333 is padded
        Layer(3, 256, 256, (1024, 7, 7)),
        Layer(3, 256, 256, (128, 14, 14)),
    ],
    'depthwise': [
        Layer(3, 96, 96, (2, 160, 160), 2, 96),
        Layer(3, 192, 192, (2, 40, 40), 1, 192),
        Layer(5, 672, 672, (2, 20, 20), 1, 672),
    ],
    'host': [Layer(3, 4, 4, (2, 4, 4))],  # so small that only the overhead for each operator remains
}
COUNTED_LAYER = Layer(3, 128, 128, (2, 50, 84))


def time_layers(benchmark: Benchmark, groups: list[str], norms: list[str]) -> Iterator[dict[str, Any]]:
    measured: dict[Layer, Any] = {}
    for group in groups:
        for layer in dict.fromkeys(GROUPS[group]):
            if layer not in measured:
                steps = {norm: _build_step(benchmark, layer, build_model(benchmark, layer, norm)) for norm in norms}
                for step in steps.values():
                    step()
                measured[layer] = benchmark.time_interleaved(steps)
            yield dict(kind='layer', group=group, name=str(layer), norms=measured[layer])


def count_operators(benchmark: Benchmark, norms: list[str]) -> Iterator[dict[str, Any]]:
    """Operators a step, and the bytes kept, for one typical layer whose input changes size in every step."""
    yield dict(
        kind='count', name=str(COUNTED_LAYER), norms={norm: _count_layer_operators(benchmark, norm) for norm in norms}
    )


def _count_layer_operators(benchmark: Benchmark, norm: str) -> dict[str, float]:
    model, saved = build_model(benchmark, COUNTED_LAYER, norm), {}
    batch, height, width = COUNTED_LAYER.size
    steps = [
        _build_step(benchmark, COUNTED_LAYER._replace(size=(batch, height + more, width)), model)
        for more in range(2 * ROUND_STEPS)
    ]
    with OperatorCounter() as counter, patch_launcher(counter):
        for step in steps:
            step()

    def record_saved(tensor: Tensor) -> Tensor:
        if tensor.numel() >= COUNTED_LAYER.outputs * batch * height * width:
            saved[tensor.untyped_storage()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_saved, lambda tensor: tensor):
        steps[0]()
    state = get_window_bytes(model) / model[0].weight.numel()  # type: ignore[operator]
    return dict(operators=counter.operators / len(steps), saved_bytes=sum(saved.values()), state=state)


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that are neither views nor allocations."""

    operators = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators += not func.is_view and 'empty' not in str(func) and 'unsafe_view' not in str(func)
        return func(*args, **(kwargs or {}))


def patch_launcher(counter: OperatorCounter) -> AbstractContextManager[Any]:
    """Count Triton's launches too, which bypass torch's dispatcher. The kernels then do not run."""
    if 'cbn_mmdet.norm.ops.triton_backend' not in sys.modules:
        return nullcontext()

    def count_launch(*_: Any) -> None:
        counter.operators += 1

    return patch('cbn_mmdet.norm.ops.triton_backend.launch_kernel', count_launch)


def build_model(benchmark: Benchmark, layer: Layer, norm: str) -> nn.Sequential:
    conv = nn.Conv2d(
        layer.inputs, layer.outputs, layer.kernel, layer.stride, layer.kernel // 2, groups=layer.groups, bias=False
    )
    model = nn.Sequential(conv, build_norm_layer(NORMS[norm], layer.outputs)[1])
    model.to(benchmark.device, memory_format=benchmark.memory_format)  # type: ignore[call-overload]
    if norm == 'authors':
        register_conv_hooks(model)
    small_step = _build_step(benchmark, layer._replace(size=(2, 4, 4)), model)
    for _ in range(FILL_ITERATIONS):
        small_step()
    return model


def create_inputs(benchmark: Benchmark, layer: Layer) -> tuple[Tensor, Tensor]:
    """Return an input of the convolution and a gradient of the output."""
    batch, height, width = layer.size
    x = (
        torch.randn(batch, layer.inputs, height, width, device=benchmark.device)
        .relu()
        .to(benchmark.dtype, memory_format=benchmark.memory_format)
    )
    grad = torch.randn(
        batch, layer.outputs, -(-height // layer.stride), -(-width // layer.stride), device=benchmark.device
    )
    grad = grad.to(benchmark.dtype, memory_format=benchmark.memory_format)
    x.requires_grad_(layer.inputs > 3)  # images need no gradient
    return x, grad


def _build_step(benchmark: Benchmark, layer: Layer, model: nn.Module) -> Step:
    x, grad = create_inputs(benchmark, layer)

    def step() -> None:
        model.zero_grad()
        x.grad = None
        with benchmark.create_autocast():
            output = model(x.view_as(x))  # not a leaf, as after any earlier layer
        output.backward(grad)

    return step
