"""Classifying a layer's forward calls: a new iteration, another call of a shared layer, or a recomputation."""

import weakref
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from .clock import Clock
from .ops.interface import Backend, Jacobians
from .ops.moments import measure_moments

MAX_CALLS_PER_ITERATION = 16
"""After this many calls with no backward pass and no clock step, a layer assumes a forward-only loop."""
MAX_PENDING_CALLS = 100
"""The calls that a recomputation or a compiled backward pass can still find."""


class Call:
    """What the backward pass and a recomputation need from one training forward pass."""

    index = -1  # in the layer's log
    is_finished = False

    def __init__(self, backend: Backend, shape: torch.Size, statistics: Tensor, jacobians: Jacobians | None) -> None:
        self.backend, self.shape, self.statistics, self.jacobians = backend, shape, statistics, jacobians


class CallLog:
    """Counts one layer's iterations, and keeps the calls whose backward pass is pending.

    An iteration ends with the layer's own backward pass or with a step of its clock. Whether gradients are enabled
    does not matter, so a reentrant checkpoint's first pass needs no special case.
    """

    def __init__(self, iteration: int = -1) -> None:
        self.iteration = iteration
        self.call_count = 0  # in this iteration
        self.has_ended = True
        self.is_smaller_level = False  # the latest call is under half the size of the one before
        self._forward_only_count = self._last_size = self._next_index = 0
        self._clock_iteration: int | None = None
        self._references: deque[Callable[[], Call | None]] = deque(maxlen=MAX_PENDING_CALLS)

    def start_call(self, size: int, clock: Clock | None) -> None:
        """Count a call with ``size`` values. ``iteration`` also counts the steps of ``clock`` that had no call."""
        now, before = clock.iteration if clock else None, self._clock_iteration
        self.is_smaller_level, self._last_size = 2 * size < self._last_size, size
        if self.has_ended or now != before:
            elapsed = 1 if now is None or before is None else max(now - before, 1)
            self.has_ended, self._clock_iteration, self._forward_only_count = False, now, 0
        else:
            elapsed = int(self._forward_only_count >= MAX_CALLS_PER_ITERATION and not self.is_smaller_level)
        if elapsed:
            self.iteration, self.call_count = self.iteration + elapsed, 0
            self._release_calls()
        self.call_count += 1
        self._forward_only_count += 1

    def _release_calls(self) -> None:
        for _ in range(len(self._references)):
            reference = self._references.popleft()
            if call := reference():
                call.jacobians = None  # as large as the weight; a late backward pass uses the current ones
                if not call.is_finished:
                    self._references.append(reference)

    def add_call(self, call: Call, is_held_by_graph: bool) -> None:
        call.index, self._next_index = self._next_index, self._next_index + 1
        self._references.append(weakref.ref(call) if is_held_by_graph else lambda: call)

    def _get_calls(self) -> list[Call]:
        """Return the pending calls, newest first."""
        return [call for reference in reversed(self._references) if (call := reference())]

    def find_call(self, index: int) -> Call:
        for call in self._get_calls():
            if call.index == index:
                return call
        raise RuntimeError(
            f'A compiled CBN layer keeps {MAX_PENDING_CALLS} calls that await their backward pass, and a finished call '
            'only until the next forward pass. Call backward() sooner, or do not compile this layer.'
        )

    def find_recomputed_call(self, y: Tensor) -> Call:
        """Return the call whose input was ``y`` (N x C x H x W)."""
        calls = [call for call in self._get_calls() if call.shape == y.shape]
        if not calls:
            raise RuntimeError(
                f'A CBN layer was called during a backward pass with an input of shape {tuple(y.shape)}, which none of '
                f'its last {MAX_PENDING_CALLS} calls had. A checkpointed function must repeat its forward pass exactly.'
            )
        if len(calls) > 1:  # checkpoints are recomputed in no fixed order, so the batch's moments identify the call
            moments = torch.stack(measure_moments(y))
            calls.sort(key=lambda call: (float(call.statistics[-2:].dist(moments)), call.is_finished))
        calls[0].is_finished = True  # a layer that needs no gradient has no backward pass of its own
        return calls[0]
