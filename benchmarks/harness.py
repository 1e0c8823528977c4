"""The norms that are compared, and the timing method."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from cbn_mmdet.norm import CBN
from cbn_mmdet.norm.options import DEFAULT_WINDOWS
from cbn_mmdet.norm.windows import MAX_REFRESH_PERIOD, Window

from .authors import AuthorsCBN

NORMS: dict[str, dict[str, Any]] = {
    'BN': dict(type='BN'),
    'GN': dict(type='GN', num_groups=4),  # which divides every width here
    'CBN': dict(type='CBN'),
    'paper': dict(type='CBN', window=4, mode='paper', burnin_iters=0),
    'authors': dict(type=AuthorsCBN, window=4),
}
FILL_ITERATIONS = DEFAULT_WINDOWS['differentiable']
"""Every method has a different cost until its window is full."""
ROUND_STEPS = min(FILL_ITERATIONS // 4, MAX_REFRESH_PERIOD)
"""Steps that are timed together, since the default refreshes its Jacobians in one of them."""

DTYPES = {'fp32': torch.float32, 'bf16': torch.bfloat16, 'fp16': torch.float16}
SETTINGS = tuple(f'{dtype}-{memory_format}' for dtype in DTYPES for memory_format in ('nchw', 'channels_last'))
Step = Callable[[], object]


@dataclass(frozen=True)
class Benchmark:
    device: str
    setting: str
    rounds: int
    seconds: float

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.setting.endswith('channels_last') else torch.contiguous_format

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.setting.partition('-')[0]]

    def create_autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device, self.dtype) if self.dtype != torch.float32 else nullcontext()

    def time_interleaved(self, steps: dict[str, Step]) -> dict[str, dict[str, float]]:
        """Each step's median time, and the median and range of its ratio to BN's within a round."""
        times: dict[str, list[float]] = {name: [] for name in steps}
        names, deadline = list(steps), time.perf_counter() + self.seconds
        while len(times['BN']) < self.rounds or time.perf_counter() < deadline:
            for name in names:
                start = self._read_clock()
                for _ in range(ROUND_STEPS):
                    steps[name]()
                times[name].append((self._read_clock() - start) / ROUND_STEPS)
            names.append(names.pop(0))  # none always runs first
        ratios = {name: [own / bn for own, bn in zip(times[name], times['BN'], strict=True)] for name in steps}
        return {
            name: dict(
                seconds=statistics.median(times[name]),
                ratio=statistics.median(ratios[name]),
                min_ratio=min(ratios[name]),
                max_ratio=max(ratios[name]),
            )
            for name in steps
        }

    def measure_peak_bytes(self, step: Step) -> int:
        """The most tensor memory that a step holds at once, beyond what was there before it."""
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            step()
        events = [
            event
            for event in profile.kineto_results.events()  # type: ignore[union-attr]
            if event.name() == '[memory]' and event.device_type().name.lower() == self.device
        ]
        changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
        return int(changes.cumsum(0).max())

    def _read_clock(self) -> float:
        if self.device == 'cuda':
            torch.cuda.synchronize()
        return time.perf_counter()


def get_window_bytes(model: nn.Module) -> int:
    owners = [layer.state.window if isinstance(layer, CBN) else layer for layer in model.modules()]
    return sum(owner.nbytes for owner in owners if isinstance(owner, Window | AuthorsCBN))
