"""Saving, loading and printing the results of a study."""

from datetime import datetime
from pathlib import Path

from ..errors import SetupError
from ..files import write_text
from ..tables import format_markdown_table, format_plain_table
from . import plots, store, tables
from .statistics import Record
from .verdict import format_verdict

RESULTS_FILENAME = 'results.json'


def save_results(records: list[Record], varied_axes: list[str], work_dir: Path) -> None:
    """Write results.json, .md, .csv and .png.

    Args:
        records: One record for each run.
        varied_axes: The names of the axes that have several values.
        work_dir: The directory of the study.
    """
    _archive_previous_results(records, work_dir)
    store.write_json(work_dir / RESULTS_FILENAME, dict(cells=records))
    write_text(
        work_dir / 'results.md',
        f'{format_markdown_table(tables.build_table_rows(records))}\n\n{format_verdict(records)}\n',
    )
    write_text(work_dir / 'results.csv', tables.format_csv(records))
    plots.plot_results(records, varied_axes, work_dir / 'results.png')
    print(f'Saved {work_dir}/results.md, .csv, .json and .png')


def print_results(records: list[Record]) -> None:
    """Print the table and the verdict of ``records``."""
    print(f'\n{format_plain_table(tables.build_table_rows(records))}\n\n{format_verdict(records)}')


def load_results(path: Path) -> list[Record]:
    """Return the records in the results.json at ``path``."""
    records = (store.read_json(path) or {}).get('cells')
    if not records:
        raise SetupError(
            f'{path} contains no study results. Pass the {RESULTS_FILENAME} in the work directory of a study.'
        )
    return records


def _archive_previous_results(records: list[Record], work_dir: Path) -> None:
    """Move results with other cells to ``earlier/``. They cannot be regenerated after the code or data changed."""
    previous = (store.read_json(work_dir / RESULTS_FILENAME) or {}).get('cells', [])
    if {record['folder'] for record in previous} <= {record['folder'] for record in records}:
        return
    archive_directory = work_dir / 'earlier' / datetime.now().strftime('%Y%m%d_%H%M%S_%f')
    archive_directory.mkdir(parents=True)
    for file in list(work_dir.glob('results.*')):
        file.rename(archive_directory / file.name)
    print(f'Moved the previous results to {archive_directory}')
