"""A training run: apply the flags to the config, check the checkpoint, and run mmengine's Runner."""

from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from ..data.annotations import SplitAnnotations
from ..errors import SetupError
from ..openmmlab.hook import get_unwrapped_model
from ..openmmlab.saving import find_latest_checkpoint, get_best_checkpoints
from ..openmmlab.stack import adapt_runner_to_stack
from ..overrides import recipe
from ..overrides.evaluator import enable_classwise_metrics, set_checkpoint_defaults
from ..overrides.norms import apply_norm_flags
from ..reporting.console import Console, format_relative_path
from ..reporting.curves import disable_math_text
from ..reporting.hooks import CURVES_FILENAME, TrainingReportHook
from .checkpoints import Checkpoint, preload_checkpoint, prepare_initial_weights, read_checkpoint
from .distributed import DistributedContext
from .divergence import DivergenceHook
from .error_translation import translate_errors
from .history import ResumedHistoryHook
from .resume import ResumeHook, extend_resumed_schedule
from .runner import build_runner, get_log_path
from .work_dir import SaveConfigHook, lock_work_dir, resolve_resume_path


class TrainingResult(NamedTuple):
    config: str
    checkpoint: str | None  # the best, or else the latest


def run_training(cfg: Config, args: Namespace, context: DistributedContext, console: Console) -> TrainingResult:
    """Train or resume a model.

    Args:
        cfg: The config, which the flags modify in place.
        args: The parsed arguments of the train command.
        context: The rank and world size of this process.
        console: The destination of progress and results.

    Returns:
        The paths of the saved config and of the checkpoint to use.
    """
    if not cfg.get('train_dataloader') or not cfg.get('train_cfg'):
        raise SetupError(f'{args.config} has no training settings. Pass a config with train_dataloader and train_cfg.')
    with (
        lock_work_dir(cfg.work_dir) if context.rank == 0 else nullcontext(),
        console.suppress_library_output(),
        translate_errors(cfg),
    ):
        resume_path = resolve_resume_path(cfg.work_dir, _resolve_resume_request(cfg, args))
        checkpoint_path = resume_path or cfg.get('load_from')  # load_from applies if there is nothing to resume
        checkpoint = read_checkpoint(checkpoint_path) if checkpoint_path else {}
        dataset, labels = _apply_flags(cfg, args, context.world_size, console, checkpoint if resume_path else None)
        if resume_path:
            extend_resumed_schedule(cfg, checkpoint)
        save_config_hook = SaveConfigHook(cfg)  # copies cfg, so later changes are not saved
        resume_hook = ResumeHook(cfg, checkpoint, resume_path) if resume_path else None
        history_hook = (
            ResumedHistoryHook(checkpoint, resume_path, save_config_hook.path, console) if resume_path else None
        )
        context.init_cpu_process_group(cfg)

        runner = build_runner(cfg, dataset, labels)
        console.print_lines(adapt_runner_to_stack(runner))
        model = get_unwrapped_model(runner)
        if resume_hook:
            resume_hook.check_checkpoint_compatible(runner, checkpoint)
        description = prepare_initial_weights(model, checkpoint, checkpoint_path)
        console.print_lines(None if resume_path else description)

        divergence_hook = DivergenceHook(resume_path)
        report_hook = TrainingReportHook(console) if context.rank == 0 else None
        for hook in filter(None, [resume_hook, divergence_hook, save_config_hook, report_hook, history_hook]):
            runner.register_hook(hook)
        preload_checkpoint(runner, checkpoint)
        with divergence_hook.check_on_error(runner), disable_math_text():
            runner.train()
    return _report_saved_files(runner, save_config_hook.path, console)


def _resolve_resume_request(cfg: Config, args: Namespace) -> str | None:
    """Return the checkpoint to resume, 'auto' or None, and remove the resume settings from ``cfg``."""
    request = args.resume
    if cfg.get('resume'):
        if not args.load_from:
            request = request or cfg.get('load_from') or 'auto'
        cfg.resume, cfg.load_from = False, None
    recipe.apply_load_from_flag(cfg, args)
    return request


def _apply_flags(
    cfg: Config, args: Namespace, world_size: int, console: Console, resumed: Checkpoint | None
) -> tuple[Any, dict[str, SplitAnnotations]]:
    """Return the training dataset if this had to build it, and the other labels that ``--data`` parsed."""
    labels = recipe.apply_data_flags(cfg, args, console.print_lines, resumed)
    console.print_lines(*apply_norm_flags(cfg, vars(args)))
    dataset = None
    if recipe.needs_dataset_length(args):
        # Popped, so that the training annotations are freed once the dataset is built.
        dataset = recipe.build_train_dataset(cfg, labels.pop('train', None))
    recipe.apply_optimization_flags(cfg, args, args.batch_size, world_size, len(dataset or ()))
    enable_classwise_metrics(cfg.get('val_evaluator'))
    set_checkpoint_defaults(cfg)
    return dataset, labels


def _report_saved_files(runner: Runner, config: Path, console: Console) -> TrainingResult:
    hooks = [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]
    best_path = next((path for hook in hooks for path in get_best_checkpoints(hook).values()), None)
    checkpoint = best_path or find_latest_checkpoint(runner.work_dir)
    names = [Path(path).name for path in (checkpoint, config, CURVES_FILENAME) if path]
    console.print_lines(
        f'Saved in {format_relative_path(runner.work_dir)}: {", ".join(names)}', f'Full log: {get_log_path(runner)}'
    )
    return TrainingResult(format_relative_path(config), checkpoint and format_relative_path(checkpoint))
