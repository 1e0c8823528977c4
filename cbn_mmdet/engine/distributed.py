"""The rank and process group of a distributed launch."""

import logging
import os
import sys

import torch
from mmengine.config import Config
from mmengine.device import get_device

from ..errors import SetupError

_ENVIRONMENT_VARIABLES = {  # rank, world size, local rank
    'pytorch': ('RANK', 'WORLD_SIZE', 'LOCAL_RANK'),
    'slurm': ('SLURM_PROCID', 'SLURM_NTASKS', 'SLURM_LOCALID'),
    'mpi': ('OMPI_COMM_WORLD_RANK', 'OMPI_COMM_WORLD_SIZE', 'OMPI_COMM_WORLD_LOCAL_RANK'),
}


class DistributedContext:
    """The rank and world size, read from the environment because they are needed before the Runner exists.

    Args:
        launcher: 'none', 'pytorch', 'slurm' or 'mpi'.
        local_rank: The fallback for a launcher that does not set the local rank in the environment.
    """

    def __init__(self, launcher: str, local_rank: int = 0) -> None:
        self.launcher, self.rank, self.world_size = launcher, 0, 1
        if launcher == 'none':
            return
        rank_variable, size_variable, local_rank_variable = _ENVIRONMENT_VARIABLES[launcher]
        if rank_variable not in os.environ or size_variable not in os.environ:
            raise SetupError(
                f'--launcher {launcher} requires {rank_variable} and {size_variable} to be set. Start the command '
                'with that launcher.'
            )
        self.rank, self.world_size = int(os.environ[rank_variable]), int(os.environ[size_variable])
        # The Runner puts the model on this device, and mmengine does not set it under MPI.
        os.environ['LOCAL_RANK'] = os.environ.get(local_rank_variable, str(local_rank))

    def init_cpu_process_group(self, cfg: Config) -> None:
        """Under torchrun without a GPU, initialize a gloo process group before the Runner can select a CUDA device."""
        if self._uses_gloo:
            torch.distributed.init_process_group('gloo')
            wrapper = cfg.get('model_wrapper_cfg') or dict(  # the Runner's own defaults
                broadcast_buffers=False, find_unused_parameters=cfg.get('find_unused_parameters', False)
            )
            cfg.model_wrapper_cfg = {**wrapper, 'device_ids': None}

    def exit_if_cpu_process_group(self) -> None:
        """Exit without interpreter shutdown, during which gloo's threads can abort a finished run."""
        if self._uses_gloo:
            torch.distributed.barrier()
            logging.shutdown()
            sys.stdout.flush()
            os._exit(0)

    @property
    def _uses_gloo(self) -> bool:
        return self.launcher == 'pytorch' and get_device() == 'cpu'
