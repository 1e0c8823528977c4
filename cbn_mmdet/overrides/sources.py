"""The files that a config was merged from: which are libraries', and what the user's own set."""

import re
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from mmengine.config import Config

from ..openmmlab.config_tree import ConfigPath, format_config_path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The configs are inside the package in a wheel, and next to it in a checkout.
BUNDLED_CONFIG_DIRECTORY = (
    _PACKAGE_DIRECTORY / 'configs'
    if (_PACKAGE_DIRECTORY / 'configs').is_dir()
    else _PACKAGE_DIRECTORY.parent / 'configs'
)


def find_config_directory(package: str) -> Path | None:
    """Return the directory of the configs that an OpenMMLab package installs, or None if it is not installed."""
    spec = find_spec(package) if package.isidentifier() else None
    return Path(spec.origin).parent / '.mim' / 'configs' if spec and spec.origin else None


def is_set_by_user(cfg: Config, option_keys: Iterable[str], path: ConfigPath) -> bool:
    """Check whether the user chose an entry.

    Args:
        cfg: The config.
        option_keys: The keys of ``--cfg-options``.
        path: The path of the entry, from the root of ``cfg``.

    Returns:
        True if an option sets it, or a config file of the user's names it and its parent.
    """
    name = format_config_path(path)
    if any(f'{name}.'.startswith(f'{key}.') or key.startswith(f'{name}.') for key in option_keys):
        return True
    texts = (_read_code(file) for file in _list_source_files(cfg) if not _is_library_config(file))
    return any(all(re.search(rf'\b{key}\b', text) for key in path[-2:]) for text in texts)


def correct_base_batch_size(cfg: Config) -> None:
    """Replace a ``base_batch_size`` that one of mmdet's configs inherits although it has another total batch size.

    Such a config states its own in its name, as RTMDet's ``8xb32`` does, or in a comment.
    """
    if 'base_batch_size' not in (cfg.get('auto_scale_lr') or {}):
        return
    for file in reversed(_list_source_files(cfg)):
        if 'base_batch_size' in _read_code(file):
            return
        if _is_mmdet_config(file):
            if match := re.search(r'(\d+)xb(\d+)', file.name):
                cfg.auto_scale_lr.base_batch_size = int(match[1]) * int(match[2])
                return
            if match := re.search(r'base_batch_size=(\d+)', file.read_text(encoding='utf-8')):
                cfg.auto_scale_lr.base_batch_size = int(match[1])
                return


def _list_source_files(cfg: Config) -> list[Path]:
    """Return the files of ``cfg``, bases first. ``cfg.text`` has the path of each on a line before its content."""
    names = [*re.findall(r'^(?:/|[A-Z]:\\).*\.(?:py|json|ya?ml)$', cfg.text, re.MULTILINE), cfg.filename]
    return [Path(name) for name in dict.fromkeys(names) if name and Path(name).is_file()]


def _read_code(file: Path) -> str:
    return re.sub(r'#.*', '', file.read_text(encoding='utf-8'))


def _is_library_config(file: Path) -> bool:
    return _is_mmdet_config(file) or BUNDLED_CONFIG_DIRECTORY.resolve() in file.resolve().parents


def _is_mmdet_config(file: Path) -> bool:
    """Return True for a file that mmdet installs, and for an unchanged copy, as in a clone of its repository."""
    directory = find_config_directory('mmdet')
    candidates = [directory.joinpath(*file.parts[-depth:]) for depth in (2, 3, 4)] if directory else []
    return any(path.is_file() and path.read_bytes() == file.read_bytes() for path in candidates)
