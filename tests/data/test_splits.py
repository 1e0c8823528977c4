"""Train and val never share an image, and an unsplit dataset gets a stable validation split."""

import json
import os
import shutil

import pytest
from mmdet.registry import DATASETS, METRICS
from mmengine.config import Config

from cbn_mmdet.data.splits import compute_holdout_score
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
    read_boxes,
    save_coco,
    save_voc,
    save_yolo,
    write_file,
)

ALL_BOXES = BOXES['train'] | BOXES['val']


def add_yolo_images(root, keys):
    image = write_file(root / '.image.png', create_image())
    write_file(root / 'classes.txt', 'bolt')
    for key in keys:
        os.link(image, root / f'{key}.png')
        write_file(root / f'{key}.txt', '0 0.5 0.5 0.25 0.25')
    return root


def save_single_coco_file(root, name):
    train, val = (json.loads((save_coco(root) / f'{split}.json').read_text()) for split in BOXES)
    (root / 'train.json').unlink()
    write_file(root / name, dict(train, **{key: train[key] + val[key] for key in ('images', 'annotations')}))
    return root


def save_unsplit_coco(root):
    (save_single_coco_file(root, 'instances_default.json') / 'val.json').unlink()
    return root


def save_unsplit_yolo(root, val_entry=''):
    files = {'data.yaml': f'train: images\n{val_entry}\nnames: [bolt, wing nut]'}
    return save_yolo(root, 'labels/{name}.txt', 'images/{name}.png', files)


def save_copied_val(root):
    save_unsplit_yolo(root, 'val: copy/images')
    for name in ('images', 'labels'):
        shutil.copytree(root / name, root / 'copy' / name)
    return root


def save_coco_twice(root):
    shutil.copy(save_single_coco_file(root, 'train.json') / 'train.json', root / 'val.json')
    return root


UNSPLIT = {
    'COCO': save_unsplit_coco,
    'VOC': lambda root: save_voc(root, lists=None),
    'YOLO': save_unsplit_yolo,
    'val has the path of train': lambda root: save_unsplit_yolo(root, 'val: images'),
    'val is a copy of train': save_copied_val,
    'val.json is a copy of train.json': save_coco_twice,
}


def create_checkpoint(cfg):
    return dict(meta=dict(cfg=cfg.pretty_text))


@pytest.mark.parametrize('layout', UNSPLIT)
def test_unsplit_dataset_has_the_same_holdout_everywhere(layout, tmp_path):
    root = UNSPLIT[layout](tmp_path / 'data')
    cfg, summary = configure_training(root)
    cfg.dump(tmp_path / 'saved.py')
    saved = Config.fromfile(tmp_path / 'saved.py')
    train, val = load_boxes(saved, 'train'), load_boxes(saved, 'val')
    assert train and val and train | val == ALL_BOXES and not train.keys() & val.keys()
    assert 'held out of train (--val-fraction 0.2)' in summary
    assert len(METRICS.build(saved.val_evaluator)._labels.images) == len(val)
    test_cfg = create_minimal_config()
    apply_test_data(test_cfg, str(root), CLASSES, checkpoint=create_checkpoint(cfg))
    assert load_boxes(test_cfg, 'test') == load_boxes(saved, 'test') == val


@pytest.mark.parametrize('layout', UNSPLIT)
def test_zero_fraction_trains_on_everything(layout, tmp_path):
    cfg, summary = configure_training(UNSPLIT[layout](tmp_path), val_fraction=0)
    assert load_boxes(cfg, 'train') == ALL_BOXES and cfg.val_dataloader is None and 'No validation' in summary


def test_holdout_is_stable(tmp_path):
    before = read_boxes(add_yolo_images(tmp_path / 'data', range(200)))
    assert 30 <= len(before['val']) <= 50
    root = add_yolo_images((tmp_path / 'data').rename(tmp_path / 'moved'), range(200, 300))
    after, half = read_boxes(root), read_boxes(root, 0.5)
    assert (
        before['val'].keys() < after['val'].keys() < half['val'].keys()
        and before['train'].keys() < after['train'].keys()
    )
    assert 130 <= len(half['val']) <= 170


def test_holdout_hash_does_not_change(tmp_path):
    # The first six bytes of the SHA-256 of 'images/a'.
    assert compute_holdout_score(f'{tmp_path}/Images/A.jpg', tmp_path) == 0x615FE9C77B79 / 2**48


@pytest.mark.parametrize('val_fraction', [0.001, 0.999])
def test_tiny_dataset_has_an_image_in_each_split(val_fraction, tmp_path):
    assert list(map(len, read_boxes(add_yolo_images(tmp_path, range(2)), val_fraction).values())) == [1, 1]


def test_resume_and_test_keep_the_fraction_of_the_run(tmp_path):
    root = str(add_yolo_images(tmp_path, range(30)))
    run_cfg = configure_training(root, val_fraction=0.5)[0]
    checkpoint, expected = create_checkpoint(run_cfg), read_boxes(tmp_path, 0.5)
    resumed = apply_training_data(create_minimal_config(), root, checkpoint=checkpoint).labels
    tested = apply_test_data(create_minimal_config(), root, ['bolt'], checkpoint=checkpoint).labels
    assert len(resumed['val'].images) == len(tested['test'].images) == len(expected['val']) > 10
    with pytest.raises(SetupError, match=r'would change the split of the resumed run, which used 0\.5'):
        apply_training_data(create_minimal_config(), root, 0.2, checkpoint)


@pytest.mark.parametrize('layout', ['COCO', 'YOLO'])
def test_run_saved_without_a_fraction_keeps_all_its_images(layout, tmp_path):
    cfg = configure_training(UNSPLIT[layout](tmp_path), val_fraction=0)[0]
    for node in (cfg.train_dataloader.dataset, cfg.test_dataloader.dataset, cfg.test_evaluator):
        del node['val_fraction']  # as version 0.2 saved it
    resumed, tested = create_minimal_config(), create_minimal_config()
    apply_training_data(resumed, str(tmp_path), checkpoint=create_checkpoint(cfg))
    apply_test_data(tested, str(tmp_path), CLASSES, checkpoint=create_checkpoint(cfg))
    assert load_boxes(cfg, 'train') == load_boxes(resumed, 'train') == load_boxes(tested, 'test') == ALL_BOXES


def test_fraction_does_not_override_a_val_split(tmp_path):
    cfg, summary = configure_training(save_coco(tmp_path), val_fraction=0.5)
    assert load_boxes(cfg, 'val') == BOXES['val'] and '--val-fraction has no effect' in summary


def save_overlapping_voc(root):
    write_file(save_voc(root) / 'ImageSets' / 'Main' / 'train.txt', 'p0\np1\np2\np3')


def save_overlapping_copy(root):
    save_yolo(root)
    for name in ('images/{}/p3.png', 'labels/{}/p3.txt'):
        shutil.copy(root / name.format('val'), root / name.format('train'))


@pytest.mark.parametrize(
    'save',
    [
        save_overlapping_voc,
        save_overlapping_copy,
        lambda root: save_yolo(root, files={'data.yaml': 'train: images\nval: images/val\nnames: [bolt, wing nut]'}),
        lambda root: save_single_coco_file(root, 'train.json'),
        lambda root: save_single_coco_file(root, 'instances_trainval.json'),
    ],
)
def test_images_of_val_are_left_out_of_train(save, tmp_path):
    save(tmp_path)
    assert 'Left out of train: 1 image also in val' in assert_expected_boxes(tmp_path)


def test_val_that_contains_all_of_train_raises(tmp_path):
    save_yolo(tmp_path, files={'data.yaml': 'train: images/train\nval: images\nnames: [bolt, wing nut]'})
    with pytest.raises(SetupError, match='val contains every labeled image of train'):
        read_boxes(tmp_path)


def test_trainval_with_a_test_split_gets_a_holdout(tmp_path):
    (save_coco(tmp_path) / 'train.json').rename(tmp_path / 'instances_trainval.json')
    (tmp_path / 'val.json').rename(tmp_path / 'instances_test.json')
    cfg = configure_training(tmp_path)[0]
    assert (
        load_boxes(cfg, 'train') | load_boxes(cfg, 'val') == BOXES['train'] and load_boxes(cfg, 'test') == BOXES['val']
    )
    assert len(DATASETS.build(cfg.train_dataloader.dataset)) < len(BOXES['train'])


def test_images_of_test_that_are_in_train_are_counted(tmp_path):
    write_file(save_voc(tmp_path) / 'ImageSets' / 'Main' / 'test.txt', 'p0\np3')
    assert 'Images of test that are also in train, which raises its scores: 1' in configure_training(tmp_path)[1]
