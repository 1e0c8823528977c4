"""Start-up time and peak memory: the import, ``inspect``, and ``--data`` on a generated set of COCO's size."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing import Process
from pathlib import Path

from PIL import Image

ROUNDS = 2
SPLITS = {'train2017': (118_000, 860_000), 'val2017': (5_000, 37_000)}  # images, annotations


def write_coco(root: Path) -> None:
    from cbn_mmdet.openmmlab.coco import CocoDataset

    generator = random.Random(0)
    categories = [dict(id=key, name=name) for key, name in enumerate(CocoDataset.METAINFO['classes'], 1)]
    (root / 'annotations').mkdir()
    for split, (image_count, annotation_count) in SPLITS.items():
        (root / split).mkdir()
        # The images are equal, so with the same name too they would count as being in both splits.
        images = [
            dict(id=key, file_name=f'{split}_{key:012}.jpg', width=640, height=480) for key in range(1, image_count + 1)
        ]
        for index, image in enumerate(images):
            path = root / split / str(image['file_name'])
            if index % 10_000:
                os.link(root / split / str(images[index - index % 10_000]['file_name']), path)
            else:
                Image.new('RGB', (640, 480)).save(path)
        annotations = [
            dict(
                id=key,
                image_id=generator.randint(1, image_count),
                category_id=generator.randint(1, 80),
                bbox=[20.5, 30.5, 200.25, 300.75],
                area=40000.5,
                iscrowd=0,
                segmentation=[[generator.randrange(48000) / 100 for _ in range(54)]],
            )
            for key in range(1, annotation_count + 1)
        ]
        content = dict(images=images, annotations=annotations, categories=categories)
        (root / 'annotations' / f'instances_{split}.json').write_text(json.dumps(content))


def measure_process(*arguments: str) -> tuple[float, float, float]:
    """Run Python with ``arguments``, and return its wall seconds, CPU seconds and peak MiB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, '-W', 'ignore', *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, arguments)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**10


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        # In another process, since children inherit their parent's peak memory.
        writer = Process(target=write_coco, args=(Path(root),))
        writer.start()
        writer.join()
        train = [
            '-m',
            'cbn_mmdet',
            'train',
            'mask-rcnn_tiny_cbn',
            '--work-dir',
            f'{root}/work',
            '--cfg-options',
            'train_cfg.max_iters=1',
            'train_cfg.val_begin=2',
            'default_hooks.checkpoint=None',
        ]
        commands = {
            'import torch': ['-c', 'import torch'],
            'import cbn_mmdet, no mmengine': ['-c', "import sys; sys.modules['mmengine'] = None; import cbn_mmdet"],
            'import cbn_mmdet': ['-c', 'import cbn_mmdet'],
            'inspect Mask R-CNN R50': ['-m', 'cbn_mmdet', 'inspect', 'mask-rcnn_r50_fpn_cbn-all_1x_coco'],
            "one iteration, mmdet's own dataset": [
                *train,
                f'train_dataloader.dataset.data_root={root}',
                f'val_dataloader.dataset.data_root={root}',
                f'val_evaluator.ann_file={root}/annotations/instances_val2017.json',
            ],
            'one iteration, --data': [*train, '--data', root],
        }
        rounds = [{name: measure_process(*command) for name, command in commands.items()} for _ in range(ROUNDS)]
    print('| Command | Seconds | CPU seconds | Peak MiB |\n| --- | --- | --- | --- |')
    for name in commands:
        seconds, cpu, peak = (statistics.mean(results[name][index] for results in rounds) for index in range(3))
        print(f'| {name} | {seconds:.1f} | {cpu:.1f} | {peak:.0f} |')


if __name__ == '__main__':
    main()
