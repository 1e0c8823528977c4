"""The interface of a back end, and the values that pass through it. Shapes: C channels, G groups."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

SAMPLE_COUNT = 512
"""The positions from which a sampled refresh estimates the Jacobians."""
MIN_SAMPLED_VARIANCE = 0.25
"""A sample with a smaller fraction of a channel's variance is scaled up as if it had this fraction."""
MIN_EPS = 1e-10
"""The least variance against which a batch is bounded, so that a record can grow from zero if ``eps`` is 0."""


class Statistics(NamedTuple):
    """The rows of the tensor that a forward pass returns. Each has C values.

    The first three are the record after the call. At the weight ``W`` and the bias ``b`` it has the mean
    ``Jacobians.mean . W + b + mean_offset`` and the standard deviation ``Jacobians.std . W + std_offset``. The offsets
    take every batch, so both are exact at the newest weights although the Jacobians are sampled.
    """

    value_count: Tensor
    mean_offset: Tensor
    std_offset: Tensor
    record_share: Tensor  # the batch's weight in the new record; 0 or NaN if the batch is not finite
    share: Tensor  # the batch's weight in mean and var
    mean: Tensor  # mean and var normalize the batch
    var: Tensor
    mean_delta: Tensor  # the old record's mean minus mean
    old_std: Tensor
    batch_mean: Tensor
    batch_var: Tensor


class Jacobians(NamedTuple):
    """The derivatives of a record's moments with respect to the weight, in the weight's memory format."""

    mean: Tensor  # G x the weight's other axes: P, the mean input patch
    std: Tensor  # shaped like the weight: Q / std


class ConvCall(NamedTuple):
    """The arguments of one ``conv2d``. ConvWS, spectral norm and the like pass other tensors than their parameters."""

    input: Tensor | None  # None if no gradient is computed and the convolution is not yet known to feed a CBN
    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # before the first row and column; the output's size implies the rest
    dilation: tuple[int, ...]
    groups: int
    is_trainable: bool


class RunningStats(NamedTuple):
    """BatchNorm's buffers, which a forward pass updates in place."""

    mean: Tensor
    var: Tensor
    batch_count: Tensor
    momentum: float | Tensor  # only the torch back end takes a tensor


class Gradients(NamedTuple):
    y: Tensor
    gamma: Tensor
    beta: Tensor
    weight: Tensor | None  # through the record only; the convolution's backward pass adds the rest
    bias: Tensor | None


class Backend(Protocol):
    """The arithmetic of a layer. Tensors are contiguous or ``channels_last``, and autograd is disabled."""

    NAME: str

    def compute_forward(
        self,
        y: Tensor,
        gamma: Tensor,
        beta: Tensor,
        conv: ConvCall | None,
        record: Tensor,
        jacobians: Jacobians | None,
        running: RunningStats | None,
        decay: float,
        max_ratio: float,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        """Pool a batch with a record, normalize it, and update ``running``.

        Args:
            y: The convolution's output, N x C x H x W.
            gamma, beta: The scale and the shift, C each.
            conv: Supplies the weight and bias to which the record is extrapolated. None disables the extrapolation.
            record: The previous call's :class:`Statistics`, or zeros. It is not modified.
            jacobians: Those of ``record``, if they have been measured.
            running: Takes the new record's moments, in each channel where the batch is finite.
            decay: The factor for the record's ``value_count``.
            max_ratio: A channel whose mean square about the record's mean exceeds the record's variance by more
                than this factor enters the record with a proportionally smaller weight.
            eps: Added to the variance.

        Returns:
            The output, shaped like ``y``, and the :class:`Statistics` as one tensor.
        """

    def normalize_batch(self, y: Tensor, gamma: Tensor, beta: Tensor, statistics: Tensor, eps: float) -> Tensor:
        """Return the output of the forward pass that returned ``statistics``."""

    def compute_backward(
        self,
        grad: Tensor,
        y: Tensor,
        gamma: Tensor,
        statistics: Tensor,
        jacobians: Jacobians | None,
        eps: float,
    ) -> Gradients:
        """Differentiate a forward pass.

        Args:
            grad: The gradient of the output, in the memory format of ``y``.
            y, gamma, eps: As in the forward pass.
            statistics: What the forward pass returned.
            jacobians: As in the forward pass. With None, the weight and the bias get no gradient.
        """

    def refresh_jacobians(
        self, conv: ConvCall, y: Tensor, statistics: Tensor, jacobians: Jacobians, period: float, phase: int
    ) -> Jacobians:
        """Merge a sample of a batch into the Jacobians.

        Args:
            conv: The call that produced ``y``, with its input.
            y: N x C x H x W.
            statistics: What the forward pass returned. Its offsets are adjusted in place to the new Jacobians.
            jacobians: Not modified, since pending backward passes use them.
            period: The number of batches that the sample represents.
            phase: Selects the positions.

        Returns:
            The new Jacobians.
        """


def get_statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


def get_memory_format(tensor: Tensor) -> torch.memory_format:
    """Return ``channels_last`` if ``tensor`` has only that format, else ``contiguous_format``."""
    is_channels_last = not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)
    return torch.channels_last if is_channels_last else torch.contiguous_format


def make_dense(tensor: Tensor) -> Tensor:
    """Return ``tensor`` if it is contiguous or ``channels_last``, and otherwise a contiguous copy."""
    return tensor if tensor.is_contiguous() else tensor.contiguous(memory_format=get_memory_format(tensor))
