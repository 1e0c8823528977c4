"""The plot of a study: the score and the measured costs, with standard errors."""

from collections import defaultdict
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..files import write_atomically
from .comparison import select_best_groups
from .grid import POOLED_BN
from .statistics import OPTIONS, Group, Record, group_records, list_metric_names

_AXIS_LABELS = {
    'batch_size': 'images per device',
    'window': 'window',
    'burnin': 'burn-in, as a fraction of training',
    'lr_factor': 'learning rate factor',
}
_COST_TITLES = {'step_seconds': 'seconds per step', 'peak_mib': 'peak GPU memory, MiB'}
_MARKERS = 'osD^'  # the colors repeat after ten


def plot_results(records: list[Record], varied_axes: list[str], path: Path) -> None:
    """Save a PNG with lines along the first varied numeric axis or, if there is none, one row for each setting.

    Args:
        records: One record for each run.
        varied_axes: The names of the axes that have several values.
        path: The output file.
    """
    groups, metric = group_records(records), list_metric_names(records)[0]
    x_axis = next((axis for axis in _AXIS_LABELS if axis in varied_axes), None)
    series = defaultdict(list)
    for group in groups:
        series[group.format_label([key for key in OPTIONS if key in varied_axes and key != x_axis])].append(group)
    costs = {
        cost: title for cost, title in _COST_TITLES.items() if any(group.compute_estimate(cost) for group in groups)
    }
    best_groups = select_best_groups(groups, metric)

    height = 4 + 0.1 * len(series) if x_axis else 1.4 + 0.3 * len(series)
    figure = Figure(figsize=(7 + 2.5 * len(costs), height), layout='constrained')
    (panels,) = figure.subplots(
        1, 1 + len(costs), width_ratios=[2] + [1] * len(costs), sharey=not x_axis, squeeze=False
    )
    for panel, (quantity, title) in zip(panels, {metric: f'{metric}, %', **costs}.items(), strict=True):
        if x_axis:
            _plot_lines(panel, series, quantity, x_axis)
        else:
            _plot_rows(panel, series, quantity, best_groups)
        if quantity in costs:  # include zero, so that small differences look small
            (panel.axhline if x_axis else panel.axvline)(0, color='black', linewidth=0.8)
        panel.set_title(title)
        panel.grid(alpha=0.3)
    caption = 'Mean and standard error over seeds'
    if x_axis:
        figure.legend(*panels[0].get_legend_handles_labels(), loc='outside lower center', ncols=3)
    else:
        caption += '. Filled: the best, and those with no significant difference from it'
    figure.suptitle(caption, fontsize='small')
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format='png', dpi=110)


def _plot_lines(panel: Axes, series: dict[str, list[Group]], quantity: str, x_axis: str) -> None:
    ticks: set[float] = set()
    for index, (label, groups) in enumerate(series.items()):
        points = [
            (group.settings[x_axis], value.mean, value.standard_error or 0)
            for group in groups
            if (value := group.compute_estimate(quantity))
        ]
        if not points:
            continue
        color = f'C{index}'
        # A baseline that does not depend on this axis.
        if points[0][0] is None or (len(points) == 1 and POOLED_BN in label):
            _, mean, standard_error = points[0]
            panel.axhline(mean, color=color, linestyle='--', label=label)
            panel.axhspan(mean - standard_error, mean + standard_error, color=color, alpha=0.15, linewidth=0)
            continue
        x_values, means, errors = zip(*sorted(points), strict=True)
        marker = _MARKERS[index // 10 % len(_MARKERS)]
        panel.errorbar(x_values, means, errors, color=color, marker=marker, capsize=3, label=label)
        ticks.update(x_values)
    if x_axis != 'burnin' and ticks:
        panel.set_xscale('log')
    panel.set_xticks(sorted(ticks), [f'{tick:g}' for tick in sorted(ticks)])
    panel.minorticks_off()
    panel.set_xlabel(_AXIS_LABELS[x_axis])


def _plot_rows(panel: Axes, series: dict[str, list[Group]], quantity: str, best_groups: list[Group]) -> None:
    for row, (group, *_) in enumerate(series.values()):
        if value := group.compute_estimate(quantity):
            face_color = 'C0' if group in best_groups else 'white'
            panel.errorbar(
                value.mean,
                row,
                xerr=value.standard_error,
                color='C0',
                marker='o',
                markerfacecolor=face_color,
                capsize=3,
            )
    panel.set_yticks(range(len(series)), list(series))
    panel.set_ylim(len(series) - 0.5, -0.5)
