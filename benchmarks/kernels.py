"""The time that a GPU spends in a norm's kernels, and their number, from torch's profiler."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from cbn_mmdet.norm.conv_hooks import Tag, pop_tag

from .harness import ROUND_STEPS, Benchmark
from .layers import GROUPS, Layer, build_model, create_inputs


def measure_kernels(benchmark: Benchmark, groups: list[str]) -> Iterator[dict[str, Any]]:
    for group in groups:
        for layer in dict.fromkeys(GROUPS[group]):
            results = {
                norm: profile_norm(benchmark, layer, build_model(benchmark, layer, norm)) for norm in ('BN', 'CBN')
            }
            for result in results.values():
                result['ratio'] = result['seconds'] / results['BN']['seconds']
            yield dict(kind='kernel', group=group, name=str(layer), norms=results)


def profile_norm(benchmark: Benchmark, layer: Layer, model: Any) -> dict[str, float]:
    """Run the norm alone on one output of its convolution, and average over whole refresh periods.

    The weight's gradient accumulates, so CBN's time includes the addition that autograd makes in training.
    """
    (conv, norm), (x, grad) = model, create_inputs(benchmark, layer)
    with benchmark.create_autocast():
        y = conv(x)
    tag: Tag | None = pop_tag(y)
    y, conv.weight.grad = y.detach().requires_grad_(), torch.zeros_like(conv.weight)

    def run_steps(step_count: int) -> None:
        for _ in range(step_count):
            norm.zero_grad()
            y.grad, y._cbn_tag = None, tag
            norm(y).backward(grad)
        torch.cuda.synchronize()

    run_steps(ROUND_STEPS)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run_steps(2 * ROUND_STEPS)
    times = [event.device_time / 1e6 for event in profiler.events() if event.device_type == DeviceType.CUDA]
    return dict(seconds=sum(times) / (2 * ROUND_STEPS), launches=len(times) / (2 * ROUND_STEPS))
