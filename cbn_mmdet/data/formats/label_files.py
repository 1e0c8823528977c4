"""What the readers share: parsing files, split lists, and pairing label files with images."""

import filecmp
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..annotations import Entry, Source, SplitAnnotations
from ..faults import DataError
from ..file_index import FileIndex
from ..images import IMAGE_SUFFIXES, is_image
from ..path_resolver import PathResolver, group_by_directory
from ..splits import SPLIT_WORDS, group_by_split

MAX_JSON_BYTES = 4 * 2**30  # parsing takes about ten times a file's size in memory
YOLO_ROW = rb'\A\W*\d[\d.e+]*([ \t]+[-+.\d][-+.\de]*){4}'
_SAMPLE_BYTES = 2**20


def parse_json(path: str | Path) -> Any:
    """Return the content of the JSON file ``path``, or raise DataError."""
    if os.path.getsize(path) > MAX_JSON_BYTES:
        detail = f'the file is larger than {MAX_JSON_BYTES // 2**30} GiB'
        raise DataError(detail, 'Oversized file', 'Use a subset of the dataset.')
    try:
        return json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        reason = 'nested too deeply' if isinstance(error, RecursionError) else error
        raise DataError(
            f'the file is not valid JSON ({reason})', 'Invalid JSON', 'Export it again, as UTF-8.'
        ) from None


def read_text(path: str | Path) -> str:
    """Return the content of the UTF-8 file ``path``, or raise DataError."""
    try:
        return Path(path).read_text(encoding='utf-8-sig')
    except UnicodeDecodeError:
        raise DataError(f'{path} is not UTF-8 text', 'Wrong encoding', 'Save it again, as UTF-8.') from None


def read_lines(path: str | Path) -> list[tuple[int, str]]:
    """Return the stripped lines of ``path`` that are not blank, each with its number from 1."""
    return [(number, line.strip()) for number, line in enumerate(read_text(path).splitlines(), 1) if line.strip()]


def contains_pattern(path: str, pattern: bytes) -> bool:
    """Return True if ``pattern`` occurs in the first or last MiB of ``path``. This also identifies a corrupt file."""
    if not os.path.isfile(path):
        return False
    with open(path, 'rb') as file:
        sample = file.read(min(size := os.path.getsize(path), _SAMPLE_BYTES))
        if size > _SAMPLE_BYTES:
            file.seek(max(_SAMPLE_BYTES, size - _SAMPLE_BYTES))
            sample += file.read()
    return bool(re.search(pattern, sample.replace(b'\0', b'')))  # the zeros of UTF-16


def find_split_lists(index: FileIndex, directory: str = '') -> dict[str, list[Path]]:
    """Find the files that list the images of a split, such as val.txt.

    Args:
        index: The dataset's files.
        directory: The lowercase end of the directories to take them from. By default, those nearest to the root.

    Returns:
        The lists of each split, with 'trainval' as one more.
    """
    names = {f'/{word}.txt': split for word, split in {**SPLIT_WORDS, 'trainval': 'trainval'}.items()}
    lists: dict[str, list[Path]] = {}
    for path in index.get_files(*(directory + name for name in names)):
        is_other_task = not directory and Path(path).parent.name in ('Action', 'Layout', 'Segmentation')
        # An image may be called test.png, and then test.txt has its boxes, or nothing.
        is_label_file = contains_pattern(path, YOLO_ROW) or (
            not contains_pattern(path, rb'\w') and index.find_images(path)
        )
        if not is_other_task and not is_label_file:
            lists.setdefault(names[f'/{os.path.basename(path).lower()}'], []).append(Path(path))
    for split, paths in lists.items() if not directory else ():
        depth = min(len(path.parts) for path in paths)
        lists[split] = [path for path in paths if len(path.parts) == depth]
    return lists


def create_directory_sources(
    paths: list[str], index: FileIndex, read: Callable[[FileIndex, str | None, list[str], SplitAnnotations], None]
) -> dict[str, Source]:
    """Split label files by the names of their directories.

    Args:
        paths: The label files.
        index: The dataset's files.
        read: Reads the label files of one split. Its second argument is None if no directory names that split.

    Returns:
        The source of each split.
    """
    return {
        split or 'train': Source(
            Path(os.path.commonpath(map(os.path.dirname, group))), partial(read, index, split, group)
        )
        for split, group in group_by_split(paths, index.root).items()
    }


def replace_directory(directory: str, old_names: Sequence[str], new_names: Sequence[str]) -> list[str]:
    """Return ``directory`` with its last component among ``old_names`` replaced by each of ``new_names``, or []."""
    parts = directory.split('/')
    last = max((position for position, part in enumerate(parts) if part.lower() in old_names), default=0)
    return ['/'.join([*parts[:last], name, *parts[last + 1 :]]) for name in new_names if last]


def add_labeled_images(
    index: FileIndex,
    split: str | None,
    headers: Mapping[str, tuple[str, Any, Any]],
    known_images: Mapping[str, str],
    annotations: SplitAnnotations,
) -> dict[str, Entry]:
    """Find and add the image of each VOC or LabelMe file.

    It has the label file's own name or else, as renaming leaves that outdated, the name that is written in the file.

    Args:
        index: The dataset's files.
        split: The split that the label files are named for, if any.
        headers: For each label file, the image path, width and height that it states.
        known_images: The image of each label file that needs no lookup.
        annotations: Receives the images and the faults.

    Returns:
        The image entry of each label file that has no fault.
    """
    groups = group_by_directory(headers)
    # The images beside other label files belong to those.
    resolver = PathResolver(index, split, annotations.searched, IMAGE_SUFFIXES, lambda p: os.path.dirname(p) in groups)
    names = {path: _get_image_names(path, header[0]) for path, header in headers.items()}
    found: dict[str, str | None] = dict(known_images)
    unresolved: list[str] = []
    for directory, group in groups.items():
        directories = [*replace_directory(directory, ['annotations'], ['JPEGImages', 'images']), directory]
        for path in group:
            with annotations.collect_faults(path):
                matches = (resolver.find_in(directories, name) for name in names[path])
                found[path] = found.get(path) or next(filter(None, matches), None)
        if not any(found.get(path) for path in group if path not in known_images):
            unresolved += [path for path in group if path in found and path not in known_images]
    annotations.location = str(annotations.path)
    # One search, so that both kinds of name lead to the same directory.
    queries = {path: [os.path.join(os.path.dirname(path), name) for name in names[path]] for path in unresolved}
    results = resolver.search_counterparts(dict.fromkeys(query for each in queries.values() for query in each))
    for path in unresolved:
        if match := next(filter(None, map(results.get, queries[path])), None):
            found[path], annotations.searched[match] = match, os.path.basename(match)
    images: dict[str, Entry] = {}
    owners: dict[str, str] = {}
    for path in filter(found.__contains__, headers):
        with annotations.collect_faults(path):
            if not (image_path := found[path]):
                raise resolver.build_missing_error(names[path][-1])
            annotations.label_files[path] = image_path
            if (owner := owners.setdefault(image_path, path)) == path:
                images[path] = annotations.add_image(image_path, *headers[path][1:])
            elif filecmp.cmp(owner, path, shallow=False):
                annotations.skipped['label file', 'repeated exactly'] += 1
            else:
                fix = 'Move one set of label files out of the dataset.'
                raise DataError(f'{owner} also labels {image_path}', 'Second label file for an image', fix)
    return images


def _get_image_names(label_path: str, written: str) -> list[str]:
    stem, name = Path(label_path).stem, written.rpartition('/')[2]
    own_name = stem if is_image(stem) else stem + (Path(name).suffix if is_image(name) else '.*')
    return list(dict.fromkeys([own_name, name if is_image(name) else f'{name}.*'] if name else [own_name]))
