"""Standard streams whose loss does not end a long run."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO


@contextmanager
def ignore_output_errors() -> Iterator[None]:
    """Discard output once a pipe or terminal is closed. A run's results are in its work directory."""
    with redirect_stdout(_TolerantStream(sys.stdout)), redirect_stderr(_TolerantStream(sys.stderr)):
        yield


class _TolerantStream:
    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or open(os.devnull, 'w')  # noqa: SIM115  None if it was closed before the start

    def write(self, text: str) -> int:
        self._call(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._call(self._stream.flush)

    def _call(self, method: Any, *args: str) -> None:
        try:
            method(*args)
        except OSError:  # replacing the descriptor also silences the interpreter's final flush
            with open(os.devnull, 'w') as null:
                os.dup2(null.fileno(), self._stream.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
