"""A dataset directory: its annotation format, its splits and its classes."""

import math
import os
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import SetupError
from .annotations import Source, SplitAnnotations
from .faults import MissingSplitError, UnlabeledSplitError
from .file_index import FileIndex
from .formats import coco, labelme, voc, yolo
from .overlap import check_shared_files, find_disagreement, find_shared_images
from .path_resolver import group_by_directory
from .splits import DEFAULT_VAL_FRACTION, SPLITS, compute_holdout_score, get_split_name

_FORMATS = (coco, voc, labelme, yolo)  # in order of preference, where several have the same annotations


class DatasetDirectory:
    """A directory with annotations in any supported format.

    Args:
        root: The directory.
        color_type: The argument of ``LoadImageFromFile``.
        with_masks: Whether every annotation must have a mask.
        annotation_path: The ``ann_file`` of a saved config, which selects the format that its run used.

    Attributes:
        format: The module of ``formats`` that reads it.
        sources: The source of each of 'train', 'val' and 'test' that the files define.
        notes: Lines for the summary, on how the splits were derived.
    """

    def __init__(
        self, root: Path, color_type: str = 'color', with_masks: bool = False, annotation_path: Path | None = None
    ) -> None:
        root = Path(os.path.abspath(root))
        if not root.is_dir():
            raise SetupError(f'--data {root} is not a directory. Pass the one that has the annotations and the images.')
        self.root, self.index, self._color_type, self._with_masks = root, FileIndex(root), color_type, with_masks
        self.notes: list[str] = []
        self._cache: dict[Source, SplitAnnotations | SetupError] = {}
        self.format, self.sources = self._select_format(annotation_path)

    def read_split(self, split: str) -> SplitAnnotations:
        """Return ``split`` exactly as the files define it."""
        if split not in self.sources:
            raise SetupError(f'{self.root} no longer has a {split} split. Pass the dataset with --data DIR.')
        return self._read_source(self.sources[split])

    def read_training_splits(self, val_fraction: float | None = DEFAULT_VAL_FRACTION) -> dict[str, SplitAnnotations]:
        """Read all splits, with no image in both train and val.

        Args:
            val_fraction: The fraction of train to hold out, if there is no val split or that is the training set.
                None keeps the splits exactly as the files define them.

        Returns:
            'train', and 'val' and 'test' where they exist.
        """
        if 'train' not in self.sources:
            raise SetupError(
                f'{self.root} has {self.format.NAME} annotations for {" and ".join(self.sources)}, but none for '
                'training. Put "train" in the name of their file or directory.'
            )
        splits: dict[str, SplitAnnotations] = {}
        errors = []
        for split in filter(self.sources.__contains__, SPLITS):
            try:
                annotations = self.read_split(split)
                if split != 'train' and 'train' in splits:
                    check_shared_files(splits['train'], annotations, split, self.index)
                splits[split] = annotations
            except SetupError as error:
                is_required = isinstance(error, MissingSplitError) and val_fraction
                # Training does not use the test split, so none of its faults is fatal.
                if split == 'test' or (split == 'val' and isinstance(error, UnlabeledSplitError) and not is_required):
                    self.notes.append(f'Left out: the {split} split. {error}')
                else:
                    errors.append(str(error))
        if errors:
            raise SetupError('\n'.join(dict.fromkeys(errors)))
        if test := splits.get('test'):
            if any(test.get_paths() == splits[split].get_paths() for split in splits.keys() - {'test'}):
                del splits['test']
            elif shared := find_shared_images(splits['train'], test):
                self.notes.append(f'Images of test that are also in train, which raises its scores: {len(shared):,}')
        if val_fraction is not None:
            self._separate_val(splits, val_fraction)
        return {split: splits[split] for split in SPLITS if split in splits}

    def read_test_split(self, val_fraction: float | None) -> tuple[str, SplitAnnotations]:
        """Read the first labeled one of test, val and train.

        Args:
            val_fraction: The argument of :meth:`read_training_splits` that the model was trained with.

        Returns:
            The name of the split, and its annotations.
        """
        errors = []
        for split in filter(self.sources.__contains__, reversed(SPLITS)):
            try:
                annotations = self.read_split(split)
                break
            except UnlabeledSplitError as error:
                errors.append(error)
                self.notes.append(f'Left out: the {split} split. {error}')
        else:
            raise errors[0]
        if (split == 'train' and val_fraction is None) or 'train' not in self.sources:
            return split, annotations
        # Reading train takes long, and is needed only to tell whose images a search found.
        directories = map(self.index.get_relative_path, group_by_directory(annotations.searched))
        if split != 'train' and any(get_split_name(*directory.split('/')) != split for directory in directories):
            train = None
            with suppress(SetupError):
                train = self.read_split('train')
            if train:
                check_shared_files(train, annotations, split, self.index)
        if val_fraction is None:
            return split, annotations
        self.notes.clear()
        return self.read_training_splits(val_fraction).popitem()

    def get_reader_options(self, split: str, annotations: SplitAnnotations) -> dict[str, Any]:
        """Return the arguments, beyond mmdet's own, with which :func:`read_annotations` reads ``split`` again."""
        options: dict[str, Any] = {} if self._color_type == 'color' else dict(color_type=self._color_type)
        if annotations.val_fraction is not None:
            options.update(split=split, val_fraction=annotations.val_fraction)
        if self.format is not coco:
            options.update(split=split, **(dict(with_masks=True) if self._with_masks else {}))
        return options

    def find_unused_files(self) -> tuple[dict[str, list[str]], set[str]]:
        """Return the label files of each format that no split has read, and the images that the splits use."""
        results = [self._cache.get(source) for source in self.sources.values()]
        splits = [result for result in results if isinstance(result, SplitAnnotations)]
        used = {path for split in splits for path in split.label_files} | {str(s.path) for s in self.sources.values()}
        outside = [directory for directory in group_by_directory(used) if not Path(directory).is_relative_to(self.root)]
        paths = [path for each in outside for group in self.index.list_directory(each).values() for path in group]
        images = {path for split in splits for path in split.get_paths()}
        paths = [path for path in (*self.index.files, *paths) if path not in images and path not in used]
        unused = {
            module.NAME: [path for path in paths if path.lower().endswith(module.SUFFIX) and module.is_label_file(path)]
            for module in _FORMATS
        }
        return unused, images

    def _read_source(self, source: Source) -> SplitAnnotations:
        if source not in self._cache:
            try:
                self._cache[source] = SplitAnnotations(source, self._color_type, self._with_masks)
            except SetupError as error:
                self._cache[source] = error
        if isinstance(result := self._cache[source], SetupError):
            raise result
        return result

    def _separate_val(self, splits: dict[str, SplitAnnotations], val_fraction: float) -> None:
        train = splits['train']
        if val := splits.get('val'):
            if not (shared := find_shared_images(train, val)):
                return
            if train.get_labeled_paths() - shared:
                splits['train'] = train.select_images(train.get_paths() - shared, val_fraction)
                splits['train'].skipped = train.skipped + Counter({('image', 'also in val'): len(shared)})
                return
            if len(val.get_labeled_paths()) > len(shared):
                raise SetupError(f'{val.path}: val contains every labeled image of train. Remove them from val.')
            self.notes.append('The val split is the training set, so the dataset is treated as unsplit')
            del splits['val']
        scores = {path: compute_holdout_score(path, self.root) for path in train.get_paths()}
        labeled = sorted(scores[path] for path in train.get_labeled_paths())
        threshold = 0.0
        if val_fraction and labeled[0] < labeled[-1]:  # each part of a tiny dataset gets a labeled image
            threshold = min(max(val_fraction, math.nextafter(labeled[0], 1)), labeled[-1])
        held_out = {path for path, score in scores.items() if score < threshold}
        splits['train'] = train.select_images(scores.keys() - held_out, val_fraction)
        if held_out:
            splits['val'] = train.select_images(held_out, val_fraction)
            splits['val'].skipped = Counter()

    def _select_format(self, annotation_path: Path | None) -> tuple[ModuleType, dict[str, Source]]:
        found: dict[ModuleType, dict[str, Source]] = {}
        errors: dict[ModuleType, SetupError] = {}
        for module in _FORMATS:
            try:
                if sources := module.find_sources(self.index, self._with_masks):
                    found[module] = sources
                if annotation_path in (source.path for source in sources.values()):
                    return module, sources
            except SetupError as error:
                errors[module] = error
        # A YOLO dataset may include a COCO file for val only, to score with.
        found = {module: sources for module, sources in found.items() if 'train' in sources} or found
        if len(found) + len(errors) > 1:
            return self._compare_formats(found, errors)
        if errors:
            raise next(iter(errors.values()))
        if found:
            return found.popitem()
        if sources := coco.find_sources(self.index, from_predictions=True):
            return coco, sources
        raise SetupError(
            f'{self.root} has no annotations that can be read. Expected a COCO file with "images", "annotations" and '
            '"categories", Pascal VOC or LabelMe files, or YOLO files with data.yaml or classes.txt. '
            "DOTA's labelTxt and CVAT's own XML are not read."
        )

    def _compare_formats(
        self, found: dict[ModuleType, dict[str, Source]], errors: dict[ModuleType, SetupError]
    ) -> tuple[ModuleType, dict[str, Source]]:
        """A format with at most half as many labeled images as another is ignored. The others must agree."""
        splits: dict[ModuleType, list[SplitAnnotations]] = {module: [] for module in found}
        for module, sources in found.items():
            for split, source in sources.items():
                try:
                    splits[module].append(self._read_source(source))
                except SetupError as error:
                    if split == 'train':
                        errors[module] = error
        sizes: dict[ModuleType, float] = {
            module: len({path for split in splits[module] for path in split.get_labeled_paths()}) for module in found
        }
        for module, failure in errors.items():
            has_many_images = module is coco and not isinstance(failure, UnlabeledSplitError)
            paths = self.index.get_files(module.SUFFIX)
            sizes[module] = math.inf if has_many_images else sum(map(module.is_label_file, paths))
        largest = max(sizes.values())
        major = [
            module
            for module in _FORMATS
            if module in sizes and (sizes[module] > largest / 2 or sizes[module] == largest)
        ]
        usable = [module for module in major if module not in errors]
        # With masks, an export of the boxes alone is no alternative.
        if not usable or (len(usable) < len(major) and not self._with_masks):
            raise errors[next(module for module in major if module in errors)]
        first, *others = sorted(usable, key=lambda module: 'val' not in found[module])
        for module in others:
            if name := find_disagreement(splits[first], splits[module]):
                raise SetupError(
                    f'{self.root} has {first.NAME} annotations ({splits[first][0].path}) and {module.NAME} annotations '
                    f'({splits[module][0].path}), which differ, as for the image {name!r}. Move one set out of it.'
                )
        return first, found[first]


def read_annotations(
    path: Path,
    root: Path,
    split: str | None = None,
    color_type: str = 'color',
    with_masks: bool = False,
    val_fraction: float | None = None,
) -> SplitAnnotations:
    """Read the split that a config names.

    Args:
        path: The annotation file.
        root: The dataset directory if ``split`` is given, and otherwise the directory of the images.
        split: The split of the dataset directory. If None, ``path`` is a COCO file.
        color_type: The argument of ``LoadImageFromFile``.
        with_masks: Whether every annotation must have a mask.
        val_fraction: The argument of :meth:`DatasetDirectory.read_training_splits`.

    Returns:
        The annotations.
    """
    if not split:
        return SplitAnnotations(coco.create_source(path, FileIndex(root)), color_type, with_masks)
    directory = DatasetDirectory(root, color_type, with_masks, path)
    splits = {} if val_fraction is None else directory.read_training_splits(val_fraction)
    return splits.get(split) or directory.read_split(split)


def get_class_names(splits: Collection[SplitAnnotations], preferred: Sequence[str]) -> tuple[str, ...]:
    """Determine the classes of a model.

    Args:
        splits: The splits of the dataset.
        preferred: Returned if the dataset lists all of them and uses no other, so that a subset of COCO keeps all 80.

    Returns:
        The classes that have annotations, in the order of their ids, or alphabetical in a format without ids.
    """
    used = {name for annotations in splits for name in annotations.box_counts}
    listed = dict.fromkeys(name for annotations in splits for name in annotations.category_ids) or sorted(used)
    if used <= set(preferred) <= set(listed):
        return tuple(preferred)
    return tuple(name for name in listed if name in used)
