"""``--amp``: mixed precision."""

from mmengine.config import Config
from mmengine.device import get_device

from ..errors import SetupError
from ..openmmlab.cpu import replace_optim_wrapper
from ..openmmlab.extension import is_fallback_active


def enable_amp(cfg: Config) -> None:
    """Enable mixed precision in ``cfg``: float16 with loss scaling on a GPU, bfloat16 on a CPU."""
    if get_device() == 'cpu':
        if not is_fallback_active():
            raise SetupError("On a CPU, --amp means bfloat16, which mmcv's compiled ops do not support. Remove --amp.")
        replace_optim_wrapper(cfg.optim_wrapper, 'cbn_mmdet.openmmlab.cpu.CpuAmpOptimWrapper')
    else:
        cfg.optim_wrapper.update(type='AmpOptimWrapper', loss_scale='dynamic')
