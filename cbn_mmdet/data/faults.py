"""Collecting the faults of a dataset, so that one error reports all of them."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from PIL import Image

from ..errors import SetupError
from ..tables import escape_control_characters

MAX_EXAMPLES = 3
_MAX_EXAMPLE_LENGTH = 600
# What a malformed value raises in a reader.
ENTRY_ERRORS = (
    SetupError,
    ArithmeticError,
    AttributeError,
    Image.DecompressionBombError,
    LookupError,
    OSError,
    RecursionError,
    TypeError,
    ValueError,
)


class DataError(SetupError):
    """A fault of one file or entry. Faults of the same ``kind`` and ``fix`` are reported as one group."""

    def __init__(self, detail: str, kind: str = 'Malformed entry', fix: str = 'Correct or remove the entry.') -> None:
        super().__init__(detail)
        self.detail, self.kind, self.fix = detail, kind, fix

    def __str__(self) -> str:
        return f'{self.detail}. {self.fix}'


class UnlabeledSplitError(SetupError):
    """A split has no annotations."""


class MissingSplitError(UnlabeledSplitError):
    """The path that is written for a split does not exist."""


class FaultLog:
    """The count and the first examples of each kind of fault."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()
        self._examples: dict[tuple[str, str], list[str]] = {}

    def add_fault(self, location: str, error: Exception) -> None:
        """Record ``error``, one of ``ENTRY_ERRORS``, for the file or entry ``location``."""
        if not isinstance(error, DataError):
            error = DataError(f'{error} is missing' if isinstance(error, KeyError) else str(error))
        group = error.kind, error.fix
        self.counts[group] += 1
        if self.counts[group] <= MAX_EXAMPLES:
            self._examples.setdefault(group, []).append(
                escape_control_characters(f'{location}: {error.detail[:_MAX_EXAMPLE_LENGTH]}')
            )

    def raise_if_any(self) -> None:
        """Raise one SetupError that lists every kind of fault."""
        lines = []
        for (kind, fix), examples in self._examples.items():
            if self.counts.total() == 1:
                raise SetupError(f'{examples[0]}. {fix}')
            lines += [f'{kind} ({self.counts[kind, fix]:,}). {fix}', *(f'  {example}' for example in examples)]
        if lines:
            raise SetupError('\n'.join(lines))


def format_examples(items: Iterable[object]) -> str:
    """Return the first ``MAX_EXAMPLES`` of ``items``, separated by commas."""
    first = list(map(str, islice(items, MAX_EXAMPLES + 1)))
    return ', '.join(first[:MAX_EXAMPLES]) + ', ...' * (len(first) > MAX_EXAMPLES)
