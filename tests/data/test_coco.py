"""Annotation files as tools write them give the same training data and AP as the reference file, or an error."""

import copy
import json
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from mmdet.registry import DATASETS, METRICS
from mmengine.config import Config
from mmengine.registry import init_default_scope
from PIL import Image
from pycocotools import mask as mask_utils

from cbn_mmdet.data.directory import DatasetDirectory
from cbn_mmdet.errors import SetupError
from cbn_mmdet.overrides.config import load_config
from cbn_mmdet.overrides.dataset import apply_test_data, apply_training_data
from tests.openmmlab.helpers import MMDET_FILES


@pytest.fixture(scope='module')
def configs():
    init_default_scope('mmdet')
    return {name: load_config(f'{name}-rcnn_tiny_cbn') for name in ('faster', 'mask')}


def copy_with_data(cfg, root):
    cfg = copy.deepcopy(cfg)
    apply_training_data(cfg, str(root))
    return cfg


def load_training_samples(cfg):
    """Return what the pipeline loads for each image, before any random transform."""
    dataset = DATASETS.build(dict(cfg.train_dataloader.dataset, pipeline=cfg.train_dataloader.dataset.pipeline[:2]))
    return [
        (
            item['img'].tobytes(),
            item['gt_bboxes'].numpy().tolist(),
            item['gt_bboxes_labels'].tolist(),
            item['gt_ignore_flags'].tolist(),
            'gt_masks' in item and item['gt_masks'].masks.tobytes(),
        )
        for item in map(dataset.__getitem__, range(len(dataset)))
    ]


def evaluate_ground_truth(cfg):
    """Return the APs of a prediction that repeats the labels."""
    pipeline = cfg.train_dataloader.dataset.pipeline[:2]
    dataset, metric = (
        DATASETS.build(dict(cfg.val_dataloader.dataset, pipeline=pipeline)),
        METRICS.build(cfg.val_evaluator),
    )
    metric.dataset_meta = dataset.metainfo
    for item in map(dataset.__getitem__, range(len(dataset))):
        prediction = dict(
            bboxes=item['gt_bboxes'].tensor,
            labels=torch.from_numpy(item['gt_bboxes_labels']),
            scores=torch.ones(len(item['gt_bboxes'])),
        )
        if 'gt_masks' in item:
            prediction['masks'] = torch.from_numpy(item['gt_masks'].masks)
        metric.process({}, [dict(item, pred_instances=prediction)])
    return {value for key, value in metric.evaluate(len(dataset)).items() if key.endswith('mAP')}


def copy_and_edit(scenes, root, edit, encoding='utf-8'):
    shutil.copytree(scenes, root)
    for path in (root / 'annotations').iterdir():
        content = json.loads(path.read_text())
        edit(content)
        path.write_text(json.dumps(content, ensure_ascii=False), encoding=encoding)
    return root


def map_field(sections, field, function):
    def edit(content):
        for section in sections.split():
            for entry in content[section]:
                entry[field] = function(entry[field])

    return edit


def remove_fields(section, *fields):
    return lambda content: [entry.pop(field) for entry in content[section] for field in fields]


def chain_edits(*edits):
    return lambda content: [edit(content) for edit in edits]


def map_image_ids(function):
    return chain_edits(map_field('images', 'id', function), map_field('annotations', 'image_id', function))


def append_entry(section, **fields):
    return lambda content: content[section].append({**content[section][0], **fields})


def convert_to_rle(compressed):
    def encode(polygons):
        rle = mask_utils.merge(mask_utils.frPyObjects(polygons, 128, 128))
        edges = np.flatnonzero(np.diff(mask_utils.decode(rle).ravel('F'), prepend=0, append=2))
        return dict(
            size=[128, 128], counts=rle['counts'].decode() if compressed else np.diff(edges, prepend=0).tolist()
        )

    return map_field('annotations', 'segmentation', encode)


def add_second_category_id(content):
    first = content['annotations'][0]
    content['categories'].append({**content['categories'][first['category_id'] - 1], 'id': 50})
    first['category_id'] = 50


def reverse_val_category_ids(content):
    if content['images'][0]['file_name'].startswith('val'):
        chain_edits(
            map_field('categories', 'id', lambda key: 9 - key),
            map_field('annotations', 'category_id', lambda key: 9 - key),
        )(content)


VARIANTS = {
    'no info': lambda content: content.pop('info'),
    'ids from 0': chain_edits(
        map_field('images annotations categories', 'id', lambda key: key - 1),
        map_field('annotations', 'image_id', lambda key: key - 1),
        map_field('annotations', 'category_id', lambda key: key - 1),
    ),
    'image ids above 2**31': map_image_ids(lambda key: key + 2**40),
    'image ids above 2**64': map_image_ids(lambda key: key + 2**70),
    'image ids that are names': map_image_ids(lambda key: f'frame-{key}'),
    'ids as strings': chain_edits(map_field('annotations', 'image_id', str), map_field('categories', 'id', str)),
    'ids as floats': map_field('annotations', 'image_id', float),
    'numbers as strings': chain_edits(
        map_field('annotations', 'bbox', lambda box: list(map(str, box))),
        map_field('annotations', 'iscrowd', str),
        map_field('annotations', 'area', str),
        map_field('images', 'width', str),
    ),
    'no id, area or iscrowd': remove_fields('annotations', 'id', 'area', 'iscrowd'),
    'area of 0': map_field('annotations', 'area', lambda _: 0),
    'repeated under another annotation id': append_entry('annotations', id=999),
    'repeated under another image id': append_entry('images', id=999),
    'an empty bbox': append_entry('annotations', id=999, bbox=[], segmentation=[]),
    'no bbox': remove_fields('annotations', 'bbox'),
    'boxes dragged backwards': map_field('annotations', 'bbox', lambda b: [b[0] + b[2], b[1], -b[2], b[3]]),
    'no width or height': remove_fields('images', 'width', 'height'),
    'backslashes': map_field('images', 'file_name', lambda name: f'images\\{name}'),
    "another machine's paths": map_field('images', 'file_name', lambda name: f'C:\\Users\\me\\{name}'),
    'flat polygons': map_field('annotations', 'segmentation', lambda polygons: polygons[0]),
    'coordinates as strings': map_field('annotations', 'segmentation', lambda p: [[p[0][0], *map(str, p[0][1:])]]),
    'polygons as points': map_field('annotations', 'segmentation', lambda p: np.reshape(p, (-1, 2)).tolist()),
    'a line among the polygons': map_field('annotations', 'segmentation', lambda polygons: [[1, 1, 2, 2], *polygons]),
    'compressed RLE': convert_to_rle(True),
    'plain RLE': convert_to_rle(False),
    'a zero-size box': append_entry('annotations', id=999, bbox=[5, 5, 0, 0], segmentation=[], area=0),
    'one id for all annotations': map_field('annotations', 'id', lambda _: 0),
    'repeated entries': chain_edits(append_entry('images'), append_entry('annotations'), append_entry('categories')),
    'an unused category': append_entry('categories', id=0, name='shapes'),
    'a class with two ids': add_second_category_id,
    'categories out of order': lambda content: content['categories'].reverse(),
    'other category ids in val': reverse_val_category_ids,
}


@pytest.fixture(scope='module')
def reference(configs, scenes):
    """The samples that mmdet's own dataset loads from the unedited file."""

    def load_samples(cfg):
        cfg = copy_with_data(cfg, scenes)
        cfg.train_dataloader.dataset.update(type='CocoDataset', metainfo=dict(classes=('disc', 'square', 'triangle')))
        return load_training_samples(cfg)

    return {name: load_samples(cfg) for name, cfg in configs.items()}


def assert_expected_boxes(root, detector, configs, reference):
    before = {path: path.read_bytes() for path in root.rglob('*') if path.is_file()}
    cfg = copy_with_data(configs[detector], root)
    assert cfg.model.roi_head.bbox_head.num_classes == 3
    assert load_training_samples(cfg) == reference[detector]
    assert evaluate_ground_truth(cfg) == {1.0}
    assert before == {path: path.read_bytes() for path in root.rglob('*') if path.is_file()}
    return cfg


@pytest.mark.parametrize('variant', VARIANTS)
def test_variant_matches_reference_file(variant, configs, reference, scenes, tmp_path):
    assert_expected_boxes(copy_and_edit(scenes, tmp_path / 'data', VARIANTS[variant]), 'mask', configs, reference)


@pytest.mark.parametrize('empty', [[], [[]], None])
def test_missing_masks_fail_only_for_mask_models(empty, configs, reference, scenes, tmp_path):
    root = copy_and_edit(scenes, tmp_path / 'data', map_field('annotations', 'segmentation', lambda _: empty))
    assert_expected_boxes(root, 'faster', configs, reference)
    with pytest.raises(SetupError, match=r"json, annotations\[0\]: the object in '\w+_0001.png' has no segmentation"):
        copy_with_data(configs['mask'], root)


@pytest.mark.parametrize('encoding', ['utf-8-sig', 'utf-16'])
def test_names_in_any_script_and_paths_with_spaces(encoding, configs, reference, scenes, tmp_path):
    root = copy_and_edit(
        scenes,
        tmp_path / "mes données d'été",
        chain_edits(
            map_field('categories', 'name', lambda name: f'猫\'s "{name}"\\n'),
            map_field('images', 'file_name', lambda name: f'é {name}'),
        ),
        encoding,
    )
    for path in list((root / 'images').iterdir()):
        path.rename(path.with_name(unicodedata.normalize('NFD', f'é {path.name}')))
    cfg = assert_expected_boxes(root, 'mask', configs, reference)
    cfg.dump(tmp_path / 'saved.py')
    saved = Config.fromfile(tmp_path / 'saved.py')
    assert saved.train_dataloader.dataset.metainfo.classes[0] == '猫\'s "disc"\\n'
    assert load_training_samples(saved) == reference['mask']


@pytest.mark.parametrize(
    ('edit', 'message'),
    [
        (
            append_entry('images', id=99, file_name='gone.png'),
            r"images\[\d\]: the image 'gone.png' was not found in .*data",
        ),
        (
            lambda content: content['images'][1].update(id=1),
            r"images\[1\]: the id 1 belongs to both '\w+_0001.png' and",
        ),
        (append_entry('categories', name='ring'), r"categories\[3\]: the id 1 belongs to both 'disc' and 'ring'"),
        (append_entry('annotations', image_id=77), r'annotations\[\d+\]: the image_id 77 is not in "images"'),
        (append_entry('annotations', category_id=77), r'annotations\[\d+\]: the category_id 77 is not in "categories"'),
        (append_entry('annotations', bbox=[1, 2, 3]), r'annotations\[\d+\]: the bbox \[1, 2, 3\] is not'),
        (append_entry('annotations', bbox=[1, 2, 3, float('nan')]), 'is not finite'),
        (append_entry('annotations', segmentation=[[1, 2, 3, None, 5, 6]]), 'missing or not finite'),
        (append_entry('annotations', segmentation=[[1, 2, 3, float('inf'), 5, 6]]), 'missing or not finite'),
        (append_entry('annotations', segmentation=[[1, 2, 3, 4, 5, 6, 7]]), 'the polygon is not a list'),
        (
            append_entry('annotations', segmentation=dict(size=[5, 5], counts=[25])),
            r'the size \[128, 128\], not \[5, 5\]',
        ),
        (remove_fields('annotations', 'image_id'), r"annotations\[0\]: 'image_id' is missing"),
        (remove_fields('annotations', 'bbox', 'segmentation'), 'neither a bbox nor a segmentation'),
        (map_field('images', 'width', lambda _: 640), 'the stated size is 640x128, but'),
        (map_field('annotations', 'bbox', lambda box: [value / 128 for value in box]), 'in pixels'),
        (lambda content: content.pop('categories'), 'has no "categories" list'),
    ],
)
def test_invalid_entry_error_names_file_and_entry(edit, message, configs, scenes, tmp_path):
    with pytest.raises(SetupError, match=rf'annotations/train\.json.*{message}'):
        copy_with_data(configs['faster'], copy_and_edit(scenes, tmp_path / 'data', edit))


def test_truncated_json_raises(configs, scenes, tmp_path):
    path = shutil.copytree(scenes, tmp_path / 'data') / 'annotations' / 'val.json'
    path.write_text(path.read_text()[:100])
    with pytest.raises(SetupError, match=r'val\.json: the file is not valid JSON'):
        copy_with_data(configs['faster'], tmp_path / 'data')


LAYOUTS = {
    'coco': ('annotations/instances_{split}2017.json', '{split}2017'),
    'roboflow': ('{long}/_annotations.coco.json', '{long}'),
    'cvat': ('annotations/instances_{title}.json', 'images/{title}'),
    'flat': ('{split}.json', '.'),
    'nested': ('{split}/result.json', '{split}/images'),
    'named apart': ('annotations/my_{split}.json', '{long}'),
}


@pytest.mark.parametrize('layout', LAYOUTS)
def test_layouts(layout, configs, reference, scenes, tmp_path):
    for split, long in (('train', 'train'), ('val', 'valid')):
        file, directory = (
            tmp_path / name.format(split=split, long=long, title=long.title()) for name in LAYOUTS[layout]
        )
        file.parent.mkdir(exist_ok=True)
        directory.mkdir(parents=True, exist_ok=True)
        prefix = '' if layout == 'flat' else f'{split}_'  # elsewhere the splits now share file names
        file.write_text((scenes / 'annotations' / f'{split}.json').read_text().replace(prefix, ''))
        file.with_name(f'{split}_0001.json').write_text('{"shapes": []}')
        file.with_name(f'captions_{split}2017.json').write_text('{}')
        for image in (scenes / 'images').glob(f'{split}_*'):
            shutil.copy(image, directory / image.name.removeprefix(prefix))
    assert_expected_boxes(tmp_path, 'mask', configs, reference)


def test_single_file_is_train_and_two_files_for_a_split_raise(configs, scenes, tmp_path):
    files = shutil.copytree(scenes, tmp_path / 'data') / 'annotations'
    (files / 'val.json').rename(files / 'train_old.json')
    with pytest.raises(
        SetupError,
        match=r'several annotation files for one split: annotations/train\.json, annotations/train_old\.json',
    ):
        copy_with_data(configs['faster'], files.parent)
    (files / 'train_old.json').unlink()
    (files / 'train.json').rename(files / 'instances_default.json')
    cfg = copy_with_data(configs['faster'], files.parent)
    assert len(load_training_samples(cfg)) + len(DATASETS.build(cfg.val_dataloader.dataset)) == 8
    assert evaluate_ground_truth(cfg) == {1.0}


def test_test_command_uses_checkpoint_classes(configs, scenes):
    cfg = copy.deepcopy(configs['faster'])
    apply_test_data(cfg, str(scenes), ('ring', 'triangle', 'square', 'disc'))
    cfg.val_dataloader, cfg.val_evaluator = cfg.test_dataloader, cfg.test_evaluator
    assert cfg.model.roi_head.bbox_head.num_classes == 4 and evaluate_ground_truth(cfg) == {1.0}
    apply_test_data(cfg, str(scenes), ('disc', 'square'))
    with pytest.raises(SetupError, match=r"annotations of \['triangle'\]"):
        DATASETS.build(cfg.test_dataloader.dataset)


@pytest.mark.parametrize(
    'name',
    [
        'yolox/yolox_s_8xb8-300e_coco',
        'ssd/ssd300_coco',
        'pascal_voc/faster-rcnn_r50_fpn_1x_voc0712',
        'htc/htc-without-semantic_r50_fpn_1x_coco',
    ],
)
def test_stock_configs_with_dataset_wrappers(name, configs, scenes):
    cfg = copy_with_data(load_config(str(MMDET_FILES / 'configs' / f'{name}.py')), scenes)
    assert DATASETS.build(cfg.train_dataloader.dataset)[0]['data_samples'].gt_instances.labels.max() < 3
    assert 'num_classes=3' in cfg.pretty_text and 'num_classes=80' not in cfg.pretty_text
    assert METRICS.build(cfg.val_evaluator).metrics == (['bbox', 'segm'] if 'htc' in name else ['bbox'])


@pytest.mark.parametrize(('directory', 'detector', 'classes'), [('chess', 'faster', 13), ('nuclei', 'mask', 1)])
def test_real_datasets(directory, detector, classes, configs, real_data):
    cfg = copy_with_data(configs[detector], real_data / directory)
    assert cfg.model.roi_head.bbox_head.num_classes == classes
    # AP counts at most 100 objects an image, and some images of nuclei have more.
    assert evaluate_ground_truth(cfg) == {1.0} if directory == 'chess' else min(evaluate_ground_truth(cfg)) > 0.9


@pytest.mark.parametrize('name', ['cvat_boxes', 'cvat_polygons', 'roboflow_chess', 'toy_cats_zero_ids'])
def test_real_exports_lose_no_annotation_and_score_one(name, configs, real_data, tmp_path):
    content = json.loads((real_data / 'exports' / f'{name}.json').read_text())
    for image in content['images']:
        Image.new('1', (image['width'], image['height'])).save(tmp_path / image['file_name'], 'PNG')
    shutil.copy(real_data / 'exports' / f'{name}.json', tmp_path / 'train.json')
    assert len(DatasetDirectory(tmp_path).read_split('train').annotations) == len(content['annotations'])
    assert evaluate_ground_truth(copy_with_data(configs['faster'], tmp_path)) == {1.0}
