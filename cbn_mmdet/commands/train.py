"""The train command."""

from argparse import Namespace

from ..engine.distributed import DistributedContext
from ..engine.runner import load_run_config, suggest_next_commands
from ..engine.training import run_training
from ..reporting.console import Console, format_command


def run_command(args: Namespace) -> None:
    context = DistributedContext(args.launcher, args.local_rank)
    console = Console(args.verbose, silent=context.rank > 0)
    cfg = load_run_config(args)
    config, checkpoint = run_training(cfg, args, context, console)
    if checkpoint:
        # The saved config already names the dataset, but --data also finds a test split that was added later.
        data_flag = ['--data', args.data] if args.data else []
        test_command = format_command('test', config, checkpoint, *data_flag)
        console.print_lines('Next:', test_command, *suggest_next_commands(cfg, config, checkpoint))
    context.exit_if_cpu_process_group()
