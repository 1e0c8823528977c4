"""The errors that commands print without a traceback."""

ERROR_PREFIX = 'cbn-mmdet: '


class SetupError(RuntimeError):
    """A config, dataset, checkpoint or installation is invalid. The message names the cause and the fix."""

    exit_status = 1


class DivergedError(SetupError):
    """The loss or the weights are not finite. Unlike other failures, a retry would give the same result."""

    exit_status = 3  # argparse uses 2
