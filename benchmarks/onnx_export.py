"""Compare the AP of exported ONNX files with the test command's, and onnxruntime's latency with CBN and with GN."""

import io
import json
import statistics
import time
from argparse import ArgumentParser
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.registry import MODELS, init_default_scope
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor, nn

from cbn_mmdet import cli
from cbn_mmdet.data.synthetic import write_synthetic_dataset
from cbn_mmdet.inference.onnx_export import convert_to_onnx
from cbn_mmdet.inference.onnx_predictor import OnnxPredictor
from cbn_mmdet.inference.predictor import Predictor
from cbn_mmdet.overrides.config import load_config
from cbn_mmdet.tables import format_markdown_table

ITERATIONS = {'faster-rcnn': 600, 'mask-rcnn': 600, 'retinanet': 400, 'atss': 400, 'fcos': 400}
IMAGE_SIZES = (160, 160), (232, 160)
"""(width, height) of the validation images. After resizing, the network receives 128x128 and 128x88 pixels."""
LATENCY_CONFIGS = {'CBN': 'faster-rcnn_r50_fpn_cbn-all_1x_coco', 'GN': 'faster-rcnn_r50_fpn_gn-all_1x_coco'}
_EMPTY_IMAGE_ID = 0


def run_command(*arguments: object) -> None:
    with redirect_stdout(io.StringIO()):
        cli.main(list(map(str, arguments)))


def write_datasets(directory: Path, val_count: int = 50) -> list[Path]:
    """Write the synthetic dataset for each of IMAGE_SIZES, with an additional validation image without objects."""
    roots = [directory / f'{width}x{height}' for width, height in IMAGE_SIZES]
    for root, (width, height) in zip(roots, IMAGE_SIZES, strict=True):
        write_synthetic_dataset(root, 200, val_count, size=height)
        background = Image.fromarray(np.random.default_rng(0).integers(40, 80, (height, width, 3), np.uint8))
        labels_path = root / 'annotations' / 'val.json'
        labels = json.loads(labels_path.read_text())
        for entry in labels['images']:
            path, image = root / 'images' / entry['file_name'], background.copy()
            image.paste(Image.open(path))
            image.save(path)
            entry['width'] = width
        background.save(root / 'images' / 'val_empty.png')
        labels['images'].append(dict(id=_EMPTY_IMAGE_ID, file_name='val_empty.png', width=width, height=height))
        labels_path.write_text(json.dumps(labels))
    return roots


def train_and_export(family: str, iterations: int, data: Path, work_dir: Path) -> tuple[Path, Path]:
    """Train a tiny detector unless ``work_dir`` has it, export it there, and return its config and checkpoint."""
    config, checkpoint = work_dir / f'{family}_tiny_cbn.py', work_dir / f'iter_{iterations}.pth'
    options = ['randomness.seed=0', f'train_cfg.max_iters={iterations}', 'train_cfg.val_interval=1000']
    for loop, index in dict(train=2, val=1, test=1).items():
        options.append(f'{loop}_dataloader.dataset.pipeline.{index}.scale=(128,128)')
    if family.endswith('rcnn'):
        options.append('model.rpn_head.anchor_generator.scales=[4]')
    if not checkpoint.exists():
        run_command('train', config.stem, '--data', data, '--work-dir', work_dir, '--cfg-options', *options)
    run_command('export', config, checkpoint, '--format', 'onnx', '--out', work_dir)
    return config, checkpoint


def compare_accuracy(config: Path, checkpoint: Path, data: Path) -> dict[str, tuple[float, float]]:
    """Return each metric on the validation split of ``data``, for the test command and for the ONNX file."""
    output_directory = config.parent / data.name
    test_path = output_directory / 'test.json'
    run_command('test', config, checkpoint, '--data', data, '--work-dir', output_directory, '--out', test_path)
    images = sorted(data.glob('images/val_*'))
    run_command('predict', config.parent / 'model.onnx', *images, '--min-score', 0, '--out', output_directory)
    expected, actual = (_evaluate(path, data) for path in (test_path, output_directory / 'predictions.json'))
    return {name: (expected[name], actual[name]) for name in expected}


def _evaluate(predictions_path: Path, data: Path) -> dict[str, float]:
    with redirect_stdout(io.StringIO()):
        labels, predictions = COCO(data / 'annotations' / 'val.json'), COCO(predictions_path)
        image_ids = {image['file_name']: image['id'] for image in labels.imgs.values()}
        results = [
            dict(entry, image_id=image_ids[predictions.imgs[entry['image_id']]['file_name']])
            for entry in predictions.anns.values()
        ]
        metrics: dict[str, float] = {}
        for name, iou_type in [('box AP', 'bbox'), ('mask AP', 'segm')][: 2 if results[0]['segmentation'] else 1]:
            evaluation = COCOeval(labels, labels.loadRes(results), iou_type)
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
            metrics[name] = 100 * evaluation.stats[0]
    return {**metrics, 'boxes on the empty image': sum(entry['image_id'] == _EMPTY_IMAGE_ID for entry in results)}


def measure_accuracy(directory: Path) -> str:
    roots, rows = write_datasets(directory), [['Detector', 'Images', 'Metric', 'test', 'ONNX']]
    for family, iterations in ITERATIONS.items():
        config, checkpoint = train_and_export(family, iterations, roots[0], directory / family)
        for root in roots:
            for name, values in compare_accuracy(config, checkpoint, root).items():
                rows.append([family, root.name, name, *(f'{round(value, 2):g}' for value in values)])
    return format_markdown_table(rows)


@torch.no_grad()
def build_random_model(config: str, options: dict[str, Any] | None = None) -> Any:
    """Return a detector with seeded random weights, and running statistics that match its activations."""

    def set_statistics(layer: Any, inputs: tuple[Tensor]) -> None:
        layer.running_var, layer.running_mean = torch.var_mean(inputs[0], (0, 2, 3))
        handles[layer].remove()  # a shared layer keeps the statistics of its first, largest input

    handles: dict[nn.Module, Any] = {}
    torch.manual_seed(0)
    init_default_scope('mmdet')
    model = MODELS.build(load_config(config, options).model).eval()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.GroupNorm) and layer.affine:  # the exporter could drop ones and zeros
            layer.weight.uniform_(0.5, 1.5)
            layer.bias.normal_(0, 0.1)
        if isinstance(layer, nn.BatchNorm2d):
            handles[layer] = layer.register_forward_pre_hook(set_statistics)
    sample = DetDataSample(metainfo=dict(img_shape=(256, 256), ori_shape=(256, 256), scale_factor=(1, 1)))
    model.predict(torch.randn(1, 3, 256, 256), [sample])
    return model


def measure_latency(directory: Path, round_count: int) -> str:
    torch.set_num_threads(1)
    predictors = {}
    pixels = np.random.default_rng(0).integers(0, 256, (800, 1216, 3), np.uint8)
    for norm, config in LATENCY_CONFIGS.items():
        model = build_random_model(config)
        for parameter in [*model.rpn_head.rpn_cls.parameters(), *model.rpn_head.rpn_reg.parameters()]:
            # Both models get the same proposals, because the cost of RoIAlign depends on their sizes.
            nn.init.zeros_(parameter)
        torch.save(dict(state_dict=model.state_dict()), directory / f'{norm}.pth')
        # Not the export command: its comparison fails on these equal RPN scores, whose order is unspecified.
        predictors[norm] = OnnxPredictor(
            convert_to_onnx(Predictor(load_config(config), str(directory / f'{norm}.pth')))
        )
        predictors[norm](pixels)  # the first run allocates the memory
    times: dict[str, list[float]] = {norm: [] for norm in predictors}
    for index in range(round_count):
        for norm in sorted(predictors, reverse=index % 2 == 1):  # neither always runs first
            start = time.process_time()  # on one thread, the latency without the time that other jobs take
            predictors[norm](pixels)
            times[norm].append(time.process_time() - start)
    rows = [['Norm', 'Seconds on one thread', 'Ratio to CBN: median (range)']]
    for norm, seconds in times.items():
        ratios = [own / cbn for own, cbn in zip(seconds, times['CBN'], strict=True)]
        summary = f'{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})'
        rows.append([norm, f'{statistics.median(seconds):.2f}', summary])
    return format_markdown_table(rows)


def main() -> None:
    parser = ArgumentParser('python -m benchmarks.onnx_export', description=__doc__)
    parser.add_argument('measurement', choices=['accuracy', 'latency'])
    parser.add_argument('--rounds', type=int, default=10, help='timed runs of each model (default: %(default)s)')
    parser.add_argument('--out', type=Path, default=Path('work_dirs/onnx'), help='(default: %(default)s)')
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    print(measure_accuracy(args.out) if args.measurement == 'accuracy' else measure_latency(args.out, args.rounds))


if __name__ == '__main__':
    main()
