"""The same as ``cbn-mmdet ablate``."""

import sys

from cbn_mmdet.cli import main

if __name__ == '__main__':
    main(['ablate', *sys.argv[1:]])
