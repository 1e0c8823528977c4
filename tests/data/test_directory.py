"""Common directory layouts load the expected boxes, and the summary says what was found and left out."""

import json
import shutil

import pytest
from PIL import Image

from cbn_mmdet.errors import SetupError
from cbn_mmdet.overrides.dataset import apply_test_data, apply_training_data
from tests.data.helpers import (
    BOXES,
    CLASSES,
    assert_expected_boxes,
    configure_training,
    create_image,
    create_minimal_config,
    load_boxes,
    replace_text,
    save_coco,
    write_file,
)

UNLABELED = [
    '',
    '{}',
    '[]',
    dict(images=[], annotations=[], categories=[]),
    dict(images=[dict(id=1, file_name='elsewhere.png')], categories=[]),
]


@pytest.mark.parametrize('content', [*UNLABELED, '{"images": [{"id"'])
def test_training_does_not_need_the_test_split(content, tmp_path):
    write_file(save_coco(tmp_path) / 'test.json', content)
    assert 'Left out: the test split' in assert_expected_boxes(tmp_path)


@pytest.mark.parametrize('content', UNLABELED[1:])
def test_unlabeled_splits_are_skipped(content, tmp_path):
    write_file(save_coco(tmp_path) / 'test.json', content)
    cfg = create_minimal_config()
    assert 'Left out: the test split' in apply_test_data(cfg, str(tmp_path), CLASSES).summary
    assert load_boxes(cfg, 'test') == BOXES['val']
    write_file(tmp_path / 'val.json', content)
    assert 'held out of train' in configure_training(tmp_path)[1]
    cfg, summary = configure_training(tmp_path, val_fraction=0)
    assert cfg.val_dataloader is None and 'No validation' in summary and load_boxes(cfg, 'train') == BOXES['train']


def test_testing_does_not_need_the_training_split(tmp_path):
    write_file(save_coco(tmp_path) / 'train.json', '{"images": [{"id"')
    cfg = create_minimal_config()
    apply_test_data(cfg, str(tmp_path), CLASSES)
    assert load_boxes(cfg, 'test') == BOXES['val']


@pytest.mark.parametrize(
    'layout',
    [
        dict(images='My photos/{name}.png'),
        dict(images='2024/may/day {name}/raw/{name}.png'),
        dict(images='images/{name}.PNG'),
        dict(written='{name}.PNG'),
        dict(written='/home/me/old/{name}.png'),
        dict(written='../images/{name}.png', labels='labels/{split}.json'),
        dict(labels='runs/export/coco/{split}.json'),
        dict(labels='export/{split}/annotations/dataset.JSON'),
    ],
    ids=str,
)
def test_files_at_any_depth(layout, tmp_path):
    assert_expected_boxes(save_coco(tmp_path, **layout))


def test_unrelated_files_are_ignored(tmp_path):
    save_coco(tmp_path)
    for name in ('__MACOSX/images/p0.png', '.ipynb_checkpoints/p0.png', 'masks/p0.png', 'wd/vis_data/p0.png'):
        write_file(tmp_path / name, create_image(9))
    for name in ('._train.json', 'train_log.json', 'settings.json'):
        write_file(tmp_path / name, dict(loss=1))
    (tmp_path / 'images' / 'again').symlink_to(tmp_path)
    cfg, _ = configure_training(tmp_path)
    assert load_boxes(cfg, 'train') == BOXES['train']


def test_symlinked_image_directory(tmp_path):
    root = save_coco(tmp_path / 'data', images='../disk/{name}.png')
    (root / 'photos').symlink_to(tmp_path / 'disk')
    assert_expected_boxes(root)


def test_name_in_two_directories_is_ambiguous_unless_files_are_equal(tmp_path):
    shutil.copytree(save_coco(tmp_path, images='monday/{name}.png') / 'monday', tmp_path / 'tuesday')
    assert_expected_boxes(tmp_path)
    write_file(tmp_path / 'tuesday' / 'p1.png', create_image(9))
    with pytest.raises(SetupError, match=r"'p1\.png' may be .*monday/p1\.png or .*tuesday/p1\.png, which differ"):
        configure_training(tmp_path)


def test_mask_is_not_substituted_for_missing_image(tmp_path):
    save_coco(tmp_path)
    for name in BOXES['train']:
        write_file(tmp_path / 'masks' / f'{name}.png', create_image(9))
    (tmp_path / 'images' / 'p1.png').unlink()
    with pytest.raises(SetupError, match=r"'p1\.png' was not found .*masks/p1\.png"):
        configure_training(tmp_path)


@pytest.mark.parametrize('written', ['wing nut ', ' wing nut', 'wing nut\\n', 'wing\\u00a0nut', '\\ufeffwing  nut'])
def test_class_name_whitespace_is_normalized(written, tmp_path):
    replace_text(save_coco(tmp_path) / 'val.json', 'wing nut', written)
    assert_expected_boxes(tmp_path)


def test_checkpoint_class_with_trailing_space_matches(tmp_path):
    cfg = create_minimal_config()
    apply_test_data(cfg, str(save_coco(tmp_path)), ('bolt ', 'wing nut'))
    assert [name for name, _ in load_boxes(cfg, 'test')['p3']] == ['wing nut', 'bolt ']


@pytest.mark.parametrize('suffix', ['.tif', '.jpg'])
@pytest.mark.parametrize(('orientation', 'stored'), [(6, 'ROTATE_90'), (8, 'ROTATE_270'), (3, 'ROTATE_180')])
def test_exif_rotated_images_labeled_upright(suffix, orientation, stored, tmp_path):
    save_coco(tmp_path, images=f'{{name}}{suffix}', written=f'{{name}}{suffix}')
    exif = Image.Exif()
    exif[0x112] = orientation
    create_image(1).transpose(Image.Transpose[stored]).save(tmp_path / f'p1{suffix}', exif=exif)
    assert_expected_boxes(tmp_path)


def test_jpeg_with_trailing_video_data(tmp_path):
    with (save_coco(tmp_path, images='{name}.jpg', written='{name}.jpg') / 'p1.jpg').open('ab') as file:
        file.write(b'ftypmp42' * 100)
    assert_expected_boxes(tmp_path)


def test_summary_text(tmp_path):
    content = json.loads((save_coco(tmp_path) / 'train.json').read_text())
    content['images'].append(dict(id=9, file_name='p9.png'))
    first = dict(content['annotations'][0], segmentation=[])
    content['annotations'] += [dict(first, iscrowd=1), dict(first, bbox=[5, 5, 0, 0]), dict(first, bbox=[96, 5, 1, 9])]
    write_file(tmp_path / 'train.json', content)
    replace_text(tmp_path / 'val.json', 'bolt', '\\u001b[red]')
    for name in ('p8', 'p9'):
        write_file(tmp_path / 'images' / f'{name}.png', create_image(9))
    cfg = create_minimal_config()
    assert apply_training_data(cfg, str(tmp_path)).summary.splitlines() == [
        f'Data: COCO annotations in {tmp_path}',
        '  train: 4 images, 6 boxes, from train.json, images in images',
        '  val: 1 image, 2 boxes, from val.json, images in images',
        r'  3 classes; boxes in train/val: bolt 4/0, wing nut 2/1, \x1b[red] 0/1',
        '  Left out of train: 2 boxes with no area inside the image',
        '  Left out of train: 1 box marked as crowd or difficult, so neither learned nor scored',
        '  Left out of train: 1 image with no boxes. If they show no objects, keep them with: --cfg-options',
        '    train_dataloader.dataset.filter_cfg.filter_empty_gt=False',
        '  Left out of all splits: 1 image that no split names: images/p8.png',
        r'  1 class of val with no box in train: \x1b[red]',
    ]
    assert load_boxes(cfg, 'train') == BOXES['train']
    cfg.merge_from_dict({'train_dataloader.dataset.filter_cfg.filter_empty_gt': False})
    assert load_boxes(cfg, 'train') == dict(BOXES['train'], p9=[])
