"""What the fallback ops share."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..errors import SetupError


def get_torchvision_ops() -> Any:
    import torchvision  # noqa: F401  registers the ops; imported late because it is slow

    return torch.ops.torchvision


def promote_to_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def prepare_grad_output(grad_output: Tensor) -> Tensor:
    """Promote ``grad_output``. In deterministic mode move it to the CPU, as torchvision's GPU kernels use atomics."""
    return promote_to_float32(grad_output.cpu() if torch.are_deterministic_algorithms_enabled() else grad_output)


def write_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad_output: Tensor, grad_inputs: Sequence[Tensor]
) -> None:
    """Recompute ``function(*inputs)``, and write the gradient of each of ``inputs`` to ``grad_inputs``."""
    leaves = [promote_to_float32(tensor.detach()).requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        output = function(*leaves)
    for grad_input, gradient in zip(grad_inputs, torch.autograd.grad(output, leaves, grad_output), strict=True):
        grad_input.copy_(gradient)


def raise_unavailable(name: str, user: str = 'This model') -> NoReturn:
    """Raise SetupError for the op ``name``, which ``user`` needs and which has no fallback."""
    raise SetupError(
        f"{user} needs mmcv's compiled op {name}, which mmcv-lite lacks. Choose a model without it, or use a new "
        'environment with a compiled mmcv, which needs an older torch: mmcv 2.2.0 works with torch 2.10.'
    )
