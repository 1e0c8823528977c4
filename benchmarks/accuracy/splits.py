"""Each task's data, as a directory for ``--data``. For tuning, held-out training images replace the test set."""

import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory

import mmcv
import numpy as np

HELD_OUT_INTERVAL = 5  # one training image in this many
VOC_HELD_OUT_INTERVAL, VOC_VALIDATION_INTERVAL = 10, 3  # validation on all 5,823 images would take as long as training
CIFAR_TRAINING_COUNT, CIFAR_HELD_OUT_COUNT = 16_000, 5_000
COCO_TRAINING = {
    'chess': ('train/_annotations.coco.json', 'train'),
    'nuclei': ('annotations/train.json', 'images'),
}
SUPERCLASSES = (
    'beaver dolphin otter seal whale',
    'aquarium_fish flatfish ray shark trout',
    'orchid poppy rose sunflower tulip',
    'bottle bowl can cup plate',
    'apple mushroom orange pear sweet_pepper',
    'clock keyboard lamp telephone television',
    'bed chair couch table wardrobe',
    'bee beetle butterfly caterpillar cockroach',
    'bear leopard lion tiger wolf',
    'bridge castle house road skyscraper',
    'cloud forest mountain plain sea',
    'camel cattle chimpanzee elephant kangaroo',
    'fox porcupine possum raccoon skunk',
    'crab lobster snail spider worm',
    'baby boy girl man woman',
    'crocodile dinosaur lizard snake turtle',
    'hamster mouse rabbit shrew squirrel',
    'maple_tree oak_tree palm_tree pine_tree willow_tree',
    'bicycle bus motorcycle pickup_truck train',
    'lawn_mower rocket streetcar tank tractor',
)


def prepare_dataset(source: Path, tuning: bool, out: Path) -> Path:
    if not source.is_dir():
        raise SystemExit(f'{source} is missing. docs/results.md says what the data directory contains.')
    if source.name in COCO_TRAINING and not tuning:
        return source
    directory = out / f'{source.name}-{"tuning" if tuning else "report"}'
    if not directory.exists():
        out.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=out) as partial:
            if source.name in COCO_TRAINING:
                _write_tuning_split(source, Path(partial))
            elif source.name == 'VOC2012':
                _write_voc_split(source, tuning, Path(partial))
            else:
                _pack_cifar(source, tuning, Path(partial))
            Path(partial).rename(directory)
    return directory


def _write_tuning_split(source: Path, directory: Path) -> None:
    label_file, image_directory = COCO_TRAINING[source.name]
    (directory / 'images').symlink_to(source / image_directory)
    labels = json.loads((source / label_file).read_bytes())
    for name, is_held_out in (('train.json', False), ('val.json', True)):
        images = [
            image for index, image in enumerate(labels['images']) if (index % HELD_OUT_INTERVAL == 0) == is_held_out
        ]
        ids = {image['id'] for image in images}
        annotations = [annotation for annotation in labels['annotations'] if annotation['image_id'] in ids]
        (directory / name).write_text(json.dumps({**labels, 'images': images, 'annotations': annotations}))


def _write_voc_split(source: Path, tuning: bool, directory: Path) -> None:
    for name in ('Annotations', 'JPEGImages'):
        (directory / name).symlink_to(source / name)
    train, val = ((source / 'ImageSets/Main' / name).read_text().split() for name in ('train.txt', 'val.txt'))
    if tuning:
        held_out = slice(VOC_HELD_OUT_INTERVAL - 1, None, VOC_HELD_OUT_INTERVAL)
        val = train[held_out]
        del train[held_out]
    else:
        val = val[VOC_VALIDATION_INTERVAL - 1 :: VOC_VALIDATION_INTERVAL]
    (lists := directory / 'ImageSets/Main').mkdir(parents=True)
    for name, image_ids in (('train.txt', train), ('val.txt', val)):
        (lists / name).write_text('\n'.join(image_ids) + '\n')


def _pack_cifar(source: Path, tuning: bool, directory: Path) -> None:
    labels_by_name = {name: label for label, names in enumerate(SUPERCLASSES) for name in names.split()}
    training = sorted(source.glob('train/*/*.png'))
    random.Random(0).shuffle(training)
    scored = training[-CIFAR_HELD_OUT_COUNT:] if tuning else sorted(source.glob('test/*/*.png'))
    for name, files in (('train', training[:CIFAR_TRAINING_COUNT]), ('val', scored)):
        images, labels = [mmcv.imread(file) for file in files], [labels_by_name[file.parent.name] for file in files]
        np.savez(directory / name, images=images, labels=labels)
