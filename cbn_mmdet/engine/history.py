"""The checkpoints and scores that a resumed run finds in its work directory."""

import re
import shutil
from datetime import datetime
from pathlib import Path

from mmengine.dist import broadcast_object_list
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import IterBasedTrainLoop, Runner

from ..reporting.console import Console, format_relative_path
from ..reporting.hooks import CURVES_FILENAME, SCORES_FILENAME, read_validations, write_validations
from .checkpoints import Checkpoint


class ResumedHistoryHook(Hook):
    """Moves aside the checkpoints that the run would overwrite, and runs a validation that was interrupted.

    Args:
        checkpoint: The checkpoint to resume.
        path: Its path.
        config_path: Where the run saves its config.
        console: The destination of notes.
    """

    priority = 'LOWEST'  # register it last, as a validation needs every other hook to be ready

    def __init__(self, checkpoint: Checkpoint, path: str, config_path: Path, console: Console) -> None:
        self.path, self.config_path, self.console = path, config_path, console
        self.has_optimizer = 'optimizer' in checkpoint
        self.was_final = checkpoint['meta']['iter'] == checkpoint['message_hub']['runtime_info'].get('max_iters')

    def before_train(self, runner: Runner) -> None:
        if not self.has_optimizer and runner.iter < runner.max_iters:
            self.console.print_lines(
                f'{format_relative_path(self.path)} has no optimizer state, so the optimizer starts anew. '
                'The epoch_N.pth and iter_N.pth checkpoints have it by default.'
            )
        hooks = [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]
        is_validated = [runner.rank == 0 and runner.iter in read_validations(runner.work_dir, runner.iter)]
        broadcast_object_list(is_validated)  # other nodes may not see the work directory
        if runner.rank == 0:
            self._archive_later_checkpoints(runner, hooks)
        if not is_validated[0] and self._is_validation_due(runner):
            for hook in hooks if self.has_optimizer else ():
                hook.last_ckpt = self.path  # makes a new best score be recorded in the regular checkpoint too
            runner.val_loop.run()

    def _is_validation_due(self, runner: Runner) -> bool:
        loop = runner.train_loop
        if runner.val_loop is None or not hasattr(loop, '_decide_current_val_interval'):
            return False
        loop._decide_current_val_interval()
        step = runner.iter if isinstance(loop, IterBasedTrainLoop) else runner.epoch
        return step >= loop.val_begin and (step % loop.val_interval == 0 or self.was_final)

    def _archive_later_checkpoints(self, runner: Runner, hooks: list[CheckpointHook]) -> None:
        later = {path for hook in hooks for path in _list_later_checkpoints(runner, hook)}
        if not later:
            return
        directory = Path(runner.work_dir, 'earlier', datetime.now().strftime('%Y%m%d_%H%M%S_%f'))
        directory.mkdir(parents=True)
        for path in (self.config_path, Path(runner.work_dir, SCORES_FILENAME), Path(runner.work_dir, CURVES_FILENAME)):
            if path.is_file():
                shutil.copy2(path, directory)
        for path in later:
            shutil.move(path, directory)
        Path(runner.work_dir, 'last_checkpoint').unlink(missing_ok=True)
        write_validations(runner.work_dir, read_validations(runner.work_dir, runner.iter))
        self.console.print_lines(f'Moved {len(later)} later checkpoints to {format_relative_path(directory)}')


def prefer_regular_checkpoint(path: str) -> str:
    """Replace a ``best_*.pth``, which has no optimizer state, with the regular checkpoint of the same step, if any."""
    match = re.fullmatch(r'best_.+_((?:epoch|iter)_\d+\.pth)', Path(path).name)
    return str(sibling) if match and (sibling := Path(path).with_name(match[1])).is_file() else path


def _list_later_checkpoints(runner: Runner, hook: CheckpointHook) -> list[Path]:
    prefix, suffix = map(re.escape, re.split(r'\{.*\}', hook.filename_tmpl))
    step = runner.epoch if hook.by_epoch else runner.iter
    return [
        path
        for path in Path(hook.out_dir).glob('*')
        if (match := re.fullmatch(rf'(?:best_.+_)?{prefix}(\d+){suffix}', path.name)) and int(match[1]) > step
    ]
