"""Loading checkpoints with ``weights_only``, from files, URLs and Hugging Face."""

import os
import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from importlib.util import find_spec
from threading import RLock
from typing import Any
from urllib.error import URLError

import mmengine.runner.checkpoint
import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader

from ..errors import SetupError
from .workarounds import patch_attribute

HUB_PREFIX = 'hf://'
_LOCAL_PREFIX = ''
_safe_globals_lock = RLock()  # torch has one list of safe globals for all threads
# By the file name of a download: a model with the same architecture, key names and input normalization.
# Caffe-style ResNets have none, as their strides and their channel order differ.
_TIMM_MODELS = {
    **{f'resnet{depth}': f'resnet{depth}.tv_in1k' for depth in (18, 34, 50, 101, 152)},
    'resnext50-32x4d': 'resnext50_32x4d.tv_in1k',
    'resnext101_32x4d': 'resnext101_32x4d.gluon_in1k',
    'resnext101_64x4d': 'resnext101_64x4d.tv_in1k',
}


def install_loaders() -> None:
    """Add ``hf://`` and mmengine's own checkpoints to what mmengine can load. Other loads are unchanged."""
    if HUB_PREFIX not in CheckpointLoader._schemes:
        CheckpointLoader.register_scheme(HUB_PREFIX, load_from_hub)
    original = CheckpointLoader._schemes[_LOCAL_PREFIX]

    @wraps(original)
    def load_local(*args: Any, **kwargs: Any) -> Any:
        with _allow_mmengine_globals():  # torch.load defaults to weights_only
            return original(*args, **kwargs)

    CheckpointLoader.register_scheme(_LOCAL_PREFIX, load_local, force=True)


@contextmanager
def enforce_weights_only() -> Iterator[None]:
    """Load with ``weights_only`` within the block. Otherwise a downloaded checkpoint can execute code."""
    original = CheckpointLoader._schemes[_LOCAL_PREFIX]
    CheckpointLoader.register_scheme(_LOCAL_PREFIX, load_checkpoint_file, force=True)
    try:
        with patch_attribute(mmengine.runner.checkpoint, 'load_url', _load_url):
            yield
    finally:
        CheckpointLoader.register_scheme(_LOCAL_PREFIX, original, force=True)


def load_checkpoint_file(filename: str, map_location: Any = None) -> Any:
    """Load a local checkpoint with ``weights_only``.

    Args:
        filename: The path of the checkpoint.
        map_location: As in ``torch.load``.

    Returns:
        The content of the file.
    """
    path = os.path.expanduser(filename)
    if not os.path.isfile(path):
        raise MissingCheckpointError(
            f'The checkpoint {filename} does not exist. Pass the path of a .pth file, such '
            'as the one named in last_checkpoint in the work directory.'
        )
    return _load_weights_only(partial(torch.load, path, map_location=map_location), filename)


def _load_url(download: Callable[..., Any], url: str, **options: Any) -> Any:
    try:
        return _load_weights_only(partial(download, url, **options), url)
    except SetupError as error:
        if not isinstance(error.__cause__, (URLError, ConnectionError, TimeoutError)):
            raise
        raise SetupError(
            f'{url} cannot be downloaded ({error.__cause__}). '
            f'Put a copy in {torch.hub.get_dir()}/checkpoints.{_suggest_hub_weights(url)}'
        ) from error


def _suggest_hub_weights(url: str) -> str:
    match = re.search(r'/([\w-]+)-[0-9a-f]{8}\.pth$', url)
    if not match or match[1] not in _TIMM_MODELS:
        return ''
    return (
        ' Or use ImageNet weights for the same backbone from Hugging Face: --cfg-options '
        f'model.backbone.init_cfg.checkpoint={HUB_PREFIX}timm/{_TIMM_MODELS[match[1]]}'
    )


def load_from_hub(filename: str, map_location: Any = None) -> Any:
    """Download and load a checkpoint from Hugging Face.

    Args:
        filename: ``hf://owner/name`` for its model.safetensors, or ``hf://owner/name/file``.
        map_location: As in ``torch.load``. Safetensors files load onto the CPU.

    Returns:
        The content of the file.
    """
    if not all(map(find_spec, ('huggingface_hub', 'safetensors'))):
        raise SetupError(f'{filename} needs two more packages. Run: pip install huggingface_hub safetensors')
    from safetensors.torch import load_file as load_safetensors

    path = _download_from_hub(filename)
    return load_safetensors(path) if path.endswith('.safetensors') else load_checkpoint_file(path, map_location)


@cache  # a run loads its backbone twice, and each download call is a request even if the file is cached
def _download_from_hub(filename: str) -> str:
    from huggingface_hub import hf_hub_download

    parts = filename.removeprefix(HUB_PREFIX).split('/', 2)
    try:
        return hf_hub_download('/'.join(parts[:2]), parts[2] if len(parts) > 2 else 'model.safetensors')
    except Exception as error:  # the client's errors share no base class
        raise SetupError(
            f'{filename} cannot be fetched from Hugging Face ({str(error).splitlines()[0]}). Check the '
            'network, and that the name has the form hf://timm/resnet50.a1_in1k.'
        ) from error


class MissingCheckpointError(SetupError, FileNotFoundError):
    """Also a FileNotFoundError, which is what mmengine's own loader raises."""


def _load_weights_only(load: Callable[..., Any], name: str) -> Any:
    try:
        with _allow_mmengine_globals():
            return load(weights_only=True)
    except Exception as error:  # a corrupt file can fail anywhere in the zip or pickle readers
        blocked_global = re.search(r'GLOBAL (\S+)', str(error))
        if isinstance(error, pickle.UnpicklingError) and blocked_global:
            raise SetupError(
                f'The checkpoint {name} was not loaded, because it would run code ({blocked_global[1]}). '
                'Ask its author for a file that contains only the state_dict.'
            ) from None
        raise SetupError(
            f'The checkpoint {name} cannot be read: it is truncated or not a checkpoint '
            f'({type(error).__name__}). Fetch it again, or use an earlier one.'
        ) from error


@contextmanager
def _allow_mmengine_globals() -> Iterator[None]:
    """Skip the globals that the user already allows, because torch removes all given ones when the block exits."""
    with _safe_globals_lock:
        allowed = set(map(_get_global_name, torch.serialization.get_safe_globals()))
        with torch.serialization.safe_globals(
            [entry for entry in _list_safe_globals() if _get_global_name(entry) not in allowed]
        ):
            yield


def _get_global_name(entry: Any) -> str:
    return entry[1] if isinstance(entry, tuple) else f'{entry.__module__}.{entry.__qualname__}'


def _restricted_getattr(owner: Any, name: str) -> Any:
    """A restricted ``getattr``, which a pickled ``HistoryBuffer`` uses to reference its methods."""
    if owner is not HistoryBuffer or name not in ('min', 'max', 'mean', 'current'):
        raise pickle.UnpicklingError(f'GLOBAL builtins.getattr is not allowed for {name!r}')
    return getattr(HistoryBuffer, name)


def _list_safe_globals() -> list[Any]:
    """Return the globals other than tensors that mmengine's checkpoints contain."""
    constructors: list[Any] = [np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    return [
        HistoryBuffer,
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in '?bBhHiIlLqQefdU'},
        *(
            (function, f'numpy.{core}.multiarray.{function.__name__}')  # numpy 2 renamed the module
            for function in constructors
            for core in ('core', '_core')
        ),
        (_restricted_getattr, 'builtins.getattr'),
    ]
