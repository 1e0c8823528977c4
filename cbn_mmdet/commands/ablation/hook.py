from ...ablation.hook import ResultHook

__all__ = ['ResultHook']
