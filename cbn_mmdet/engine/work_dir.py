"""The work directory, which belongs to one run and is locked by one process at a time."""

import copy
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..errors import SetupError
from ..files import write_text
from ..openmmlab.saving import find_latest_checkpoint
from .history import prefer_regular_checkpoint


def get_default_work_dir(cfg: Config) -> str:
    """Return the directory of a saved config, else ``cfg.work_dir``, else ``work_dirs/CONFIG_NAME``."""
    config_path = Path(cfg.filename)
    if _is_saved_config(config_path) and has_checkpoints(config_path.parent):
        return str(config_path.parent)  # in a copied directory, cfg.work_dir still names the original
    return cfg.get('work_dir') or str(Path('work_dirs', config_path.stem))


@contextmanager
def lock_work_dir(work_dir: str) -> Iterator[None]:
    """Create and lock ``work_dir`` for the block, and remove the partial checkpoints of a killed run."""
    lock = FileLock(Path(work_dir, '.lock'))
    try:
        Path(work_dir).mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise SetupError(f'Another run is training in {work_dir}. Wait for it, or choose another --work-dir.') from None
    except OSError as error:
        raise SetupError(f'{work_dir} is not writable ({error.strerror}). Choose another --work-dir.') from error
    try:
        for partial_file in Path(work_dir).glob('*.pth.[0-9]*.partial'):
            partial_file.unlink()
        yield
    finally:
        lock.release()


def has_checkpoints(work_dir: str | Path) -> bool:
    """Return True if a run has saved a checkpoint in ``work_dir``."""
    return _find_last_saved_checkpoint(work_dir) is not None


def resolve_resume_path(work_dir: str, request: str | None) -> str | None:
    """Select the checkpoint to resume from.

    Args:
        work_dir: The work directory of the run.
        request: A checkpoint path, 'auto' for the latest checkpoint if there is one, or None for a new run.

    Returns:
        The checkpoint path, or None to start a new run.

    Raises:
        SetupError: The run would overwrite the checkpoints of another run.
    """
    latest = _find_last_saved_checkpoint(work_dir)
    if request == 'auto':
        return latest
    is_in_work_dir = request and (
        request == latest or Path(work_dir).resolve() in Path(request).expanduser().resolve().parents
    )
    if latest and not is_in_work_dir:
        raise SetupError(
            f'{work_dir} contains the checkpoints of an earlier run, which this run would overwrite. Choose another '
            '--work-dir, or continue that run with --resume and no checkpoint argument.'
        )
    return request and prefer_regular_checkpoint(request)


class SaveConfigHook(Hook):
    """Saves the config after the first iteration, so that an invalid config cannot overwrite a valid one."""

    def __init__(self, cfg: Config) -> None:
        self.cfg, self.is_saved = copy.deepcopy(cfg), False
        self.path = Path(cfg.work_dir, f'{Path(cfg.filename).stem}.py')
        while self.path.exists() and not _is_saved_config(self.path):  # never overwrite a user's file
            self.path = self.path.with_stem(f'{self.path.stem}_saved')

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if not self.is_saved and runner.rank == 0:
            self.cfg.randomness = {**self.cfg.get('randomness', {}), 'seed': int(runner.seed)}
            write_text(self.path, self.cfg.pretty_text)
            self.is_saved = True


def _is_saved_config(path: Path) -> bool:
    """Return True if a run wrote this config. Only those have a ``launcher`` entry."""
    return bool(re.search(rb'^launcher ?=', path.read_bytes(), re.MULTILINE))


def _find_last_saved_checkpoint(work_dir: str | Path) -> str | None:
    """Return the latest checkpoint, or else the best one, which can exist first if validation is more frequent."""
    return find_latest_checkpoint(work_dir) or max(
        map(str, Path(work_dir).glob('best_*_[0-9]*.pth')), key=os.path.getmtime, default=None
    )
