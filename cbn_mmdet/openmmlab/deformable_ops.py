"""Fallbacks for mmcv's deformable convolution, from torchvision, and deformable attention, from mmcv's own Python."""

from functools import partial
from typing import Any

from torch import Tensor

from .op_helpers import get_torchvision_ops, prepare_grad_output, promote_to_float32, write_gradients

_MAX_OFFSET = 2.0**24  # outside any image, and within the kernel's integer range
# mmcv's keywords, in the order of torchvision's arguments
_V1_KEYS = ('dH', 'dW', 'padH', 'padW', 'dilationH', 'dilationW', 'group', 'deformable_group')
_V2_KEYS = ('stride_h', 'stride_w', 'pad_h', 'pad_w', 'dilation_h', 'dilation_w', 'group', 'deformable_group')


def deform_conv_forward(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, columns: Tensor, ones: Tensor, **options: int
) -> None:
    """Convolve ``input`` (N, C, H, W), sampled at ``offset``, into ``output``."""
    arguments = _build_arguments(promote_to_float32(output), input, weight, offset, None, None, options)
    output.copy_(get_torchvision_ops().deform_conv2d(*arguments))


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    columns: Tensor,
    **options: int,
) -> None:
    """Write ``grad_input`` and ``grad_offset``. The weight's gradient stays in the scratch buffer ``columns``."""
    gradients = _compute_gradients(grad_output, input, weight, offset, None, None, options)
    grad_input.copy_(gradients[0])
    columns.resize_as_(weight).copy_(gradients[1])
    _write_cropped(grad_offset, gradients[2])


def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    columns: Tensor,
    ones: Tensor,
    **options: int,
) -> None:
    """Write ``grad_weight``, from ``columns`` if :func:`deform_conv_backward_input` has run."""
    if columns.numel():
        grad_weight.copy_(columns)
    else:  # this gradient depends only on the weight's shape
        grad_weight.copy_(_compute_gradients(grad_output, input, grad_weight, offset, None, None, options)[1])


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    **options: int,
) -> None:
    """Convolve ``input`` (N, C, H, W), sampled at ``offset`` and multiplied by ``mask``, into ``output``."""
    arguments = _build_arguments(promote_to_float32(output), input, weight, offset, mask, bias, options)
    output.copy_(get_torchvision_ops().deform_conv2d(*arguments))


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    **options: int,
) -> None:
    """Write the five gradients of :func:`modulated_deform_conv_forward`."""
    gradients = _compute_gradients(grad_output, input, weight, offset, mask, bias, options)
    grad_input.copy_(gradients[0])
    grad_weight.copy_(gradients[1])
    _write_cropped(grad_offset, gradients[2])
    _write_cropped(grad_mask, gradients[3])
    if options['with_bias']:
        grad_bias.copy_(gradients[4])


def _compute_gradients(grad_output: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    """Return the gradients of the input, weight, offset, mask and bias."""
    grad_output = prepare_grad_output(grad_output)
    return get_torchvision_ops()._deform_conv2d_backward(grad_output, *_build_arguments(grad_output, *operands))


def _build_arguments(
    output: Tensor,
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    options: dict[str, int],
) -> list[Any]:
    """Return the arguments of torchvision's op, with the dtype and device of ``output``."""
    tensors = (
        input,
        weight,
        # A NaN crashes torchvision's kernel. mmcv's treats it as a position outside the image.
        _crop_to_output(offset, output).to(output).nan_to_num(_MAX_OFFSET).clamp(-_MAX_OFFSET, _MAX_OFFSET),
        output.new_zeros(len(input), 1) if mask is None else _crop_to_output(mask, output),
        bias if bias is not None and options['with_bias'] else output.new_zeros(len(weight)),
    )
    geometry = [options[key] for key in (_V1_KEYS if mask is None else _V2_KEYS)]
    return [*(tensor.to(output) for tensor in tensors), *geometry, mask is not None]


def _crop_to_output(tensor: Tensor, output: Tensor) -> Tensor:
    """Reshape the first elements of each sample to the output's height and width.

    DyHead passes offsets and masks that are larger than the output. mmcv's kernel reads them in this way, and the
    released weights were trained with it.
    """
    shape = tensor.shape[:2] + output.shape[2:]
    return tensor if tensor.shape == shape else tensor.flatten(1)[:, : shape[1:].numel()].reshape(shape)


def _write_cropped(destination: Tensor, gradient: Tensor) -> None:
    """Write the gradient of a tensor from :func:`_crop_to_output` to ``destination``, padded with zeros."""
    padded = gradient.new_zeros(destination.shape)
    padded.flatten(1)[:, : gradient.shape[1:].numel()] = gradient.flatten(1)
    destination.copy_(padded)


def ms_deform_attn_forward(
    value: Tensor, shapes: Tensor, level_starts: Tensor, locations: Tensor, weights: Tensor, *, im2col_step: int
) -> Tensor:
    """Sample ``value`` (N, keys, heads, C) at ``locations``, and sum with ``weights`` to (N, queries, heads * C)."""
    return _compute_attention(shapes, *map(promote_to_float32, (value, locations, weights))).to(value.dtype)


def ms_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    level_starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    *grad_inputs: Tensor,
    im2col_step: int,
) -> None:
    """Write the gradients of ``value``, ``locations`` and ``weights`` to ``grad_inputs``."""
    write_gradients(partial(_compute_attention, shapes), (value, locations, weights), grad_output, grad_inputs)


def _compute_attention(shapes: Tensor, value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch  # mmcv.ops needs these ops

    return multi_scale_deformable_attn_pytorch(value, shapes.tolist(), locations, weights)


OPS = (
    *(deform_conv_forward, deform_conv_backward_input, deform_conv_backward_parameters),
    *(modulated_deform_conv_forward, modulated_deform_conv_backward, ms_deform_attn_forward, ms_deform_attn_backward),
)
