"""The ablate command: run a study, or print a stored one."""

from argparse import Namespace
from pathlib import Path

from ..ablation.report import RESULTS_FILENAME, load_results, print_results
from ..ablation.study import run_study


def run_command(args: Namespace) -> None:
    if Path(args.config).name == RESULTS_FILENAME:
        print_results(load_results(Path(args.config)))
    else:
        run_study(args)
