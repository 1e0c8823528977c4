"""The results of a study as tables."""

import csv
import io

from .comparison import compare_groups, select_baseline
from .statistics import (
    COSTS,
    SETTINGS,
    Estimate,
    Group,
    Record,
    format_key,
    get_norm_columns,
    group_records,
    list_metric_names,
    list_varied_options,
)

_COST_COLUMNS = {'step_seconds': ('ms/step', 1000), 'peak_mib': ('GPU MiB', 1)}


def build_table_rows(records: list[Record]) -> list[list[str]]:
    """Return a header and one row for each group. A score is the mean ± its standard error."""
    groups, metrics = group_records(records), list_metric_names(records)
    options, norms = list(dict.fromkeys(['batch_size', *list_varied_options(groups)])), get_norm_columns(groups)
    costs = [cost for cost in COSTS if any(group.compute_estimate(cost) for group in groups)]
    header = [*map(format_key, [*norms[0], *options]), *metrics, *(_COST_COLUMNS[cost][0] for cost in costs), 'seeds']
    rows = [header + ['difference', 'step time'] * (len(groups) > 1)]
    for group, group_norms in zip(groups, norms, strict=True):
        statuses = [run['status'] for run in group.runs]
        unfinished = [f'{statuses.count(status)} {status}' for status in sorted(set(statuses) - {'done'})]
        rows.append(
            [
                *group_norms.values(),
                *('-' if group.settings[key] is None else str(group.settings[key]) for key in options),
                *(_format_score(group.compute_estimate(metric)) for metric in metrics),
                *(_format_cost(group.compute_estimate(cost), _COST_COLUMNS[cost][1]) for cost in costs),
                ', '.join([str(statuses.count('done')), *unfinished]),
                *(_compare_with_baseline(group, groups, metrics[0]) if len(groups) > 1 else ()),
            ]
        )
    return rows


def format_run_result(result: Record) -> str:
    """Return the metrics or the status of one run, for its progress line."""
    if result['status'] != 'done':
        return result['status']
    return ', '.join(f'{name} {100 * value:.1f}' for name, value in result['metrics'].items()) or 'no detections'


def format_csv(records: list[Record]) -> str:
    """Return one CSV row for each run. Error messages are omitted, because a spreadsheet could run them as formulas."""
    settings = [key for key in SETTINGS if key in records[0]]
    text = io.StringIO()
    columns = [*settings, 'seed', 'status', *list_metric_names(records), *COSTS, 'folder']
    writer = csv.DictWriter(text, columns, extrasaction='ignore')
    writer.writeheader()
    writer.writerows({**record, **record.get('metrics', {})} for record in records)
    return text.getvalue()


def _compare_with_baseline(group: Group, groups: list[Group], metric: str) -> list[str]:
    """Return the cells for the difference in ``metric`` and for the relative step time."""
    baseline = select_baseline(group, groups)
    if baseline is group:
        return ['baseline', '']
    difference, text = compare_groups(group, baseline, metric), '-'
    if difference:
        interval = ' ({:+.1f} to {:+.1f})'.format(*difference.interval) if difference.interval else ''
        text = f'{difference.estimate.mean:+.1f}{interval}'
    own, other = (each.compute_estimate('step_seconds') for each in (group, baseline))
    return [text, f'{own.mean / other.mean:.2f}x' if own and other else '-']


def _format_score(score: Estimate | None) -> str:
    if score is None:
        return '-'
    return f'{score.mean:.1f}' + ('' if score.standard_error is None else f' ± {score.standard_error:.1f}')


def _format_cost(cost: Estimate | None, scale: float) -> str:
    return f'{scale * cost.mean:.0f}' if cost else '-'
