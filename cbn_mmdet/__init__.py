"""Cross-Iteration Batch Normalization. Importing this package also registers it with mmengine, if installed."""

from .norm import CBN, Clock, attach_clock, convert_to_bn, convert_to_cbn

try:
    import mmengine.runner  # noqa: F401  this also needs OpenCV and libGL
except ImportError:
    pass  # the layer needs only torch, and the commands report missing dependencies
else:
    from .openmmlab import install_plugin

    install_plugin()

__all__ = ['CBN', 'Clock', 'attach_clock', 'convert_to_bn', 'convert_to_cbn']
