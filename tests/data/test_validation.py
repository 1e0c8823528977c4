"""Data that cannot be learned raises before training, with the file and the cause."""

import cv2
import mmcv
import numpy as np
import pytest
from PIL import Image

from cbn_mmdet.data import file_index
from cbn_mmdet.data.formats import label_files
from cbn_mmdet.errors import SetupError
from tests.data.helpers import (
    BOXES,
    assert_expected_boxes,
    configure_training,
    create_image,
    load_boxes,
    replace_text,
    save_coco,
    save_yolo,
    write_file,
)


def assert_setup_error(root, message):
    with pytest.raises(SetupError, match=message) as caught:
        configure_training(root)
    assert max(map(len, str(caught.value).splitlines())) < 1000


def set_fields(section, **fields):
    """Return an edit that sets fields, to a value or to a function of the entry. None removes one."""

    def edit(content):
        for entry in content[section]:
            entry.update({key: value(entry) if callable(value) else value for key, value in fields.items()})
            for key in [key for key in fields if entry[key] is None]:
                del entry[key]

    return edit


def get_corner_box(annotation):
    x, y, width, height = annotation['bbox']
    return [x, y, x + width, y + height]


@pytest.mark.parametrize('flags', [dict(iscrowd=1), dict(iscrowd='1'), dict(iscrowd=True), dict(ignore=1)])
def test_only_crowd_regions_raises(flags, tmp_path):
    assert_setup_error(save_coco(tmp_path, set_fields('annotations', **flags)), r'train\.json has only crowd regions')


@pytest.mark.parametrize('removed', ['', 'area', 'segmentation', 'area segmentation'])
def test_corner_boxes(removed, tmp_path):
    save_coco(tmp_path, set_fields('annotations', bbox=get_corner_box, **dict.fromkeys(removed.split())))
    assert_setup_error(
        tmp_path, r'train\.json, annotations\[1\]: the box \[50, 30, 96, 64\] .* has the corners \[x1, y1, x2, y2\]'
    )


@pytest.mark.parametrize('evidence', [dict(area=100), dict(segmentation=[[8, 9, 18, 9, 18, 19]])])
def test_corner_boxes_that_stay_inside_the_image(evidence, tmp_path):
    fields = dict(bbox=[8, 9, 18, 19], area=None, segmentation=None) | evidence
    assert_setup_error(save_coco(tmp_path, set_fields('annotations', **fields)), 'has the corners .* 100% of the boxes')


def test_corner_boxes_at_the_end_of_a_long_file(tmp_path):
    def repeat_annotations(content):
        last = content['annotations'][-1]
        content['annotations'] = [last] * 8000 + [dict(last, bbox=get_corner_box(last))] * 2000

    assert_setup_error(
        save_coco(tmp_path, repeat_annotations), r'annotations\[80\d\d\]: .* has the corners .* 20% of the boxes'
    )


def test_boxes_that_mismatch_masks_raise(tmp_path):
    centered = set_fields('annotations', bbox=[30, 25, 20, 20], segmentation=[[20, 15, 40, 15, 40, 35]])
    assert_setup_error(save_coco(tmp_path, centered), r'annotations\[0\]: .* does not match its segmentation')


def test_masks_replace_mismatched_out_of_bounds_boxes(tmp_path):
    summary = assert_expected_boxes(save_coco(tmp_path, set_fields('annotations', bbox=[90, 60, 50, 9])))
    assert 'the masks give the boxes' in summary


def test_boxes_from_a_larger_image(tmp_path):
    doubled = set_fields('annotations', bbox=lambda entry: [2 * value for value in entry['bbox']], segmentation=None)
    assert_setup_error(save_coco(tmp_path, doubled), r'annotations\[1\]: .* exceeds the image bounds, like 60%')


def test_truncated_object_is_accepted(tmp_path):
    save_coco(tmp_path, lambda content: content['annotations'][0].update(bbox=[20, 10, 90, 60], segmentation=[]))
    assert load_boxes(configure_training(tmp_path)[0], 'train')['p0'][0] == ('bolt', [20, 10, 110, 70])


def save_with_image(root, suffix, pixels):
    """Save a dataset whose last training image has ``pixels``."""
    save_coco(root, images=f'{{name}}{suffix}', written=f'{{name}}{suffix}')
    assert cv2.imwrite(str(root / f'p2{suffix}'), pixels)
    return root


@pytest.mark.parametrize(
    ('suffix', 'dtype', 'factor', 'is_gray', 'message'),
    [
        ('.png', np.uint16, 16, True, '16-bit values from 0 to 4080'),
        ('.png', np.uint16, 16, False, '16-bit values from 0 to 4080'),
        ('.tif', np.uint16, 1, True, '16-bit values from 0 to 255'),
        ('.tif', np.uint16, 4, False, '16-bit values from 0 to 1020'),
        ('.ppm', np.uint16, 4, False, '16-bit values from 0 to 1020'),
        ('.tif', np.float32, 1 / 255, True, '32-bit float values from 0 to 1'),
        ('.tif', np.int32, 16, True, '32-bit values from 0 to 4080'),
    ],
)
def test_images_that_would_load_as_black(suffix, dtype, factor, is_gray, message, tmp_path):
    pixels = (np.asarray(create_image(), float) * factor).astype(dtype)
    assert_setup_error(
        save_with_image(tmp_path, suffix, pixels[..., 0] if is_gray else pixels), rf"p2\{suffix}' has {message}"
    )


def test_hot_pixel_does_not_hide_black_image(tmp_path):
    pixels = np.asarray(create_image(), np.uint16)[..., 0] * 16
    pixels[0, 0] = 65535
    assert_setup_error(save_with_image(tmp_path, '.png', pixels), 'near black')


def test_16_bit_images_with_full_range_or_unchanged_color_type(tmp_path):
    pixels = np.asarray(create_image(2), np.uint16)[..., ::-1]
    assert_expected_boxes(save_with_image(tmp_path, '.png', pixels * 257))
    assert_expected_boxes(save_with_image(tmp_path, '.png', pixels * 16), color_type='unchanged')


@pytest.mark.parametrize('suffix', ['.jpg', '.png', '.tif', '.webp', '.bmp'])
@pytest.mark.filterwarnings('ignore:Corrupt EXIF')
@pytest.mark.parametrize('kept_fraction', [0, 0.6])
def test_truncated_images_raise(suffix, kept_fraction, tmp_path):
    path = save_with_image(tmp_path, suffix, np.asarray(create_image())) / f'p2{suffix}'
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_fraction)])
    assert_setup_error(tmp_path, rf"images\[2\]: '.*p2\{suffix}' is truncated")


def test_every_image_size_is_checked(tmp_path):
    def add_images(content):
        content['images'] += [dict(id=key, file_name=f'{key}.png', width=96, height=64) for key in range(10, 210)]

    save_coco(tmp_path, add_images)
    for key in range(10, 210):
        write_file(tmp_path / f'{key}.png', Image.new('1', (48, 32) if key == 111 else (96, 64)))
    assert_setup_error(tmp_path, r"the stated size is 96x64, but '.*111\.png' loads as 48x32")


@pytest.mark.parametrize('suffix', ['.jpg', '.png', '.tif', '.webp'])
def test_size_error_names_exif_rotation(suffix, tmp_path):
    exif = Image.Exif()
    exif[0x112] = 6
    create_image().save(save_with_image(tmp_path, suffix, np.asarray(create_image())) / f'p2{suffix}', exif=exif)
    if mmcv.imread(tmp_path / f'p2{suffix}').shape[:2] == (64, 96):
        pytest.skip('this OpenCV does not rotate this format')
    assert_setup_error(tmp_path, r'the stated size is 96x64, but .* loads as 64x96, because of its EXIF rotation')


@pytest.mark.parametrize('name', ['""', 'null', '" "', '"\\u200b"'])
def test_classes_without_a_name(name, tmp_path):
    replace_text(save_coco(tmp_path) / 'train.json', '"wing nut"', name)
    assert_setup_error(tmp_path, r'train\.json, annotations\[1\]: the class name is empty')


def test_splits_with_no_class_in_common(tmp_path):
    for name in ('bolt', 'wing nut'):
        replace_text((save_coco(tmp_path) if name == 'bolt' else tmp_path) / 'val.json', name, name.title())
    assert_setup_error(tmp_path, r"None of the classes in .*val\.json, such as 'Bolt'")


def test_images_that_the_config_filters_out(tmp_path):
    def shrink_images(content):
        set_fields('images', height=31)(content)
        set_fields('annotations', bbox=[1, 1, 9, 9], segmentation=None)(content)

    save_coco(tmp_path, shrink_images)
    for name in (*BOXES['train'], *BOXES['val']):
        write_file(tmp_path / 'images' / f'{name}.png', Image.new('1', (96, 31)))
    assert_setup_error(tmp_path, 'only images with a side under 32 pixels')


@pytest.mark.parametrize(
    ('old', 'new', 'message'),
    [
        ('"iscrowd": 0', '"extra": ' + '[' * 100_000 + ']' * 100_000, 'nested too deeply'),
        ('"width": 96', '"width": 1e9', r'the stated size is 1e\+09x64'),
        ('"width": 96', '"width": 1e999', r'images\[0\]: .*infinity'),
        ('"width": 96', '"width": ' + '9' * 5000, 'not valid JSON'),
        ('"bbox": [0,', '"bbox": [1e300,', 'exceeds 1,000,000 pixels'),
        ('"bbox": [0,', '"bbox": [' + '9' * 400 + ',', r'annotations\[0\]: .*too large'),
        ('"bbox": [0,', '"bbox": [' + '0,' * 100_000, r'annotations\[0\]: the bbox'),
        ('[[0, 0,', '[[0, 1e12,', 'over 10 times the size of its image'),
        ('"area": 600', '"area": 1e300', 'exceeds that of any image'),
        ('[[0, 0, 30, 0, 30, 20, 0, 20]]', '{"size": [64, 96], "counts": [5, 4000000000]}', 'do not sum'),
        ('"bolt"', '"' + 'x' * 100_000 + '"', 'longer than 200 characters'),
        ('"p0.png"', '"' + 'x' * 100_000 + '"', r'images\[0\]: the image'),
    ],
    ids=lambda value: value[:24],
)
def test_out_of_range_json_values_raise(old, new, message, tmp_path):
    replace_text(save_coco(tmp_path) / 'train.json', old, new)
    assert_setup_error(tmp_path, rf'train\.json.*{message}')


def test_oversized_file_raises_before_parsing(tmp_path):
    with (save_coco(tmp_path) / 'train.json').open('ab') as file:
        file.truncate(label_files.MAX_JSON_BYTES + 1)  # sparse
    assert_setup_error(tmp_path, r'train\.json: the file is larger than 4 GiB')


def test_file_count_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(file_index, 'MAX_FILES', 5)
    assert_setup_error(save_coco(tmp_path), 'contains more than 5 files')


def test_all_faults_are_reported_by_kind_with_three_examples(tmp_path):
    def add_faults(content):
        content['images'] += [dict(id=key, file_name=f'missing{key}.png') for key in range(10, 15)]
        content['annotations'] += [dict(content['annotations'][0], **fields) for fields in faults]

    faults = [dict(image_id=10), dict(category_id=7), dict(category_id=8), dict(bbox=[1, 2])]
    with pytest.raises(SetupError) as caught:
        configure_training(save_coco(tmp_path, add_faults))
    lines = str(caught.value).splitlines()
    for split in ('train', 'val'):
        assert sum(f'{split}.json' in line for line in lines) == 3 + 2 + 1
    headings = {line.partition('.')[0] for line in lines if not line.startswith(' ')}
    assert headings == {'Missing image (5)', 'Unknown category_id (2)', 'Malformed box (1)'}


@pytest.mark.parametrize(
    ('polygon', 'message'),
    [([0, 0, 999_999, 1] * 200, 'over 10 times the size'), ([0, 0, 900, 1] * 2000, 'perimeter of the polygon exceeds')],
)
def test_oversized_polygon_raises_before_rasterization(polygon, message, tmp_path):
    assert_setup_error(save_coco(tmp_path, set_fields('annotations', segmentation=[polygon], bbox=None)), message)


@pytest.mark.parametrize('key', ['names', 'train', 'path', 'nc'])
def test_nested_yaml_aliases_are_not_expanded(key, tmp_path):
    aliases = ''.join(f'a{level}: &a{level} [{", ".join([f"*a{level - 1}"] * 9)}]\n' for level in range(1, 30))
    entries = {'nc': '2', 'train': 'images/train', key: '*a29'}
    text = f'a0: &a0 [x]\n{aliases}' + ''.join(f'{name}: {value}\n' for name, value in entries.items())
    assert_setup_error(save_yolo(tmp_path, files={'data.yaml': text}), 'data.yaml: .*(not a string|neither a string)')


def test_class_count_limit(tmp_path):
    save_yolo(tmp_path, files={'data.yaml': 'train: images/train\nnc: 1000000000000'})
    assert_setup_error(tmp_path, 'nc of at most 50,000')
