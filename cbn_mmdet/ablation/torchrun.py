"""torchrun, but with the exit status of a diverged worker. torchrun itself exits with 1 for every failure."""

import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from ..errors import DivergedError

if __name__ == '__main__':
    try:
        run.main()
    except ChildFailedError as error:
        if any(failure.exitcode == DivergedError.exit_status for failure in error.failures.values()):
            sys.exit(DivergedError.exit_status)
        raise
