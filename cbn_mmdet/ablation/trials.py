"""Running trials. A trial is the training of one cell, in its own process and directory."""

import fcntl
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from queue import SimpleQueue

import torch
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from ..errors import ERROR_PREFIX, DivergedError, SetupError
from . import store, tables

CONFIG_FILENAME, LOG_FILENAME = 'config.py', 'output.log'


def build_job_environments(jobs: int, gpus: int) -> list[dict[str, str]]:
    """Divide the CPU cores and GPUs between parallel jobs.

    Args:
        jobs: The number of parallel jobs.
        gpus: GPUs per job.

    Returns:
        The environment variables of each job.
    """
    gpu_count = torch.cuda.device_count()
    if gpus > 1 and gpus > gpu_count:
        raise SetupError(f'--gpus {gpus} requests more GPUs than the {gpu_count} available. Lower it.')
    visible = os.environ.get('CUDA_VISIBLE_DEVICES', ','.join(map(str, range(gpu_count)))).split(',')
    job_environments = []
    for job in range(jobs):
        environment = {'OMP_NUM_THREADS': str(max(1, torch.get_num_threads() // (jobs * gpus)))}
        if gpu_count:
            environment['CUDA_VISIBLE_DEVICES'] = ','.join(
                visible[(job * gpus + rank) % gpu_count] for rank in range(gpus)
            )
        job_environments.append({**os.environ, **environment})
    return job_environments


def build_train_command(directory: Path, gpus: int) -> list[str]:
    """Build the command that trains or resumes a cell.

    Args:
        directory: The cell directory, with its config.
        gpus: The number of processes. More than one run under torchrun.

    Returns:
        The arguments for ``subprocess.run``.
    """
    train = ['-m', 'cbn_mmdet', 'train', str(directory / CONFIG_FILENAME)]
    train += ['--work-dir', str(directory), '--resume', '--verbose']
    if gpus == 1:
        return [sys.executable, *train]
    torchrun = ['-m', f'{__package__}.torchrun', '--standalone', f'--nproc-per-node={gpus}']
    return [sys.executable, *torchrun, *train, '--launcher=pytorch']


def is_complete(directory: Path) -> bool:
    """Return True if the cell finished or diverged. A failure can be transient, so a failed cell is retried."""
    result = store.read_json(directory / store.RESULT_FILENAME)
    return result is not None and result['status'] != 'failed'


def run_trials(directories: list[Path], job_environments: list[dict[str, str]], gpus: int) -> None:
    """Train the cells, and write a result file for each.

    Args:
        directories: The cell directories, each with its config.
        job_environments: The environment of each parallel job.
        gpus: GPUs per cell.
    """
    free_environments: SimpleQueue[dict[str, str]] = SimpleQueue()
    for environment in job_environments:
        free_environments.put(environment)

    def run_with_free_environment(directory: Path) -> None:
        environment = free_environments.get()
        try:
            _run_trial(directory, environment, gpus)
        finally:
            free_environments.put(environment)

    console, pool = Console(stderr=True, markup=False, highlight=False), ThreadPoolExecutor(len(job_environments))
    running = {pool.submit(run_with_free_environment, directory): directory for directory in directories}
    try:
        with Progress(
            *Progress.get_default_columns(), TimeElapsedColumn(), console=console, speed_estimate_period=3600
        ) as progress:
            task = progress.add_task('Cells', total=len(directories))
            while running:
                for future in wait(running, timeout=0.5).done:
                    future.result()
                    directory = running.pop(future)
                    result = store.read_json(directory / store.RESULT_FILENAME) or {}
                    counter = f'[{len(directories) - len(running)}/{len(directories)}]'
                    console.print(f'{counter} {directory.name}: {tables.format_run_result(result)}', soft_wrap=True)
                started = (
                    store.read_json(directory / store.PROGRESS_FILENAME)
                    for future, directory in running.items()
                    if future.running()
                )
                progress.update(
                    task, completed=len(directories) - len(running) + sum(state['done'] for state in started if state)
                )
    finally:
        pool.shutdown(cancel_futures=True)


def _run_trial(directory: Path, environment: dict[str, str], gpus: int) -> None:
    with open(directory / LOG_FILENAME, 'ab') as log:
        # The child inherits this lock, so a process that survived a killed study is awaited instead of started twice.
        fcntl.flock(log, fcntl.LOCK_EX)
        if is_complete(directory):
            return
        log_offset = log.tell()
        command = build_train_command(directory, gpus)
        exit_status = subprocess.run(command, env=environment, stdout=log, stderr=log).returncode
    if is_complete(directory):
        return
    output = (directory / LOG_FILENAME).read_bytes()[log_offset:].decode(errors='replace')
    if exit_status == DivergedError.exit_status:
        message = output.rpartition(ERROR_PREFIX)[2]
        result = dict(status='diverged', error=message.partition('. ')[0])
    else:
        last_line = output.strip().rpartition('\n')[2]
        result = dict(status='failed', error=f'exit code {exit_status}: {last_line[-300:]}')
    store.write_json(directory / store.RESULT_FILENAME, result)
