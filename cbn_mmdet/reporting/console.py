"""Console output: a few lines and one progress bar. mmengine's log goes to its log file."""

import io
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from pathlib import Path
from time import monotonic
from typing import Any

import rich.console
from mmengine.logging import MMLogger
from rich.progress import BarColumn, Progress, TextColumn

from ..tables import escape_control_characters

_LINE_INTERVAL_SECONDS, _FRAME_INTERVAL_SECONDS = 30, 0.2


class Console:
    """The console output of a command.

    Args:
        verbose: Show the libraries' output, and no progress bar.
        silent: Print nothing, as on ranks other than 0.
    """

    def __init__(self, verbose: bool = False, silent: bool = False) -> None:
        self._verbose = verbose
        self._console = rich.console.Console(file=sys.stdout, markup=False, emoji=False, highlight=False, quiet=silent)
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn('{task.description}', markup=False),
            console=self._console,
            auto_refresh=False,  # a refresh thread could hold a lock when the dataloader forks
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=verbose or not self._console.is_terminal,
        )
        self._task = self._bar.add_task('')
        self._start: tuple[float, int] | None = None
        self._last_update_time = 0.0

    def print_lines(self, *lines: str | None) -> None:
        """Print each non-empty line, with control characters escaped."""
        for line in filter(None, lines):
            self._console.print('\n'.join(map(escape_control_characters, line.split('\n'))), soft_wrap=True)

    def print_if_no_bar(self, line: str) -> None:
        """Print ``line`` only if there is no progress bar to show the same information."""
        if self._bar.disable:
            self.print_lines(line)

    def update_progress(self, completed: int, total: int, description: str) -> None:
        """Update the progress bar or, without a terminal, print a line at intervals.

        Args:
            completed: The number of finished steps.
            total: The total number of steps.
            description: Text to show after the count.
        """
        now = monotonic()
        if self._start is None:
            self._start = now, completed
            if not self._bar.disable:
                self._bar.start()
        elif now - self._last_update_time < (_LINE_INTERVAL_SECONDS if self._bar.disable else _FRAME_INTERVAL_SECONDS):
            return
        self._last_update_time, (start_time, start_count) = now, self._start
        text = f'{completed:,}/{total:,}  {description}'
        if completed > start_count:
            remaining_seconds = (now - start_time) * (total - completed) / (completed - start_count)
            text += f'  {timedelta(seconds=round(remaining_seconds))} left'
        if self._bar.disable:
            self.print_lines(text)
        else:
            self._bar.update(self._task, completed=completed, total=total, description=text, refresh=True)

    @contextmanager
    def suppress_library_output(self) -> Iterator[None]:
        """Unless verbose, discard the libraries' stdout and redirect their warnings to the log."""
        try:
            if self._verbose:
                yield
                return
            with redirect_stdout(_NullStream()), warnings.catch_warnings():
                warnings.showwarning = _log_warning
                yield
        finally:
            if not self._bar.disable:
                self._bar.stop()


def format_relative_path(path: str | Path) -> str:
    """Return ``path`` relative to the current directory if it is inside it, and unchanged otherwise."""
    return str(Path(path).relative_to(Path.cwd())) if Path(path).is_relative_to(Path.cwd()) else str(path)


def format_command(*arguments: str) -> str:
    """Return an indented, shell-quoted ``cbn-mmdet`` command line."""
    return f'  cbn-mmdet {shlex.join(arguments)}'


class _NullStream(io.TextIOBase):
    """Discards its input. It is never closed, because mmengine's loggers keep a reference to it."""

    def write(self, text: str) -> int:
        return len(text)


def _log_warning(message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
    MMLogger.get_current_instance().warning(f'{category.__name__}: {message}')
