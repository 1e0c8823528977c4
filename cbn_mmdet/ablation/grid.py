"""The axes of a study, and their expansion to cells."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from ..norm.options import DEFAULT_WINDOWS
from ..overrides import norm_names
from ..overrides.norm_names import MODEL_PARTS, resolve_norms_by_part

POOLED_BN = 'BN-pooled'
"""BN at a batch size of window times batch size. It emulates SyncBN on one device."""

NORMS = (*norm_names.NORMS, POOLED_BN)
AXES = ('norm', 'head', *MODEL_PARTS, 'batch_size', 'window', 'mode', 'burnin', 'lr_factor', 'seed')
POOLED_IMAGE_COUNT = 16

PRESETS: dict[str, dict[str, list[Any]]] = {
    'placement': dict(backbone=['BN', 'GN', 'CBN'], head=['none', 'BN', 'GN', 'CBN']),
    'batch-size': dict(norm=['BN', 'BRN', 'GN', 'CBN'], batch_size=[1, 2, 4, 8, 16]),
    'window': dict(norm=['CBN'], mode=['differentiable', 'paper', 'naive'], window=[1, 2, 4, 8, 16]),
    'burn-in': dict(norm=['CBN'], mode=['differentiable', 'paper'], burnin=[0, 0.1, 0.25, 0.5]),
}


@dataclass(frozen=True)
class Cell:
    """The settings of one training run. ``window``, ``mode`` and ``burnin`` are None if no part is set to CBN."""

    backbone: str
    neck: str
    box_head: str
    mask_head: str
    batch_size: int
    window: int | None
    mode: str | None
    burnin: float | None  # a fraction of training; None for the mode's default
    lr_factor: float
    seed: int

    @property
    def norms(self) -> dict[str, str]:
        return {part: getattr(self, part) for part in MODEL_PARTS}

    @property
    def name(self) -> str:
        norms = list(self.norms.values())
        settings = dict(b=self.batch_size, w=self.window, burnin=self.burnin, lr=self.lr_factor, s=self.seed)
        return '_'.join(
            [
                '-'.join(norms[:1] if len(set(norms)) == 1 else norms),
                *filter(None, [self.mode]),
                *(f'{key}{value:g}' for key, value in settings.items() if value is not None),
            ]
        )


def expand_grid(axes: dict[str, Sequence[Any]], base_batch_size: int) -> list[Cell]:
    """Expand the axes to their Cartesian product.

    Args:
        axes: The values of each axis, by its name in ``AXES``.
        base_batch_size: The batch size to use if it is not an axis.

    Returns:
        The distinct cells.
    """
    axes = {'seed': [0], **axes}  # outermost, so that an interrupted study covers every setting first
    cells = []
    for values in product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        norms = list(resolve_norms_by_part(point).values())
        batch_size = point.get('batch_size', base_batch_size)
        mode, paper_window = point.get('mode', 'differentiable'), max(1, POOLED_IMAGE_COUNT // batch_size)
        window = point.get('window', DEFAULT_WINDOWS[mode] if mode == 'differentiable' else paper_window)
        cell = Cell(
            norms[0],
            norms[1],
            norms[2],
            norms[3],
            batch_size,
            window,
            mode,
            point.get('burnin'),
            point.get('lr_factor', 1.0),
            point['seed'],
        )
        if POOLED_BN in norms:
            cell = replace(cell, batch_size=batch_size * point.get('window', paper_window))
        cells.append(cell if 'CBN' in norms else replace(cell, window=None, mode=None, burnin=None))
    return list(dict.fromkeys(cells))
