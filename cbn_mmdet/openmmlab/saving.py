"""Checkpoint saving, for one Runner, that is safe against a kill, a full disk and a copied work directory."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner

from ..errors import SetupError
from ..files import write_atomically


def find_latest_checkpoint(work_dir: str | Path) -> str | None:
    """Find the latest checkpoint of a run.

    A kill can leave ``last_checkpoint`` missing or empty, and in a copied directory it names the original file.

    Args:
        work_dir: The work directory of the run.

    Returns:
        The checkpoint path, or None if there is none.
    """
    pointer_file = Path(work_dir, 'last_checkpoint')
    recorded_path = pointer_file.read_text().strip() if pointer_file.is_file() else ''
    local_path = Path(work_dir, os.path.basename(recorded_path))
    if local_path.is_file():
        return str(local_path)
    paths_by_number = {
        int(number): path
        for pattern in ('iter_*.pth', 'epoch_*.pth')
        for path in Path(work_dir).glob(pattern)
        if (number := path.stem.partition('_')[2]).isdecimal()
    }
    if paths_by_number:
        return str(paths_by_number[max(paths_by_number)])
    # The file is elsewhere if the checkpoint hook has an out_dir.
    return recorded_path if _is_remote(recorded_path) or os.path.isfile(recorded_path) else None


class SafeSavingHook(Hook):
    """Writes checkpoints atomically, and removes old ones only after the new one is saved."""

    priority = 'LOWEST'  # after the checkpoint hook

    def __init__(self) -> None:
        self.backends: dict[CheckpointHook, _DeferredRemovalBackend] = {}

    def before_run(self, runner: Runner) -> None:
        runner.save_checkpoint = partial(_save_atomically, partial(type(runner).save_checkpoint, runner))
        if runner._resume and runner._load_from is None:
            runner._load_from = find_latest_checkpoint(runner.work_dir)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        checkpoint.get('meta', {}).pop('config', None)  # Runner.resume would execute this text

    def before_train(self, runner: Runner) -> None:
        for hook in runner.hooks:
            if isinstance(hook, CheckpointHook):
                hook.file_backend = self.backends[hook] = _DeferredRemovalBackend(hook.file_backend)
                _relocate_best_checkpoints(runner, hook)

    def _remove_outdated(self, runner: Runner, **_: Any) -> None:
        for hook, deferred in self.backends.items():
            while deferred.outdated:
                # A resumed run can write the new best checkpoint under the name of the previous one.
                if (path := deferred.outdated.pop()) not in get_best_checkpoints(hook).values():
                    deferred.backend.remove(path)

    after_train_iter = after_train_epoch = after_val_epoch = _remove_outdated


def get_best_checkpoints(hook: CheckpointHook) -> dict[str, str]:
    """Return the paths of the best checkpoints of ``hook``, by the suffix of their keys in the message hub."""
    paths = {f'_{metric}': path for metric, path in getattr(hook, 'best_ckpt_path_dict', {}).items()}
    return {suffix: path for suffix, path in {'': getattr(hook, 'best_ckpt_path', None), **paths}.items() if path}


class _DeferredRemovalBackend:
    """A file backend that queues removals. mmengine removes the oldest or previous best checkpoint before it saves."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.outdated: list[str] = []

    def remove(self, path: str) -> None:
        self.outdated.append(path)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)


def _save_atomically(save: Callable[..., None], out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
    """Save under a temporary name. mmengine writes in place, even over the file that ``last_checkpoint`` names."""
    if _is_remote(out_dir) or not is_main_process():
        return save(out_dir, filename, *args, **kwargs)
    path = Path(out_dir, filename)
    try:
        with write_atomically(path) as file:
            save(str(file.parent), file.name, *args, **kwargs)
    except OSError as error:
        raise SetupError(
            f'The checkpoint {path} cannot be saved ({error.strerror or error}). Earlier checkpoints are intact. Fix '
            'the error and rerun with --resume.'
        ) from error


def _relocate_best_checkpoints(runner: Runner, hook: CheckpointHook) -> None:
    """Point the best-checkpoint paths at this work directory, or mmengine would delete those of the original run."""
    for suffix, path in get_best_checkpoints(hook).items():
        local_path = hook.file_backend.join_path(hook.out_dir, os.path.basename(path))
        if hook.file_backend.isfile(local_path):
            runner.message_hub.update_info(f'best_ckpt{suffix}', local_path)
        else:  # reset, so that this directory gets its own best checkpoint
            local_path = None
            for key in ('best_ckpt', 'best_score'):
                runner.message_hub.pop_info(f'{key}{suffix}')
        if suffix:
            hook.best_ckpt_path_dict[suffix[1:]] = local_path
        else:
            hook.best_ckpt_path = local_path


def _is_remote(path: str) -> bool:
    return '://' in str(path)
