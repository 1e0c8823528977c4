"""Resuming: the weights and optimizer state come from the checkpoint, and the schedule from the config."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import mmengine
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.optim import OptimWrapperDict
from mmengine.registry import DATA_SAMPLERS
from mmengine.runner import IterBasedTrainLoop, Runner
from torch.utils.data import BatchSampler, Sampler

from ..errors import SetupError
from ..openmmlab.config_text import parse_saved_config
from ..openmmlab.config_tree import walk_config
from ..openmmlab.hook import get_unwrapped_model
from ..overrides import schedule
from .checkpoints import Checkpoint, check_weights_match, get_checkpoint_classes

_RESUME_FIX = (
    'Resume with the config that its run saved. To start a new run from its weights, pass it to --load-from '
    '(load_from).'
)
_SCHEDULER_PROGRESS_KEYS = ('last_step', '_global_step', '_last_value')  # the rest of the state is configuration


def extend_resumed_schedule(cfg: Config, checkpoint: Checkpoint) -> None:
    """If the saved schedule ended with its run, extend the new schedule to the end of the new run.

    Args:
        cfg: The config of the new run, which is modified in place.
        checkpoint: The checkpoint to resume from.
    """
    runtime_info = checkpoint.get('message_hub', {}).get('runtime_info', {})
    states = checkpoint.get('param_schedulers')
    if isinstance(states, list) and any(
        state['end'] == runtime_info.get('max_epochs' if state['by_epoch'] else 'max_iters') for state in states
    ):
        schedule.extend_schedule(cfg)


class ResumeHook(Hook):
    priority = 'HIGHEST'

    def __init__(self, cfg: Config, checkpoint: Checkpoint, name: str) -> None:
        """Configure ``cfg`` in place to resume.

        Args:
            cfg: The config of the new run.
            checkpoint: The loaded checkpoint.
            name: The path of the checkpoint.
        """
        meta = checkpoint.get('meta', {})
        if 'iter' not in meta or 'message_hub' not in checkpoint:
            raise SetupError(
                f'{name} contains weights but no training state to resume. Pass it to --load-from (load_from).'
            )
        self.name = name
        cfg.resume, cfg.load_from = True, name
        if meta.get('seed') is not None:  # mmengine restores it only after the sampler is seeded
            cfg.randomness = {**cfg.get('randomness', {}), 'seed': meta['seed']}
        # Only this version is known to skip finished batches by fetching each of them from the dataloader.
        self.skips_batches = schedule.has_builtin_iteration_loop(cfg) and mmengine.__version__ == '0.10.7'
        if self.skips_batches:
            loader = cfg.train_dataloader
            batch_sampler = loader.get('batch_sampler') or dict(
                type='torch.utils.data.BatchSampler', drop_last=loader.pop('drop_last', False)
            )
            loader.batch_sampler = dict(type=f'{__name__}.RemainingBatches', batches=batch_sampler, done=meta['iter'])

    def check_checkpoint_compatible(self, runner: Runner, checkpoint: Checkpoint) -> None:
        """Raise SetupError if ``checkpoint`` has other classes, weights or norms than the model of ``runner``."""
        saved = get_checkpoint_classes(checkpoint)
        current = getattr(runner.train_dataloader.dataset, 'metainfo', {}).get('classes')
        if saved and current and list(saved) != list(current):
            raise SetupError(
                f'The checkpoint {self.name} was trained on other classes, or in another order: '
                f'{_format_names(saved)}, not {_format_names(current)}. {_RESUME_FIX}'
            )
        check_weights_match(get_unwrapped_model(runner), checkpoint, self.name, _RESUME_FIX)
        # BN, frozen BN and CBN have the same state dict, so the weight check cannot detect a missing --backbone.
        saved_model = parse_saved_config(checkpoint).get('model')
        saved, current = _list_norm_types(saved_model), _list_norm_types(runner.cfg.model)
        if saved_model and saved != current:
            raise SetupError(
                f'The checkpoint {self.name} was trained with other norms: '
                f'{_format_names(saved)}, not {_format_names(current)}. {_RESUME_FIX}'
            )

    def after_load_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        """Apply the schedule of the config. mmengine would restore the saved schedule and its last learning rate."""
        meta, epoch_length = checkpoint['meta'], len(runner.train_dataloader)
        if not isinstance(runner.train_loop, IterBasedTrainLoop):  # the length of an epoch may have changed
            meta['iter'] = meta['epoch'] * epoch_length
        if isinstance(runner.optim_wrapper, OptimWrapperDict):
            return
        groups, saved = runner.optim_wrapper.optimizer.param_groups, checkpoint.get('optimizer')
        if saved and list(map(_get_group_signature, groups)) != list(map(_get_group_signature, saved['param_groups'])):
            raise SetupError(f'The checkpoint {self.name} was trained with another optimizer. {_RESUME_FIX}')
        schedulers = runner.param_schedulers or []
        # A schedule that depends on validation metrics cannot be replayed.
        if any(getattr(scheduler, 'need_val_args', False) for scheduler in schedulers) or (
            saved and schedulers and _is_same_schedule(schedulers, checkpoint.get('param_schedulers') or [])
        ):
            return
        checkpoint.pop('param_schedulers', None)
        _replay_schedulers(schedulers, meta['iter'], epoch_length, meta['epoch'])
        if saved:
            saved.pop('base_param_settings', None)
            for group, current in zip(saved['param_groups'], groups, strict=True):
                group.update(current, params=group['params'])

    def before_train(self, runner: Runner) -> None:
        if self.skips_batches:
            loop = runner.train_loop
            loop.dataloader_iterator = itertools.chain(itertools.repeat(None, runner.iter), loop.dataloader_iterator)


class RemainingBatches(Sampler[list[int]]):
    """A batch sampler that skips finished batches, whose images mmengine would otherwise decode on resume.

    Args:
        sampler: The sampler of the dataloader.
        batch_size: Images per batch.
        batches: The config of the wrapped batch sampler.
        done: The number of batches to skip.
    """

    def __init__(self, sampler: Any, batch_size: int, batches: dict[str, Any], done: int) -> None:
        self.sampler, self.batch_size, self.done = sampler, batch_size, done
        self.batches: BatchSampler = DATA_SAMPLERS.build(
            batches, default_args=dict(sampler=sampler, batch_size=batch_size)
        )

    def __iter__(self) -> Iterator[list[int]]:
        return itertools.islice(self._iter_all_batches(), self.done, None)

    def __len__(self) -> int:
        return len(self.batches)

    def _iter_all_batches(self) -> Iterator[list[int]]:
        for epoch in itertools.count():
            if hasattr(self.sampler, 'set_epoch'):
                self.sampler.set_epoch(epoch)
            yield from self.batches


def _is_same_schedule(schedulers: list[Any], states: list[dict[str, Any]]) -> bool:
    def get_settings(state: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in state.items() if key not in _SCHEDULER_PROGRESS_KEYS}

    return [get_settings(scheduler.state_dict()) for scheduler in schedulers] == list(map(get_settings, states))


def _replay_schedulers(schedulers: list[Any], iterations: int, epoch_length: int, epochs: int) -> None:
    """Step the schedulers in the order of the training loop, because each one modifies the result of the others."""
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', 'Detected call of `scheduler.step')
        for iteration in range(1, iterations + 1):
            ends_epoch = iteration % epoch_length == 0 and iteration // epoch_length <= epochs
            for by_epoch in (False, True) if ends_epoch else (False,):
                for scheduler in schedulers:
                    if scheduler.by_epoch == by_epoch:
                        scheduler.step()


def _list_norm_types(model_cfg: Any) -> list[str]:
    return sorted(
        _format_norm_type(node['type']) for path, node in walk_config(model_cfg) if path[-1:] == ('norm_cfg',) and node
    )


def _format_norm_type(norm_type: Any) -> str:
    return str(getattr(norm_type, '__name__', norm_type)).rpartition('.')[2]


def _get_group_signature(group: dict[str, Any]) -> tuple[int, bool]:
    return len(group['params']), 'betas' in group


def _format_names(names: Any) -> str:
    return f'{len(names)} ({", ".join(map(repr, names[:5]))}{", …" * (len(names) > 5)})'
