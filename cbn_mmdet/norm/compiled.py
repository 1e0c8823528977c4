"""The layer under ``torch.compile``: one opaque operator for each pass, which runs the code of eager training.

The graph therefore never changes from step to step, and on CUDA it launches the same kernels.
"""

from typing import Any

import torch
from torch import Tensor

from .conv_hooks import Tag
from .internals import get_version, is_recomputation, may_have_backward
from .layer import CBN, layers_by_id
from .ops.interface import ConvCall, get_memory_format, make_dense

_TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout)
_order = torch.zeros((), device='cpu')  # each call claims to modify this, so that none is removed, merged or reordered


def trace_forward(layer: CBN, y: Tensor, gamma: Tensor, beta: Tensor, buffers: Any, tag: Tag | None) -> Tensor:
    """Add a training call of ``layer`` to the graph. The arguments are those of ``TrainingState.run_forward``."""
    if _is_exporting():
        raise RuntimeError('A CBN layer cannot be exported in training mode. Call model.eval() first.')
    tensors: list[Tensor | None] = [None] * 3
    integers, weight, bias = [], None, None
    if tag is not None and tag.call is not None:
        conv, layer.state.source = tag.call, tag.module
        tensors = [None if tensor is None else tensor.detach() for tensor in conv[:3]]
        modification_count = get_version(y) - tag.version  # known only when the graph runs
        integers = [modification_count, id(tag.module), conv.groups, int(conv.is_trainable)]
        integers += [*conv.stride, *conv.padding, *conv.dilation]
        if conv.is_trainable and layer.options.is_differentiable:
            weight, bias = conv.weight, conv.bias
    inputs = y.detach(), gamma.detach(), beta.detach()
    output, index = _run_forward(_order, list(buffers), id(layer), *inputs, *tensors, integers, torch.is_grad_enabled())
    return _AttachGradient.apply(output, index, id(layer), y, gamma, beta, weight, bias)


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()  # traced by torch 2.10, this is true in any compilation


class _AttachGradient(torch.autograd.Function):
    """An operator that modifies its arguments cannot have a derivative of its own."""

    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        index: Tensor,
        layer_id: int,
        y: Tensor,
        gamma: Tensor,
        beta: Tensor,
        weight: Any,
        bias: Any,
    ) -> Tensor:
        ctx.layer_id, ctx.has_bias = layer_id, bias is not None
        ctx.save_for_backward(index, y, gamma, weight)
        return output.clone()  # a view could not be modified in place; Inductor removes the copy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *gradients, grad_weight, grad_bias = _run_backward(ctx.layer_id, grad, *ctx.saved_tensors)
        has_weight = ctx.saved_tensors[3] is not None
        return None, None, None, *gradients, grad_weight if has_weight else None, grad_bias if ctx.has_bias else None


@torch.library.custom_op('cbn::forward', mutates_args=('order', 'buffers'), tags=_TAGS)
def _run_forward(
    order: Tensor,
    buffers: list[Tensor],
    layer_id: int,
    y: Tensor,
    gamma: Tensor,
    beta: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    integers: list[int],
    is_grad_enabled: bool,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the index of the call in the layer's log."""
    layer, conv, source_id = layers_by_id[layer_id], None, None
    if weight is not None and not integers[0]:
        source_id, groups, is_trainable = integers[1:4]
        stride, padding, dilation = (tuple(integers[start : start + 2]) for start in (4, 6, 8))
        conv = ConvCall(x, weight, bias, stride, padding, dilation, groups, bool(is_trainable))
    has_backward = is_grad_enabled or may_have_backward()
    output, call = layer.state.run_forward(layer, make_dense(y), gamma, beta, buffers, conv, source_id, has_backward)
    if has_backward and not is_recomputation():
        layer.state.log.add_call(call, is_held_by_graph=False)
    return output, torch.tensor(call.index, device='cpu')


@_run_forward.register_fake
def _allocate_forward_outputs(order: Tensor, buffers: Any, layer_id: int, y: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(y, memory_format=get_memory_format(y)), order.new_empty((), dtype=torch.long)


@torch.library.custom_op('cbn::backward', mutates_args=(), tags=_TAGS)
def _run_backward(
    layer_id: int, grad: Tensor, index: Tensor, y: Tensor, gamma: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of ``y``, gamma, beta, and the convolution's weight and bias."""
    layer = layers_by_id[layer_id]
    call = layer.state.log.find_call(int(index))
    gradients = layer.state.run_backward(layer, call, grad, make_dense(y), gamma, weight is not None)
    outputs = []
    for gradient, (reference, memory_format) in zip(gradients, _describe_gradients(y, gamma, weight), strict=True):
        if gradient is None:
            outputs.append(torch.zeros_like(reference, memory_format=memory_format))
        else:
            outputs.append(gradient.to(reference.dtype).contiguous(memory_format=memory_format))
    return tuple(outputs)  # type: ignore[return-value]


@_run_backward.register_fake
def _allocate_gradients(layer_id: int, grad: Tensor, index: Tensor, y: Tensor, gamma: Tensor, weight: Any) -> Any:
    descriptions = _describe_gradients(y, gamma, weight)
    return tuple(torch.empty_like(reference, memory_format=memory_format) for reference, memory_format in descriptions)


def _describe_gradients(y: Tensor, gamma: Tensor, weight: Tensor | None) -> list[tuple[Tensor, torch.memory_format]]:
    """Return for each gradient a tensor with its shape and dtype, and its memory format.

    Inductor converts the weight to the format of ``y`` in the forward graph only, and the Jacobians have that format.
    """
    vector, memory_format = (gamma, torch.contiguous_format), get_memory_format(y)
    return [(y, memory_format), vector, vector, vector if weight is None else (weight, memory_format), vector]
