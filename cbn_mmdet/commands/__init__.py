"""The argument parser, and one module with a ``run_command(args)`` for each command."""
