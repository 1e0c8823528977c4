"""Run the studies of docs/results.md and print their tables. Finished runs are kept, so it can be resumed."""

from argparse import ArgumentParser
from pathlib import Path

from cbn_mmdet.tables import format_markdown_table

from .plot import plot_voc_scores
from .runs import Runs
from .studies import STUDIES
from .tables import build_table_rows


def main() -> None:
    parser = ArgumentParser('python -m benchmarks.accuracy', description=__doc__)
    parser.add_argument('data', type=Path, help='a directory with VOC2012/, chess/, nuclei/ and cifar-100/')
    parser.add_argument('--studies', nargs='+', choices=list(STUDIES), default=list(STUDIES), help='default: all')
    parser.add_argument('--jobs', type=int, default=1, help='runs at a time (default: 1)')
    parser.add_argument('--out', type=Path, default=Path('work_dirs/accuracy'), help='default: %(default)s')
    args = parser.parse_args()

    runs = Runs(args.data.resolve(), args.out.resolve(), args.jobs)
    for name in args.studies:
        results = runs.run_study(STUDIES[name])
        print(f'{format_markdown_table(build_table_rows(STUDIES[name].task.name, results))}\n', flush=True)
        if name == 'voc':
            plot_voc_scores(results, args.out / 'voc.png')


if __name__ == '__main__':
    main()
