"""Small models and loops, and a slow reference that shares no code with the layer."""

import torch
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from cbn_mmdet import CBN

HAS_TORCHSCRIPT = hasattr(torch.jit, 'script')  # not in torch 2.16; .ci/compiled-mmcv has an older one


def build_block(conv=None, dtype=torch.float64, **options):
    conv = conv or nn.Conv2d(3, 4, 3, padding=1)
    norm = CBN(conv.out_channels, **{'window': 3, **options})
    if norm.affine:
        nn.init.uniform_(norm.weight, 0.5, 1.5)
        nn.init.normal_(norm.bias)
    return nn.Sequential(conv, norm).to(dtype)


def build_deep_block(**options):
    second = nn.Conv2d(4, 3, 3, padding=1, padding_mode='reflect')
    return nn.Sequential(build_block(**options), nn.ReLU(), build_block(second, **options))


def make_well_conditioned(conv):
    conv.weight.data += 0.2 * conv.weight.sign()  # a channel of almost no variance would magnify rounding
    return conv


def draw_pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def draw_conv_arguments(draw):
    groups = draw(st.integers(1, 3))
    padding = draw(draw_pairs(0, 3) | st.sampled_from(['same', 'valid']))
    return dict(
        in_channels=groups * draw(st.integers(1, 3)),
        out_channels=groups * draw(st.integers(1, 3)),
        kernel_size=draw(draw_pairs(1, 4)),
        stride=1 if isinstance(padding, str) else draw(draw_pairs(1, 3)),
        padding=padding,
        dilation=draw(draw_pairs(1, 2)),
        groups=groups,
        bias=draw(st.booleans()),
        padding_mode=draw(st.sampled_from(['zeros', 'zeros', 'reflect', 'replicate', 'circular'])),
    )


def create_batches(count, shape=(2, 3, 6, 5), dtype=torch.float64, device='cpu'):
    """Batches whose statistics differ, so that pooling the wrong ones changes the result."""
    return [
        (torch.randn(shape) * (0.5 + torch.rand(1)) + torch.randn(1, shape[1], 1, 1)).to(device, dtype)
        for _ in range(count)
    ]


def compute_loss(output):
    weights = torch.arange(output.numel(), device=output.device, dtype=torch.float64).sin().view(output.shape)
    return (output * weights + 0.1 * output.double().square()).sum()


def run_step(model, x, lr=0.0, forward=None):
    """One iteration. Returns the output, all gradients and the buffers after it."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    output = (forward or model)(x)
    compute_loss(output).backward()
    result = {'output': output.detach(), 'input': x.grad}
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.grad is not None:
                result[name] = parameter.grad.clone()
                parameter -= lr * parameter.grad
    return {**result, **{name: buffer.clone() for name, buffer in model.named_buffers()}}


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=1e-9, atol=1e-10)


def compute_relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def get_iteration_weights(iterations, window):
    """Return the weight of each iteration's values in the default mode, during the last one."""
    weights = []
    for index in range(iterations):
        weights = [weight * (1 - 1 / window) if index >= window else weight for weight in weights] + [1.0]
    return weights


def assert_is_weighted_bn(model, xs):
    """The defining identity: with constant weights, BatchNorm over all batches, and the loss on the newest."""
    for end in range(1, len(xs) + 1):
        actual, expected = run_step(model, xs[end - 1]), run_reference_step(*model, xs[:end])
        assert_same({name: actual[name] for name in expected}, expected)


def compute_reference_output(conv, norm, xs, weights):
    ys = [conv(x) for x in xs]
    # Sizes may differ, so the batches are joined along one axis of positions.
    values = torch.cat([y.transpose(0, 1).flatten(1) for y in ys], 1)
    if set(weights) == {1}:
        normalized = nn.functional.batch_norm(values[None], None, None, norm.weight, norm.bias, True, 0.0, norm.eps)[0]
    else:
        shares = torch.cat([y.new_full((y[:, 0].numel(),), weight) for y, weight in zip(ys, weights, strict=True)])
        shares = shares / shares.sum()
        centered = values - (values @ shares)[:, None]
        normalized = centered / (centered.square() @ shares + norm.eps).sqrt()[:, None]
        if norm.affine:
            normalized = normalized * norm.weight[:, None] + norm.bias[:, None]
    newest = ys[-1].transpose(0, 1)
    return normalized[:, -newest[0].numel() :].reshape(newest.shape).transpose(0, 1)


def run_reference_step(conv, norm, xs, weights=None):
    x = xs[-1].detach().requires_grad_()
    output = compute_reference_output(conv, norm, [*xs[:-1], x], weights or get_iteration_weights(len(xs), norm.window))
    leaves = {
        f'{index}.{name}': leaf for index, part in enumerate((conv, norm)) for name, leaf in part.named_parameters()
    }
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    gradients = torch.autograd.grad(compute_loss(output), [x, *leaves.values()])
    return {'output': output.detach(), **dict(zip(['input', *leaves], gradients, strict=True))}


class TaylorReference(nn.BatchNorm2d):
    """The three modes as Taylor expansions, from full autograd Jacobians and stored old weights."""

    def __init__(self, conv, norm):
        super().__init__(norm.num_features, dtype=torch.float64, device=conv.weight.device)
        self.load_state_dict(norm.state_dict())
        self.options, self.records, self.holder = norm.options, [], [conv]
        conv.register_forward_pre_hook(lambda _, args: setattr(self, 'x', args[0].detach()))

    def forward(self, y):
        conv, mode, window = self.holder[0], self.options.mode, self.options.window
        parameters, is_merged = tuple(conv.parameters()), mode == 'differentiable'
        decay = 1 - 1 / window if is_merged and self.num_batches_tracked >= window else 1

        def stack_moments(mean, var):
            return torch.stack([mean, var + mean**2, var.sqrt()])

        def pool_moments(y, parameters, records):
            counts, means, variances = [y[:, 0].numel()], [y.mean((0, 2, 3))], [y.var((0, 2, 3), correction=0)]
            for count, values, jacobians, old in records:
                if mode != 'naive':
                    values = values + sum(
                        jacobian.flatten(2) @ (now - then).flatten()
                        for jacobian, now, then in zip(jacobians, parameters, old, strict=True)
                    )
                mean, square, std = values if is_merged else values.detach()
                counts.append(count * decay)
                means.append(mean)
                variances.append(std**2 if is_merged else torch.maximum(square, mean**2) - mean**2)
            shares = y.new_tensor(counts if is_merged else [1] * len(counts))
            shares, means = shares / shares.sum(), torch.stack(means)
            mean = shares @ means
            return sum(counts), mean, shares @ (torch.stack(variances) + (means - mean) ** 2)

        def compute_record(weight, bias=None):
            """A merged record expands the whole pool, and any other its own batch."""
            out = conv._conv_forward(self.x, weight, bias)
            return stack_moments(
                *pool_moments(out, (weight, bias)[: len(parameters)], self.records if is_merged else [])[1:]
            )

        size, mean, var = pool_moments(y, parameters, self.records)
        old = tuple(parameter.detach().clone() for parameter in parameters)
        record = (
            size if is_merged else y[:, 0].numel(),
            compute_record(*old),
            torch.autograd.functional.jacobian(compute_record, old),
            old,
        )
        self.records = [record, *self.records][: 1 if is_merged else window - 1]
        self.running_mean.lerp_(mean.detach(), self.momentum)
        self.running_var.lerp_(var.detach() * size / (size - 1), self.momentum)
        self.num_batches_tracked += 1
        scale = self.weight / (var + self.eps).sqrt()
        return (y - mean[:, None, None]) * scale[:, None, None] + self.bias[:, None, None]
