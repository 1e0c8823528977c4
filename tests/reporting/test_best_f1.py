"""The score threshold that the test command reports."""

import json
import re

import pytest
import torch
from mmdet.models import FasterRCNN
from mmengine.structures import InstanceData
from torchvision.ops import box_convert

from tests.commands.helpers import SAVED_CONFIG_NAME, run_cli
from tests.overrides.helpers import write_boxes

OBJECTS = [(10 + 40 * index, 10, 30, 30) for index in range(5)]  # alternately of two classes
DETECTIONS = [  # box, label, score
    (OBJECTS[0], 0, 0.9),
    (OBJECTS[1], 0, 0.8),  # another class
    ((92, 12, 30, 30), 0, 0.7),
    (OBJECTS[3], 1, 0.6),
    (OBJECTS[0], 0, 0.5),  # a duplicate
    ((185, 25, 30, 30), 0, 0.4),  # an IoU below 0.5
    ((0, 100, 30, 30), 1, 0.3),
    (OBJECTS[1], 1, 0.2),
]


def test_reported_threshold_gives_the_reported_precision_and_recall(copied_run, tmp_path, capsys, monkeypatch):
    def predict(model, inputs, samples):
        boxes, labels, scores = map(torch.tensor, zip(*DETECTIONS, strict=True))
        samples[0].pred_instances = InstanceData(
            bboxes=box_convert(boxes.float(), 'xywh', 'xyxy'), labels=labels, scores=scores
        )
        return samples

    monkeypatch.setattr(FasterRCNN, 'predict', predict)
    data = write_boxes(tmp_path / 'data', OBJECTS, names=('disc', 'square'))
    arguments = copied_run / SAVED_CONFIG_NAME, copied_run / 'iter_4.pth'
    run_cli('test', *arguments, '--data', data)
    match = re.search(r'Best F1 66.7 with --min-score (\S+): precision 75.0, recall 60.0', capsys.readouterr().out)
    assert float(match[1]) == pytest.approx(0.55, abs=0.002)
    run_cli('predict', *arguments, data / 'val0.png', '--min-score', match[1], '--out', tmp_path / 'found')
    assert len(json.loads((tmp_path / 'found' / 'predictions.json').read_text())['annotations']) == 4
