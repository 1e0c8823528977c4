"""A layer's training state, and the logic of one forward and one backward call, for eager and compiled training."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

from .assembly import get_qualified_name
from .call_log import Call, CallLog
from .clock import Clock
from .internals import disable_autocast, is_recomputation
from .ops import select_backend
from .ops.interface import (
    Backend,
    ConvCall,
    Gradients,
    Jacobians,
    RunningStats,
    get_memory_format,
    make_dense,
)
from .recalibration import accumulate_batch_moments, average_batch_moments
from .windows import Batch, Window, normalize_without_window

if TYPE_CHECKING:
    from .layer import CBN

_NO_CONVOLUTION = (
    'trains as plain BatchNorm: its input is not the unchanged output of a Conv2d, so old statistics cannot be '
    'corrected. Put it directly after one convolution of the same model. If it is there already, call '
    'convert_to_cbn(model) once the model is assembled.'
)
_SEVERAL_SOURCES = 'cannot pool all its calls, as it follows several modules in turn. Give each its own CBN layer.'


class TrainingState:
    """Not made of buffers, since EMA and DDP would average or overwrite those.

    Attributes:
        source: The convolution that the layer last followed.
        window: None until the layer has been called in a way that it can pool.
        backend: The back end of the last call.
    """

    def __init__(self, iteration: int = -1, source: nn.Module | None = None, window: Any = None) -> None:
        self.log = CallLog(iteration)
        self.clock: Clock | None = None
        self.source, self.window = source, Window(**window) if window else None
        self.backend: Backend | None = None
        self.has_pruned_hooks = False
        self._source_ids = [id(source)] if source is not None else []  # the convolution, then the one before it
        self._warnings: set[str] = set()
        if self.window:
            self.window.records = [(record, pair and Jacobians(*pair)) for record, pair in self.window.records]

    def get_arguments(self) -> dict[str, Any]:
        """Return the constructor's arguments for a copy, in built-in types. A copy has no clock or pending calls."""
        window = None
        if self.window:
            records = [(record, jacobians and tuple(jacobians)) for record, jacobians in self.window.records]
            window = dict(vars(self.window), records=records)
        return dict(iteration=self.log.iteration, source=self.source, window=window)

    def run_forward(
        self,
        layer: 'CBN',
        y: Tensor,
        gamma: Tensor,
        beta: Tensor,
        buffers: Sequence[Any],
        conv: ConvCall | None,
        source_id: int | None,
        has_backward: bool,
    ) -> tuple[Tensor, Call]:
        """Normalize one batch, with autograd disabled.

        Args:
            layer: The owner of this state.
            y: N x C x H x W, contiguous or ``channels_last``.
            gamma, beta: C each.
            buffers: The running mean, variance and batch count, or empty if the layer tracks none.
            conv, source_id: The call that produced ``y`` and the ``id`` of its module, or None if there is none.
            has_backward: Whether a backward pass may follow.

        Returns:
            The output, shaped like ``y``, and the call, which the caller adds to the log if it is new.
        """
        options, eps, momentum = layer.options, float(layer.eps), layer.momentum
        if is_recomputation():
            call = self.log.find_recomputed_call(y)
            return call.backend.normalize_batch(y, gamma, beta, call.statistics, eps), call
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise_unsupported(
                layer, 'does different work from step to step, so a CUDA graph cannot capture its training'
            )
        self.log.start_call(y.numel(), self.clock)
        length = options.get_window_length((self.clock or self.log).iteration, layer.get_burnin_iters())
        if conv and options.mode == 'naive':
            conv = None
        elif conv and not conv.weight.is_contiguous():
            conv = conv._replace(weight=make_dense(conv.weight))
        window = self._get_window(layer, y, conv, source_id)
        backend = self.backend = select_backend(y, options)

        running = RunningStats(*buffers, momentum or 0.0) if buffers else None  # type: ignore[call-arg]
        is_pooling = window is not None and length > 1
        is_recalibration = momentum is None or (momentum == 1 and is_pooling and not has_backward)
        batch = Batch(y, gamma, beta, conv, None if is_recalibration else running, eps)
        with disable_autocast():
            if window is None or not is_pooling:
                output, call = normalize_without_window(backend, batch)
            elif options.is_differentiable:
                output, call = window.normalize_with_merged_record(backend, batch, options, self.log.iteration, length)
            else:
                output, call = window.normalize_with_ring(batch, options, self.log.iteration, length)

        count, totals = y.numel() // y.shape[1], None
        if running and is_recalibration and not is_pooling:
            average_batch_moments(running, call.statistics, count)
        elif running and is_recalibration and window:
            # PreciseBN reads the buffers after each forward pass of the model, which may cover several pyramid levels.
            totals = window.recalibration if momentum is None or self.log.is_smaller_level else None
            totals = accumulate_batch_moments(running, call.statistics, count, totals, momentum is None)
        if window:
            window.recalibration = totals
        return output, call

    def run_backward(
        self, layer: 'CBN', call: Call, grad: Tensor, y: Tensor, gamma: Tensor, trains_conv: bool
    ) -> Gradients:
        """Differentiate ``call``. ``trains_conv`` says whether the convolution's weight or bias needs a gradient."""
        call.is_finished = self.log.has_ended = True
        jacobians, window = None, self.window
        if trains_conv and window and window.records and layer.options.is_differentiable:
            jacobians = call.jacobians or window.records[0][1]
        grad = grad.contiguous(memory_format=get_memory_format(y))
        return call.backend.compute_backward(grad, y, gamma, call.statistics, jacobians, float(layer.eps))

    def _get_window(self, layer: 'CBN', y: Tensor, conv: ConvCall | None, source_id: int | None) -> Window | None:
        if layer.options.mode != 'naive' and layer.options.window > 1:
            if source_id is None:
                self._warn_once(layer, _SEVERAL_SOURCES if self._source_ids else _NO_CONVOLUTION)
                return None
            if not self._source_ids or source_id != self._source_ids[0]:
                if source_id in self._source_ids:
                    self._warn_once(layer, _SEVERAL_SOURCES)
                self.window, self._source_ids = None, [source_id, *self._source_ids[:1]]
        if self.window is None or not self.window.adapt_records(y, conv.weight if conv else None):
            self.window = Window()
        return self.window

    def _warn_once(self, layer: 'CBN', problem: str) -> None:
        if problem not in self._warnings:
            self._warnings.add(problem)
            warnings.warn(f'The CBN layer {get_qualified_name(layer)} {problem}', stacklevel=2)


def raise_unsupported(layer: nn.Module, problem: str) -> NoReturn:
    raise RuntimeError(
        f'The CBN layer {get_qualified_name(layer)} {problem}. '
        'Put it in evaluation mode for this, or use BN or GN there.'
    )
