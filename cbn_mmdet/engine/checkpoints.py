"""Reading a checkpoint and checking it against a model. mmengine only warns on a mismatch, and keeps random weights."""

from collections.abc import Iterable, Sequence
from typing import Any

from mmengine.runner import CheckpointLoader, Runner
from mmengine.runner.checkpoint import _load_checkpoint_to_model
from torch import Tensor, nn

from ..errors import SetupError
from ..openmmlab.checkpoints import HUB_PREFIX
from ..openmmlab.hook import get_unwrapped_model
from ..reporting.console import format_relative_path

Checkpoint = dict[str, Any]


def read_checkpoint(name: str) -> Checkpoint:
    """Load the checkpoint ``name``, which is a path, a URL or another name that mmengine resolves, onto the CPU."""
    checkpoint = CheckpointLoader.load_checkpoint(name, map_location='cpu', logger='silent')
    if not isinstance(checkpoint, dict):
        raise SetupError(f'{name} contains a {type(checkpoint).__name__}, not a dict of weights. Pass a checkpoint.')
    return checkpoint


def preload_checkpoint(runner: Runner, checkpoint: Checkpoint) -> None:
    """Make the next load of ``runner`` use ``checkpoint``, so that the file is not read a second time.

    Args:
        runner: A Runner whose ``load_from`` names the checkpoint.
        checkpoint: The loaded checkpoint. The load empties it, to free its memory.
    """
    if not checkpoint or type(runner).load_checkpoint is not Runner.load_checkpoint:
        return  # a custom Runner keeps its own loading

    def load_checkpoint(filename: str, map_location: Any = None) -> Checkpoint:
        """The steps of ``Runner.load_checkpoint`` after it has read the file."""
        del runner.load_checkpoint
        loaded = checkpoint.copy()
        checkpoint.clear()
        runner.call_hook('after_load_checkpoint', checkpoint=loaded)
        _load_checkpoint_to_model(get_unwrapped_model(runner), loaded)
        runner._has_loaded = True
        runner.logger.info(f'Load checkpoint from {filename}')
        return loaded

    runner.load_checkpoint = load_checkpoint


def get_state_dict(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the weights in ``checkpoint``, without the ``module.`` prefix of a model wrapper."""
    return {key.removeprefix('module.'): value for key, value in checkpoint.get('state_dict', checkpoint).items()}


def get_checkpoint_classes(checkpoint: Checkpoint) -> Sequence[str] | None:
    """Return the class names in ``checkpoint``, or None if it has none."""
    meta = checkpoint.get('meta') or {}
    return (meta.get('dataset_meta') or {}).get('classes') or meta.get('CLASSES')  # CLASSES in mmdet 2


def check_weights_match(model: nn.Module, checkpoint: Checkpoint, name: str, fix: str) -> None:
    """Raise SetupError if ``checkpoint`` has missing, misshapen or unexpected weights.

    Args:
        model: The model that would load the weights.
        checkpoint: The loaded checkpoint.
        name: The path of the checkpoint, for the message.
        fix: The last sentence of the message.
    """
    weights = get_state_dict(checkpoint)
    _check_no_missing_keys(model.named_parameters(), weights, name, fix)
    expected_keys = {*model.state_dict(), *(key for key, _ in model.named_buffers(remove_duplicate=False))}
    # mmdet 2 stored an exponential moving average next to each weight.
    if unexpected_keys := [key for key in weights if key not in expected_keys and not key.startswith('ema_')]:
        raise SetupError(
            f'The checkpoint {name} has {len(unexpected_keys)} weights that the model lacks, '
            f'such as {unexpected_keys[0]}. {fix}'
        )


def prepare_initial_weights(model: nn.Module, checkpoint: Checkpoint, name: str | None) -> str | None:
    """Check the weights that a run starts from, and skip the downloads that ``checkpoint`` would overwrite.

    Args:
        model: The model, before its weights are initialized.
        checkpoint: The loaded checkpoint, which is empty if there is none.
        name: The path of the checkpoint.

    Returns:
        If there is a checkpoint, one line with the number of matching weights and the newly initialized layers.

    Raises:
        SetupError: No weight of the checkpoint matches, or a pretrained backbone's do not.
    """
    description = name and _describe_fine_tuning(model, checkpoint, name)
    if name:
        _skip_redundant_downloads(model, checkpoint)
    _check_hub_backbone(model)
    return description


def _describe_fine_tuning(model: nn.Module, checkpoint: Checkpoint, name: str) -> str:
    parameters = dict(model.named_parameters())
    missing_keys = _find_missing_keys(parameters.items(), get_state_dict(checkpoint))
    if len(missing_keys) == len(parameters):
        raise SetupError(
            f'The checkpoint {name} has none of the weights of this model, such as {missing_keys[0]}. '
            "Pass a checkpoint of the same detector. A backbone's weights go in model.backbone.init_cfg.checkpoint."
        )
    layers = list(dict.fromkeys(key.rpartition('.')[0] for key in missing_keys))
    more = f' and {len(layers) - 2} more' if len(layers) > 2 else ''
    new_layers = f' New layers: {", ".join(layers[:2])}{more}.' if layers else ''
    loaded = f"{len(parameters) - len(missing_keys)} of the model's {len(parameters)} weights"
    return f'Starting from {format_relative_path(name)}, which has {loaded}.{new_layers}'


def _skip_redundant_downloads(model: nn.Module, checkpoint: Checkpoint) -> None:
    weights = get_state_dict(checkpoint)
    for prefix, module in model.named_modules():
        if _get_pretrained_path(module) and not _find_missing_keys(_list_conv_weights(module, prefix), weights):
            module.init_cfg = None  # type: ignore[assignment]


def _check_hub_backbone(model: nn.Module) -> None:
    """Raise SetupError if an ``hf://`` backbone uses other key names, which mmengine would silently skip."""
    backbone: Any = getattr(model, 'backbone', None)
    name = _get_pretrained_path(backbone)
    if name and name.startswith(HUB_PREFIX) and 'prefix' not in backbone.init_cfg:
        fix = "Use the same architecture with torchvision's key names, such as hf://timm/resnet50.a1_in1k."
        _check_no_missing_keys(_list_conv_weights(backbone), get_state_dict(read_checkpoint(name)), name, fix)


def _get_pretrained_path(module: nn.Module | None) -> str | None:
    init_cfg = getattr(module, 'init_cfg', None)
    return init_cfg.get('checkpoint') if isinstance(init_cfg, dict) else None


def _list_conv_weights(module: nn.Module, prefix: str = '') -> list[tuple[str, Tensor]]:
    # DCN's offset convolutions are new, so no pretrained model has them.
    return [
        (key, weight) for key, weight in module.named_parameters(prefix) if weight.dim() == 4 and 'offset' not in key
    ]


def _find_missing_keys(parameters: Iterable[tuple[str, Tensor]], weights: dict[str, Any]) -> list[str]:
    def get_saved_weight(key: str) -> Any:  # a semi-supervised model loads one detector as both student and teacher
        return weights.get(key, weights.get(key.removeprefix('student.').removeprefix('teacher.')))

    return [key for key, parameter in parameters if getattr(get_saved_weight(key), 'shape', None) != parameter.shape]


def _check_no_missing_keys(
    parameters: Iterable[tuple[str, Tensor]], weights: dict[str, Any], name: str, fix: str
) -> None:
    required = dict(parameters)
    if missing := _find_missing_keys(required.items(), weights):
        key = missing[0]
        raise SetupError(f'The checkpoint {name} has no {key} of shape {tuple(required[key].shape)}. {fix}')
