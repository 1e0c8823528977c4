"""The fallbacks for mmcv's compiled ops."""

import itertools
import math
import sys
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from mmcv import ops
from mmdet.models.losses import focal_loss
from mmengine.utils.dl_utils.misc import mmcv_full_available

from cbn_mmdet.errors import SetupError
from cbn_mmdet.openmmlab import extension

from .helpers import needs_compiled_ops, needs_mmcv_lite

FALLBACK = extension.build_fallback()


def make_random_boxes(count):
    corner = torch.rand(count, 2) * 40 - 5
    return torch.cat([corner, corner + torch.rand(count, 2) * 20], 1)


def test_nms_matches_known_values():
    boxes = torch.tensor([[0.0, 0, 2, 2], [1, 0, 3, 2], [9, 9, 11, 11]])  # IoU 1/3, or 1/2 counting pixels
    scores = torch.tensor([0.5, 0.9, 0.7])
    assert ops.nms(boxes, scores, 0.4)[1].tolist() == [1, 2, 0]
    assert ops.nms(boxes, scores, 0.4, offset=1)[1].tolist() == [1, 2]


def test_roi_align_matches_known_values_and_passes_gradcheck():
    ramp = torch.arange(8.0).expand(1, 1, 8, 8).double().requires_grad_()
    rois = torch.tensor([[0.0, 2, 2, 6, 6]]).double()
    assert ops.roi_align(ramp, rois, 2).flatten().tolist() == [2.5, 4.5, 2.5, 4.5]
    assert torch.autograd.gradcheck(lambda x: ops.roi_align(x, rois, 2), ramp.contiguous())


@needs_mmcv_lite
def test_roi_align_gradient_is_reproducible_in_deterministic_mode(device, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    x = torch.randn(1, 8, 20, 20, device=device, requires_grad=True)
    rois = torch.cat([torch.zeros(500, 1), make_random_boxes(500)], 1).to(device)
    first, second = (torch.autograd.grad(ops.roi_align(x, rois, 7).square().sum(), x)[0] for _ in range(2))
    assert first.equal(second) and first.device == x.device


def compute_loss_and_gradient(function, logits, *arguments):
    loss = function(logits.requires_grad_(), *arguments)
    direction = torch.linspace(0, 1, loss.numel()).view_as(loss).to(loss)
    return loss, *torch.autograd.grad(loss, logits, direction)


@needs_mmcv_lite
@given(st.integers(0, 9), st.integers(1, 5), st.sampled_from([0, 0.5, 1.5, 2]), st.floats(0, 1))
def test_focal_loss_fallback_matches_mmdet_python_implementation(count, classes, gamma, alpha):
    logits, labels = 4 * torch.randn(count, classes).double(), torch.randint(classes + 1, (count,))
    weights, on_cpu = torch.rand(count), focal_loss.FocalLoss(gamma=gamma, alpha=alpha, reduction='none')
    torch.testing.assert_close(
        compute_loss_and_gradient(focal_loss.sigmoid_focal_loss, logits, labels, weights, gamma, alpha, 'none'),
        compute_loss_and_gradient(on_cpu, logits, labels, weights),
    )


@needs_mmcv_lite
@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16, torch.float32])
def test_focal_loss_matches_known_values_on_saturated_logits_with_class_weights(dtype, device):
    logits = torch.tensor([[-200.0, 200], [-200, 200]], dtype=dtype, device=device)
    labels, weights = torch.tensor([0, 1], device=device), torch.tensor([2.0, 3], device=device)
    loss = ops.sigmoid_focal_loss(logits.requires_grad_(), labels, 0.5, 0.25, weights, 'none')
    loss.sum().backward()
    assert loss.tolist() == [[100, 300], [0, 0]] and logits.grad.tolist() == [[-0.5, 1.5], [0, 0]]


@needs_mmcv_lite
def test_unavailable_op_raises_with_install_hint():
    assert not mmcv_full_available()
    with pytest.raises(SetupError, match=r'compiled op nms_rotated.*mmcv 2.2.0 works with torch 2.10'):
        ops.nms_rotated(torch.rand(3, 5), torch.rand(3), 0.5)


@needs_compiled_ops
def test_compiled_mmcv_is_not_replaced():
    assert sys.modules['mmcv._ext'].__file__.endswith(('.so', '.pyd'))


@needs_compiled_ops
@pytest.mark.parametrize('offset', [0, 1])
@pytest.mark.parametrize('count', [0, 500])
def test_nms_agrees_with_mmcv(offset, count):
    boxes, scores = make_random_boxes(count), torch.rand(count)
    assert torch.equal(FALLBACK.nms(boxes, scores, 0.4, offset), ops.nms(boxes, scores, 0.4, offset)[1])


@needs_compiled_ops
@pytest.mark.parametrize('aligned', [True, False])
@pytest.mark.parametrize('sampling_ratio', [0, 2])
def test_roi_align_agrees_with_mmcv(aligned, sampling_ratio, monkeypatch):
    x = torch.randn(2, 3, 20, 24, requires_grad=True)
    rois = torch.cat([torch.randint(2, (50, 1)), make_random_boxes(50)], 1)

    def compute_output_and_gradient():
        output = ops.roi_align(x, rois, (7, 5), 0.5, sampling_ratio, 'avg', aligned)
        return output, torch.autograd.grad(output.square().sum(), x)

    expected = compute_output_and_gradient()
    monkeypatch.setattr(import_module('mmcv.ops.roi_align'), 'ext_module', FALLBACK)
    torch.testing.assert_close(compute_output_and_gradient(), expected, rtol=1e-4, atol=1e-4)


@needs_compiled_ops
@pytest.mark.skipif(not torch.cuda.is_available(), reason='mmcv compiles its focal loss for GPUs only')
def test_focal_loss_agrees_with_mmcv(monkeypatch):
    arguments = torch.randn(50, 4).cuda(), torch.randint(5, (50,)).cuda(), 2.0, 0.25, None, 'none'
    expected = compute_loss_and_gradient(ops.sigmoid_focal_loss, *arguments)
    monkeypatch.setattr(import_module('mmcv.ops.focal_loss'), 'ext_module', FALLBACK)
    torch.testing.assert_close(compute_loss_and_gradient(ops.sigmoid_focal_loss, *arguments), expected)


def compute_output_and_gradients(function, tensors, *arguments):
    """Call ``function(*tensors, *arguments)``, and differentiate it with respect to the tensors that require it."""
    output = function(*tensors, *arguments)
    direction = torch.arange(output.numel()).sin().view_as(output).to(output)
    leaves = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    return output, torch.autograd.grad(output, leaves, direction) if leaves else ()


@pytest.fixture(params=['reference', pytest.param('compiled', marks=needs_compiled_ops)])
def assert_fallback_matches(request, monkeypatch, device):
    """Compares an op of ``mmcv.ops`` on the fallback with a reference in plain torch, or with the compiled op."""

    def compare(module_name, function, reference, tensors, *arguments, has_cpu_kernel=True):
        if request.param == 'compiled' and device == 'cpu' and not has_cpu_kernel:
            pytest.skip('mmcv compiles this op for GPUs only')
        monkeypatch.setattr(torch.backends.cudnn, 'allow_tf32', False)
        tensors = [tensor if tensor is None else tensor.to(device) for tensor in tensors]
        expected_function = reference if request.param == 'reference' else function
        expected = compute_output_and_gradients(expected_function, tensors, *arguments)
        monkeypatch.setattr(import_module(f'mmcv.ops.{module_name}'), 'ext_module', FALLBACK)
        actual = compute_output_and_gradients(function, tensors, *arguments)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)

    return compare


def make_leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def sample_bilinear(image, y, x):
    """Sample ``image`` (..., C, H, W) at ``y`` and ``x`` (..., P), as a sum over all pixels. Return (..., C, P)."""
    weight_y, weight_x = (
        (1 - (position[..., None] - torch.arange(size, device=image.device)).abs()).clamp(min=0)
        for position, size in zip((y, x), image.shape[-2:], strict=True)
    )
    return torch.einsum('...chw,...ph,...pw->...cp', image, weight_y, weight_x)


def compute_deformable_conv(input, offset, mask, weight, bias, stride, padding, dilation, groups, deform_groups):
    count, channels = input.shape[:2]
    kernel_size, size = weight.shape[2:], F.conv2d(input, weight, None, stride, padding, dilation, groups).shape[2:]
    offset = offset.flatten(1)[:, : deform_groups * kernel_size.numel() * 2 * size.numel()]
    offset = offset.view(count, deform_groups, *kernel_size, 2, *size)
    grid = torch.meshgrid(*(torch.arange(n, device=input.device) for n in (*kernel_size, *size)), indexing='ij')
    y, x = (
        (grid[axis] * dilation[axis] + grid[2 + axis] * stride[axis] - padding[axis] + offset.select(4, axis))
        for axis in (0, 1)
    )
    samples = sample_bilinear(input.unflatten(1, (deform_groups, -1)), y.flatten(2), x.flatten(2))
    if mask is not None:
        samples = samples * mask.flatten(1)[:, : y[0].numel()].view(count, deform_groups, 1, -1)
    patches = samples.reshape(count, channels * kernel_size.numel(), *size)
    return F.conv2d(patches, weight.flatten(1)[..., None, None], bias, groups=groups)


# Stride, padding, dilation, groups and offset groups. They differ between the axes, and give an output of 3 by 9.
GEOMETRY = (2, 1), (1, 2), (2, 3), 2, 3


@pytest.mark.parametrize('trainable', [(0, 1, 2), (0, 1), (2,)], ids=['all', 'frozen weight', 'only weight'])
def test_deformable_conv_matches(trainable, assert_fallback_matches):
    tensors = make_leaves((2, 6, 7, 8), (2, 36, 3, 9), (4, 3, 3, 2))
    tensors = [tensor.requires_grad_(index in trainable) for index, tensor in enumerate(tensors)]

    def reference(input, offset, weight, *geometry):
        return compute_deformable_conv(input, offset, None, weight, None, *geometry)

    assert_fallback_matches('deform_conv', ops.deform_conv2d, reference, tensors, *GEOMETRY)


@pytest.mark.parametrize('has_bias', [True, False])
@pytest.mark.parametrize('offset_size', [(3, 9), (6, 17)], ids=['output size', 'larger, as in DyHead'])
def test_modulated_deformable_conv_matches(has_bias, offset_size, assert_fallback_matches):
    *tensors, bias = make_leaves((2, 6, 7, 8), (2, 36, *offset_size), (2, 18, *offset_size), (4, 3, 3, 2), (4,))
    arguments = [*tensors, bias if has_bias else None], *GEOMETRY
    assert_fallback_matches('modulated_deform_conv', ops.modulated_deform_conv2d, compute_deformable_conv, *arguments)


@needs_mmcv_lite
@pytest.mark.parametrize('layer_type', [ops.DeformConv2dPack, ops.ModulatedDeformConv2dPack])
def test_deformable_conv_trains_under_autocast(layer_type, device):
    layer, x = layer_type(4, 4, 3, padding=1).to(device), torch.randn(2, 4, 6, 6, device=device)
    expected = compute_output_and_gradients(lambda _: layer(x), [layer.weight])
    with torch.autocast(device):
        output = layer(x)
    actual = compute_output_and_gradients(lambda _: output, [layer.weight])
    assert output.dtype == torch.get_autocast_dtype(device)
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.1, check_dtype=False)


@needs_mmcv_lite
@pytest.mark.parametrize('value', [math.nan, math.inf, -1e12])
def test_deformable_conv_treats_diverged_offsets_as_outside_the_image(value, device):
    x, weight = (tensor.to(device) for tensor in make_leaves((1, 2, 5, 5), (2, 2, 3, 3)))
    offset = torch.full((1, 18, 3, 3), value, device=device, requires_grad=True)
    output, gradients = compute_output_and_gradients(ops.deform_conv2d, [x, offset, weight])
    assert not any(tensor.any() for tensor in (output, *gradients))


def compute_deformable_attention(value, shapes, level_starts, locations, weights, im2col_step):
    output = 0
    for level, ((height, width), start) in enumerate(zip(shapes.tolist(), level_starts.tolist(), strict=True)):
        image = value[:, start : start + height * width].permute(0, 2, 3, 1).unflatten(3, (height, width))
        x, y = locations[:, :, :, level].transpose(1, 2).flatten(2, 3).unbind(-1)
        samples = sample_bilinear(image, y * height - 0.5, x * width - 0.5).unflatten(3, (locations.shape[1], -1))
        output = output + torch.einsum('nhcqp,nqhp->nqhc', samples, weights[:, :, :, level])
    return output.flatten(2)


def test_deformable_attention_matches(assert_fallback_matches):
    """mmcv's layer calls this function for CUDA tensors only."""
    function = import_module('mmcv.ops.multi_scale_deform_attn').MultiScaleDeformableAttnFunction.apply
    value, weights = make_leaves((2, 26, 3, 4), (2, 5, 3, 2, 4))
    locations = (torch.rand(2, 5, 3, 2, 4, 2) * 1.4 - 0.2).requires_grad_()
    tensors = value, torch.tensor([[4, 5], [2, 3]]), torch.tensor([0, 20]), locations, weights
    assert_fallback_matches(
        'multi_scale_deform_attn', function, compute_deformable_attention, tensors, 64, has_cpu_kernel=False
    )


def compute_roi_pool(input, rois, output_size, scale):
    def get_bin(start, end, index, count):
        start, size = start * scale, (end + 1 - start) * scale / count
        return slice(max(0, math.floor(start + index * size)), max(0, math.ceil(start + (index + 1) * size)))

    output = input.new_zeros(len(rois), input.shape[1], *output_size) + 0 * input.sum()
    for index, (image, left, top, right, bottom) in enumerate(rois.tolist()):
        for y, x in itertools.product(*map(range, output_size)):
            rows, columns = get_bin(top, bottom, y, output_size[0]), get_bin(left, right, x, output_size[1])
            if (values := input[int(image), :, rows, columns]).numel():
                output[index, :, y, x] = values.amax((1, 2))
    return output


@pytest.mark.parametrize('count', [1, 30])
def test_roi_pool_matches(count, assert_fallback_matches):
    tensors = *make_leaves((2, 3, 14, 16)), torch.cat([torch.randint(2, (count, 1)), make_random_boxes(count)], 1)
    assert_fallback_matches('roi_pool', ops.roi_pool, compute_roi_pool, tensors, (3, 2), 0.5, has_cpu_kernel=False)


@needs_mmcv_lite
def test_roi_pool_accepts_no_rois_and_inverted_rois():
    x = torch.ones(1, 2, 8, 8, requires_grad=True)
    assert ops.roi_pool(x, torch.zeros(0, 5), 2).shape == (0, 2, 2, 2)
    output, (gradient,) = compute_output_and_gradients(ops.roi_pool, [x, torch.tensor([[0, 4.6, 1, 3.4, 5]])], 2)
    assert not output.any() and not gradient.any()


def compute_carafe(features, masks, kernel_size, groups, scale):
    padded, (height, width) = F.pad(features, [kernel_size // 2] * 4), features.shape[2:]
    masks = masks.unflatten(1, (groups, kernel_size, kernel_size)).repeat_interleave(features.shape[1] // groups, 1)
    return sum(
        F.interpolate(padded[:, :, y : y + height, x : x + width], scale_factor=scale) * masks[:, :, y, x]
        for y, x in itertools.product(range(kernel_size), repeat=2)
    )


def test_carafe_matches(assert_fallback_matches):
    tensors = make_leaves((2, 6, 4, 5), (2, 18, 8, 10))
    assert_fallback_matches('carafe', ops.carafe, compute_carafe, tensors, 3, 2, 2, has_cpu_kernel=False)


@pytest.mark.filterwarnings('ignore:This overload of addmm is deprecated')
def test_masked_conv_matches(assert_fallback_matches):
    def reference(features, mask, weight, bias, padding):
        return F.conv2d(features, weight, bias, padding=padding) * mask

    tensors = torch.randn(1, 3, 5, 6), torch.rand(1, 5, 6) > 0.5, torch.randn(4, 3, 3, 5), torch.randn(4)
    assert_fallback_matches('masked_conv', ops.masked_conv2d, reference, tensors, (1, 2), has_cpu_kernel=False)


@pytest.mark.parametrize(
    ('method', 'expected'), [('naive', []), ('linear', [0.8 * 2 / 3]), ('gaussian', [0.8 * math.exp(-2 / 9)])]
)
def test_soft_nms_matches_known_values(method, expected):
    boxes = torch.tensor([[0.0, 0, 2, 2], [1, 0, 3, 2], [9, 9, 11, 11]])  # IoU 1/3
    scores = torch.tensor([0.8, 0.9, 0.7])
    detections, indices = ops.soft_nms(boxes, scores, 0.3, 0.5, method=method)
    assert indices.tolist() == [1, 2, 0][: 2 + len(expected)] and detections[:, :4].equal(boxes[indices])
    assert detections[:, 4].tolist() == pytest.approx([0.9, 0.7, *expected])
    assert ops.nms_match(torch.column_stack([boxes, scores]).numpy(), 0.3)[0].tolist() == [1, 0]
    assert scores.tolist() == pytest.approx([0.8, 0.9, 0.7])


@needs_compiled_ops
@pytest.mark.parametrize('method', ['naive', 'linear', 'gaussian'])
@pytest.mark.parametrize(('count', 'offset'), [(0, 0), (200, 0), (200, 1)])
def test_soft_nms_and_nms_match_agree_with_mmcv(method, count, offset, monkeypatch):
    boxes, scores = make_random_boxes(count), torch.rand(count)

    def compute_results():
        groups = ops.nms_match(torch.column_stack([boxes, scores]), 0.3)
        return ops.soft_nms(boxes, scores, 0.3, 0.5, 0.05, method, offset), groups

    expected = compute_results()
    monkeypatch.setattr(import_module('mmcv.ops.nms'), 'ext_module', FALLBACK)
    torch.testing.assert_close(compute_results(), expected)
