"""CBN in Detectron2. Importing this package connects CBN layers to their trainer, and checks LazyConfigs."""

from detectron2 import config

from ..norm import CBN
from . import audit, hook
from .norm_name import register_norm
from .patching import patch_in_all_modules

hook.install()
patch_in_all_modules(config.instantiate, audit.instantiate_and_check)

__all__ = ['CBN', 'register_norm']
