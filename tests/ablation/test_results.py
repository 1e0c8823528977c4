"""Tables, verdicts and plots."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy.stats import ttest_1samp, ttest_rel

from cbn_mmdet.ablation import plots, tables
from cbn_mmdet.ablation.comparison import Difference, compare_groups
from cbn_mmdet.ablation.statistics import group_records
from cbn_mmdet.ablation.verdict import format_verdict


def make_records(backbone, head, scores, **overrides):
    """Return one record for each score. None means a diverged run."""
    cell = dict(backbone=backbone, neck=head, box_head=head, batch_size=2, window=None, mode=None, burnin=None)
    done = dict(status='done', step_seconds=0.05, peak_mib=700.0, device='cpu')
    return [
        {
            **cell,
            'lr_factor': 1.0,
            'seed': seed,
            **(dict(status='diverged', error='=1+1') if score is None else done),
            **({} if score is None else dict(metrics=dict(bbox_mAP=score / 100) if score else {})),
            **overrides,
        }
        for seed, score in enumerate(scores)
    ]


def test_row_has_mean_standard_error_and_unfinished_count():
    records = make_records('GN', 'CBN', [30, 60, 0, None])
    assert tables.build_table_rows(records) == [
        ['backbone', 'head', 'batch size', 'bbox_mAP', 'ms/step', 'seeds'],
        ['GN', 'CBN', '2', '22.5 ± 14.4', '50', '3, 1 diverged'],
    ]
    assert '=1+1' not in tables.format_csv(records)


def test_differing_parts_get_separate_columns_and_base_norms_are_named():
    records = make_records('base', 'GN', [1], base_norms=dict(backbone='FrozenBN')) + make_records(
        'BN', 'GN', [2], box_head='CBN'
    )
    assert [row[:3] for row in tables.build_table_rows(records)] == [
        ['backbone', 'neck', 'box head'],
        ['FrozenBN (base)', 'GN', 'GN'],
        ['BN', 'GN', 'CBN'],
    ]


def test_table_and_verdict_compare_each_row_with_the_first():
    records = [
        *make_records('BN', 'BN', [30, 40, 50]),
        *make_records('GN', 'GN', [31, 39, 53], step_seconds=0.055),
        *make_records('CBN', 'CBN', [35, 46, 57], step_seconds=0.06),
        *make_records('none', 'none', [1, 1, None]),
    ]
    assert [row[-2:] for row in tables.build_table_rows(records)] == [
        ['difference', 'step time'],
        ['baseline', ''],
        ['+1.0 (-4.0 to +6.0)', '1.10x'],
        ['+6.0 (+3.5 to +8.5)', '1.20x'],
        ['-39.3 (-65.4 to -13.2)', '1.00x'],
    ]
    legend, comparisons, ending = format_verdict(records).split('\n\n')
    assert 'A diverged run scores 0.' in legend and comparisons.splitlines() == [
        'Against BN:',
        '- GN: open, and higher in 2 of 3 seeds. About 34 seeds would settle it.',
        '- CBN: better by 6.0.',
        '- none: worse by 39.3.',
    ]
    assert ending == 'Verdict: CBN is significantly better than every other row.'


@pytest.mark.parametrize(
    ('norms', 'expected'), [(['BN', 'GN'], ['baseline', '+2.0', 'baseline', '+4.0']), (['BN'], ['baseline', '+2.0'])]
)
def test_baseline_has_the_same_batch_size_if_norms_vary(norms, expected):
    records = [
        record
        for batch_size in (1, 2)
        for index, norm in enumerate(norms, 1)
        for record in make_records(norm, norm, [2 * batch_size * index], batch_size=batch_size)
    ]
    assert [row[-2] for row in tables.build_table_rows(records)[1:]] == expected


@pytest.mark.parametrize(
    ('first', 'second', 'text'),
    [
        ([40], [50], 'Add --seeds 0 1 2.'),
        ([40, 40], [50, 50], 'GN is significantly better'),
        ([50, 50], [50, 50], 'with no significant difference from: GN.'),
        ([50, 51], [51, 50], 'Even 100 seeds would probably not settle it.'),
        ([40], [50, 51], 'open, as only one seed has both results'),
        ([0, 0], [0, 0], 'all rows scored 0. Train for longer.'),
        ([None], [None], 'all rows scored 0'),
    ],
)
def test_verdict_claims_only_significant_differences(first, second, text):
    assert text in format_verdict(make_records('BN', 'BN', first) + make_records('GN', 'GN', second))


@given(
    st.lists(
        st.tuples(st.integers(30, 50), st.integers(42, 62)),
        min_size=2,
        max_size=6,
        unique_by=lambda pair: pair[0] - pair[1],
    )
)
def test_interval_matches_scipy_paired_test(pairs):
    first, second = zip(*pairs, strict=True)
    groups = group_records(make_records('BN', 'BN', first) + make_records('GN', 'GN', second)[::-1])
    difference, expected = compare_groups(*groups, 'bbox_mAP'), ttest_rel(first, second)
    assert difference.interval == pytest.approx(tuple(expected.confidence_interval()), abs=1e-9)
    assert difference.is_significant == (expected.pvalue < 0.05)


def test_required_seeds_detect_the_difference_in_four_of_five_simulated_studies():
    count = Difference.from_scores({0: 0, 1: 2, 2: 4}, dict.fromkeys(range(3), 0)).estimate_required_seeds()
    samples = np.random.default_rng(0).normal(2, 2, (20_000, count))
    powers = [(ttest_1samp(samples[:, :size], 0, axis=1).pvalue < 0.05).mean() for size in (count - 1, count)]
    assert powers[0] < 0.8 < powers[1] + 0.005


def test_diverged_run_scores_zero_and_failed_run_has_no_score():
    records = make_records('GN', 'CBN', [25, None, 0, 50])
    records[3]['status'] = 'failed'
    assert group_records(records)[0].get_scores('bbox_mAP') == {0: 25, 1: 0, 2: 0}


def test_progress_lines_show_scores():
    assert list(map(tables.format_run_result, make_records('BN', 'BN', [41.2, 0, None]))) == [
        'bbox_mAP 41.2',
        'no detections',
        'diverged',
    ]


@pytest.mark.parametrize(('varied', 'device'), [([], 'cpu'), (['window'], 'cuda'), (['batch_size'], 'cpu')])
def test_memory_is_shown_only_for_gpu(varied, device, tmp_path, monkeypatch):
    titles, save = [], Figure.savefig

    def savefig(figure, *args, **kwargs):
        titles.extend(panel.get_title() for panel in figure.axes)
        save(figure, *args, **kwargs)

    monkeypatch.setattr(Figure, 'savefig', savefig)
    records = make_records('GN', 'GN', [30, 40], device=device) + make_records('BN', 'BN', [None])
    plots.plot_results(records, varied, tmp_path / 'results.png')
    assert titles == ['bbox_mAP, %', 'seconds per step', *['peak GPU memory, MiB'] * (device == 'cuda')]
    assert ('GPU MiB' in tables.build_table_rows(records)[0]) == (device == 'cuda')
    assert (tmp_path / 'results.png').read_bytes().startswith(b'\x89PNG')
