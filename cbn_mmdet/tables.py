"""Text tables. The first row is the header, and no cell is interpreted as markup."""

import io
import unicodedata
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

Rows = Sequence[Sequence[object]]


def format_plain_table(rows: Rows) -> str:
    """Return ``rows`` as aligned columns without borders."""
    return _render_table(rows, box=None, pad_edge=False)


def format_markdown_table(rows: Rows) -> str:
    """Return ``rows`` as a Markdown table."""
    return _render_table(
        [[str(cell).replace('|', r'\|') for cell in row] for row in rows], box=box.MARKDOWN, pad_edge=True
    )


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that a name from a user's file cannot inject terminal escape sequences."""
    return ''.join(repr(char)[1:-1] if unicodedata.category(char) in ('Cc', 'Cs') else char for char in text)


def _render_table(rows: Rows, box: box.Box | None, pad_edge: bool) -> str:
    table = Table(*map(str, rows[0]), box=box, pad_edge=pad_edge)
    for row in rows[1:]:
        table.add_row(*map(str, row))
    text = io.StringIO()
    # With this width rich truncates no cell. A narrow terminal wraps the lines instead.
    Console(file=text, width=10_000, color_system=None, markup=False, emoji=False, force_jupyter=False).print(table)
    return '\n'.join(line.rstrip() for line in text.getvalue().splitlines() if line.strip())
