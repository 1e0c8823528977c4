"""Fitting a Runner to the installed ops and the device, before it trains."""

from mmengine.device import get_device
from mmengine.runner import Runner

from .config_tree import walk_config
from .cpu import replace_optim_wrapper
from .extension import check_ops_available
from .hook import get_unwrapped_model


def adapt_runner_to_stack(runner: Runner) -> str | None:
    """Check the model's ops, and on a CPU replace ``AmpOptimWrapper``. The saved config keeps that wrapper.

    Args:
        runner: A Runner that has not built its optimizer yet.

    Returns:
        A note for the console, if the precision was changed.

    Raises:
        SetupError: Training or validation needs an op that is not available.
    """
    check_ops_available(get_unwrapped_model(runner), runner.cfg.get('model'))
    wrappers = [node for _, node in walk_config(runner.optim_wrapper) if node.get('type') == 'AmpOptimWrapper']
    if not wrappers or get_device() != 'cpu':
        return None
    for wrapper in wrappers:
        # Not bfloat16: most CPUs emulate it, which is slower, and mmcv's compiled ops do not support it.
        replace_optim_wrapper(wrapper, 'OptimWrapper')
    return "Training in float32, because the config's AmpOptimWrapper needs a GPU."
