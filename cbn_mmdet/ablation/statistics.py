"""Runs grouped over their seeds, with means and standard errors."""

import math
import statistics
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..overrides.norm_names import BASE, MODEL_PARTS

Record = dict[str, Any]
OPTIONS = ('batch_size', 'window', 'mode', 'burnin', 'lr_factor')
SETTINGS = (*MODEL_PARTS, *OPTIONS)
COSTS = ('step_seconds', 'peak_mib')


class Estimate(NamedTuple):
    mean: float
    standard_error: float | None  # of the mean; None for a single seed
    seed_count: int

    @classmethod
    def from_values(cls, values: list[float]) -> 'Estimate':
        standard_error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
        return cls(statistics.mean(values), standard_error, len(values))


@dataclass
class Group:
    """The runs that differ only in their seed."""

    settings: Record
    runs: list[Record]

    def get_scores(self, metric: str) -> dict[int, float]:
        """Return ``metric`` in percent, by seed.

        A diverged run scores 0, as omitting it would favor its setting. So does a model without detections, for which
        mmdet reports no metrics. A run that crashed has no score.
        """
        runs = [run for run in self.runs if run['status'] != 'failed']
        return {run['seed']: 100 * run.get('metrics', {}).get(metric, 0) for run in runs}

    def compute_estimate(self, quantity: str) -> Estimate | None:
        """Return the mean of a cost, or of a metric in percent; None if there are no values."""
        values = self._get_costs(quantity) if quantity in COSTS else list(self.get_scores(quantity).values())
        return Estimate.from_values(values) if values else None

    def _get_costs(self, cost: str) -> list[float]:
        runs = [run for run in self.runs if run['status'] == 'done']
        if cost == 'peak_mib':  # the memory of a CPU process is mostly libraries
            runs = [run for run in runs if run.get('device') == 'cuda']
        return [run[cost] for run in runs if run[cost] is not None]

    @property
    def norms(self) -> dict[str, str]:
        """The norm in each part that the model has."""
        base_norms = self.runs[0].get('base_norms', {})
        return {
            part: f'{base_norms[part]} (base)' if norm == BASE and part in base_norms else norm
            for part, norm in self.settings.items()
            if part in MODEL_PARTS
        }

    def format_label(self, options: list[str]) -> str:
        """Return a label such as 'GN backbone, CBN head, batch size 2', with the settings named in ``options``."""
        (norms,) = get_norm_columns([self])
        parts = [f'{norm} {format_key(part)}' for part, norm in norms.items()]
        if len(set(norms.values())) == 1:
            parts = [norms['backbone']]
        details = [f'{format_key(key)} {self.settings[key]}' for key in options if self.settings[key] is not None]
        return ', '.join([*parts, *(detail.removeprefix('mode ') for detail in details)])


def format_key(key: str) -> str:
    return key.replace('_', ' ')


def get_norm_columns(groups: list[Group]) -> list[dict[str, str]]:
    """Return the norms of each group. The parts after the backbone merge into 'head' if they agree in every group."""
    heads = [{norm for part, norm in group.norms.items() if part != 'backbone'} for group in groups]
    if any(len(norms) != 1 for norms in heads):
        return [group.norms for group in groups]
    return [dict(backbone=group.norms['backbone'], head=head) for group, (head,) in zip(groups, heads, strict=True)]


def group_records(records: list[Record]) -> list[Group]:
    """Group the records that differ only in their seed, in order of first appearance."""
    groups: dict[tuple[Any, ...], Group] = {}
    for record in records:
        settings = {key: record[key] for key in SETTINGS if key in record}
        groups.setdefault(tuple(settings.values()), Group(settings, [])).runs.append(record)
    return list(groups.values())


def list_metric_names(records: list[Record]) -> list[str]:
    """Return the metric names in ``records``. Groups are ranked by the first."""
    return list(dict.fromkeys(name for record in records for name in record.get('metrics', {}))) or ['bbox_mAP']


def list_varied_options(groups: list[Group]) -> list[str]:
    """Return the options that differ between groups. The None of a group without CBN does not count."""
    return [key for key in OPTIONS if len({group.settings[key] for group in groups} - {None}) > 1]
