"""The plot of each layer's noise."""

from pathlib import Path

from matplotlib.figure import Figure

from ..files import write_atomically
from .advice import NOISE_THRESHOLD
from .measurement import NoiseReport

_MIN_PANEL_WIDTH = 6  # in layers, so that a part's name fits


def plot_noise(report: NoiseReport, path: Path) -> None:
    """Save a PNG with a panel for each model part, and a line along its layers for each batch size."""
    figure = Figure(figsize=(10, 3.8), layout='constrained')
    widths = [max(len(layers), _MIN_PANEL_WIDTH) for layers in report.parts.values()]
    (panels,) = figure.subplots(1, len(widths), width_ratios=widths, sharey=True, squeeze=False)
    for panel, (part, layers) in zip(panels, report.parts.items(), strict=True):
        for index, (size, values) in enumerate(
            zip(report.batch_sizes, zip(*(layer.values for layer in layers), strict=True), strict=True)
        ):
            depths = range(1, len(layers) + 1)
            panel.plot(depths, values, marker='.', linewidth=1 if index else 2.5, label=f'batch size {size}')
        panel.axhline(NOISE_THRESHOLD, color='gray', linestyle='--', label="threshold for a part's mean")
        panel.set_title(part.removeprefix('roi_head.'), fontsize='medium')
        panel.set_xlim(0.5, len(layers) + 0.5)
        panel.locator_params('x', integer=True, min_n_ticks=1)
        panel.grid(alpha=0.3)
    panels[0].set(ylabel='statistics noise', xlabel='norm layer, by depth', ylim=(0, None))
    figure.legend(*panels[0].get_legend_handles_labels(), loc='outside lower center', ncols=5)
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format='png', dpi=110)
