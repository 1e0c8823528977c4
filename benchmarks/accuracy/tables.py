"""A study's table: each arm's tuning and scores, and the first arm's paired difference from it."""

import statistics
from typing import NamedTuple

from cbn_mmdet.ablation.comparison import Difference
from cbn_mmdet.ablation.statistics import Estimate

Scores = dict[int, float]  # by seed


class Result(NamedTuple):
    name: str
    trials: dict[float, Scores]  # by the learning rate's factor
    scores: dict[int, Scores]  # by batch size


def build_table_rows(task: str, results: list[Result]) -> list[list[str]]:
    default = results[0]
    factors = ', '.join(f'{factor:g}' for factor in default.trials)
    header = [task, f'Tuning: learning rate x {factors}']
    rows = [header + [title for batch in default.scores for title in (f'Batch {batch}', 'Difference')]]
    for result in results:
        row = [result.name, _format_trials(result.trials)]
        for batch, own in default.scores.items():
            scores = result.scores[batch]
            row += [_format_score(scores), '' if result is default else _format_difference(own, scores)]
        rows.append(row)
    return rows


def select_best_factor(trials: dict[float, Scores]) -> float:
    """Return the learning rate factor with the highest mean score. Of equal ones, the first."""
    return max(trials, key=lambda factor: statistics.mean(trials[factor].values()))


def _format_trials(trials: dict[float, Scores]) -> str:
    best = select_best_factor(trials)
    return ', '.join(
        _format_bold(f'{statistics.mean(scores.values()):.1f}', factor == best) for factor, scores in trials.items()
    )


def _format_score(scores: Scores) -> str:
    mean, error, _ = Estimate.from_values(list(scores.values()))
    return f'{mean:.1f} ± {error:.1f}'


def _format_difference(own: Scores, other: Scores) -> str:
    difference = Difference.from_scores(own, other)
    assert difference
    mean, error, _ = difference.estimate
    return _format_bold(f'{mean:+.1f} ± {error:.1f}', difference.is_significant)


def _format_bold(text: str, is_bold: bool) -> str:
    return f'**{text}**' if is_bold else text
