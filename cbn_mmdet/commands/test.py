"""The test command."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from mmdet.engine.hooks.utils import trigger_visualization_hook

from ..engine.checkpoints import check_weights_match, get_checkpoint_classes, preload_checkpoint, read_checkpoint
from ..engine.distributed import DistributedContext
from ..engine.error_translation import translate_errors
from ..engine.runner import build_runner, get_log_path, load_run_config, suggest_next_commands
from ..errors import SetupError
from ..inference.outputs import check_images_not_overwritten, create_drawing_directory, create_writer_factory
from ..openmmlab.coco_evaluation import observe_evaluations
from ..openmmlab.hook import get_unwrapped_model
from ..overrides.config import check_annotation_files
from ..overrides.dataset import apply_test_data
from ..overrides.evaluator import enable_classwise_metrics
from ..overrides.fitting import fit_limits, restore_fitted_settings
from ..overrides.tta import enable_tta
from ..reporting.console import Console, format_relative_path
from ..reporting.curves import disable_math_text
from ..reporting.hooks import TestReportHook

_MISMATCH_FIX = (
    'Use the config that its run saved, or the one that it was trained with, and --data if it was trained with that.'
)


def run_command(args: Namespace) -> None:
    context = DistributedContext(args.launcher, args.local_rank)
    console = Console(args.verbose, silent=context.rank > 0)
    create_writer = create_writer_factory(args.out) if args.out else None
    cfg = load_run_config(args)
    with console.suppress_library_output(), translate_errors(cfg):
        checkpoint = read_checkpoint(args.checkpoint)
        cfg.load_from, cfg.resume = args.checkpoint, False
        restore_fitted_settings(cfg, args.cfg_options or (), checkpoint)
        labels = None
        if args.data:
            classes = get_checkpoint_classes(checkpoint)
            summary, labels, object_count = apply_test_data(cfg, args.data, classes, args.val_fraction, checkpoint)
            console.print_lines(summary, *fit_limits(cfg, args.cfg_options or (), object_count, is_trained=True))
        if not cfg.get('test_dataloader'):
            raise SetupError(f'{args.config} has no test_dataloader. Pass a config that has one.')
        if args.show_dir and os.path.isabs(args.show_dir):  # a relative one is inside the log directory
            create_drawing_directory(Path(args.show_dir))
        if args.show or args.show_dir:
            cfg = trigger_visualization_hook(cfg, args)
        if args.tta:
            enable_tta(cfg)
        enable_classwise_metrics(cfg.test_evaluator)
        context.init_cpu_process_group(cfg)

        runner = build_runner(cfg, labels=labels)
        detector: Any = get_unwrapped_model(runner).module if args.tta else get_unwrapped_model(runner)
        check_weights_match(detector, checkpoint, args.checkpoint, _MISMATCH_FIX)
        check_annotation_files(cfg.test_dataloader)
        if args.show_dir:
            check_images_not_overwritten(Path(runner.log_dir, args.show_dir), runner.test_dataloader.dataset)
        if create_writer:
            runner.test_evaluator.metrics.append(create_writer(runner))
        runner.register_hook(report_hook := TestReportHook(console))
        preload_checkpoint(runner, checkpoint)
        with disable_math_text(), observe_evaluations(report_hook.record_evaluation):
            runner.test()
    console.print_lines(
        args.out and f'Predictions: {args.out}',
        args.show_dir and f'Visualizations: {format_relative_path(Path(runner.log_dir, args.show_dir))}',
        f'Full log: {get_log_path(runner)}',
    )
    if commands := suggest_next_commands(cfg, args.config, args.checkpoint):
        console.print_lines('Next:', *commands)
    context.exit_if_cpu_process_group()
