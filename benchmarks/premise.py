"""Measure what CBN assumes, while the tiny classifier trains: python -m benchmarks.premise FASHION_MNIST_DIR"""

import copy
import tempfile
from argparse import ArgumentParser
from collections import deque
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor, nn

from cbn_mmdet import convert_to_bn
from cbn_mmdet.engine.runner import build_runner
from cbn_mmdet.overrides.config import load_config
from cbn_mmdet.overrides.dataset import apply_training_data

MAX_AGE, PROBE_INTERVAL = 15, 200
ESTIMATES = ('naive', 'paper', 'differentiable')


def list_main_path_convs(backbone: nn.Module) -> list[nn.Conv2d]:
    return [conv for name, conv in backbone.named_modules() if isinstance(conv, nn.Conv2d) and 'downsample' not in name]


def record_conv_inputs(backbone: nn.Module, images: Tensor) -> list[Tensor]:
    inputs: list[Tensor] = []
    hooks = [
        conv.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
        for conv in list_main_path_convs(backbone)
    ]
    backbone(images)
    for hook in hooks:
        hook.remove()
    return inputs


def compute_moments(conv: nn.Conv2d, weight: Tensor, x: Tensor) -> Tensor:
    """Return the mean and second moment of each output channel, of shape (2, C)."""
    y = conv._conv_forward(x, weight, None)
    return torch.stack([y.mean((0, 2, 3)), y.square().mean((0, 2, 3))])


def compute_dependence(backbone: nn.Module, images: Tensor) -> Tensor:
    """Return the Jacobian norm with respect to the weights 1 and 2 layers earlier, relative to the layer's own.

    The shape is (layers, 2 moments, 2 distances).
    """
    convs, ratios = list_main_path_convs(backbone), []
    for index, x in list(enumerate(record_conv_inputs(backbone, images)))[2:]:
        weights = [convs[index - distance].weight for distance in range(3)]
        for statistic in compute_moments(convs[index], weights[0], x):
            rows = torch.eye(len(statistic))
            jacobians = torch.autograd.grad(statistic, weights, rows, retain_graph=True, is_grads_batched=True)
            own_norm, *earlier = (jacobian.norm() for jacobian in jacobians)
            ratios.append(torch.stack(earlier) / own_norm)
    return torch.stack(ratios).view(-1, 2, 2)


@torch.no_grad()
def compute_errors(old_model: nn.Module, new_model: nn.Module, images: Tensor) -> Tensor:
    """Return the RMS error of each estimate against recomputation, in units of the standard deviation.

    The shape is (layers, 3 estimates, 2 statistics).
    """
    rows = []
    layers = zip(
        list_main_path_convs(old_model),
        list_main_path_convs(new_model),
        record_conv_inputs(old_model, images),
        record_conv_inputs(new_model, images),
        strict=True,
    )
    for old, new, old_input, new_input in list(layers)[1:]:  # the first layer's mean is exact
        (mean, square), (mean_step, square_step) = torch.func.jvp(
            lambda weight, old=old, x=old_input: compute_moments(old, weight, x),
            (old.weight,),
            (new.weight - old.weight,),
        )[:2]
        std, new_mean = (square - mean**2).sqrt(), mean + mean_step
        estimates = [
            (mean, std),
            (new_mean, (square + square_step - new_mean**2).clamp(min=0).sqrt()),
            (new_mean, std + (square_step / 2 - mean * mean_step) / std),
        ]
        exact_mean, exact_square = compute_moments(new, new.weight, new_input)
        exact = torch.stack([exact_mean, (exact_square - exact_mean**2).sqrt()])
        rows.append(((torch.stack([torch.stack(each) for each in estimates]) - exact) / exact[1]).square().mean(-1))
    return torch.stack(rows).sqrt()


class Probe(Hook):
    """Works on copies with BatchNorm, so that a batch's statistics depend on the weights alone."""

    def __init__(self) -> None:
        self.past: deque[tuple[nn.Module, Tensor]] = deque(maxlen=MAX_AGE + 1)
        self.iterations: list[int] = []
        self.dependences: list[Tensor] = []
        self.errors: list[Tensor] = []

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        remaining = -(runner.iter + 1) % PROBE_INTERVAL
        if remaining > MAX_AGE:
            return
        images = runner.model.data_preprocessor(data_batch)['inputs']
        self.past.append((convert_to_bn(copy.deepcopy(runner.model.backbone)), images))
        if remaining == 0:
            (new_model, _), *older = reversed(self.past)
            self.iterations.append(runner.iter)
            self.dependences.append(compute_dependence(new_model, torch.cat([batch for _, batch in self.past])))
            self.errors.append(torch.stack([compute_errors(old_model, new_model, batch) for old_model, batch in older]))


def plot_results(probe: Probe, path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout='constrained')
    ratios, *error_panels = figure.subplots(1, 3)
    dependences, mean_errors = torch.stack(probe.dependences).mean(1), torch.stack(probe.errors).mean((0, 2))
    for index, (name, style) in enumerate([('mean', '-'), ('second moment', '--')]):
        for distance in range(2):
            values = dependences[:, index, distance]
            ratios.plot(
                probe.iterations,
                values,
                style,
                color=f'C{distance + 3}',
                label=f'{name}, {distance + 1} layers earlier',
            )
            print(f'{name}, {distance + 1} layers earlier: ratio {values.mean():.2f}')
    ratios.set(title="Dependence on earlier layers' weights,\nrelative to the layer's own", xlabel='iteration')
    for index, (panel, name) in enumerate(zip(error_panels, ['mean', 'standard deviation'], strict=True)):
        for estimate_index, estimate in enumerate(ESTIMATES):
            values = mean_errors[:, estimate_index, index]
            panel.plot(range(1, MAX_AGE + 1), values, ':' if estimate_index == 2 else '-', label=estimate)
            print(
                f'{name}, {estimate}: error {values[0]:.4f}, {values[6]:.4f}, {values[-1]:.4f} at ages 1, 7, {MAX_AGE}'
            )
        panel.set(title=f"Error of an old batch's {name},\nin standard deviations", xlabel='age in iterations')
    for panel in (ratios, *error_panels):
        panel.set_ylim(bottom=0)
        panel.legend()
        panel.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = ArgumentParser('python -m benchmarks.premise', description=__doc__)
    parser.add_argument('data')
    parser.add_argument('--out', type=Path, default=Path('premise.png'))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_dir:
        options = {'work_dir': work_dir, 'log_level': 'ERROR', 'randomness.seed': 0}
        cfg = load_config('resnet_tiny_cbn_fashion-mnist', options)
        apply_training_data(cfg, args.data)
        runner, probe = build_runner(cfg), Probe()
        runner.register_hook(probe)
        runner.train()
    plot_results(probe, args.out)


if __name__ == '__main__':
    main()
