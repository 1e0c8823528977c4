"""Train one config from each of mmdet's model families for three steps, and validate it once.

Usage: python -m benchmarks.families OUTPUT_DIRECTORY [FAMILY ...]

Each family gets a log and a result in OUTPUT_DIRECTORY. A family that has a result is skipped unless it is named.
docs/compatibility.md has the results.
"""

import gc
import json
import multiprocessing
import os
import sys
import time
from argparse import ArgumentParser
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mmdet

from cbn_mmdet import cli
from cbn_mmdet.data.synthetic import write_synthetic_dataset
from cbn_mmdet.files import write_text
from cbn_mmdet.openmmlab.config_tree import format_config_path, walk_config
from cbn_mmdet.overrides.config import load_config

CONFIG_DIRECTORY = Path(mmdet.__file__).parent / '.mim' / 'configs'
FLAGS = ['--batch-size', '2', '--auto-scale-lr', '--epochs', '1']
IMAGE_SIZE = 128
SQUARE_SIZE = f'({IMAGE_SIZE},{IMAGE_SIZE})'
ROI_COUNT, QUERY_COUNT = 32, 100
TIMEOUT_SECONDS = 600
FIXED_SIZE_FAMILIES = ('centernet', 'centripetalnet', 'cornernet', 'ssd')  # these do not accept --image-size
# Without pretrained statistics, the activations of these backbones overflow under frozen BatchNorm.
UNFROZEN_FAMILIES = ('detectors', 'hrnet', 'res2net')
# The default is the config with the shortest name. In these families it lacks the family's method, or is large.
CONFIG_PATTERNS = {
    'bytetrack': 'bytetrack*',
    'cascade_rpn': '*faster*',
    'centernet': '*dcnv2*',
    'dcn': 'faster*r50-dconv*',
    'dcnv2': 'faster*r50-mdconv*',
    'detectors': 'detectors_cascade*',
    'fpg': 'retinanet*',
    'gcnet': '*r50-gcb*',
    'guided_anchoring': 'ga-faster*',
    'hrnet': 'faster*w18*',
    'htc': '*without-semantic*',
    'legacy_1.x': 'mask*',
    'libra_rcnn': '*faster*',
    'mask2former': '*r50*coco.py',
    'nas_fpn': '*nasfpn*',
    'openimages': 'faster*',
    'pascal_voc': 'faster*voc0712.py',
    'pisa': 'faster*',
    'pvt': '*pvt-t*',
    'qdtrack': '*mot17*',
    'regnet': '*400MF*',
    'res2net': 'faster*',
    'retinanet': '*r50*',
    'rtmdet': 'rtmdet_tiny*',
    'sort': 'sort*',
    'strongsort': 'strongsort*',
    'v3det': 'faster*r50*',
    'wider_face': 'retinanet*',
    'yolo': '*mobilenet*',
    'yolox': '*tiny*',
}


def select_configs() -> dict[str, str]:
    """Return the name of one config for each directory that has models."""
    return {
        directory.name: f'mmdet::{directory.name}/'
        + min((path.name for path in directory.glob(CONFIG_PATTERNS.get(directory.name, '*.py'))), key=_get_sort_key)
        for directory in sorted(CONFIG_DIRECTORY.iterdir())
        if directory.is_dir() and directory.name not in ('_base_', 'common', '__pycache__')
    }


def _get_sort_key(name: str) -> tuple[int, str]:
    return len(name), name


def build_flags(family: str, config: str) -> list[str]:
    """Return the flags that remove the downloads and the worker processes, and reduce the images, RoIs and queries."""
    cfg = load_config(config)
    options: dict[str, Any] = {
        'load_from': None,
        'randomness.seed': 0,
        'default_hooks.checkpoint.save_optimizer': False,
    }
    if family in UNFROZEN_FAMILIES:
        backbones = (path for path, _ in walk_config(cfg.model, ('model',)) if str(path[-1]).endswith('backbone'))
        options |= {format_config_path((*path, 'norm_eval')): False for path in backbones}
    for loader in filter(cfg.get, ('train_dataloader', 'val_dataloader')):
        options |= {f'{loader}.num_workers': 0, f'{loader}.persistent_workers': False}
    for path, node in walk_config(cfg.model, ('model',)):
        prefix = format_config_path(path)
        if path[-1] == 'init_cfg' and 'checkpoint' in node:
            options[prefix] = None
        for key in filter(node.get, ('pretrained', 'teacher_ckpt')):
            options[f'{prefix}.{key}'] = False if node[key] is True else None
        if 'rcnn' in path and path[-1] == 'sampler' and 'num' in node:
            options[f'{prefix}.num'] = ROI_COUNT
        if path[-2:] == ('test_cfg', 'rpn'):
            options[f'{prefix}.max_per_img'] = ROI_COUNT
        if node.get('num_queries', 0) > QUERY_COUNT:
            options[f'{prefix}.num_queries'] = QUERY_COUNT
    for path, node in walk_config(cfg.get('train_dataloader'), ('train_dataloader',)):
        prefix = format_config_path(path)
        if node.get('type') == 'RepeatDataset':
            options[f'{prefix}.times'] = 1
        if family in FIXED_SIZE_FAMILIES and family != 'ssd':
            options |= {f'{prefix}.{key}': SQUARE_SIZE for key in node.keys() & {'crop_size', 'scale'}}
    size_flag = [] if family in FIXED_SIZE_FAMILIES else ['--image-size', str(IMAGE_SIZE)]
    return [*FLAGS, *size_flag, '--cfg-options', *(f'{key}={value}' for key, value in options.items())]


def train_config(family: str, config: str, data: Path, work_dir: str, log_path: Path) -> None:
    """Run the train command in this process, with its output in ``log_path``."""
    with log_path.open('w') as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    cli.main(['train', config, '--data', str(data), '--work-dir', work_dir, *build_flags(family, config)])


def run_family(family: str, config: str, data: Path, log_path: Path) -> dict[str, Any]:
    """Train ``config`` in a forked process. It passes if it exits with status 0, and has logged a validation."""
    start_time = time.monotonic()
    with TemporaryDirectory() as work_dir:
        process = multiprocessing.get_context('fork').Process(
            target=train_config, args=(family, config, data, work_dir, log_path)
        )
        process.start()
        process.join(TIMEOUT_SECONDS)
        process.kill()
        process.join()
        has_validated = any('(val)' in path.read_text() for path in Path(work_dir).glob('*/*.log'))
    error = None if has_validated else 'no validation'
    if process.exitcode:
        error = f'status {process.exitcode}: {log_path.read_text().strip().rpartition(os.linesep)[2]}'
    return dict(config=config, error=error, seconds=round(time.monotonic() - start_time))


def main() -> None:
    configs = select_configs()
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('output_directory', type=Path)
    parser.add_argument('families', nargs='*', metavar='FAMILY', help='run only these, even if they have a result')
    args = parser.parse_args()
    if unknown_families := set(args.families) - configs.keys():
        parser.error(f'{CONFIG_DIRECTORY} has no family {min(unknown_families)}')
    data = args.output_directory.resolve() / 'data'
    write_synthetic_dataset(data, train=6, val=2, size=IMAGE_SIZE)
    for name in ('cbn_mmdet.commands.train', 'mmdet.models', 'mmdet.engine', 'mmdet.visualization', 'torch._dynamo'):
        import_module(name)  # once, instead of in each child
    gc.freeze()  # mmengine collects garbage for each dataset
    result_paths = {family: args.output_directory / f'{family}.json' for family in configs}
    for family in args.families or [family for family, path in result_paths.items() if not path.exists()]:
        result = run_family(family, configs[family], data, args.output_directory / f'{family}.log')
        write_text(result_paths[family], json.dumps(result))
        print(f'{family} ({result["seconds"]} s): {result["error"] or "passed"}', flush=True)
    gc.unfreeze()
    errors = {family: json.loads(path.read_text())['error'] for family, path in result_paths.items() if path.exists()}
    failed_families = [family for family, error in errors.items() if error]
    print(f'{len(errors) - len(failed_families)} of {len(errors)} families passed. Failed:', *failed_families)


if __name__ == '__main__':
    main()
