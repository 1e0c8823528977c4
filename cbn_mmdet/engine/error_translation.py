"""Translating the exceptions that an invalid config or dataset causes inside mmengine to one-line errors."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mmcv.transforms import LoadImageFromFile
from mmengine.config import Config

from ..errors import SetupError
from ..openmmlab.config_tree import format_config_path, walk_config
from ..openmmlab.workarounds import patch_attribute

_RUN_LENGTH_KEYS = ('max_iters', 'max_epochs')


@contextmanager
def translate_errors(cfg: Config) -> Iterator[None]:
    """Within the block, raise SetupError for an unreadable image, a missing package or an invalid ``cfg``."""
    try:
        with patch_attribute(LoadImageFromFile, 'transform', _load_image):
            yield
    except SetupError as error:
        if 'DataLoader worker' not in str(error):
            raise
        # torch re-raises a worker's error with the whole traceback as its message.
        raise SetupError(str(error).rpartition(f'{SetupError.__name__}: ')[2].strip()) from error
    except (TypeError, KeyError) as error:
        if message := _describe_unknown_key(cfg, str(error)) or _describe_unknown_type(cfg, str(error)):
            raise SetupError(message) from error
        raise
    except (ImportError, RuntimeError, ValueError) as error:
        describers = _describe_missing_package, _describe_missing_process_group, _describe_excess_queries
        if message := next(filter(None, (describe(cfg, str(error)) for describe in describers)), None):
            raise SetupError(message) from error
        raise


def _load_image(load: Callable[..., Any], transform: LoadImageFromFile, sample: dict[str, Any]) -> Any:
    path = sample['img_path']
    try:
        return load(transform, sample)
    except Exception as error:  # each decoder has its own exception type
        cause = error.strerror if isinstance(error, OSError) and error.strerror else 'it is corrupt or not an image'
        raise SetupError(f'The image {path} cannot be read ({cause}). Replace it, or remove its entry.') from error


def _describe_unknown_key(cfg: Config, error: str) -> str | None:
    match = re.search(r"(?:(\w+)\.__init__\(\) )?got an unexpected keyword argument '(\w+)'", error)
    if not match:
        return None
    class_name, key = match.groups()
    candidates = [(path, node) for path, node in _list_config_nodes(cfg) if key in node]
    # The class that raised can be a base class of the one that the config names.
    config_paths = [path for path, node in candidates if node.get('type') == class_name] or [
        path for path, _ in candidates
    ]
    if not config_paths:
        return None
    fix = 'Remove it, or correct its name.'
    if key in _RUN_LENGTH_KEYS:
        expected_key = _RUN_LENGTH_KEYS[key == _RUN_LENGTH_KEYS[0]]
        fix = f'This loop counts in train_cfg.{expected_key}; --epochs works with either.'
    entries = ' and '.join(f'{config_path}.{key}' for config_path in config_paths[:3])
    return f'The config has {entries}, which {class_name or "its type"} does not accept. {fix}'


def _describe_unknown_type(cfg: Config, error: str) -> str | None:
    match = re.search(r'([\w.]+) is not in the \S+ registry|Cannot find (\S+) in registry', error)
    config_paths = [
        path for path, node in _list_config_nodes(cfg) if match and node.get('type') == (match[1] or match[2])
    ]
    if not (match and config_paths):
        return None
    return (
        f'The config has {config_paths[0]}.type={match[1] or match[2]}, which is not registered. '
        'Correct the name, or list its module in custom_imports.'
    )


def _describe_missing_package(cfg: Config, error: str) -> str | None:
    """mmdet reports its optional dependencies with several exception types and wordings."""
    if not re.search('pip install|Please install|is not installed', error):
        return None
    advice = ' '.join(error.split()).replace('sklearn', 'scikit-learn')  # the package sklearn no longer installs
    return f'This config requires a package that is not installed: {advice}'


def _describe_excess_queries(cfg: Config, error: str) -> str | None:
    query_count = cfg.get('model', {}).get('num_queries')
    if not query_count or 'selected index k out of range' not in error:
        return None
    return (
        'The model selects more candidates than an image provides. Raise --image-size, or lower model.num_queries='
        f'{query_count} and keep model.test_cfg.max_per_img at or below num_queries times the number of classes.'
    )


def _describe_missing_process_group(cfg: Config, error: str) -> str | None:
    """mmcv's SyncBN queries the process group in its constructor, so the model's ops cannot be checked first."""
    config_paths = [path for path, node in _list_config_nodes(cfg) if node.get('type') == 'MMSyncBN']
    if not config_paths or 'process group has not been initialized' not in error:
        return None
    return (
        f'The config has {config_paths[0]}.type=MMSyncBN, which needs a compiled mmcv and a distributed run on GPUs. '
        'Replace it with --head CBN or --head SyncBN.'
    )


def _list_config_nodes(cfg: Config) -> list[tuple[str, dict[str, Any]]]:
    """Return each dict with its dotted path. Those in ``model`` are first, as top-level variables duplicate them."""
    nodes = [(format_config_path(path), node) for path, node in walk_config(cfg.to_dict()) if path]
    return sorted(nodes, key=lambda entry: not entry[0].startswith('model'))
