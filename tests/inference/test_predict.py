"""predict and ``test --out FILE.json``, against mmdet's own inference and pycocotools."""

import itertools
import json
import math
import shutil
from collections import OrderedDict

import numpy as np
import pytest
import torch
from matplotlib.backends.backend_agg import RendererAgg
from mmdet.apis import inference_detector, init_detector
from mmdet.visualization import DetLocalVisualizer
from mmengine.device import get_device
from mmengine.visualization import Visualizer
from PIL import Image
from pycocotools import mask as mask_tools
from pycocotools.coco import COCO

from cbn_mmdet.cli import main
from cbn_mmdet.commands.parser import build_parser
from cbn_mmdet.inference.visualization import draw_predictions, get_class_color
from tests.commands.helpers import run_cli


@pytest.fixture
def run_predict(short_run):
    def run(*image_paths, out, min_score=0.0):
        main(['predict', *short_run[1:], *map(str, image_paths), '--out', str(out), '--min-score', str(min_score)])
        return COCO(out / 'predictions.json')

    return run


@pytest.fixture
def image_path(scenes):
    return scenes / 'images' / 'val_0001.png'


def test_predictions_match_mmdet(run_predict, short_run, image_path, tmp_path):
    # The command's device, because a GPU rounds differently.
    model = init_detector(*short_run[1:], 'random', get_device())
    expected = inference_detector(model, str(image_path)).pred_instances.cpu()
    coco = run_predict(image_path, out=tmp_path)
    annotations = list(coco.anns.values())
    assert coco.dataset['images'] == [dict(id=1, file_name='val_0001.png', width=128, height=128)]
    assert [coco.cats[entry['category_id']]['name'] for entry in annotations] == [
        ('disc', 'square', 'triangle')[label] for label in expected.labels
    ]
    corners = [[x, y, x + width, y + height] for x, y, width, height in (entry['bbox'] for entry in annotations)]
    np.testing.assert_allclose(corners, expected.bboxes, atol=0.01)
    np.testing.assert_allclose([entry['score'] for entry in annotations], expected.scores, atol=1e-4)
    assert np.mean([coco.annToMask(entry) for entry in annotations] == expected.masks.numpy()) > 0.999
    assert (
        len(
            run_predict(
                image_path, out=tmp_path, min_score=(annotations[1]['score'] + annotations[2]['score']) / 2
            ).anns
        )
        == 2
    )


def test_directory_structure_is_kept_and_no_input_is_overwritten(run_predict, image_path, tmp_path):
    names = ['a/p.png', 'b/p.PNG', 'b/p.tif']
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.open(image_path).save(tmp_path / name)
    before = [(tmp_path / name).read_bytes() for name in names]
    for _ in range(2):  # the second run finds the visualizations of the first
        assert [image['file_name'] for image in run_predict(tmp_path, out=tmp_path).imgs.values()] == names
    assert [(tmp_path / name).read_bytes() for name in names] == before
    assert {path.name for path in tmp_path.glob('*/*found*')} == {'p.found.png', 'p.found.PNG', 'p.tif.found.jpg'}


def test_unreadable_images_are_reported_and_skipped(run_predict, image_path, tmp_path, capsys):
    shutil.copy(image_path, tmp_path / 'good.png')
    (tmp_path / 'cut.png').write_bytes(image_path.read_bytes()[:500])
    (tmp_path / 'empty.jpg').touch()
    Image.fromarray(np.full((64, 64), 900, np.uint16)).save(tmp_path / 'dark.png')
    Image.new('RGB', (5000, 1)).save(tmp_path / 'thin.png')
    with pytest.raises(SystemExit, match='5 of 6 files were skipped'):
        run_predict(tmp_path, tmp_path / 'gone.jpg', out=tmp_path / 'found')
    output = capsys.readouterr().out
    assert all(name in output for name in ('cut.png', 'empty.jpg', 'dark.png', 'thin.png', 'gone.jpg'))
    assert [image['file_name'] for image in COCO(tmp_path / 'found' / 'predictions.json').imgs.values()] == ['good.png']


def test_videos_are_reported_by_name_and_in_directory(run_predict, image_path, tmp_path, capsys):
    shutil.copy(image_path, tmp_path)
    (tmp_path / 'clip.MP4').write_bytes(b'video')
    for path, message in [(tmp_path, '1 of 2 files'), (tmp_path / 'clip.MP4', '1 of 1 files')]:
        with pytest.raises(SystemExit, match=message):
            run_predict(path, out=tmp_path / 'found')
        assert "clip.MP4' is a video, and videos are not read" in capsys.readouterr().out


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (['config.py', 'IMAGE'], 'either CONFIG CHECKPOINT IMAGES or MODEL.onnx IMAGES'),
        (['config.py', 'model.onnx', 'IMAGE'], 'either CONFIG CHECKPOINT IMAGES or MODEL.onnx IMAGES'),
        (['model.onnx', 'IMAGE', '--cfg-options', 'a=1'], 'cannot change an ONNX file'),
    ],
)
def test_invalid_arguments_give_error(arguments, message, image_path):
    with pytest.raises(SystemExit, match=message):
        main(['predict', *(str(image_path) if argument == 'IMAGE' else argument for argument in arguments)])


def test_images_may_follow_flags():
    args = build_parser().parse_args(['predict', 'config.py', 'model.pth', '--out', 'x', 'a.png', 'b.png'])
    assert (args.checkpoint, args.images) == ('model.pth', ['a.png', 'b.png'])


def test_class_name_with_dollar_signs_is_drawn_as_text(short_run, scenes, tmp_path, monkeypatch):
    name, root = '$x_{$', shutil.copytree(scenes, tmp_path / 'data')
    for path in (root / 'annotations').iterdir():
        path.write_text(path.read_text().replace('disc', name))
    meta = dict(dataset_meta=dict(classes=(name, 'square', 'triangle')))
    torch.save(dict(meta=meta, state_dict=short_run[0].state_dict()), checkpoint := tmp_path / 'model.pth')
    drawn_texts, draw_text = {}, RendererAgg.draw_text

    def record_text(renderer, context, x, y, text, *args, ismath=False, **kwargs):
        drawn_texts[text.partition(':')[0]] = ismath  # a prediction's caption ends with its score
        draw_text(renderer, context, x, y, text, *args, ismath=ismath, **kwargs)

    for visualizer_type in (Visualizer, DetLocalVisualizer):  # mmengine would reuse an earlier test's, with its classes
        monkeypatch.setattr(visualizer_type, '_instance_dict', OrderedDict())
    monkeypatch.setattr(RendererAgg, 'draw_text', record_text)
    run_cli('test', short_run[1], checkpoint, '--data', root, '--work-dir', tmp_path, '--show-dir', tmp_path / 'shown')
    assert drawn_texts[name] is False and len(list(tmp_path.glob('shown/*.png'))) == 4


def test_test_json_uses_dataset_ids(run_predict, short_run, scenes, tmp_path):
    root = shutil.copytree(scenes, tmp_path / 'data')
    content = json.loads((root / 'annotations' / 'val.json').read_text())
    for section, key in [
        ('images', 'id'),
        ('categories', 'id'),
        ('annotations', 'image_id'),
        ('annotations', 'category_id'),
    ]:
        for entry in content[section]:
            entry[key] *= 10
    (root / 'annotations' / 'val.json').write_text(json.dumps(content))
    out = tmp_path / 'new' / 'out.json'
    main(['test', *short_run[1:], '--data', str(root), '--out', str(out), '--work-dir', str(tmp_path / 'work')])
    written = json.loads(out.read_text())
    assert written['images'] == content['images']
    results = COCO(root / 'annotations' / 'val.json').loadRes(written['annotations'])
    expected = run_predict(root / 'images' / 'val_0002.png', out=tmp_path).anns.values()
    assert [(entry['category_id'], entry['bbox']) for entry in results.imgToAnns[20]] == [
        (entry['category_id'] * 10, pytest.approx(entry['bbox'], abs=0.01)) for entry in expected
    ]


def test_drawing_uses_class_colors_and_accepts_any_class_name():
    blue = np.zeros((100, 200, 3), np.uint8)
    blue[..., 0] = 255
    mask = np.zeros((100, 200), np.uint8, 'F')
    mask[50:70, 60:80] = 1
    entry = dict(category_id=1, bbox=[40, 40, 60, 50], score=0.9, segmentation=mask_tools.encode(mask))
    image = draw_predictions(blue, [entry], ['a', r'$\frac$ 猫'])
    assert image.getpixel((150, 90)) == (0, 0, 255) and image.getpixel((40, 60)) == get_class_color(1)
    assert image.getpixel((70, 60)) == pytest.approx(np.add(get_class_color(1), (0, 0, 255)) / 2, abs=1)


def test_overlapping_masks_take_color_of_highest_score():
    segmentation = mask_tools.encode(np.ones((100, 100), np.uint8, 'F'))
    annotations = [
        dict(category_id=label, bbox=[0, 0, 99, 99], score=score, segmentation=segmentation)
        for label, score in [(0, 0.9), (1, 0.5)]
    ]
    image = draw_predictions(np.zeros((100, 100, 3), np.uint8), annotations, ['a', 'b'])
    assert image.getpixel((50, 50)) == pytest.approx(np.divide(get_class_color(0), 2), abs=1)


@pytest.mark.parametrize('channels', [(), (4,)])
def test_drawing_rescales_16_bit_images(channels):
    pixels = np.zeros((8, 8, *channels), np.uint16)
    pixels[4:] = 4000
    assert [draw_predictions(pixels, [], []).getpixel((0, y)) for y in (0, 7)] == [(0, 0, 0), (255, 255, 255)]


def test_twenty_classes_have_distinct_colors():
    assert min(math.dist(*pair) for pair in itertools.combinations(map(get_class_color, range(20)), 2)) > 50
