"""The README's plot."""

from pathlib import Path

from matplotlib.figure import Figure

from cbn_mmdet.ablation.statistics import Estimate

from .tables import Result

LABELS = {
    'CBN': 'CBN throughout, our default',
    'BN': 'BatchNorm throughout',
    'paper': "CBN throughout, the paper's method",
    'frozen BN + GN': 'Frozen BN, GroupNorm head',
    'frozen BN + none': 'Frozen BN, no norm in the head',
}


def plot_voc_scores(results: list[Result], path: Path) -> None:
    """Draw a bar for each arm at 2 images a step. The last result, which has a larger batch, is left out."""
    figure = Figure(figsize=(7.5, 2.3), layout='constrained')
    panel = figure.subplots()
    for result in results[:-1]:
        scores, label = list(result.scores[2].values()), LABELS[result.name]
        mean = Estimate.from_values(scores).mean
        bars = panel.barh(label, mean, 0.65, color='tab:blue' if result is results[0] else 'silver')
        panel.bar_label(bars, fmt='%.1f', label_type='center', color='white' if result is results[0] else 'black')
        panel.plot(scores, [label] * len(scores), 'k.')
    panel.invert_yaxis()
    panel.set_xlabel('Box AP: the mean, and a dot for each seed')
    figure.suptitle('Pascal VOC, 2 images a step: a short run of a small Faster R-CNN', fontsize='medium')
    panel.spines[['top', 'right']].set_visible(False)
    figure.savefig(path, dpi=100)
