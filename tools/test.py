"""The same as ``cbn-mmdet test``."""

import sys

from cbn_mmdet.cli import main

if __name__ == '__main__':
    main(['test', *sys.argv[1:]])
