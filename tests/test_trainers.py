"""The manual's examples for Lightning and accelerate learn what BatchNorm cannot at one image."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

PAGE = Path(__file__).parents[1] / 'docs' / 'frameworks.md'


@pytest.mark.slow
@pytest.mark.parametrize('package', ['lightning', 'accelerate'])
def test_example_learns_brightness_at_batch_size_one(package, tmp_path, monkeypatch):
    pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)  # for Lightning's logs
    (example,) = re.findall(rf'^```py\n(import {package}.*?)^```', PAGE.read_text(), re.M | re.S)
    labels = torch.randint(2, (80,))
    images = 0.3 * torch.randn(80, 3, 4, 4) + labels.view(-1, 1, 1, 1)  # one image's own mean would remove its class

    def train(code):
        layers = nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
        nn.init.zeros_(layers[-1].weight)  # or the initial weights could separate the classes by chance
        exec(code, dict(model=(model := nn.Sequential(*layers)), loader=DataLoader(TensorDataset(images, labels))))
        return nn.functional.cross_entropy(model.cpu().eval()(images), labels)

    assert train(example) < 0.1 < 0.3 < train(example.replace('convert_to_cbn(model)', 'model'))
