"""The shapes that labeling tools write give the expected boxes and masks, or are named as not read."""

import base64
import io

import numpy as np
import pytest
import torch
from mmdet.registry import DATASETS, METRICS
from PIL import Image

from cbn_mmdet.errors import SetupError
from cbn_mmdet.overrides.dataset import apply_training_data
from tests.data.helpers import (
    BOXES,
    HEIGHT,
    WIDTH,
    assert_expected_boxes,
    configure_training,
    create_image,
    create_minimal_config,
    format_voc_object,
    load_boxes,
    read_boxes,
    replace_text,
    save_coco,
    save_labelme,
    save_voc,
    save_yolo,
    write_file,
)

TRIANGLE = np.tri(24, dtype=bool)


def encode_png(image):
    buffer = io.BytesIO()
    image.save(buffer, 'PNG')
    return base64.b64encode(buffer.getvalue()).decode()


def create_mask(*boxes, patch=True):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    for x, y, w, h in boxes:
        mask[y : y + h, x : x + w] = patch
    return mask


def load_instances(root, poly2mask=True):
    """Return the box [x1, y1, x2, y2], mask and ignore flag of each object in the first image, as mmdet loads them."""
    cfg = create_minimal_config()
    cfg.train_dataloader.dataset.pipeline[1].update(with_mask=True, poly2mask=poly2mask)
    apply_training_data(cfg, str(root), 0)
    item = DATASETS.build(cfg.train_dataloader.dataset)[0]
    return (
        item['gt_bboxes'].tensor.tolist(),
        item['gt_masks'].to_ndarray().astype(bool),
        item['gt_ignore_flags'].tolist(),
    )


def write_labelme(root, *shapes):
    write_file(root / 'a.png', create_image())
    write_file(root / 'a.json', dict(imagePath='a.png', shapes=[dict(label='bolt') | shape for shape in shapes]))
    return root


def write_voc(root, *objects):
    write_file(root / 'JPEGImages' / 'a.png', create_image())
    write_file(root / 'Annotations' / 'a.xml', f'<annotation>{"".join(objects)}</annotation>')
    return root


def write_yolo(root, rows, options='names: [bolt]'):
    write_file(root / 'images' / 'a.png', create_image())
    write_file(root / 'labels' / 'a.txt', rows)
    write_file(root / 'data.yaml', f'train: images\n{options}')
    return root


def read_only_image(root):
    (boxes,) = read_boxes(root)['train'].values()
    return boxes


@pytest.mark.parametrize(
    ('rotation', 'expected'),
    [(0, [28, 26, 40, 12]), (90, [42, 12, 12, 40]), ('180', [28, 26, 40, 12]), (-30, [27.68, 16.8, 40.64, 30.39])],
)
def test_cvat_rotation_gives_the_enclosing_box(rotation, expected, tmp_path):
    def rotate(content):
        content['annotations'][0].update(bbox=[28, 26, 40, 12], segmentation=[], attributes=dict(rotation=rotation))

    assert read_boxes(save_coco(tmp_path / 'coco', rotate))['train']['images/p0.png'][0] == ('bolt', expected)
    attributes = f'<attributes><attribute><name>rotation</name><value>{rotation}</value></attribute></attributes>'
    voc_object = format_voc_object('bolt', [28, 26, 68, 38], attributes)
    assert read_only_image(write_voc(tmp_path / 'voc', voc_object)) == [('bolt', expected)]


MASK_SHAPE = dict(shape_type='mask', points=[[12, 8], [35, 31]], mask=encode_png(Image.fromarray(TRIANGLE)))
RECTANGLE = dict(shape_type='rectangle', points=[[84, 56], [48, 24]])
CORNERS = [[48, 24], [84, 24], [84, 56], [48, 56]]


@pytest.mark.parametrize(
    'shape',
    [
        RECTANGLE,
        dict(RECTANGLE, points=[['84', '56'], ['48.0', '24']]),
        dict(points=[list(map(str, point)) for point in CORNERS]),
        *(dict(shape_type=name, points=CORNERS) for name in ('rectangle', 'rotation', 'oriented_rectangle')),
    ],
)
def test_labelme_rectangles_are_masks(shape, tmp_path):
    boxes, masks, _ = load_instances(write_labelme(tmp_path, shape))
    assert boxes == [[48, 24, 84, 56]] and np.array_equal(masks, [create_mask([48, 24, 36, 32])])


def test_labelme_string_coordinates_are_compared_as_numbers(tmp_path):
    write_labelme(tmp_path, dict(points=[['1', '1'], ['60', '60'], ['7', '9']]))
    assert read_only_image(tmp_path) == [('bolt', [1, 1, 59, 59])]


@pytest.mark.parametrize('poly2mask', [True, False])
def test_labelme_mask_shape(poly2mask, tmp_path):
    boxes, masks, ignored = load_instances(write_labelme(tmp_path, MASK_SHAPE), poly2mask)
    assert boxes == [[12, 8, 36, 32]] and np.array_equal(masks, [create_mask([12, 8, 24, 24], patch=TRIANGLE)])
    assert ignored == [False] and read_only_image(tmp_path) == [('bolt', [12, 8, 24, 24])]


def test_labelme_group_is_one_object(tmp_path):
    write_labelme(tmp_path, dict(MASK_SHAPE, group_id=0), dict(RECTANGLE, group_id='0'), dict(RECTANGLE, group_id=1))
    boxes, masks, _ = load_instances(tmp_path)
    assert boxes == [[12, 8, 84, 56], [48, 24, 84, 56]]
    assert np.array_equal(masks[0], create_mask([12, 8, 24, 24], patch=TRIANGLE) | create_mask([48, 24, 36, 32]))


def test_labelme_embedded_images(tmp_path):
    for path in list(save_labelme(tmp_path).rglob('*.png')):
        with Image.open(path) as image:
            replace_text(path.with_suffix('.json'), '"imageData": null', f'"imageData": "{encode_png(image)}"')
        path.unlink()
    assert_expected_boxes(tmp_path)


def test_labelme_ignore_regions_are_neither_learned_nor_scored(tmp_path):
    region = '{"label": "__ignore__", "shape_type": "rectangle", "points": [[0, 44], [20, 62]]}, '
    for name in ('train/p1.json', 'val/p3.json'):
        path = (save_labelme(tmp_path) if name.startswith('train') else tmp_path) / name
        replace_text(path, '"shapes": [', f'"shapes": [{region}')
    assert 'Left out of val: 1 region labeled __ignore__' in assert_expected_boxes(tmp_path)
    cfg = configure_training(tmp_path)[0]
    dataset, metric = DATASETS.build(cfg.val_dataloader.dataset), METRICS.build(cfg.val_evaluator)
    metric.dataset_meta = dataset.metainfo
    boxes = [[0, 44, 20, 62], [2, 46, 10, 60], *(box for _, box in BOXES['val']['p3'])]
    predictions = dict(bboxes=torch.tensor(boxes), labels=torch.tensor([0, 1, 1, 0]), scores=torch.linspace(1, 0.5, 4))
    metric.process({}, [dict(dataset[0], pred_instances=predictions)])
    assert metric.evaluate(1)['coco/bbox_mAP'] == 1


def test_lines_are_named_with_their_class(tmp_path):
    line = dict(label='crack', shape_type='linestrip', points=CORNERS)
    assert (
        '2 linestrip shapes of the class crack' in configure_training(write_labelme(tmp_path, RECTANGLE, line, line))[1]
    )
    with pytest.raises(SetupError, match='linestrip shape of the class crack'):
        read_boxes(write_labelme(tmp_path, line))


@pytest.mark.parametrize('vertex', ['<x{n}>{x}</x{n}><y{n}>{y}</y{n}>', '<pt><x>{x}</x><y>{y}</y></pt>'])
@pytest.mark.parametrize('has_box', [True, False])
def test_voc_polygon(vertex, has_box, tmp_path):
    points = [(12, 8), (20, 8), (28, 8), (36, 8), (36, 12), (36, 16), (24, 16), (24, 24), (24, 32), (12, 32), (12, 20)]
    polygon = ''.join(vertex.format(n=n, x=x + 1, y=y + 1) for n, (x, y) in enumerate(points, 1))
    text = format_voc_object('bolt', [12, 8, 36, 32], f'<polygon>{polygon}</polygon>')
    boxes, masks, _ = load_instances(write_voc(tmp_path, text if has_box else text.replace('bndbox', 'other')))
    assert boxes == [[12, 8, 36, 32]] and np.array_equal(masks, [create_mask([12, 8, 24, 8], [12, 8, 12, 24])])


def test_voc_swapped_corners(tmp_path):
    path = save_voc(tmp_path) / 'Annotations' / 'p1.xml'
    replace_text(
        path,
        '<xmin>9</xmin><ymin>7</ymin><xmax>34</xmax><ymax>28<',
        '<xmin>34</xmin><ymin>28</ymin><xmax>9</xmax><ymax>7<',
    )
    assert_expected_boxes(tmp_path)


@pytest.mark.parametrize('indices', [(1, 2), (2, 1), (3, 7)])
def test_voc_instance_masks(indices, tmp_path):
    corners = [[12, 8, 36, 32], [48, 24, 84, 56], [0, 40, 10, 50], [40, 0, 50, 10]]
    expected = [create_mask([12, 8, 24, 24], patch=TRIANGLE), create_mask([50, 26, 30, 28]), create_mask([0, 41, 9, 9])]
    instance_map = 255 * create_mask([90, 0, 6, 64]) + sum(
        i * mask for i, mask in zip((*indices, 9), expected, strict=True)
    )
    image = Image.fromarray(instance_map.astype(np.uint8))
    image.putpalette(list(range(256)) * 3)
    write_file(tmp_path / 'SegmentationObject' / 'a.png', image)
    write_file(tmp_path / 'ImageSets' / 'Segmentation' / 'train.txt', 'a')
    write_file(tmp_path / 'ImageSets' / 'Main' / 'train.txt', 'without_masks')
    boxes, masks, ignored = load_instances(write_voc(tmp_path, *(format_voc_object('bolt', box) for box in corners)))
    assert boxes == corners and np.array_equal(masks[:3], expected) and ignored == [False, False, False, True]


@pytest.mark.parametrize(('mode', 'message'), [('L', 'overlap no instance'), ('RGB', 'has the mode RGB')])
def test_unusable_voc_instance_masks_raise(mode, message, tmp_path):
    write_file(tmp_path / 'SegmentationObject' / 'a.png', Image.new(mode, (WIDTH, HEIGHT)))
    with pytest.raises(SetupError, match=message):
        load_instances(write_voc(tmp_path, format_voc_object('bolt', [12, 8, 36, 32])))


@pytest.mark.parametrize(
    ('save', 'name', 'old', 'extra'),
    [
        (save_voc, 'Annotations/p1.xml', '<object>', format_voc_object('bolt', [5, 5, 5, 9])),
        (save_voc, 'Annotations/p1.xml', '<object>', format_voc_object('bolt', [-1, -1, 0, 0])),
        (save_voc, 'Annotations/p1.xml', '<object>', '<object><name/><bndbox/></object>'),
        (save_yolo, 'labels/train/p1.txt', '1 0.', '0 0.5 0.5 0 0.1\n'),
        (save_labelme, 'train/p1.json', '{"label"', '{"label": "bolt", "points": []}, '),
        (save_labelme, 'train/p1.json', '{"label"', '{"label": "bolt", "points": [[1, 1], [9, 9]]}, '),
    ],
)
def test_empty_box_is_dropped(save, name, old, extra, tmp_path):
    replace_text(save(tmp_path) / name, old, extra + old)
    assert 'Left out of train: 1 box with no area' in assert_expected_boxes(tmp_path)


def test_duplicate_yolo_rows_count_once(tmp_path):
    path = save_yolo(tmp_path) / 'labels' / 'train' / 'p0.txt'
    write_file(path, path.read_text() * 2)
    assert 'Left out of train: 2 boxes repeated exactly' in assert_expected_boxes(tmp_path)


def test_yolo_class_count_without_names(tmp_path):
    assert read_only_image(write_yolo(tmp_path, '1 0.5 0.5 0.25 0.25', 'nc: 2')) == [('class_1', [36, 24, 24, 16])]
    write_file(tmp_path / 'classes.txt', 'bolt\nnut')
    assert read_only_image(tmp_path) == [('nut', [36, 24, 24, 16])]


def test_yolo_polygon_mask(tmp_path):
    boxes, masks, _ = load_instances(write_yolo(tmp_path, '0 0.5 0.375 0.875 0.375 0.875 0.875 0.5 0.875'))
    assert boxes == [[48, 24, 84, 56]] and np.array_equal(masks, [create_mask([48, 24, 36, 32])])


@pytest.mark.parametrize('keypoints', ['0.45 0.45 0.55 0.55', '0.45 0.45 2 0 0 0', '0.45 0.45 2'])
def test_yolo_keypoints_are_not_read_as_a_polygon(keypoints, tmp_path):
    row = f'0 0.5 0.5 0.25 0.25 {keypoints}'
    with pytest.raises(SetupError, match='look like boxes with keypoints'):
        read_boxes(write_yolo(tmp_path, row))
    assert read_only_image(write_yolo(tmp_path, row, 'names: [bolt]\nkpt_shape: [2, 3]')) == [
        ('bolt', [36, 24, 24, 16])
    ]
    assert 'keypoints are not read' in configure_training(tmp_path)[1]


def test_coco_keypoints_are_named(tmp_path):
    cfg, summary = configure_training(
        save_coco(tmp_path, lambda each: each['annotations'][0].update(keypoints=[1, 1, 2]))
    )
    assert 'keypoints are not read' in summary and load_boxes(cfg, 'train') == BOXES['train']


def test_dota_labels_are_named(tmp_path):
    (write_yolo(tmp_path, '12 8 36 8 36 32 12 32 bolt 0') / 'labels').rename(tmp_path / 'labelTxt')
    with pytest.raises(SetupError, match=r"labelTxt/a\.txt, line 1: oriented boxes in DOTA's labelTxt format are not"):
        read_boxes(tmp_path)
