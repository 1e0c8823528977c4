"""The difference between two settings, paired by seed."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from scipy import stats

from .statistics import Estimate, Group

CONFIDENCE_LEVEL, POWER = 0.95, 0.8
MAX_SEED_COUNT = 100


class Difference(NamedTuple):
    """One setting's score minus another's, over the seeds that both ran."""

    estimate: Estimate
    win_count: int

    @classmethod
    def from_scores(cls, scores: Mapping[int, float], baseline: Mapping[int, float]) -> 'Difference | None':
        """Pair the scores, which are given by seed. Return None if no seed has both."""
        values = [scores[seed] - baseline[seed] for seed in scores if seed in baseline]
        return cls(Estimate.from_values(values), sum(value > 0 for value in values)) if values else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """The confidence interval of the mean, from Student's t distribution. None for a single seed."""
        mean, standard_error, seed_count = self.estimate
        if standard_error is None:
            return None
        margin = _compute_critical_value(seed_count) * standard_error
        return mean - margin, mean + margin

    @property
    def is_significant(self) -> bool:
        return self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)

    def estimate_required_seeds(self) -> int | None:
        """Return the total seeds that would detect the observed difference with ``POWER``; None if too many."""
        mean, standard_error, seed_count = self.estimate
        if not standard_error:
            return None
        effect_size = abs(mean) / (standard_error * math.sqrt(seed_count))
        for count in range(seed_count + 1, MAX_SEED_COUNT + 1):
            if stats.nct.sf(_compute_critical_value(count), count - 1, effect_size * math.sqrt(count)) >= POWER:
                return count
        return None


def _compute_critical_value(seed_count: int) -> float:
    return float(stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, seed_count - 1))


def compare_groups(group: Group, baseline: Group, metric: str) -> Difference | None:
    """Return the difference in ``metric`` of ``group`` from ``baseline``, or None if they share no seed."""
    return Difference.from_scores(group.get_scores(metric), baseline.get_scores(metric))


def select_baseline(group: Group, groups: list[Group]) -> Group:
    """Return the first group with the batch size and learning rate of ``group`` or, without peers, the first."""
    peers = [
        each for each in groups if all(each.settings[key] == group.settings[key] for key in ('batch_size', 'lr_factor'))
    ]
    return peers[0] if len(peers) > 1 else groups[0]


def select_best_groups(groups: list[Group], metric: str) -> list[Group]:
    """Return the group with the highest mean of ``metric``, then those with no significant difference from it."""
    means = [(score.mean, group) for group in groups if (score := group.compute_estimate(metric))]
    ranked = [group for _, group in sorted(means, key=lambda entry: -entry[0])]
    differences = ((group, compare_groups(group, ranked[0], metric)) for group in ranked)
    return [group for group, difference in differences if not (difference and difference.is_significant)]
