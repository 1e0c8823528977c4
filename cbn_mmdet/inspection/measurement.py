"""Measuring the noise of a config's model on its training batches."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice, repeat
from statistics import mean
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.runner import Runner
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..engine.checkpoints import preload_checkpoint, prepare_initial_weights, read_checkpoint
from ..engine.runner import build_temporary_runner
from ..errors import SetupError
from ..openmmlab import audit
from ..openmmlab.config_tree import format_config_path, walk_config
from ..overrides import recipe
from ..overrides.norms import apply_norm_flags
from ..reporting.console import Console
from ..summary import get_part_name
from .noise import LayerNoise, calibrate_statistics, measure_noise

CALIBRATION_BATCH_COUNT, MEASURED_BATCH_COUNT = 16, 48
MULTIPLES = (1, 2, 4, 8)
_BATCHNORM_TYPES = ('CBN', 'BRN', 'SyncBN', 'FrozenBN')


class NoiseReport(NamedTuple):
    """The noise of one model on one dataset.

    Attributes:
        batch_sizes: The batch size of each noise value. The first is the one that ran.
        parts: The layers of each model part, in order of depth.
        frozen_parts: The parts whose statistics the config freezes. They were measured as if they trained.
        unmeasured_parts: The parts that have convolutions but no BatchNorm.
    """

    batch_sizes: list[int]
    parts: dict[str, list[LayerNoise]]
    frozen_parts: set[str]
    unmeasured_parts: list[str]

    def compute_part_noise(self, part: str) -> list[float]:
        """Return the mean over the layers of ``part``, at each batch size."""
        return [mean(values) for values in zip(*(layer.values for layer in self.parts[part]), strict=True)]


def measure_config(cfg: Config, args: Namespace, console: Console) -> NoiseReport:
    """Run training batches through the model of ``cfg``, with BN in place of its variants.

    Args:
        cfg: The config, which is modified.
        args: The parsed arguments of the inspect command.
        console: The destination of the dataset summary and the progress.

    Returns:
        The noise at the batch size and at multiples of it.
    """
    if not cfg.get('train_dataloader'):
        raise SetupError(f'{args.config} has no train_dataloader. Pass a config that has one.')
    labels = recipe.apply_data_flags(cfg, args, console.print_lines)
    console.print_lines(*apply_norm_flags(cfg, vars(args)))
    recipe.apply_load_from_flag(cfg, args)
    batch_size = cfg.train_dataloader.batch_size = args.batch_size or cfg.train_dataloader.get('batch_size', 1)
    cfg.randomness = {'seed': 0, **cfg.get('randomness', {})}
    frozen_parts = _replace_norms_with_bn(cfg)
    with build_temporary_runner(cfg, labels) as runner:
        model = runner.model
        frozen_parts |= _unfreeze_statistics(model)
        layers = {name: each for name, each in model.named_modules() if isinstance(each, _BatchNorm) and each.training}
        if not layers:
            raise SetupError('The model has no BatchNorm or CBN layer that could train. Add --norm BN to measure one.')
        _initialize_weights(runner, console)

        def forward(batch: Any) -> None:
            model._run_forward(model.data_preprocessor(batch, True), mode='loss')

        batches = _iter_batches(runner, console)
        calibrate_statistics(layers, forward, islice(batches, CALIBRATION_BATCH_COUNT))
        noise = measure_noise(layers, forward, batches, MULTIPLES)
    parts: dict[str, list[LayerNoise]] = defaultdict(list)
    for name, layer_noise in noise.items():
        parts[get_part_name(name)].append(layer_noise)
    conv_parts = (get_part_name(name) for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d))
    unmeasured = [part for part in dict.fromkeys(conv_parts) if part not in parts and part != 'rpn_head']  # takes none
    return NoiseReport([batch_size * multiple for multiple in MULTIPLES], dict(parts), frozen_parts, unmeasured)


def _replace_norms_with_bn(cfg: Config) -> set[str]:
    """Return the parts that had mmdet's FrozenBN. All these types have BN's weights."""
    frozen_parts = set()
    for path, node in walk_config(cfg.model):
        norm_type = str((node.get('norm_cfg') or {}).get('type')).rpartition('.')[2]
        if norm_type in _BATCHNORM_TYPES:
            node['norm_cfg'] = dict(type='BN', eps=node['norm_cfg'].get('eps', 1e-5))
        if norm_type == 'FrozenBN':
            frozen_parts.add(get_part_name(format_config_path(path)))
    audit.drop_cbn_variables(cfg)
    return frozen_parts


def _unfreeze_statistics(model: nn.Module) -> set[str]:
    """Turn ``norm_eval`` off, as ``--backbone CBN`` does, and return the parts that had it. Frozen stages stay."""
    frozen = {name: module for name, module in model.named_modules() if getattr(module, 'norm_eval', False)}
    for module in frozen.values():
        module.norm_eval = False  # type: ignore[assignment]
    model.train()
    return set(map(get_part_name, frozen))


def _initialize_weights(runner: Runner, console: Console) -> None:
    path = runner.cfg.get('load_from')
    checkpoint = read_checkpoint(path) if path else {}
    console.print_lines(prepare_initial_weights(runner.model, checkpoint, path))
    runner._init_model_weights()
    preload_checkpoint(runner, checkpoint)
    runner.load_or_resume()


def _iter_batches(runner: Runner, console: Console) -> Iterator[Any]:
    loader = runner.build_dataloader(runner._train_dataloader, seed=runner.seed)
    if not len(loader):
        raise SetupError('The training set has fewer images than one batch. Lower --batch-size.')
    total = CALIBRATION_BATCH_COUNT + MEASURED_BATCH_COUNT
    for count, batch in enumerate(islice(chain.from_iterable(repeat(loader)), total), 1):
        yield batch
        console.update_progress(count, total, 'batches')
