"""The inspect command: measure the statistics noise on a dataset, or list a config's CBN layers."""

import warnings
from argparse import Namespace
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, init_default_scope

from ..engine.dummy_batch import compute_dummy_loss
from ..engine.error_translation import translate_errors
from ..engine.gpu import check_gpu_usable
from ..engine.work_dir import get_default_work_dir
from ..errors import SetupError
from ..inspection.advice import format_advice, format_noise_table, suggest_norm_flags
from ..inspection.measurement import measure_config
from ..inspection.plot import plot_noise
from ..norm import Clock, attach_clock, named_cbn_layers
from ..openmmlab import audit
from ..overrides.config import has_pipeline_flag, is_detector, load_config
from ..overrides.norms import apply_norm_flags
from ..reporting.console import Console, format_relative_path
from ..summary import format_layer_summary
from ..tables import format_plain_table


def run_command(args: Namespace) -> None:
    cfg = load_config(args.config, args.cfg_options)
    if args.data or args.batch_size:
        _report_noise(cfg, args)
    elif args.load_from or args.image_size or args.work_dir:
        raise SetupError('--load-from, --image-size and --work-dir apply to the noise. Add --data or --batch-size.')
    else:
        _list_layers(cfg, args)


def _report_noise(cfg: Config, args: Namespace) -> None:
    check_gpu_usable()
    console, plot_path = Console(), Path(args.work_dir or get_default_work_dir(cfg), 'noise.png')
    with console.suppress_library_output(), translate_errors(cfg):
        report = measure_config(cfg, args, console)
    plot_noise(report, plot_path)
    console.print_lines(
        f'\n{format_noise_table(report)}',
        f'By depth: {format_relative_path(plot_path)}',
        f'\n{format_advice(report)}',
        f'Flags for train: {" ".join([*suggest_norm_flags(report), "--batch-size", str(report.batch_sizes[0])])}',
    )


def _list_layers(cfg: Config, args: Namespace) -> None:
    """Print the table after one forward pass on a dummy batch."""
    init_default_scope(cfg.get('default_scope', 'mmdet'))
    device = get_device()  # as in training, since it selects the back end
    with translate_errors(cfg):
        for note in apply_norm_flags(cfg, vars(args)):
            print(note)
        model = revert_sync_batchnorm(MODELS.build(cfg.model)).to(device).train()
    audit.check_variables_used(model, cfg)
    attach_clock(model, Clock(max_iters=1, iters_per_epoch=1))
    for _, layer in named_cbn_layers(model):
        layer.train()  # so that frozen layers are paired with their convolutions too
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', 'The CBN layer')  # the table reports it
        if is_detector(cfg):
            compute_dummy_loss(model, has_pipeline_flag(cfg, 'with_mask'))
        else:
            model(torch.randn(2, cfg.model.backbone.get('in_channels', 3), 224, 224, device=device))
    print(
        format_layer_summary(
            model.train(), (cfg.get('train_dataloader') or {}).get('batch_size', 1), format_plain_table
        )
    )
    audit.check_layers_train(model, cfg.model)
    audit.check_layers_paired(model, cfg.model)
