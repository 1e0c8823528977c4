"""A small dataset with known boxes, saved in each format."""

import json
import os
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
from mmdet.registry import DATASETS
from mmengine.config import Config
from mmengine.registry import init_default_scope
from PIL import Image

from cbn_mmdet.data.directory import DatasetDirectory
from cbn_mmdet.overrides.dataset import apply_training_data

WIDTH, HEIGHT = 96, 64
CLASSES = ('bolt', 'wing nut')
# For each split and image: a class and the corners of its box. Some boxes touch the image's edges.
BOXES = {
    'train': {
        'p0': [('bolt', [0, 0, 30, 20]), ('wing nut', [50, 30, 96, 64])],
        'p1': [('wing nut', [8, 6, 34, 28])],
        'p2': [('bolt', [41, 11, 70, 52]), ('bolt', [5, 35, 25, 60])],
    },
    'val': {'p3': [('wing nut', [12, 9, 47, 40]), ('bolt', [60, 20, 85, 55])]},
}


def create_image(seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8))


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding='utf-8')
    return path


def write_images(root, pattern):
    """Save the images, and yield the split, name and boxes of each."""
    for split, images in BOXES.items():
        for name, boxes in images.items():
            write_file(root / pattern.format(split=split, name=name), create_image(int(name[1:])))
            yield split, name, boxes


def save_coco(root, edit=None, labels='{split}.json', images='images/{name}.png', written='{name}.png'):
    categories = [dict(id=key, name=name) for key, name in enumerate(CLASSES, 1)]
    files = {split: dict(images=[], annotations=[], categories=list(map(dict, categories))) for split in BOXES}
    for key, (split, name, boxes) in enumerate(write_images(root, images), 1):
        files[split]['images'].append(dict(id=key, file_name=written.format(name=name), width=WIDTH, height=HEIGHT))
        for label, (x1, y1, x2, y2) in boxes:
            shape = dict(bbox=[x1, y1, x2 - x1, y2 - y1], segmentation=[[x1, y1, x2, y1, x2, y2, x1, y2]])
            entry = dict(image_id=key, category_id=CLASSES.index(label) + 1, area=(x2 - x1) * (y2 - y1), iscrowd=0)
            files[split]['annotations'].append({**entry, **shape})
    for split, content in files.items():
        if edit:
            edit(content)
        write_file(root / labels.format(split=split), content)
    return root


def format_voc_object(label, box, extra=''):
    x1, y1, x2, y2 = box  # VOC's pixels count from 1, and the last is included
    corners = f'<xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>'
    return f'<object><name>{escape(label)}</name>{extra}<bndbox>{corners}</bndbox></object>\n'


def save_voc(root, labels='Annotations/{name}.xml', images='JPEGImages/{name}.png', lists='ImageSets/Main/{split}.txt'):
    size = f'<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>'
    for split, name, boxes in write_images(root, images):
        objects = ''.join(format_voc_object(*box) for box in boxes)
        text = f'<annotation>\n<filename>{name}.png</filename>\n{size}\n{objects}</annotation>\n'
        write_file(root / labels.format(split=split, name=name), text)
    for split in BOXES if lists else ():
        write_file(root / lists.format(split=split), '\n'.join(BOXES[split]) + '\n')
    return root


def save_yolo(root, labels='labels/{split}/{name}.txt', images='images/{split}/{name}.png', files=None):
    for split, name, boxes in write_images(root, images):
        lines = []
        for label, (x1, y1, x2, y2) in boxes:
            values = (x1 + x2) / 2 / WIDTH, (y1 + y2) / 2 / HEIGHT, (x2 - x1) / WIDTH, (y2 - y1) / HEIGHT
            lines.append(f'{CLASSES.index(label)} {" ".join(f"{value:.6f}" for value in values)}\n')
        write_file(root / labels.format(split=split, name=name), ''.join(lines))
    default_files = {'data.yaml': 'train: images/train\nval: images/val\nnames:\n  0: bolt\n  1: wing nut\n'}
    for name, text in (default_files if files is None else files).items():
        write_file(root / name, text)
    return root


def save_labelme(root):
    for split, name, boxes in write_images(root, '{split}/{name}.png'):
        shapes = [dict(label=label, points=[box[2:], box[:2]], shape_type='rectangle') for label, box in boxes]
        content = dict(shapes=shapes, imagePath=f'{name}.png', imageData=None, imageWidth=WIDTH, imageHeight=HEIGHT)
        write_file(root / split / f'{name}.json', content)
    return root


def replace_text(path, old, new):
    text = path.read_text(encoding='utf-8')
    assert old in text
    path.write_text(text.replace(old, new), encoding='utf-8')


def create_minimal_config(**load_options):
    """Return the parts of a detector's config that ``--data`` needs."""
    init_default_scope('mmdet')
    pipeline = [dict(type='LoadImageFromFile', **load_options), dict(type='LoadAnnotations', with_bbox=True)]
    filter_cfg = dict(filter_empty_gt=True, min_size=32)
    dataset = dict(ann_file='', pipeline=pipeline, filter_cfg=filter_cfg, serialize_data=False)  # the last for speed
    loaders = {f'{split}_dataloader': dict(dataset=dataset) for split in ('train', 'val', 'test')}
    return Config(dict(model=dict(bbox_head=dict(num_classes=80)), **loaders))


def configure_training(root, val_fraction=None, **load_options):
    """Return the config after ``--data``, and the summary as one line."""
    cfg = create_minimal_config(**load_options)
    return cfg, ' '.join(apply_training_data(cfg, str(root), val_fraction).summary.split())


def load_boxes(cfg, split):
    """Return what mmdet loads, in the form of ``BOXES``. Assert that each image is the expected one, and upright."""
    dataset, found = DATASETS.build(cfg[f'{split}_dataloader'].dataset), {}
    for item in map(dataset.__getitem__, range(len(dataset))):
        name = Path(item['img_path']).stem.lower()
        assert item['img'].shape[:2] == (HEIGHT, WIDTH)
        if item['img_path'].lower().endswith(('.png', '.tif')) and item['img'].dtype == np.uint8:
            assert np.array_equal(item['img'][..., ::-1], create_image(int(name[1:])))
        rows = zip(item['gt_bboxes_labels'], item['gt_bboxes'].tensor.tolist(), item['gt_ignore_flags'], strict=True)
        classes = dataset.metainfo['classes']
        found[name] = [(classes[key], [round(x, 2) for x in box]) for key, box, ignored in rows if not ignored]
    return found


def assert_expected_boxes(root, **load_options):
    """Assert that the config loads ``BOXES`` and that the directory is unmodified. Return the summary."""

    def get_modification_times():
        return {path: os.stat(path).st_mtime_ns for path in (root, *root.rglob('*'))}

    before = get_modification_times()
    cfg, summary = configure_training(root, **load_options)
    assert cfg.train_dataloader.dataset.metainfo.classes == CLASSES and cfg.model.bbox_head.num_classes == 2
    assert load_boxes(cfg, 'train') == BOXES['train']
    assert load_boxes(cfg, 'val') == load_boxes(cfg, 'test') == BOXES['val']
    assert get_modification_times() == before
    return summary


def read_boxes(root, val_fraction=0.2, with_masks=False):
    """Return the class and box [x, y, width, height] of each annotation, by split and by relative image path."""
    return {
        split: {
            os.path.relpath(image['file_name'], root): [
                (each['class_name'], [round(value, 2) for value in each['bbox']])
                for each in annotations.annotations
                if each['image_id'] == image['id']
            ]
            for image in annotations.images
        }
        for split, annotations in DatasetDirectory(root, with_masks=with_masks)
        .read_training_splits(val_fraction)
        .items()
    }
