"""Tables of benchmark results."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import geometric_mean
from typing import Any

from cbn_mmdet.tables import format_markdown_table

from .harness import NORMS

Row = dict[str, Any]


def tables(rows: list[Row]) -> str:
    layers = defaultdict(list)
    for row in rows:
        if row['kind'] == 'layer':
            layers[row['group'], row['setting']].append(row['norms'])
    steps, counts = ([row for row in rows if row['kind'] == kind] for kind in ('step', 'count'))

    def summary(results: list[Row], norm: str) -> str:
        ratios = [result[norm]['ratio'] for result in results]
        return f'{geometric_mean(ratios):.2f} ({max(ratios):.2f})'

    def cells(selected: list[Row], template: str) -> Iterable[tuple[str, dict[str, str]]]:
        for row in sorted(selected, key=lambda row: row['name']):
            yield (
                f'{row["name"]}, {row["setting"]}',
                {
                    norm: template.format(
                        **{key: value / 2**20 if 'bytes' in key else value for key, value in result.items()}
                    )
                    for norm, result in row['norms'].items()
                },
            )

    return '\n\n'.join(
        filter(
            None,
            [
                _table(
                    'Layers: time over BN, geometric mean (worst)',
                    (
                        (
                            f'{group} ({len(results)}), {setting}',
                            {norm: summary(results, norm) for norm in results[0] if norm != 'BN'},
                        )
                        for (group, setting), results in sorted(layers.items())
                    ),
                ),
                _table('Steps: time over BN', cells(steps, '{ratio:.2f} ({least:.2f} to {most:.2f})')),
                _table('Steps: seconds', cells(steps, '{seconds:.3g}')),
                _table('Steps: peak + window, MiB', cells(steps, '{peak_bytes:.0f} + {window_bytes:.1f}')),
                _table(
                    'Operators; activations, MiB; bytes a weight',
                    cells(counts, '{operators:.1f}; {saved_bytes:.1f}; {state:.2f}'),
                ),
            ],
        )
    )


def _table(title: str, rows: Iterable[tuple[str, dict[str, str]]]) -> str:
    rows = list(rows)
    norms = [norm for norm in NORMS if any(norm in cells for _, cells in rows)]
    lines = [[name, *(cells.get(norm, '') for norm in norms)] for name, cells in rows]
    return format_markdown_table([[title, *norms], *lines]) if rows else ''
