"""Comparing a back end with the torch back end on a small input."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..internals import disable_autocast
from . import torch_backend
from .interface import Backend, ConvCall, Jacobians, RunningStats, Statistics

_TOLERANCE = 1e-2  # a refresh's matrix product may use TF32


@torch.no_grad()
def check_backend(backend: Backend, device: torch.device) -> None:
    """Raise ``ArithmeticError`` unless ``backend`` agrees with the torch back end over two steps on ``device``."""
    with disable_autocast():
        results = _run_steps(backend, device), _run_steps(torch_backend, device)
    errors = torch.stack(
        [(actual - expected).norm() / expected.norm() for actual, expected in zip(*results, strict=True)]
    )
    if not (error := errors.max().item()) < _TOLERANCE:
        raise ArithmeticError(f'the results differ from those of the torch back end by a relative error of {error:.2g}')


def _run_steps(backend: Backend, device: torch.device) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)  # the user's random stream stays untouched

    def draw_normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device='cpu').to(device)

    gamma, beta, bias = (draw_normal(4) for _ in range(3))
    weight, record = draw_normal(4, 4, 2, 2), gamma.new_zeros(len(Statistics._fields), 4)
    jacobians = Jacobians(torch.zeros_like(weight[:1]), torch.zeros_like(weight))
    running = RunningStats(beta.clone(), beta.square(), gamma.new_zeros((), dtype=torch.long), 0.1)
    results = []
    for phase in range(2):
        weight, x = weight + 0.1 * draw_normal(*weight.shape), draw_normal(2, 4, 5, 5) + phase
        conv, y = ConvCall(x, weight, bias, (1, 1), (1, 1), (1, 1), 1, True), F.conv2d(x, weight, bias, padding=1)
        output, record = backend.compute_forward(y, gamma, beta, conv, record, jacobians, running, 0.9, 8.0, 1e-5)
        gradients = backend.compute_backward(draw_normal(*y.shape), y, gamma, record, jacobians, 1e-5)
        jacobians = backend.refresh_jacobians(conv, y, record, jacobians, 1.0, phase)
        results = [output, record, *jacobians, *running[:2], *(each for each in gradients if each is not None)]
    return results
