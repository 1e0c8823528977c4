"""Loading a config by path, by bundled name or from a package (``mmdet::``), and queries on a config."""

import os
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..errors import SetupError
from ..openmmlab.config_text import EscapedConfig
from ..openmmlab.config_tree import walk_config
from .sources import BUNDLED_CONFIG_DIRECTORY, correct_base_batch_size, find_config_directory


def load_config(name: str, options: dict[str, Any] | None = None) -> Config:
    """Load a config and apply ``options`` to it.

    Args:
        name: A path, the name of a bundled config, or ``PACKAGE::DIRECTORY/FILE.py``.
        options: Values by dotted key, as given to ``--cfg-options``.

    Returns:
        The merged config.
    """
    path = _resolve_config_path(name)
    try:
        cfg = Config.fromfile(path)
    except ModuleNotFoundError as error:  # a base such as mmpretrain::resnet/...
        raise SetupError(f'The config {name} requires a package that is not installed: {error}') from error
    except Exception as error:  # a config is Python code, and can raise anything
        raise SetupError(f'The config {name} cannot be read ({type(error).__name__}: {error}).') from error
    object.__setattr__(cfg, '__class__', EscapedConfig)  # the Runner also writes it, to checkpoints and logs
    correct_base_batch_size(cfg)
    try:
        cfg.merge_from_dict(options or {})
    except (KeyError, TypeError) as error:
        raise SetupError(f'--cfg-options does not match the config: {error.args[0]}') from error
    return cfg


def _resolve_config_path(name: str) -> Path:
    if os.path.isfile(name):
        return Path(name)
    package, separator, _ = name.partition('::')
    if separator:
        directory = find_config_directory(package)
        if not directory:
            raise SetupError(f'The config {name} requires a package that is not installed: {package}')
        paths_by_name = {
            f'{package}::{file.relative_to(directory).as_posix()}': file for file in directory.rglob('*.py')
        }
    else:
        directory, paths_by_name = (
            BUNDLED_CONFIG_DIRECTORY,
            {file.name: file for file in BUNDLED_CONFIG_DIRECTORY.glob('*/*.py')},
        )
    filename = f'{name.removesuffix(".py")}.py'
    if filename not in paths_by_name:
        (closest_name,) = get_close_matches(filename, paths_by_name, n=1, cutoff=0) or ['mask-rcnn_tiny_cbn']
        raise SetupError(
            f'The config {name} does not exist. Pass a path, or the name of a config in {directory}, '
            f'such as {closest_name}'
        )
    return paths_by_name[filename]


def get_custom_imports(cfg: Config) -> list[str]:
    """Return the module names in ``cfg.custom_imports``."""
    names = (cfg.get('custom_imports') or {}).get('imports') or []
    return [names] if isinstance(names, str) else list(names)


def is_detector(cfg: Config) -> bool:
    """Return True unless ``cfg`` is an mmpretrain or mmsegmentation config."""
    return not is_classifier(cfg) and cfg.get('default_scope') != 'mmseg'


def is_classifier(cfg: Config) -> bool:
    """Return True if ``cfg`` is an mmpretrain config."""
    return cfg.get('default_scope') == 'mmpretrain'


def has_pipeline_flag(cfg: Config, flag: str) -> bool:
    """Check an option of the data pipeline.

    Args:
        cfg: The config. Its train dataloader is used, or else its test dataloader.
        flag: An option of ``LoadAnnotations``, such as 'with_mask'.

    Returns:
        True if the pipeline enables it.
    """
    return any(node.get(flag) for _, node in walk_config(cfg.get('train_dataloader') or cfg.get('test_dataloader')))


def check_annotation_files(loader: Any) -> None:
    """Raise SetupError if a local ``ann_file`` in the dataloader config ``loader`` does not exist."""
    for _, dataset in walk_config(loader):
        name = dataset.get('ann_file')
        if name and isinstance(name, str) and not dataset.get('backend_args'):
            path = os.path.join(dataset.get('data_root') or '', name)
            if '://' not in path and not os.path.exists(path):
                raise SetupError(
                    f'The config reads {path}, which does not exist. Specify your dataset with --data DIR.'
                )
