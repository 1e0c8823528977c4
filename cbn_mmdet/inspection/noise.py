"""Statistics noise: how much a BatchNorm layer's output depends on which images share a batch."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class _Moments(NamedTuple):
    value_count: int  # in each channel
    mean: Tensor
    variance: Tensor


class LayerNoise(NamedTuple):
    values: list[float]
    is_shared: bool  # called several times in a forward pass


Layers = Mapping[str, _BatchNorm]
_Batch = list[_Moments]
"""The moments of each call of one layer in one forward pass. A shared layer is called once per pyramid level."""


def calibrate_statistics(layers: Layers, forward: Callable[[Any], object], batches: Iterable[Any]) -> None:
    """Put the layers in evaluation mode, with running statistics that are pooled over ``batches``.

    Each call already normalizes with the statistics so far, so later layers get the inputs of a large batch. Under a
    small batch's own statistics, the first layers would hide from them how the images differ.
    """
    pooled: dict[str, _Moments] = {}

    def update_statistics(name: str, moments: _Moments) -> None:
        pooled[name] = _merge_moments([pooled[name], moments]) if name in pooled else moments
        layer: Any = layers[name]
        layer.running_mean.copy_(pooled[name].mean)
        layer.running_var.copy_(pooled[name].variance)

    for layer in layers.values():
        layer.eval()
    with _observe_inputs(layers, update_statistics):
        for batch in batches:
            forward(batch)


def measure_noise(
    layers: Layers, forward: Callable[[Any], object], batches: Iterable[Any], multiples: Sequence[int]
) -> dict[str, LayerNoise]:
    """Measure the noise of each layer.

    The noise is the root-mean-square difference between the layer's normalized values, before its scale and shift,
    under a batch's own statistics and under those of all the batches.

    Args:
        layers: BatchNorm layers by name, in evaluation mode.
        forward: Runs their model on one of ``batches``.
        batches: The inputs.
        multiples: How many consecutive batches to count as one, for each result.

    Returns:
        The noise at each of ``multiples`` by layer name, in the order of the first calls.
    """
    calls: dict[str, list[_Batch]] = defaultdict(list)
    current: dict[str, _Batch] = defaultdict(list)
    with _observe_inputs(layers, lambda name, moments: current[name].append(moments)):
        for batch in batches:
            forward(batch)
            for name in list(current):
                calls[name].append(current.pop(name))
    return {
        name: LayerNoise(
            [_compute_noise(layer_batches, multiple, layers[name].eps) for multiple in multiples],
            any(len(batch) > 1 for batch in layer_batches),
        )
        for name, layer_batches in calls.items()
    }


@contextmanager
def _observe_inputs(layers: Layers, callback: Callable[[str, _Moments], None]) -> Iterator[None]:
    def report_moments(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        if (x := inputs[0]).numel():
            variance, mean = torch.var_mean(x.float(), [0, *range(2, x.dim())], correction=0)
            callback(name, _Moments(x.numel() // x.shape[1], mean.double(), variance.double()))

    with ExitStack() as hooks, torch.no_grad():
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(report_moments, name)))
        yield


def _compute_noise(batches: list[_Batch], multiple: int, eps: float) -> float:
    overall = _merge_moments([call for batch in batches for call in batch])
    calls = defaultdict(list)
    for batch_index, batch in enumerate(batches):
        for call_index, call in enumerate(batch):
            calls[batch_index // multiple, call_index].append(call)
    overall_invstd, squared_error = (overall.variance + eps).rsqrt(), 0.0
    for own in map(_merge_moments, calls.values()):
        # The difference of the two outputs is linear in the input, so its mean square follows from the moments.
        slope, offset = (own.variance + eps).rsqrt() - overall_invstd, (own.mean - overall.mean) * overall_invstd
        squared_error += own.value_count * (own.variance * slope**2 + offset**2).mean().item()
    return (squared_error / overall.value_count) ** 0.5


def _merge_moments(parts: list[_Moments]) -> _Moments:
    counts, means, variances = zip(*parts, strict=True)
    shares = means[0].new_tensor(counts) / sum(counts)
    mean = shares @ torch.stack(means)
    return _Moments(sum(counts), mean, shares @ (torch.stack(variances) + (torch.stack(means) - mean) ** 2))
