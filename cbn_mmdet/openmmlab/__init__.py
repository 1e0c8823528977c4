"""CBN in mmengine and mmdet. Importing this package does not import mmdet."""

from mmengine.registry import MODELS

from ..norm import CBN
from ..norm.renorm import BatchRenorm2d
from . import checkpoints, extension, workarounds


def install_plugin() -> None:
    """Apply all side effects of ``import cbn_mmdet``. docs/architecture.md lists them."""
    for name, layer in (('CBN', CBN), ('BRN', BatchRenorm2d)):
        if name not in MODELS.module_dict:  # do not replace a user's layer of that name
            MODELS.register_module(name, module=layer)  # the root registry is visible in every scope
    extension.install_fallback()
    checkpoints.install_loaders()
    workarounds.install_patches()
