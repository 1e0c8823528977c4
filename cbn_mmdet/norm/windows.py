"""Which past iterations a layer pools, and with what weights: one merged record, or the paper's ring of records."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .call_log import Call
from .ops import torch_backend
from .ops.interface import (
    Backend,
    ConvCall,
    Jacobians,
    RunningStats,
    Statistics,
    get_memory_format,
    get_statistics_dtype,
)
from .ops.moments import combine_moments
from .ops.patches import measure_all_patches
from .options import Options

MAX_VARIANCE_RATIO = 8.0
"""A channel of a batch raises the merged record's variance no more than one with this multiple of it would."""
MAX_REFRESH_PERIOD = 8
"""After the first window, the Jacobians are refreshed four times a window, or once in this many iterations."""


class Batch(NamedTuple):
    """The inputs of one training call, as :meth:`Backend.compute_forward` describes them."""

    y: Tensor
    gamma: Tensor
    beta: Tensor
    conv: ConvCall | None
    running: RunningStats | None
    eps: float


@dataclass
class Window:
    """What a layer keeps of past batches.

    Attributes:
        records: Oldest first, each a tensor of :class:`Statistics` and its Jacobians. Only a ring has several.
        iteration_count: The number of iterations that have entered the window.
        length: The number of iterations whose values it holds.
        last_iteration: The index of the newest one.
        recalibration: The count, mean and variance of the batches since the running statistics became cumulative.
    """

    records: list[tuple[Tensor, Jacobians | None]] = field(default_factory=list)
    iteration_count: int = 0
    length: int = 0
    last_iteration: int | None = None
    recalibration: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for record, jacobians in self.records for tensor in (record, *(jacobians or ())))

    def adapt_records(self, y: Tensor, weight: Tensor | None) -> bool:
        """Follow a model that has been moved. Return False if its shapes have changed, as they do by pruning."""
        if not self.records:
            return True
        (record, jacobians), dtype = self.records[-1], get_statistics_dtype(y.dtype)
        has_shapes, has_format = record.shape[1] == y.shape[1], True
        if jacobians and weight is not None:
            has_shapes = has_shapes and jacobians.std.shape == weight.shape
            has_format = jacobians.std.is_contiguous() == weight.is_contiguous()
        if has_shapes and not (has_format and record.dtype == dtype and record.device == y.device):
            self.convert_records(y.device, dtype, weight)
        return has_shapes

    def convert_records(self, device: torch.device, dtype: torch.dtype, weight: Tensor | None) -> None:
        """Give the records ``device``, ``dtype`` and the memory format of ``weight``."""
        memory_format = torch.preserve_format if weight is None else get_memory_format(weight)
        for index, (record, jacobians) in enumerate(self.records):
            converted = [each.to(device, dtype, copy=True, memory_format=memory_format) for each in jacobians or ()]
            self.records[index] = record.to(device, dtype), jacobians and Jacobians(*converted)
        self.recalibration = None

    def _start_call(self, iteration: int, length: int) -> int:
        """Count a call, and return the number of iterations since the previous one."""
        elapsed = 1 if self.last_iteration is None else iteration - self.last_iteration
        if elapsed:
            self.iteration_count += 1
            self.length, self.last_iteration = min(self.length + 1, length), iteration
        return elapsed

    def normalize_with_merged_record(
        self, backend: Backend, batch: Batch, options: Options, iteration: int, length: int
    ) -> tuple[Tensor, Call]:
        """Pool ``batch`` by count with one record, which decays exponentially once it holds ``length`` iterations."""
        y, gamma, beta, conv, running, eps = batch
        old_length, decay = self.length, 1.0
        if (elapsed := self._start_call(iteration, length)) and old_length:
            decay = (self.length - 1) / old_length * (1 - 1 / length) ** (elapsed - 1)
        record, jacobians = self.records[0] if self.records else (create_empty_record(y), None)
        output, statistics = backend.compute_forward(
            y, gamma, beta, conv, record, jacobians, running, decay, MAX_VARIANCE_RATIO, eps
        )
        is_exact = options.exact or y.dtype == torch.float64
        is_filling = self.iteration_count <= options.window
        period = 1 if is_exact or is_filling else max(1, min(options.window // 4, MAX_REFRESH_PERIOD))
        if self.iteration_count % period == 0:
            self.records = [(statistics, self._refresh(backend, batch, statistics, jacobians, period, is_exact))]
        else:
            self.records = [(statistics, jacobians)]
        return output, Call(backend, y.shape, statistics, jacobians)

    def normalize_with_ring(self, batch: Batch, options: Options, iteration: int, length: int) -> tuple[Tensor, Call]:
        """Pool ``batch`` as the paper does: ``length`` iterations of equal weight, constant to the gradient."""
        y, gamma, beta, conv, running, eps = batch
        if self._start_call(iteration, length):
            self.records = [*self.records[1 - length :], (create_empty_record(y), None)]
        *older, (record, jacobians) = self.records
        own, mean, var = torch_backend.update_statistics(y, conv, record, jacobians, None, 1.0, math.inf, eps)
        jacobians = self._refresh(torch_backend, batch, own, jacobians, 1, options.exact or y.dtype == torch.float64)
        rows = Statistics(*own.unbind())
        is_finite, count = rows.record_share > 0, rows.value_count
        self.records[-1] = own.where(is_finite, record), jacobians
        if older:
            old_count, old_mean, old_var, record_count = _combine_ring_records(older, conv)
            share = 1 / (record_count + 1)
            mean, var, _ = combine_moments(old_mean, old_var, mean, var, share)
            rows, count = rows._replace(mean=mean, var=var, share=rows.share * share), count + old_count
        if running:
            torch_backend.update_running_stats(running, mean, var, count, is_finite & (count > 1))
        statistics = torch.stack(rows)
        output = torch_backend.normalize_batch(y, gamma, beta, statistics, eps)
        return output, Call(torch_backend, y.shape, statistics, None)

    def _refresh(
        self, backend: Backend, batch: Batch, statistics: Tensor, old: Jacobians | None, period: float, is_exact: bool
    ) -> Jacobians | None:
        conv = batch.conv
        if conv is None or conv.input is None or not (conv.is_trainable or old):  # constant weights need none
            return old
        if old is None:  # the first sample also represents any batches from before the convolution was trainable
            zeros = torch.zeros_like(conv.weight, dtype=statistics.dtype)
            old, period = Jacobians(zeros[: conv.groups], zeros), 1e30
        if is_exact:
            measured = measure_all_patches(conv, batch.y, statistics[-2])
            return torch_backend.merge_jacobians(conv, measured, statistics, old, period)
        return backend.refresh_jacobians(conv, batch.y, statistics, old, period, self.iteration_count)


def create_empty_record(y: Tensor) -> Tensor:
    return y.new_zeros(len(Statistics._fields), y.shape[1], dtype=get_statistics_dtype(y.dtype))


def normalize_without_window(backend: Backend, batch: Batch) -> tuple[Tensor, Call]:
    """BatchNorm, except that a non-finite batch or a single value leaves the running statistics unchanged."""
    y, gamma, beta, _, running, eps = batch
    output, statistics = backend.compute_forward(
        y, gamma, beta, None, create_empty_record(y), None, running, 0.0, math.inf, eps
    )
    return output, Call(backend, y.shape, statistics, None)


def _combine_ring_records(records: list[tuple[Tensor, Jacobians | None]], conv: ConvCall | None) -> tuple[Tensor, ...]:
    """Return the value count, mean and variance of equally weighted ``records``, and how many are not empty."""
    old = Statistics(*torch.stack([record for record, _ in records]).unbind(1))
    extrapolated = [
        moment
        for mean_offset, std_offset, (_, jacobians) in zip(old.mean_offset, old.std_offset, records, strict=True)
        for moment in torch_backend.extrapolate_moments(mean_offset, std_offset, jacobians, conv)
    ]
    means, stds = torch.stack(extrapolated).unflatten(0, (-1, 2)).unbind(1)
    # The second moment to first order, minus the square of the new mean.
    variances = (2 * old.var.sqrt() * stds - old.var - (means - old.mean).square()).clamp_(min=0)
    is_filled = old.value_count.sign()  # a non-finite batch leaves an empty record
    record_count = is_filled.sum(0)
    shares = is_filled / record_count.clamp(min=1)
    mean = (shares * means).sum(0)
    return old.value_count.sum(0), mean, (shares * variances.add_((means - mean).square())).sum(0), record_count
