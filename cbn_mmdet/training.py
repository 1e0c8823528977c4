"""What CBN layers need from any framework's training loop: a clock, a table in the log, and synchronization."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import distributed, nn

from .errors import SetupError
from .norm import Clock, attach_clock, named_cbn_layers
from .summary import Render, format_layer_summary


class TrainingRun:
    """Gives the layers the trainer's clock, and logs what they do. ``model`` must be in training mode."""

    def __init__(
        self, model: nn.Module, clock: Clock, batch_size: int | None, log: Callable[[str], None], render: Render
    ) -> None:
        self.model, self.clock, self.batch_size, self.log = model, clock, batch_size, log
        self.render, self.first_iteration = render, clock.iteration
        attach_clock(model, clock)
        _check_burnin_ends(model, clock)
        self.layers_by_burnin = Counter(
            layer.get_burnin_iters() for _, layer in named_cbn_layers(model) if layer.training
        )

    @property
    def is_first_iteration(self) -> bool:
        return self.clock.iteration == self.first_iteration

    def start_iteration(self, iteration: int) -> None:
        self.clock.iteration = iteration
        if iteration and iteration in self.layers_by_burnin:
            self.log(f'CBN burn-in ends after {iteration} iterations, in {self.layers_by_burnin[iteration]} layers.')

    def finish_iteration(self) -> None:
        if self.is_first_iteration:
            self.log(f'CBN layers:\n{format_layer_summary(self.model, self.batch_size, self.render)}')

    def detach_clock(self) -> None:
        attach_clock(self.model, None)


def average_running_statistics(model: nn.Module) -> None:
    """Replace each running mean and variance with its mean over the ranks. Every rank must call this."""
    if not distributed.is_available() or not distributed.is_initialized():
        return
    buffers = [buffer for name, buffer in model.named_buffers() if name.endswith(('running_mean', 'running_var'))]
    if buffers:
        device = 'cuda' if distributed.get_backend() == 'nccl' else buffers[0].device  # an EMA can be on the CPU
        total = torch.cat([buffer.to(device, torch.float64).flatten() for buffer in buffers])  # keeps frozen ones exact
        distributed.all_reduce(total)
        means = (total / distributed.get_world_size()).split([buffer.numel() for buffer in buffers])
        for buffer, mean in zip(buffers, means, strict=True):
            buffer.copy_(mean.view_as(buffer))


def _check_burnin_ends(model: nn.Module, clock: Clock) -> None:
    assert clock.max_iters is not None
    for name, layer in named_cbn_layers(model):
        has_window = layer.training and layer.window > 1
        if has_window and layer.options.get_window_length(clock.max_iters - 1, layer.get_burnin_iters()) == 1:
            raise SetupError(
                f'The burn-in of {name} lasts {layer.get_burnin_iters()} iterations and training only '
                f'{clock.max_iters}, so the layer would never train as CBN. Lower burnin_iters or burnin_epochs.'
            )
