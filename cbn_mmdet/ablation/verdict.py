"""What a study shows, in words."""

from collections import defaultdict

from .comparison import (
    CONFIDENCE_LEVEL,
    MAX_SEED_COUNT,
    Difference,
    compare_groups,
    select_baseline,
    select_best_groups,
)
from .statistics import Group, Record, group_records, list_metric_names, list_varied_options


def format_verdict(records: list[Record]) -> str:
    """Return the text below the table: how each row compares with its baseline, and which row is best."""
    groups, metric = group_records(records), list_metric_names(records)[0]
    scores = [score for group in groups if (score := group.compute_estimate(metric))]
    has_several_seeds = any(score.seed_count > 1 for score in scores)
    legend = 'Scores are in percent' + (': the mean over the seeds ± its standard error.' if has_several_seeds else '.')
    if any(record['status'] == 'diverged' for record in records):
        legend += ' A diverged run scores 0.'
    if len(scores) < 2:
        return legend
    if not any(score.mean for score in scores):
        return f'{legend}\n\nNo verdict, as all rows scored 0. Train for longer.'
    options = list_varied_options(groups)
    best, *tied = (group.format_label(options) for group in select_best_groups(groups, metric))
    if not has_several_seeds:
        return f'{legend}\n\nHighest {metric}: {best}. A verdict needs several seeds. Add --seeds 0 1 2.'
    legend += f'\nA difference is in {metric}, paired by seed, with its {CONFIDENCE_LEVEL:.0%} confidence interval.'
    if tied:
        ending = f'Verdict: {best} has the highest {metric}, with no significant difference from: {"; ".join(tied)}.'
    else:
        ending = f'Verdict: {best} is significantly better than every other row.'
    return '\n\n'.join([legend, *_format_comparisons(groups, metric, options), ending])


def _format_comparisons(groups: list[Group], metric: str, options: list[str]) -> list[str]:
    lines = defaultdict(list)
    for group in groups:
        baseline = select_baseline(group, groups)
        if baseline is not group and (difference := compare_groups(group, baseline, metric)):
            lines[baseline.format_label(options)].append(f'- {group.format_label(options)}: {_describe(difference)}')
    return ['\n'.join([f'Against {baseline}:', *each]) for baseline, each in lines.items()]


def _describe(difference: Difference) -> str:
    mean, _, seed_count = difference.estimate
    if difference.is_significant:
        return f'{"better" if mean > 0 else "worse"} by {abs(mean):.1f}.'
    if seed_count == 1:
        return 'open, as only one seed has both results.'
    required = difference.estimate_required_seeds()
    outlook = f'About {required} seeds would' if required else f'Even {MAX_SEED_COUNT} seeds would probably not'
    return f'open, and higher in {difference.win_count} of {seed_count} seeds. {outlook} settle it.'
