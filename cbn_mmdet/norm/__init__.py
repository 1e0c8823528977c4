"""The layer and its parts. This package imports torch only."""

from .clock import Clock
from .convert import convert_to_bn, convert_to_cbn
from .layer import CBN, attach_clock, named_cbn_layers
from .migration import register_removed_modules

register_removed_modules()

__all__ = ['CBN', 'Clock', 'attach_clock', 'convert_to_bn', 'convert_to_cbn', 'named_cbn_layers']
