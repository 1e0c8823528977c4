"""An ablation study: expand the grid, run the cells that have no result, and report."""

import io
import math
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..errors import SetupError
from ..files import write_text
from ..overrides import recipe
from ..overrides.config import load_config
from ..overrides.norm_names import MODEL_PARTS
from . import report, store, trials
from .base_norms import detect_base_norms
from .cell_config import CellConfigBuilder
from .estimate import estimate_seconds
from .fingerprint import compute_fingerprint, compute_inputs_digest
from .grid import AXES, POOLED_BN, PRESETS, Cell, expand_grid


def run_study(args: Namespace) -> None:
    """Run the study that ``args``, the parsed arguments of the ablate command, describes."""
    flag_axes = {axis: values for axis in AXES if (values := getattr(args, axis))}
    axes = {**PRESETS.get(args.preset, {}), **flag_axes}
    base, image_count = _load_base_config(args)
    builder, cells = CellConfigBuilder(base, args, image_count), expand_grid(axes, base.train_dataloader.batch_size)
    _validate_grid(axes, cells, builder, args.gpus)
    job_environments = trials.build_job_environments(args.jobs, args.gpus)

    work_dir = Path(args.work_dir or Path('work_dirs', f'ablate_{Path(base.filename).stem}'))
    input_digest, config_texts, directories = compute_inputs_digest(base), {}, {}
    for cell in cells:
        config_texts[cell] = builder.build_config(cell).pretty_text
        directories[cell] = (
            work_dir / 'cells' / f'{cell.name}_{compute_fingerprint(config_texts[cell], input_digest, args.gpus)}'
        )
    pending = [cell for cell in cells if not trials.is_complete(directories[cell])]
    print(f'{len(cells)} cells, {len(pending)} to run, in {work_dir}', flush=True)
    if outdated := [cell for cell in pending if _has_outdated_result(directories[cell])]:
        print(
            f'{len(outdated)} of them ran before with other code, data or settings. Those results are kept.', flush=True
        )
    if args.dry_run:
        for cell in cells:
            print(f'{"to run" if cell in pending else "stored"}  {directories[cell].name}')
        if pending:
            configs = {cell: builder.build_config(cell) for cell in pending}
            seconds = estimate_seconds(configs, args.jobs, args.gpus, int(job_environments[0]['OMP_NUM_THREADS']))
            print(f'Estimated time with --jobs {args.jobs}: {_format_duration(seconds)}')
        return

    norms_in_base = detect_base_norms(base)
    for cell in pending:
        directories[cell].mkdir(parents=True, exist_ok=True)
        write_text(directories[cell] / trials.CONFIG_FILENAME, config_texts[cell])
    trials.run_trials([directories[cell] for cell in pending], job_environments, args.gpus)
    absent_parts = [part for part in MODEL_PARTS if not builder.norms.has_part(part)]
    records = [
        {
            **{key: value for key, value in asdict(cell).items() if key not in absent_parts},
            **(store.read_json(directory / store.RESULT_FILENAME) or {}),
            'base_norms': {part: norm for part, norm in norms_in_base.items() if part not in absent_parts},
            'folder': str(directory.relative_to(work_dir)),
        }
        for cell, directory in directories.items()
    ]
    report.save_results(records, [axis for axis, values in axes.items() if len(set(values)) > 1], work_dir)
    report.print_results(records)
    _raise_if_failed(records, work_dir)


def _has_outdated_result(directory: Path) -> bool:
    name = directory.name.rpartition('_')[0]
    return any(map(trials.is_complete, directory.parent.glob(f'{name}_*')))


def _load_base_config(args: Namespace) -> tuple[Config, int]:
    """Return the config with the data flags applied, and the length of its training set if the schedule needs it."""
    cfg = load_config(args.config, args.cfg_options)
    labels = recipe.apply_data_flags(cfg, args, print)  # each trial parses them again
    recipe.apply_load_from_flag(cfg, args)
    if not cfg.get('val_dataloader'):
        raise SetupError(
            'A study compares validation scores, and there is no validation set. Add a val split, or pass a '
            '--val-fraction above 0.'
        )
    if not recipe.needs_dataset_length(args):
        return cfg, 0
    with redirect_stdout(io.StringIO()):  # pycocotools prints progress
        return cfg, len(recipe.build_train_dataset(cfg, labels.get('train')))


def _format_duration(seconds: float) -> str:
    return f'{math.ceil(seconds / 60)} min' if seconds < 5400 else f'{seconds / 3600:.1f} h'


def _validate_grid(axes: dict[str, list[Any]], cells: list[Cell], builder: CellConfigBuilder, gpus: int) -> None:
    norms = {norm for cell in cells for norm in cell.norms.values()}
    if 'SyncBN' in norms and gpus == 1:
        raise SetupError(
            f'On one device SyncBN is plain BN. Pass --gpus 2 or more, or use {POOLED_BN}, which is BN on '
            'the whole pooled batch.'
        )
    if 'CBN' not in norms and (unused := axes.keys() & {'mode', 'burnin', *([] if POOLED_BN in norms else ['window'])}):
        raise SetupError(
            f'--{min(unused)} applies to parts that the study sets to CBN, and it sets none. Add --norm CBN.'
        )
    for part in axes.keys() & set(MODEL_PARTS):
        if not builder.norms.has_part(part):
            raise SetupError(f'The model has no {part.replace("_", " ")}. Remove --{part.replace("_", "-")}.')
    builder.check_parts_accept_norms(cells)


def _raise_if_failed(records: list[dict[str, Any]], work_dir: Path) -> None:
    if failed := [record for record in records if record['status'] == 'failed']:
        raise SetupError(
            f'{len(failed)} of {len(records)} cells failed, the first with {failed[0]["error"]}\n'
            f'See {work_dir / failed[0]["folder"] / trials.LOG_FILENAME}. Rerun the command to retry them.'
        )
