"""Hooks that tests inject into training processes by their dotted names."""

import json
import os
import signal
from pathlib import Path

import torch
from mmengine.fileio import LocalBackend
from mmengine.hooks import Hook

from .helpers import window_lengths

SAVE_STATE = {'default_hooks.state.type': 'tests.openmmlab.probes.SaveState'}


class SaveState(Hook):
    """Writes each rank's window lengths and weights after every iteration."""

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        model, work_dir = getattr(runner.model, 'module', runner.model), Path(runner.work_dir)
        with open(work_dir / f'windows{runner.rank}.jsonl', 'a') as file:
            print(
                json.dumps(dict(iteration=runner.iter, windows=window_lengths(model), loss=outputs['loss'].item())),
                file=file,
            )
        if runner.iter + 1 == runner.max_iters and runner.world_size > 1:
            torch.save(model.state_dict(), work_dir / f'rank{runner.rank}.pt')


def read_saved_windows(work_dir, rank=0):
    return [json.loads(line) for line in (work_dir / f'windows{rank}.jsonl').read_text().splitlines()]


class NoObjectsOnRankOne(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.rank == 1:
            for sample in data_batch['data_samples']:
                sample.gt_instances = sample.gt_instances[:0]


class KillWhileSaving(Hook):
    """Kills the process halfway through a checkpoint write, optionally after truncating last_checkpoint."""

    def __init__(self, iteration, stage):
        self.iteration, self.stage = iteration, stage

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        def put(backend, content, path):
            if self.stage == 'pointer':
                Path(runner.work_dir, 'last_checkpoint').write_text('')
            Path(path).write_bytes(content[: len(content) // 2])
            os.kill(os.getpid(), signal.SIGKILL)

        if runner.iter + 1 == self.iteration:
            LocalBackend.put = put
