"""The CBN module, and the autograd function of its eager training."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.modules.batchnorm import _BatchNorm

from .assembly import get_qualified_name, install_registration_hook, iter_ancestors, record_parents, remove_model_hooks
from .clock import Clock
from .conv_hooks import paired_convs, pop_tag
from .internals import get_version, is_in_torch_func, is_recomputation, may_have_backward
from .migration import PICKLE_VERSION, migrate_state
from .ops.interface import get_statistics_dtype, make_dense
from .options import DEFAULT_WINDOWS, Mode, Options, reject_unknown_arguments
from .state import TrainingState, raise_unsupported

layers_by_id: weakref.WeakValueDictionary[int, 'CBN'] = weakref.WeakValueDictionary()
"""For the operators of a compiled graph, whose arguments cannot be modules."""


# mmengine's init_cfg matches direct bases only, so layer='_BatchNorm' needs the second one.
class CBN(nn.BatchNorm2d, _BatchNorm):
    r"""Cross-Iteration Batch Normalization (Yao et al., CVPR 2021) of a convolution's output.

    .. math:: \mathrm{out} = \gamma \frac{y - M}{\sqrt{V + \epsilon}} + \beta

    In training, :math:`M` and :math:`V` are each channel's mean and variance over about ``window``
    iterations and all calls in them, with older ones corrected for the change in the convolution's weights.
    Evaluation and the state dict are those of :class:`torch.nn.BatchNorm2d`.

    Every training-mode forward pass pools, with or without gradients. An empty batch changes no statistics, and
    neither does a channel with a non-finite value.

    Args:
        num_features, eps, momentum, affine, track_running_stats, device, dtype: As in BatchNorm2d.
        window: The newest iteration has the share ``1 / window``. The default is 16, or 8 in the other two modes.
        mode: ``'differentiable'`` merges old iterations into one record that decays, and sends gradient through
            it to the convolution; ``'paper'`` is the published method, on the last ``window`` iterations;
            ``'naive'`` pools those without correction.
        burnin_iters, burnin_epochs: Plain BatchNorm until then; give at most one. The default is none
            for ``'differentiable'``, and otherwise the first quarter of training.
        burnin_ramp: Grow the window linearly during the burn-in, instead of switching at its end.
        exact: Measure how the statistics depend on the weights at every position of every batch, instead of on
            a sample. The default is True for ``'paper'``. float64 is always exact.

    Shape:
        Input and output: :math:`(N, C, H, W)`.

    Example:
        >>> net = nn.Sequential(nn.Conv2d(3, 8, 3), CBN(8))
        >>> net(torch.randn(2, 3, 16, 16)).shape
        torch.Size([2, 8, 14, 14])
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        window: int | None = None,
        mode: Mode = 'differentiable',
        burnin_iters: int | None = None,
        burnin_epochs: float | None = None,
        burnin_ramp: bool = False,
        exact: bool | None = None,
        **unknown: Any,
    ) -> None:
        reject_unknown_arguments(unknown)
        window = DEFAULT_WINDOWS.get(mode, 1) if window is None else window
        self.options = Options(
            window, mode, burnin_iters, burnin_epochs, burnin_ramp, mode == 'paper' if exact is None else exact
        )
        self._initialize_state(TrainingState())
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)

    def _initialize_state(self, state: TrainingState) -> None:
        install_registration_hook(CBN)
        self.state = state
        layers_by_id[id(self)] = self

    @property
    def window(self) -> int:
        return self.options.window

    @property
    def mode(self) -> Mode:
        return self.options.mode

    @property
    def pooled_iterations(self) -> int:
        """The number of iterations in the window so far, up to ``window``."""
        return self.state.window.length if self.state.window else 0

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):  # stay a leaf under torch.fx, as BatchNorm does
            tracer: Any = input.tracer
            return tracer.create_proxy('call_module', tracer.path_of_module(self), (input,), {})
        if not self.training:
            return super().forward(input)
        if input.dim() != 4 or input.shape[1] != self.num_features:
            raise ValueError(
                f'The CBN layer {get_qualified_name(self)} expects an input of shape (N, {self.num_features}, H, W), '
                f'but got {tuple(input.shape)}. It normalizes the output of a Conv2d; for other inputs '
                "use type='BN1d', 'BN3d' or 'GN'."
            )
        tag, gamma, beta = pop_tag(input), self.weight, self.bias
        if input.numel() == 0:
            return F.batch_norm(input, None, None, gamma, beta, True, 0.0, self.eps)
        if gamma is None:
            gamma = input.new_ones(self.num_features, dtype=get_statistics_dtype(input.dtype))
        if beta is None:
            beta = torch.zeros_like(gamma)
        buffers = (self.running_mean, self.running_var, self.num_batches_tracked) if self.track_running_stats else ()
        if torch.compiler.is_compiling():
            from .compiled import trace_forward  # imports the compiler, which takes seconds

            return trace_forward(self, input, gamma, beta, buffers, tag)

        if is_in_torch_func():
            raise_unsupported(self, 'keeps state from call to call, so it cannot train under torch.func')
        conv = source_id = weight = bias = None
        if tag and tag.call and tag.version == get_version(input):
            conv, source_id, self.state.source = tag.call, id(tag.module), tag.module
            if tag.module not in paired_convs:
                paired_convs.add(tag.module)
            if self.options.is_differentiable:
                weight, bias = conv.weight, conv.bias
        arguments = buffers, conv, source_id, may_have_backward()
        return _CBNFunction.apply(
            make_dense(input), gamma, beta, weight, bias, self, torch.is_grad_enabled(), arguments
        )

    def get_burnin_iters(self) -> int:
        """Return the length of the burn-in in iterations."""
        burnin_iters = self.options.get_burnin_iters(self.state.clock)
        if burnin_iters is None:
            cause = (
                f'burnin_epochs={self.options.burnin_epochs} requires Clock.iters_per_epoch'
                if self.options.burnin_epochs
                else f'mode={self.mode!r} burns in for a quarter of training, which requires Clock.max_iters'
            )
            raise ValueError(
                f'The CBN layer {get_qualified_name(self)} cannot compute its burn-in: {cause}, which is not set. '
                'Set burnin_iters (0 for no burn-in), or call attach_clock(model, clock).'
            )
        return burnin_iters

    def reset_running_stats(self) -> None:
        super().reset_running_stats()
        self.state.window = None

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.state.window = None  # the records describe the weights that were just replaced

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> 'CBN':
        if (window := self.state.window) and window.records:
            target = fn(window.records[0][0].new_empty(0))
            if target.device != window.records[0][0].device:  # free the old device's memory now
                window.convert_records(target.device, get_statistics_dtype(target.dtype), None)
        return super()._apply(fn, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        own = dict(pickle_version=PICKLE_VERSION, options=vars(self.options), state=self.state.get_arguments())
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        migrate_state(state)
        super().__setstate__(dict(state, options=Options(**state['options'])))
        self._initialize_state(TrainingState(**state['state']))

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise RuntimeError(
            f'nn.DataParallel copies the CBN layer {get_qualified_name(self)} for each step, so it cannot '
            'keep a window. Use DistributedDataParallel.'
        )

    def extra_repr(self) -> str:
        options = ', '.join(
            f'{name}={value!r}'
            for name, value in vars(self.options).items()
            if value is not None and value is not False
        )
        return f'{super().extra_repr()}, {options}'


class _CBNFunction(torch.autograd.Function):
    """``weight`` and ``bias`` are the convolution's. They are inputs only to get the gradient through the record."""

    @staticmethod
    def forward(
        ctx: Any,
        y: Tensor,
        gamma: Tensor,
        beta: Tensor,
        weight: Any,
        bias: Any,
        layer: CBN,
        is_grad_enabled: bool,
        arguments: Any,
    ) -> Tensor:
        output, ctx.call = layer.state.run_forward(layer, y, gamma, beta, *arguments)
        if arguments[-1] and not is_recomputation():
            layer.state.log.add_call(ctx.call, is_held_by_graph=is_grad_enabled and any(ctx.needs_input_grad))
        ctx.layer = layer
        ctx.save_for_backward(y, gamma)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, (needs_weight, needs_bias) = ctx.layer, ctx.needs_input_grad[3:5]
        if torch.is_grad_enabled():
            raise_unsupported(layer, 'has no second derivative, so it does not support create_graph=True')
        gradients = layer.state.run_backward(layer, ctx.call, grad, *ctx.saved_tensors, needs_weight or needs_bias)
        if not layer.state.has_pruned_hooks:
            _prune_conv_hooks(list(iter_ancestors(layer))[-1])
        conv_gradients = gradients.weight if needs_weight else None, gradients.bias if needs_bias else None
        return *gradients[:3], *conv_gradients, None, None, None


def _prune_conv_hooks(model: nn.Module) -> None:
    """Remove the hooks of convolutions that a whole forward pass has shown to feed no CBN layer."""
    layers = [layer for _, layer in named_cbn_layers(model)]
    remove_model_hooks(model, [layer for layer in layers if not layer.state.log.call_count])
    for layer in layers:
        layer.state.has_pruned_hooks = layer.state.log.call_count > 0


def named_cbn_layers(model: nn.Module) -> Iterator[tuple[str, CBN]]:
    """Yield the dotted name and the module of each CBN layer in ``model``."""
    return ((name, module) for name, module in model.named_modules() if isinstance(module, CBN))


def attach_clock(model: nn.Module, clock: Clock | None) -> None:
    """Make the CBN layers of a model follow a trainer's iterations.

    Args:
        model: Any module.
        clock: Advanced by the trainer. With None, each layer counts its own iterations.
    """
    record_parents(model.modules())
    for _, layer in named_cbn_layers(model):
        layer.state.clock = clock
