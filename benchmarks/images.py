"""How ``--data`` and ``predict`` scale with the image count. The images are small, so that overheads dominate."""

import json
import tempfile
import time
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from cbn_mmdet.data.synthetic import write_synthetic_dataset
from cbn_mmdet.overrides.config import load_config
from cbn_mmdet.overrides.dataset import apply_training_data

from .startup import measure_process

IMAGE_COUNTS = (10, 10_000)
IMAGE_SIZE = 64
CONFIG = 'faster-rcnn_tiny_cbn'
OPTIONS = (
    '--val-fraction=0',
    '--cfg-options',
    f'train_dataloader.dataset.pipeline.2.scale=({IMAGE_SIZE},{IMAGE_SIZE})',
    f'val_dataloader.dataset.pipeline.1.scale=({IMAGE_SIZE},{IMAGE_SIZE})',
    f'test_dataloader.dataset.pipeline.1.scale=({IMAGE_SIZE},{IMAGE_SIZE})',
    *('model.test_cfg.rpn.max_per_img=20', 'train_cfg.max_iters=300', 'randomness.seed=0'),
)


def write_formats(root: Path, count: int) -> None:
    write_synthetic_dataset(root / 'COCO', train=count, val=0, size=IMAGE_SIZE)
    content = json.loads((root / 'COCO' / 'annotations' / 'train.json').read_text())
    names = [category['name'] for category in content['categories']]
    for name, label_directory in (('VOC', 'Annotations'), ('YOLO', 'labels')):
        (root / name / label_directory).mkdir(parents=True)
        (root / name / 'images').symlink_to(root / 'COCO' / 'images')
    for image_id, annotations in groupby(content['annotations'], itemgetter('image_id')):
        objects = rows = ''
        for annotation in annotations:
            (x, y, w, h), label = annotation['bbox'], annotation['category_id'] - 1
            corners = f'<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>'
            objects += f'<object><name>{names[label]}</name><bndbox>{corners}</bndbox></object>'
            rows += f'{label} {" ".join(str(value / IMAGE_SIZE) for value in (x + w / 2, y + h / 2, w, h))}\n'
        stem = Path(content['images'][image_id - 1]['file_name']).stem
        (root / 'VOC' / 'Annotations' / f'{stem}.xml').write_text(f'<annotation>{objects}</annotation>')
        (root / 'YOLO' / 'labels' / f'{stem}.txt').write_text(rows)
    (root / 'YOLO' / 'data.yaml').write_text(f'train: images\nnames: {names}')


def measure_reading_time(directory: Path) -> float:
    cfg = load_config(CONFIG)
    start = time.process_time()
    apply_training_data(cfg, str(directory))
    return time.process_time() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        write_synthetic_dataset(root / 'scenes', train=100, val=0, size=IMAGE_SIZE)
        measure_process(
            '-m', 'cbn_mmdet', 'train', CONFIG, '--data', f'{root}/scenes', '--work-dir', f'{root}/work', *OPTIONS
        )
        predict = ['-m', 'cbn_mmdet', 'predict', f'{root}/work/{CONFIG}.py', f'{root}/work/iter_300.pth']
        print('| Images | Work | CPU seconds | Peak MiB |\n| --- | --- | --- | --- |')
        for count in IMAGE_COUNTS:
            directory = root / str(count)
            write_formats(directory, count)
            for label_format in ('COCO', 'VOC', 'YOLO'):
                seconds = measure_reading_time(directory / label_format)
                print(f'| {count:,} | `--data` on {label_format} | {seconds:.3f} | |')
            _, seconds, peak = measure_process(*predict, f'{directory}/COCO/images', '--out', f'{directory}/found')
            print(f'| {count:,} | `predict`, whole process | {seconds:.1f} | {peak:.0f} |')


if __name__ == '__main__':
    main()
