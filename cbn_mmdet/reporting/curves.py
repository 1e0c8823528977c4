"""The plot of a run's training loss and validation metrics."""

import itertools
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from ..files import write_atomically
from .metrics import Metrics

_MAX_LOSS_POINTS = 100


def disable_math_text() -> AbstractContextManager[None]:
    """Make matplotlib draw dollar signs as text, in class names for example, and not parse them as a formula."""
    return rc_context({'text.parse_math': False})


def plot_curves(losses: np.ndarray, iteration: int, validations: Mapping[int, Metrics], path: Path) -> None:
    """Save the plot as a PNG file.

    Args:
        losses: The losses of the last N iterations, of shape (N,).
        iteration: The number of finished iterations.
        validations: The validation metrics, by iteration.
        path: The output file.
    """
    names = list(dict.fromkeys(name for metrics in validations.values() for name in metrics))
    panel_count = 1 + bool(names)
    figure = Figure(figsize=(5 * panel_count, 3.6), layout='constrained')
    loss_axes, *score_axes = figure.subplots(1, panel_count, sharex=True, squeeze=False)[0]
    steps = np.arange(iteration - len(losses), iteration) + 1
    finite = np.isfinite(losses)
    if finite.any():
        bins = np.array_split(
            np.stack([steps[finite], losses[finite]]), min(_MAX_LOSS_POINTS, int(finite.sum())), axis=1
        )
        loss_axes.plot(*np.transpose([loss_bin.mean(1) for loss_bin in bins]))
    loss_axes.set_title('Training loss')
    for axes in score_axes:
        for name, marker in zip(names, itertools.cycle('os^v')):  # hollow, because curves often overlap
            values = [metrics.get(name, 0) for metrics in validations.values()]
            axes.plot(list(validations), values, marker=marker, fillstyle='none', label=name)
        axes.set_title('Validation, %')
        axes.legend()
    for axes in figure.axes:
        axes.set(xlabel='iteration', xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format='png', dpi=110)
