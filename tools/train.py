"""The same as ``cbn-mmdet train``."""

import sys

from cbn_mmdet.cli import main

if __name__ == '__main__':
    main(['train', *sys.argv[1:]])
