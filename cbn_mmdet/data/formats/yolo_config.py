"""The classes and split paths of a YOLO dataset: Ultralytics' data.yaml, Darknet's .data, or a list of classes."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ...errors import SetupError
from ..annotations import MAX_CLASSES, normalize_class_name
from ..faults import MissingSplitError, format_examples
from ..file_index import FileIndex, fold_name
from ..images import IMAGE_SUFFIXES
from ..path_resolver import group_by_directory
from ..splits import SPLIT_WORDS, get_split_name
from .label_files import contains_pattern, read_text

MAX_CONFIG_BYTES = 4 * 2**20  # PyYAML parses about 0.3 MiB a second
_CLASS_LISTS = ('/classes.txt', '.names', '_darknet.labels')
_NULLS = ('', 'null', 'Null', 'NULL', 'None', '~')


class YoloConfig(NamedTuple):
    """``entries`` has the paths that the file ``path`` writes for each split, which are relative to ``base``."""

    path: Path
    names: dict[int, str]
    entries: dict[str, list[str]]
    base: str = ''
    has_keypoints: bool = False


def find_config(index: FileIndex) -> YoloConfig | None:
    """Return the config of the YOLO dataset in ``index``, or None if it has no file that gives the classes."""
    yaml_files = [p for p in index.get_files('.yaml', '.yml') if contains_pattern(p, rb'\b(names|nc)["\']?\s*:')]
    contents = {path: content for path in yaml_files if (content := _parse_yaml(path))} or {
        path: dict(re.findall(r'(?m)^\s*(\w+)\s*=\s*(.*?)\s*$', read_text(path)))
        for path in index.get_files('.data')
        if contains_pattern(path, rb'\btrain\s*=')
    }
    if not contents:
        return _read_class_lists(index.get_files(*_CLASS_LISTS))
    ranks = {path: (path.count('/'), Path(path).stem != 'data') for path in contents}
    best = [path for path in ranks if ranks[path] == min(ranks.values())]
    if any(Path(path).read_bytes() != Path(best[0]).read_bytes() for path in best):
        raise SetupError(f'Several files describe a YOLO dataset: {format_examples(best)}. Keep only one of them.')
    try:
        return _build_config(Path(best[0]), contents[best[0]], index)
    except ValueError as error:
        raise SetupError(f'{best[0]}: {error}. Correct the file.') from None


def _parse_yaml(path: str) -> dict[str, Any] | None:
    """Return the content, or None for a file of another kind, such as a model's."""
    if os.path.getsize(path) > MAX_CONFIG_BYTES:
        raise SetupError(f'{path} is larger than {MAX_CONFIG_BYTES // 2**20} MiB. List images in a text file.')
    try:
        content = yaml.load(Path(path).read_bytes(), yaml.BaseLoader)  # strings only, so that a class "no" stays so
    except (yaml.YAMLError, RecursionError) as error:
        raise SetupError(f'{path} is not valid YAML ({" ".join(str(error).split())}). Correct it.') from None
    if not isinstance(content, dict):
        return None
    has_splits = any(key.lower() in SPLIT_WORDS for key in content)
    return (
        content
        if isinstance(content.get('names'), (list, dict)) or (has_splits and {'nc', 'names'} & {*content})
        else None
    )


def _build_config(path: Path, content: dict[str, Any], index: FileIndex) -> YoloConfig:
    def get_strings(key: str) -> list[str]:
        values = content[key] if isinstance(content.get(key), list) else [content.get(key, '')]
        if not all(isinstance(value, str) for value in values):  # never formatted: nested aliases would expand
            raise ValueError(f'{key} is neither a string nor a list of strings')
        return [value.strip().replace('\\', '/') for value in dict.fromkeys(values) if value.strip() not in _NULLS]

    entries: dict[str, list[str]] = {}
    for key in sorted(content, key=lambda key: key != 'val'):  # as in Ultralytics, 'val' wins over its synonyms
        if key.lower() in SPLIT_WORDS and get_strings(key):
            entries.setdefault(SPLIT_WORDS[key.lower()], get_strings(key))
    config = YoloConfig(path, {}, entries, ''.join(get_strings('path')[:1]), 'kpt_shape' in content)
    names = content.get('names')
    if names and isinstance(names, (list, dict)):
        return config._replace(names=_index_names(names))
    written = [entry for entry in get_strings('names')[:1] if Path(entry).suffix]
    paths = [str(each) for entry in written if (each := _get_written_path(entry, config))]
    paths = paths or index.get_files(*(f'/{Path(entry).name.lower()}' for entry in written))
    if class_list := _read_class_lists(paths or index.get_files(*_CLASS_LISTS)):
        return config._replace(names=class_list.names)
    count = ''.join(get_strings('nc') or get_strings('classes'))
    if not re.fullmatch(r'\d+(\.0*)?', count) or float(count) > MAX_CLASSES:
        raise ValueError(f'it needs a list of names, or a class count nc of at most {MAX_CLASSES:,}')
    return config._replace(names={key: f'class_{key}' for key in range(int(float(count)))})  # Ultralytics' names


def _index_names(names: list[Any] | dict[str, Any]) -> dict[int, str]:
    items = names.items() if isinstance(names, dict) else enumerate(names)
    return dict(sorted((int(key), normalize_class_name(name)) for key, name in items))


def _read_class_lists(paths: list[str]) -> YoloConfig | None:
    config = None
    for path in paths:
        try:
            names = _index_names(read_text(path).rstrip().splitlines())
        except ValueError as error:
            raise SetupError(f'{path}: {error}. Correct the file.') from None
        if config and config.names != names:
            raise SetupError(f'{config.path} and {path} list different classes. Make them the same.')
        config = YoloConfig(Path(path), names, {})
    return config


def resolve_entries(config: YoloConfig, index: FileIndex) -> dict[str, Path | MissingSplitError]:
    """Resolve the paths of all splits.

    Args:
        config: The config that writes them.
        index: The dataset's files.

    Returns:
        For each entry, the path as Ultralytics resolves it. If that does not exist, the only path that ends like the
        entry and that no other entry uses, or else an error that names the candidates.
    """
    entries = dict.fromkeys(entry for group in config.entries.values() for entry in group)
    written = {entry: path for entry in entries if (path := _get_written_path(entry, config))}
    results: dict[str, Path | MissingSplitError] = dict(written)
    if len(written) == len(entries):
        return results
    directories = list(map(Path, group_by_directory(index.get_files(*IMAGE_SUFFIXES))))
    by_tail = _index_by_tail([*directories, *map(Path, index.get_files('.txt', '.list'))], index.root)
    candidates = {
        entry: [written[entry]] if entry in written else _search_entry(entry, config, by_tail) for entry in entries
    }
    owned = {path for paths in candidates.values() for path in paths}
    users = Counter(
        each for paths in candidates.values() for each in {p for path in paths for p in (path, *path.parents)}
    )
    unowned = [path for path in directories if owned.isdisjoint([path, *path.parents])]
    for entry in entries.keys() - written:
        free = [path for path in candidates[entry] if users[path] == 1]
        names = format_examples(map(index.get_relative_path, free or unowned))
        message = f'{config.path}: the path {entry!r} does not exist.{names and f" Candidates: {names}."}'
        results[entry] = free[0] if len(free) == 1 else MissingSplitError(f'{message} Correct it, or remove that line.')
    return results


def _get_written_path(entry: str, config: YoloConfig) -> Path | None:
    path = os.path.normpath(config.path.parent / config.base / entry)
    return Path(path) if os.path.exists(path) else None


def _index_by_tail(paths: list[Path], root: Path) -> dict[str, list[Path]]:
    """Index ``paths`` and their parents under ``root`` by every end of their folded path."""
    by_tail: dict[str, list[Path]] = {}
    ancestors = {each for path in paths for each in (path, *path.parents) if each.is_relative_to(root)}
    for path in sorted(ancestors):
        parts = fold_name(str(path.relative_to(root.parent))).split('/')
        for start in range(len(parts)):
            by_tail.setdefault('/'.join(parts[start:]), []).append(path)
    return by_tail


def _search_entry(entry: str, config: YoloConfig, by_tail: dict[str, list[Path]]) -> list[Path]:
    """Return the paths that have the longest end of a path written for another machine, or Roboflow's ../train."""
    parts, split = Path(config.base, entry).parts, get_split_name(*Path(entry).parts)
    for start in range(len(parts)):
        # Without the split's name, the end of one split's path could be another's.
        if get_split_name(*parts[start:]) == split and (paths := by_tail.get(fold_name('/'.join(parts[start:])))):
            nearest = config.path.parent.joinpath(*parts[start:])
            return (
                [nearest] if nearest in paths else [p for p in paths if get_split_name(p.parent.name) in (split, None)]
            )
    return [] if Path(entry).parts else [config.path.parent]
