"""Pascal VOC, YOLO and LabelMe directories give the boxes and classes of the same data in COCO's format."""

import json
import shutil

import pytest
import torch
from mmdet.registry import DATASETS, METRICS

from cbn_mmdet.data.directory import DatasetDirectory
from cbn_mmdet.errors import SetupError
from cbn_mmdet.overrides.dataset import apply_training_data
from tests.data.helpers import (
    BOXES,
    assert_expected_boxes,
    configure_training,
    create_image,
    format_voc_object,
    load_boxes,
    replace_text,
    save_coco,
    save_labelme,
    save_voc,
    save_yolo,
    write_file,
)

NAMES = "names: ['bolt', 'wing nut']\n"
BESIDE = dict(labels='{split}/{name}.txt', images='{split}/{name}.png')
LAYOUTS = {
    'VOC': save_voc,
    'VOCdevkit': lambda root: save_voc(root / 'VOCdevkit' / 'VOC2007'),
    'VOC from Roboflow': lambda root: save_voc(root, '{split}/{name}.xml', '{split}/{name}.png', None),
    'VOC in split directories': lambda root: save_voc(root, 'xml/{split}/{name}.xml', 'img/{split}/{name}.png', None),
    'YOLO': save_yolo,
    'YOLO a directory down': lambda root: save_yolo(root / 'export' / 'v1'),
    'YOLO from Roboflow': lambda root: save_yolo(
        root,
        '{split}/labels/{name}.txt',
        '{split}/images/{name}.png',
        {'data.yaml': f'train: ../train/images\nval: ../val/images\ntest: ../test/images\nnc: 2\n{NAMES}'},
    ),
    "YOLO with another machine's path": lambda root: save_yolo(
        root, files={'parts.yml': f'path: C:\\me\\parts\ntrain: [images\\train]\nval: images\\val\ntest:\n{NAMES}'}
    ),
    'YOLO with lists': lambda root: save_yolo(
        root,
        'labels/{name}.txt',
        'images/{name}.png',
        {
            'data.yaml': f'train: a.txt\nval: b.txt\n{NAMES}',
            'a.txt': './images/p0.png\n./images/p1.png\n\n/content/images/p2.png',
            'b.txt': 'images/p3.png\n',
        },
    ),
    'YOLO from LabelImg': lambda root: save_yolo(root, **BESIDE, files={'train/classes.txt': 'bolt\nwing nut\n'}),
    'Darknet': lambda root: save_yolo(
        root,
        'obj/{name}.txt',
        'obj/{name}.png',
        {
            'obj.names': 'bolt\nwing nut',
            'train.txt': 'data/obj/p0.png\ndata/obj/p1.png\ndata/obj/p2.png\n',
            'valid.txt': 'data/obj/p3.png\n',
        },
    ),
    'LabelMe': save_labelme,
}


@pytest.mark.parametrize('layout', LAYOUTS)
@pytest.mark.parametrize('saved_as', ['utf-8', 'utf-8-sig'])
def test_layouts(layout, saved_as, tmp_path):
    LAYOUTS[layout](tmp_path)
    if saved_as != 'utf-8':  # as on Windows
        for path in tmp_path.rglob('*'):
            if path.is_file() and path.suffix != '.png':
                path.write_text(path.read_text(), encoding=saved_as, newline='\r\n')
    assert_expected_boxes(tmp_path)


def test_voc_train_is_trainval_minus_val(tmp_path):
    lists = save_voc(tmp_path) / 'ImageSets' / 'Main'
    write_file(lists / 'trainval.txt', 'p0\np1\np2\np3\n')
    write_file(lists / 'bolt_train.txt', 'p0  1\np1 -1\n')
    write_file(tmp_path / 'ImageSets' / 'Segmentation' / 'val.txt', 'p0\n')
    assert_expected_boxes(tmp_path)
    (lists / 'train.txt').unlink()
    assert_expected_boxes(tmp_path)


def test_voc_tolerates_tool_variations(tmp_path):
    path = save_voc(tmp_path) / 'Annotations' / 'p0.xml'
    replace_text(path, 'p0.png', 'IMG_1234.jpg')  # renamed since
    replace_text(path, '<width>96', '<width>0')
    replace_text(path, '<xmin>1<', '<xmin>0<')
    replace_text(path, '<xmax>30<', '<xmax> 30.0 <')
    part = format_voc_object('head', [1, 1, 9, 9]).replace('object', 'part')
    replace_text(path, '<name>bolt</name>', f'<name>\n bolt\n</name><difficult>0</difficult>{part}')
    assert_expected_boxes(tmp_path)


def compute_box_ap(cfg, boxes):
    dataset, metric = DATASETS.build(cfg.val_dataloader.dataset), METRICS.build(cfg.val_evaluator)
    metric.dataset_meta = dataset.metainfo
    labels = [dataset.metainfo['classes'].index(name) for name, _ in boxes]
    found = dict(
        bboxes=torch.tensor([box for _, box in boxes]), labels=torch.tensor(labels), scores=torch.ones(len(boxes))
    )
    metric.process({}, [dict(dataset[0], pred_instances=found)])
    return metric.evaluate(1)['coco/bbox_mAP']


def test_difficult_objects_are_neither_learned_nor_scored(tmp_path):
    difficult = 'bolt', [2, 44, 20, 62]
    for name in ('p1', 'p3'):
        path = (save_voc(tmp_path) if name == 'p1' else tmp_path) / 'Annotations' / f'{name}.xml'
        replace_text(path, '</annotation>', format_voc_object(*difficult, '<difficult>1</difficult>') + '</annotation>')
    assert 'Left out of val: 1 box marked as crowd or difficult' in assert_expected_boxes(tmp_path)
    cfg, expected = configure_training(tmp_path)[0], BOXES['val']['p3']
    assert (
        compute_box_ap(cfg, expected)
        == compute_box_ap(cfg, [difficult, *expected])
        == 1
        > compute_box_ap(cfg, [('bolt', [70, 0, 90, 15]), *expected])
    )


def test_yolo_tolerates_row_variations(tmp_path):
    labels = save_yolo(tmp_path) / 'labels' / 'train'
    replace_text(labels / 'p0.txt', '\n', ' 0.93\n\n')  # scores
    replace_text(labels / 'p2.txt', '\n0 ', '\n0.0\t')
    write_file(labels / 'p1.txt', f'1 {8 / 96} {6 / 64} {34 / 96} {6 / 64} {20 / 96} {28 / 64}')
    for name in ('p8', 'p9'):
        write_file(tmp_path / 'images' / 'train' / f'{name}.png', create_image())
    write_file(labels / 'p8.txt', '')
    assert '2 images with no boxes' in assert_expected_boxes(tmp_path)
    outline = DatasetDirectory(tmp_path).read_split('train').annotations[2]['segmentation']
    assert outline == [pytest.approx([8, 6, 34, 6, 20, 28])]


def test_yolo_class_names_remain_strings(tmp_path):
    save_yolo(tmp_path, files={'data.yaml': 'train: images/train\nnames: {1: no, 0: 007, 2: unused}'})
    assert configure_training(tmp_path)[0].train_dataloader.dataset.metainfo.classes == ('007', 'no')


def test_yolo_dataset_with_coco_file_for_val_only(tmp_path):
    (save_coco(tmp_path, images='images/{split}/{name}.png') / 'train.json').unlink()
    assert 'YOLO annotations' in assert_expected_boxes(save_yolo(tmp_path))


def test_labelme_shapes(tmp_path):
    shapes = [
        dict(label='bolt', shape_type='circle', points=[[20, 20], [20, 30]]),
        dict(label='bolt', shape_type='polygon', points=[[40, 5], [50, 5], [50, 15]], group_id=1),
        dict(label='bolt', shape_type='polygon', points=[[60, 25], [70, 25], [70, 35]], group_id=1),
        dict(label='tip', shape_type='point', points=[[3, 3]]),
    ]
    write_file(save_labelme(tmp_path) / 'train' / 'p1.json', dict(shapes=shapes, imagePath='..\\old\\p1.png'))
    assert load_boxes(configure_training(tmp_path)[0], 'train')['p1'] == [
        ('bolt', [10, 10, 30, 30]),
        ('bolt', [40, 5, 70, 35]),
    ]


@pytest.mark.parametrize(
    ('save', 'name', 'old', 'new', 'message'),
    [
        (save_voc, 'Annotations/p1.xml', '</annotation>', '', 'not valid XML'),
        (save_voc, 'Annotations/p1.xml', 'wing nut', '', 'object 1: the class name is empty'),
        (save_voc, 'Annotations/p1.xml', '>34<', '>3,4<', 'object 1: .* not four numbers'),
        (save_voc, 'Annotations/p1.xml', '>34<', '>nan<', 'object 1: .* not finite'),
        (save_voc, 'Annotations/p1.xml', 'bndbox', 'robndbox', 'object 1: .*<robndbox> are not read'),
        (save_voc, 'Annotations/p1.xml', '>96<', '>960<', 'the stated size is 960x64'),
        (save_voc, 'ImageSets/Main/train.txt', 'p1', 'gone', "line 2: the image 'gone"),
        (save_yolo, 'labels/train/p1.txt', '1 0.', '2 0.', 'line 1: the class 2 is not among the 2 names'),
        (save_yolo, 'labels/train/p1.txt', '1 0.', 'bolt 0.', 'line 1: .bolt .* is not a class index'),
        (save_yolo, 'labels/train/p1.txt', ' 0.', ' 30.', 'line 1: the values seem to be pixels'),
        (save_yolo, 'labels/train/p1.txt', '0.', '0,', 'line 1: .* is not a class index and four'),
        (save_yolo, 'data.yaml', 'names:', 'names: [', 'not valid YAML'),
        (save_yolo, 'data.yaml', 'images/train', 'gone', "the path 'gone' does not exist"),
        (save_labelme, 'train/p1.json', 'rectangle', 'cube', "the shape_type 'cube'"),
        (save_labelme, 'train/p1.json', '"wing nut"', 'null', 'the class name is empty'),
    ],
)
def test_invalid_label_error_names_location(save, name, old, new, message, tmp_path):
    replace_text(save(tmp_path) / name, old, new)
    with pytest.raises(SetupError, match=f'{name}.*{message}'):
        configure_training(tmp_path)


@pytest.mark.parametrize(('save', 'pattern'), [(save_voc, '*.xml'), (save_yolo, '*.yaml'), (save_labelme, '*.json')])
def test_utf_16(save, pattern, tmp_path):
    for path in save(tmp_path).rglob(pattern):
        path.write_text(path.read_text(), encoding='utf-16')
    assert_expected_boxes(tmp_path)


def test_class_list_in_windows_code_page_raises(tmp_path):
    (save_yolo(tmp_path, files={}) / 'classes.txt').write_text('bolt\nécrou', encoding='cp1252')
    with pytest.raises(SetupError, match=r'classes\.txt is not UTF-8'):
        configure_training(tmp_path)


def test_saved_config_accepts_another_dataset(tmp_path):
    cfg, _ = configure_training(save_yolo(tmp_path / 'yolo'))
    apply_training_data(cfg, str(save_coco(tmp_path / 'coco')))
    shutil.rmtree(tmp_path / 'yolo')
    assert 'split' not in cfg.pretty_text and compute_box_ap(cfg, BOXES['val']['p3']) == 1


@pytest.mark.parametrize('form', ['voc', 'yolo'])
def test_chess_has_the_same_boxes_in_each_format(form, real_data, tmp_path):
    def load_all_boxes(root):
        cfg = configure_training(root)[0]
        datasets = [DATASETS.build(cfg[f'{split}_dataloader'].dataset) for split in ('train', 'val', 'test')]
        return datasets[0].metainfo['classes'], [
            {
                item['img_path'].rpartition('/')[2]: [(box['bbox_label'], box['bbox']) for box in item['instances']]
                for item in map(dataset.get_data_info, range(len(dataset)))
            }
            for dataset in datasets
        ]

    convert_roboflow_dataset(real_data / 'chess', tmp_path, form)
    classes, splits = load_all_boxes(real_data / 'chess')
    for split in splits:
        for name, objects in split.items():
            split[name] = [(label, pytest.approx(box, abs=0.002)) for label, box in objects]
    assert load_all_boxes(tmp_path) == (classes, splits)


def convert_roboflow_dataset(source, root, form):
    """A Roboflow directory in COCO's format, as 'voc' or 'yolo'."""
    for split in ('train', 'valid', 'test'):
        content = json.loads((source / split / '_annotations.coco.json').read_text())
        names = [category['name'] for category in content['categories']]
        stems = [image['file_name'].removesuffix('.jpg') for image in content['images']]
        for stem, image in zip(stems, content['images'], strict=True):
            objects = [(a['category_id'], *a['bbox']) for a in content['annotations'] if a['image_id'] == image['id']]
            if form == 'voc':
                text = ''.join(format_voc_object(names[key], [x, y, x + w, y + h]) for key, x, y, w, h in objects)
                write_file(root / 'Annotations' / f'{stem}.xml', f'<annotation>{text}</annotation>')
            else:
                width, height = image['width'], image['height']
                lines = [
                    f'{key} {(x + w / 2) / width:.6f} {(y + h / 2) / height:.6f} {w / width:.6f} {h / height:.6f}\n'
                    for key, x, y, w, h in objects
                ]
                write_file(root / 'labels' / split / f'{stem}.txt', ''.join(lines))
            directory = root / ('JPEGImages' if form == 'voc' else f'images/{split}')
            directory.mkdir(parents=True, exist_ok=True)
            (directory / image['file_name']).symlink_to(source / split / image['file_name'])
        if form == 'voc':
            write_file(root / 'ImageSets' / 'Main' / f'{split}.txt', '\n'.join(stems))
    if form == 'yolo':
        write_file(root / 'data.yaml', f'train: images/train\nval: images/valid\ntest: images/test\nnames: {names}\n')


def test_empty_labelme_file_raises(tmp_path):
    write_file(save_labelme(tmp_path) / 'train' / 'p1.json', '')
    with pytest.raises(SetupError, match=r'p1\.json: the file is not valid JSON'):
        configure_training(tmp_path)
