"""The statistics noise in the accuracy studies, to compare with what CBN gained: python -m benchmarks.accuracy.noise"""

from argparse import ArgumentParser
from pathlib import Path

from mmengine.config import DictAction

from cbn_mmdet.commands.parser import build_parser
from cbn_mmdet.inspection.measurement import measure_config
from cbn_mmdet.overrides.config import load_config
from cbn_mmdet.reporting.console import Console

from .splits import prepare_dataset
from .studies import CHESS, CIFAR, NUCLEI, RETINANET, VOC

SETTINGS = ((VOC, (2,)), (CIFAR, (1, 2, 4)), (NUCLEI, (1,)), (CHESS, (2,)), (RETINANET, (2,)))


def main() -> None:
    parser = ArgumentParser('python -m benchmarks.accuracy.noise', description=__doc__)
    parser.add_argument('data', type=Path, help='a directory with VOC2012/, chess/, nuclei/ and cifar-100/')
    parser.add_argument('--out', type=Path, default=Path('work_dirs/accuracy'), help='default: %(default)s')
    args = parser.parse_args()
    console = Console(silent=True)
    for task, batch_sizes in SETTINGS:
        data = prepare_dataset(args.data.resolve() / task.data, False, args.out.resolve())
        pairs = (option.split('=') for option in task.options.split())
        options = {key: DictAction._parse_iterable(value) for key, value in pairs}
        for batch_size in batch_sizes:
            flags = build_parser().parse_args(['inspect', task.config, f'--data={data}', f'--batch-size={batch_size}'])
            flags.cfg_options = options
            with console.suppress_library_output():
                report = measure_config(load_config(task.config, options), flags, console)
            values = ', '.join(f'{part} {report.compute_part_noise(part)[0]:.2f}' for part in report.parts)
            print(f'{task.name}, batch {batch_size}: {values}', flush=True)


if __name__ == '__main__':
    main()
