"""An import path that the configs of resumed runs contain. The code is in ``cbn_mmdet.engine.resume``."""

from ..engine.resume import RemainingBatches

__all__ = ['RemainingBatches']
