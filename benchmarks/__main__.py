"""Time BN, GN, CBN, its paper mode and the authors' method, interleaved, and print Markdown tables."""

import json
import sys
from argparse import ArgumentParser
from itertools import chain
from pathlib import Path

import torch
from mmengine.device import get_device

from cbn_mmdet.engine.installation import check_installation


def main() -> None:
    check_installation()
    from . import layers, report, steps
    from .harness import NORMS, SETTINGS, Bench

    parser = ArgumentParser('python -m benchmarks', description=__doc__)
    for name, choices in dict(
        layers=[*layers.GROUPS], steps=[*steps.MODELS], norms=[*NORMS], settings=[*SETTINGS]
    ).items():
        parser.add_argument(f'--{name}', nargs='*', choices=choices, default=choices, help='default: all')
    parser.add_argument('--rounds', type=int, default=3, help='the fewest rounds of a case (default: %(default)s)')
    parser.add_argument('--seconds', type=float, default=1, help='the least time on a case (default: %(default)s)')
    parser.add_argument(
        '--out',
        type=Path,
        default=Path('work_dirs/benchmark'),
        help='gathers results; the tables show the latest of each case (default: %(default)s)',
    )
    args = parser.parse_args()

    device, norms = get_device(), list(dict.fromkeys(['BN', *args.norms]))
    args.out.mkdir(parents=True, exist_ok=True)
    results = args.out / f'{device}.jsonl'
    with results.open('a') as file:
        for setting in args.settings:
            bench = Bench(device, setting, args.rounds, args.seconds)
            counts = layers.count(bench, norms) if args.layers else ()
            for row in chain(counts, layers.run(bench, args.layers, norms), steps.run(bench, args.steps, norms)):
                print(json.dumps(dict(row, setting=setting)), file=file, flush=True)
                ratios = '  '.join(
                    f'{norm}: {result["ratio"]:.2f}' for norm, result in row['norms'].items() if 'ratio' in result
                )
                print(f'{setting}  {row["name"]:34}{ratios}', file=sys.stderr)
    rows = map(json.loads, results.read_text().splitlines())
    latest = list({(row['kind'], row.get('group'), row['name'], row['setting']): row for row in rows}.values())
    hardware = torch.cuda.get_device_name() if device == 'cuda' else f'CPU, {torch.get_num_threads()} threads'
    print(f'torch {torch.__version__}, {hardware}\n\n{report.tables(latest)}')


if __name__ == '__main__':
    main()
