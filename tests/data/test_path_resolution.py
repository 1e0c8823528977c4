"""A written path wins. A search takes one unambiguous directory that nothing else owns, or raises."""

import json
import os
import shutil
import unicodedata

import pytest

from cbn_mmdet.data import path_resolver
from cbn_mmdet.data.directory import DatasetDirectory
from cbn_mmdet.errors import SetupError
from cbn_mmdet.inference.outputs import create_drawing_directory
from tests.data.helpers import (
    BOXES,
    assert_expected_boxes,
    configure_training,
    create_image,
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

NAMES = 'names: [bolt, wing nut]\n'


def get_box(offset):
    return [('bolt', [offset, 8, 24, 16])]


def write_yolo_pair(root, image, label, offset):
    write_file(root / image, create_image(offset))
    write_file(root / label, f'0 {(offset + 12) / 96} 0.25 0.25 0.25\n')


def write_voc_pair(root, image, label, offset, written=None):
    write_file(root / image, create_image(offset))
    box = format_voc_object('bolt', [offset, 8, offset + 24, 24])
    write_file(root / label, f'<annotation><filename>{written or os.path.basename(image)}</filename>{box}</annotation>')


def write_coco_split(root, file, directory, offsets, prefix=''):
    """Every split numbers its images from 0, so their names collide."""
    images, annotations = [], []
    for key, offset in enumerate(offsets):
        write_file(root / directory / f'{key}.png', create_image(offset))
        images.append(dict(id=key, file_name=f'{prefix}{key}.png'))
        annotations.append(dict(image_id=key, category_id=1, bbox=get_box(offset)[0][1]))
    write_file(root / file, dict(images=images, annotations=annotations, categories=[dict(id=1, name='bolt')]))


@pytest.fixture
def yolo_root(tmp_path):
    """A dataset whose sibling directory has an image of the same name."""
    write_yolo_pair(tmp_path, 'data/images/0.png', 'data/labels/0.txt', 10)
    write_yolo_pair(tmp_path, 'holdout/images/0.png', 'holdout/labels/0.txt', 40)
    return tmp_path / 'data'


@pytest.mark.parametrize('entry', ['../holdout/images', '{parent}/holdout/images', '..\\holdout\\images', 'list.txt'])
def test_yolo_path_outside_the_dataset_wins(entry, yolo_root):
    write_file(yolo_root / 'list.txt', '../holdout/images/0.png')
    write_file(yolo_root / 'data.yaml', f'{NAMES}train: images\nval: {entry.format(parent=yolo_root.parent)}')
    assert read_boxes(yolo_root) == dict(
        train={'images/0.png': get_box(10)}, val={'../holdout/images/0.png': get_box(40)}
    )


def test_yolo_path_key_and_several_entries(yolo_root):
    write_file(yolo_root / 'data.yaml', f'{NAMES}path: ..\ntrain: [data/images, holdout/images]')
    assert read_boxes(yolo_root, 0) == dict(train={'images/0.png': get_box(10), '../holdout/images/0.png': get_box(40)})


@pytest.mark.parametrize(
    ('entries', 'message'),
    [
        ('train: images\nval: ../holdout/images', "'../holdout/images' does not exist"),
        ('train: images\nval: ../images', "'../images' does not exist"),
        ('train: /other/data/images\nval: /other/holdout/images', 'does not exist'),
        ('train: [images, ../holdout/images]', "'../holdout/images' does not exist"),
        ('train: images\nval: list.txt', 'the images of val were not found'),
    ],
)
def test_missing_yolo_path_does_not_take_images_of_another_entry(entries, message, yolo_root):
    shutil.rmtree(yolo_root.parent / 'holdout')
    write_file(yolo_root / 'list.txt', '../holdout/images/0.png')
    write_file(yolo_root / 'data.yaml', NAMES + entries)
    with pytest.raises(SetupError, match=message):
        read_boxes(yolo_root)


def test_missing_yolo_path_names_the_candidates(tmp_path):
    replace_text(save_yolo(tmp_path) / 'data.yaml', 'images/val', 'images/holdout')
    with pytest.raises(SetupError, match=r"'images/holdout' does not exist\. Candidates: images/val\."):
        read_boxes(tmp_path)


def test_darknet_data_file_defines_the_splits(tmp_path):
    files = {
        'obj.data': 'classes = 2\rtrain = data/train.txt\rvalid = data/test.txt\r\nnames = data/obj.names\n',
        'obj.names': 'bolt\nwing nut',
        'coco.names': 'person',
        'train.txt': 'data/obj/p0.png\ndata/obj/p1.png\ndata/obj/p2.png\n',
        'test.txt': 'data/obj/p3.png\n',
    }
    assert 'test:' not in assert_expected_boxes(save_yolo(tmp_path, 'obj/{name}.txt', 'obj/{name}.png', files))


@pytest.mark.parametrize('train_directory', ['train', 'images', 'photos', '.'])
@pytest.mark.parametrize('prefix', ['', 'val/', 'C:\\parts\\holdout\\'])
def test_missing_val_directory_does_not_take_training_images(train_directory, prefix, tmp_path):
    write_coco_split(tmp_path, 'annotations/train.json', train_directory, [10, 20, 30])
    write_coco_split(tmp_path, 'annotations/val.json', 'val', [40, 50], prefix)
    assert read_boxes(tmp_path)['val'] == {'val/0.png': get_box(40), 'val/1.png': get_box(50)}
    shutil.rmtree(tmp_path / 'val')
    with pytest.raises(SetupError, match='the images of val were not found'):
        read_boxes(tmp_path)
    with pytest.raises(SetupError, match='the images of val were not found'):
        DatasetDirectory(tmp_path).read_test_split(None)


def test_val_does_not_take_images_of_test(tmp_path):
    write_coco_split(tmp_path, 'train.json', 'train', [10])
    write_coco_split(tmp_path, 'val.json', 'test', [40, 50])
    (tmp_path / 'train' / '0.png').rename(tmp_path / 'train' / 'a.png')
    replace_text(tmp_path / 'train.json', '0.png', 'a.png')
    with pytest.raises(SetupError, match=r"(?s)Missing image \(2\).*'0\.png' was not found .*test/0\.png"):
        read_boxes(tmp_path)


def test_val_may_use_other_images_of_the_train_directory(tmp_path):
    assert_expected_boxes(save_coco(tmp_path, images='train2017/{name}.png'))


def test_eval_directory_belongs_to_val(tmp_path):
    write_coco_split(tmp_path, 'annotations/train.json', 'images', [10, 20])
    write_coco_split(tmp_path, 'annotations/val.json', 'eval_images', [40])
    assert read_boxes(tmp_path) == dict(
        train={'images/0.png': get_box(10), 'images/1.png': get_box(20)}, val={'eval_images/0.png': get_box(40)}
    )


def test_missing_image_is_not_taken_from_a_second_directory(tmp_path):
    (tmp_path / 'thumbnails').mkdir()
    (save_coco(tmp_path) / 'images' / 'p1.png').rename(tmp_path / 'thumbnails' / 'p1.png')
    with pytest.raises(SetupError, match=r"'p1\.png' was not found .*thumbnails/p1\.png"):
        read_boxes(tmp_path)


@pytest.mark.parametrize(
    ('directory', 'written'), [('SegmentationClass', '0.png'), ('masks', '0.png'), ('gt', '0.jpg')]
)
def test_voc_does_not_take_masks_for_images(directory, written, tmp_path):
    write_voc_pair(tmp_path, f'{directory}/0.png', 'Annotations/0.xml', 10, written)
    with pytest.raises(SetupError, match=rf'was not found .*{directory}/0\.png'):
        read_boxes(tmp_path)


@pytest.mark.parametrize(
    ('images', 'labels'),
    [('JPEGImages/{}', 'Annotations/{}'), ('frames/{}', 'boxes/{}'), ('{}/frames', '{}/boxes'), ('{}', '{}')],
)
@pytest.mark.parametrize(('write_pair', 'suffix'), [(write_voc_pair, 'xml'), (write_yolo_pair, 'txt')])
def test_subdirectories_with_the_same_file_names(images, labels, write_pair, suffix, tmp_path):
    write_file(tmp_path / 'classes.txt', 'bolt')
    expected = {}
    for clip, offset in (('day', 10), ('night', 40)):
        write_pair(tmp_path, f'{images.format(clip)}/0.png', f'{labels.format(clip)}/0.{suffix}', offset)
        expected[f'{images.format(clip)}/0.png'] = get_box(offset)
    assert read_boxes(tmp_path, 0) == dict(train=expected)


@pytest.mark.parametrize('prefix', ['', '/other/machine/'])
def test_lookup_work_is_linear_in_the_clip_count(prefix, tmp_path, monkeypatch):
    calls, fold_name = [], path_resolver.fold_name
    monkeypatch.setattr(path_resolver, 'fold_name', lambda name: calls.append(name) or fold_name(name))
    image, counts = write_file(tmp_path / 'frame.png', create_image()), []
    for clip_count in (10, 100):
        root, names = tmp_path / str(clip_count), [f'clip{n}/{frame}.png' for n in range(clip_count) for frame in 'ab']
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(image, root / name)
        content = dict(
            images=[dict(id=key, file_name=prefix + name) for key, name in enumerate(names)],
            annotations=[dict(image_id=key, category_id=1, bbox=[10, 8, 24, 16]) for key in range(len(names))],
            categories=[dict(id=1, name='bolt')],
        )
        write_file(root / 'train.json', content)
        calls.clear()
        assert read_boxes(root, 0) == dict(train=dict.fromkeys(names, get_box(10)))
        counts.append(len(calls))
    assert 0 < counts[1] <= 10 * counts[0]


@pytest.mark.parametrize(
    ('image', 'label'),
    [
        ('IMG_1.PNG', 'img_1.{}'),
        ('b.png', 'b.png.{}'),
        (unicodedata.normalize('NFD', 'café.png'), 'CAFÉ.{}'),
        ('a.1.png', 'a.1.{}'),
    ],
)
@pytest.mark.parametrize(('write_pair', 'suffix'), [(write_voc_pair, 'XML'), (write_yolo_pair, 'TXT')])
def test_names_match_in_any_case_and_unicode_form(image, label, write_pair, suffix, tmp_path):
    write_file(tmp_path / 'classes.txt', 'bolt')
    directory = 'Labels' if suffix == 'TXT' else 'annotations'
    write_pair(tmp_path, f'Images/{image}', f'{directory}/{label.format(suffix)}', 10)
    assert read_boxes(tmp_path) == dict(train={f'Images/{image}': get_box(10)})


def test_exact_spelling_wins(tmp_path):
    write_file(tmp_path / 'classes.txt', 'bolt')
    write_yolo_pair(tmp_path, 'a.png', 'a.txt', 10)
    write_yolo_pair(tmp_path, 'A.png', 'A.txt', 40)
    assert read_boxes(tmp_path, 0) == dict(train={'a.png': get_box(10), 'A.png': get_box(40)})


def test_one_label_file_for_two_images_raises(tmp_path):
    write_file(save_yolo(tmp_path) / 'images' / 'train' / 'p1.jpg', create_image(9))
    with pytest.raises(SetupError, match=r'p1\.txt: it labels both .*p1\.jpg and .*p1\.png'):
        read_boxes(tmp_path)


@pytest.mark.parametrize('labels', ['annotations/{split}/{name}.txt', 'boxes/{name}.txt', '{split}_labels/{name}.txt'])
def test_yolo_labels_in_a_directory_of_another_name(labels, tmp_path):
    assert_expected_boxes(save_yolo(tmp_path, labels))


def test_two_yolo_label_directories_raise(tmp_path):
    shutil.copytree(save_yolo(tmp_path, 'first/{name}.txt') / 'first', tmp_path / 'second')
    replace_text(tmp_path / 'second' / 'p1.txt', '1 0.', '0 0.')
    with pytest.raises(SetupError, match='Candidates: first, second'):
        read_boxes(tmp_path)


def test_yolo_split_does_not_take_label_files_of_another(yolo_root):
    write_file(yolo_root / 'other' / '0.png', create_image(40))
    write_file(yolo_root / 'data.yaml', f'{NAMES}train: images\nval: other')
    assert read_boxes(yolo_root) == dict(train={'images/0.png': get_box(10)})
    (yolo_root / 'labels').rename(yolo_root / 'boxes')
    with pytest.raises(SetupError, match=r'boxes/0\.txt would label both'):
        read_boxes(yolo_root)


def test_label_files_without_an_image_are_named(tmp_path):
    for name in ('p7', 'p8'):
        write_file(save_yolo(tmp_path) / 'labels' / 'train' / f'{name}.txt', '0 0.5 0.5 0.1 0.1')
    expected = '2 YOLO label files that no image of a split uses: labels/train/p7.txt, labels/train/p8.txt'
    assert expected in assert_expected_boxes(tmp_path)


@pytest.mark.parametrize('has_lists', [False, True])
def test_second_set_of_voc_labels(has_lists, tmp_path):
    save_voc(tmp_path, **({} if has_lists else dict(lists=None)))
    shutil.copytree(tmp_path / 'Annotations', tmp_path / 'Annotations_old')
    replace_text(tmp_path / 'Annotations_old' / 'p0.xml', 'bolt', 'screw')
    if has_lists:
        assert '4 Pascal VOC label files that no image of a split uses' in assert_expected_boxes(tmp_path)
    else:
        with pytest.raises(SetupError, match=r'Annotations_old/p0\.xml: .*Annotations/p0\.xml also labels'):
            read_boxes(tmp_path)


def test_coco_image_with_two_sets_of_boxes_raises(tmp_path):
    replace_text(save_coco(tmp_path) / 'train.json', 'p1.png', 'p0.png')
    with pytest.raises(SetupError, match=r'the ids 1, 2 are all .*p0\.png, with different boxes'):
        read_boxes(tmp_path)


def test_labelme_image_path_wins_over_the_file_name(tmp_path):
    (save_labelme(tmp_path) / 'train' / 'p0.json').rename(tmp_path / 'train' / 'p9.json')
    write_file(tmp_path / 'train' / 'p9.png', create_image(9))
    assert_expected_boxes(tmp_path)


@pytest.mark.parametrize(
    ('name', 'content'),
    [
        ('images/train/p0.xml', f'<annotation>{format_voc_object("bolt", [5, 5, 20, 20])}</annotation>'),
        ('images/train/p0.xml', '<annotation><object>'),
        ('images/train/p0.json', dict(shapes=[dict(label='bolt', points=[[5, 5], [20, 5], [5, 20]])])),
    ],
)
def test_stray_file_of_a_second_format_is_named(name, content, tmp_path):
    write_file(save_yolo(tmp_path) / name, content)
    assert f'label file of a second format: {name}' in assert_expected_boxes(tmp_path)


def test_two_complete_formats_must_agree(tmp_path):
    save_voc(save_yolo(tmp_path), 'Annotations/{name}.xml', 'images/{split}/{name}.png', None)
    assert 'YOLO annotations' in assert_expected_boxes(tmp_path)  # only YOLO's files define a val split
    replace_text(tmp_path / 'Annotations' / 'p1.xml', '>34<', '>54<')
    with pytest.raises(
        SetupError, match=r"YOLO annotations .* and Pascal VOC annotations .* differ, as for the image 'p1'"
    ):
        read_boxes(tmp_path)


def test_saved_config_keeps_its_format(tmp_path):
    cfg, _ = configure_training(save_yolo(tmp_path))
    save_coco(tmp_path, lambda content: content['annotations'].pop(), images='images/{split}/{name}.png')
    assert load_boxes(cfg, 'train') == BOXES['train']


@pytest.mark.parametrize('name', ['test', 'train', 'val'])
def test_image_named_like_a_split(name, tmp_path):
    write_file(tmp_path / 'yolo' / 'classes.txt', 'bolt')
    write_yolo_pair(tmp_path / 'yolo', f'{name}.png', f'{name}.txt', 10)
    write_file(tmp_path / 'labelme' / f'{name}.png', create_image())
    shape = dict(label='bolt', shape_type='rectangle', points=[[10, 8], [34, 24]])
    write_file(tmp_path / 'labelme' / f'{name}.json', json.dumps(dict(shapes=[shape])))
    assert read_boxes(tmp_path / 'yolo') == read_boxes(tmp_path / 'labelme') == dict(train={f'{name}.png': get_box(10)})


def test_voc_lists_of_numeric_ids(tmp_path):
    for key in range(8):
        write_voc_pair(tmp_path, f'JPEGImages/{key:06}.png', f'Annotations/{key:06}.xml', key + 1)
    write_file(tmp_path / 'ImageSets' / 'Main' / 'train.txt', ''.join(f'{key:06}\n' for key in range(7)))
    write_file(tmp_path / 'ImageSets' / 'Main' / 'val.txt', '000007')
    splits = read_boxes(tmp_path)
    assert len(splits['train']) == 7 and splits['val'] == {'JPEGImages/000007.png': get_box(8)}


def test_output_of_the_commands_is_not_data(tmp_path):
    expected = read_boxes(save_yolo(tmp_path, files={'classes.txt': 'bolt\nwing nut'}))
    create_drawing_directory(tmp_path / 'drawn_val')
    (tmp_path / 'run' / '20270108_120000' / 'vis_data').mkdir(parents=True)
    for name in (
        'found/val/p3.found.png',
        'images/val/p3.found.png',
        'run/20270108_120000/val/p3.png',
        'drawn_val/p3.png',
    ):
        write_file(tmp_path / name, create_image(9))
    assert read_boxes(tmp_path) == expected


def test_owned_directory_error_names_the_candidates(tmp_path):
    write_coco_split(tmp_path, 'train.json', 'images', [10, 20])
    write_coco_split(tmp_path, 'val.json', 'second', [40])
    with pytest.raises(SetupError, match=r'Train owns .*images/0\.png.*Candidates: second/0\.png'):
        read_boxes(tmp_path)


def test_label_file_does_not_take_an_image_of_another_clip(tmp_path):
    write_voc_pair(tmp_path, 'day/0.png', 'day/0.xml', 10)
    write_voc_pair(tmp_path, 'day/1.png', 'night/1.xml', 40)
    with pytest.raises(SetupError, match=r"night/1\.xml: the image '1\.png' was not found"):
        read_boxes(tmp_path)


@pytest.mark.parametrize(('write_pair', 'suffix'), [(write_voc_pair, 'xml'), (write_yolo_pair, 'txt')])
def test_pairing_work_is_linear_in_the_clip_count(write_pair, suffix, tmp_path, monkeypatch):
    calls, fold_name, counts = [], path_resolver.fold_name, []
    monkeypatch.setattr(path_resolver, 'fold_name', lambda name: calls.append(name) or fold_name(name))
    for clip_count in (4, 40):
        root = write_file(tmp_path / str(clip_count) / 'classes.txt', 'bolt').parent
        for clip in range(clip_count):
            write_pair(root, f'frames/{clip}/a.png', f'boxes/{clip}/a.{suffix}', clip + 1)
        calls.clear()
        assert read_boxes(root, 0)['train'] == {f'frames/{clip}/a.png': get_box(clip + 1) for clip in range(clip_count)}
        counts.append(len(calls))
    assert 0 < counts[1] <= 10 * counts[0]
