"""Detecting a non-finite loss or weight before it is written to a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from ..errors import DivergedError, SetupError
from ..openmmlab.saving import find_latest_checkpoint
from ..reporting.console import format_relative_path

MAX_NONFINITE_ITERATIONS = 25  # consecutive; a loss scaler skips such steps, so the weights stay finite


class DivergenceHook(Hook):
    """Raises DivergedError when training diverges.

    Args:
        resumed_from: The checkpoint that the run resumed from, if any. The message names it if there is no later
            one.
    """

    priority = 'VERY_HIGH'

    def __init__(self, resumed_from: str | None) -> None:
        self.resumed_from, self.nonfinite_count = resumed_from, 0

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        # mmengine also reads the loss in each iteration, so this adds no GPU synchronization.
        is_finite = torch.as_tensor(outputs.get('loss', 0)).isfinite().all()
        self.nonfinite_count = 0 if is_finite else self.nonfinite_count + 1
        if self.nonfinite_count:
            self._check_finite(runner, dict(runner.model.named_parameters()))
        if self.nonfinite_count == min(MAX_NONFINITE_ITERATIONS, runner.max_iters):
            self._raise_diverged(runner, f'the loss was not finite in {self.nonfinite_count} consecutive iterations')

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self._check_finite(runner, _get_learned_tensors(runner))

    def before_val(self, runner: Runner) -> None:
        self._check_finite(runner, _get_learned_tensors(runner))

    after_train = before_val

    @contextmanager
    def check_on_error(self, runner: Runner) -> Iterator[None]:
        """Check the weights if the block raises. Some heads crash on non-finite weights before they return a loss."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, SetupError) and runner.iter:
                self._check_finite(runner, dict(runner.model.named_parameters()))
            raise

    def _check_finite(self, runner: Runner, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                self._raise_diverged(runner, f'{name} is not finite')

    def _raise_diverged(self, runner: Runner, cause: str) -> NoReturn:
        path = find_latest_checkpoint(runner.work_dir) or self.resumed_from
        saved = f'The last valid checkpoint is {format_relative_path(path)}.' if path else 'No checkpoint was saved.'
        raise DivergedError(
            f'Training diverged by iteration {min(runner.iter + 1, runner.max_iters)}: {cause}. '
            f'{saved} Lower optim_wrapper.optimizer.lr, or set optim_wrapper.clip_grad.max_norm=35.'
        )


def _get_learned_tensors(runner: Runner) -> dict[str, Tensor]:
    """Return the parameters and running statistics. Other buffers, such as attention masks, can contain inf."""
    statistics = {name: buffer for name, buffer in runner.model.named_buffers() if '.running_' in name}
    return {**dict(runner.model.named_parameters()), **statistics}
