"""One split of a dataset, in the strict form that pycocotools and mmdet assume. Each format's reader fills one."""

import copy
import gc
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import SetupError
from .box_validation import BoxValidator, compute_mask_corners, exceeds_image
from .faults import ENTRY_ERRORS, DataError, FaultLog, UnlabeledSplitError
from .geometry import normalize_annotation
from .images import has_exif_rotation, read_image_size

Entry = dict[str, Any]

MAX_CLASSES = 50_000
MAX_NAME_LENGTH = 200
EMPTY_BOX = 'box', 'with no area inside the image'
DUPLICATE_BOX = 'box', 'repeated exactly'
KEYPOINTS = 'keypoint list', '(keypoints are not read; their boxes are)'


class Source(NamedTuple):
    """The file or directory that defines a split, and the function that reads it."""

    path: Path
    read: Callable[['SplitAnnotations'], None]


class SplitAnnotations:
    """The validated images and annotations of one split. Construction raises one SetupError for all faults.

    Args:
        source: What to read. The user's files are never modified.
        color_type: The argument of ``LoadImageFromFile``.
        with_masks: Whether every annotation must have a mask.

    Attributes:
        location: The file and entry that the reader is at, for error messages.
        images: COCO image entries, with absolute paths as ``file_name``.
        image_directory: The directory that all names in a COCO file are relative to, if there is one.
        annotations: COCO annotations. Until :meth:`to_coco`, their class is only in ``class_name``.
        ignore_regions: Annotations that are crowd regions of every class.
        category_ids: The lowest id of each listed class, in the order of those ids.
        label_files: The image of each label file that was read.
        searched: The written name of each file that was found by search.
        skipped: How many items were left out, by noun and reason.
        has_boxes_from_masks: Whether the boxes were replaced by those of the masks.
        val_fraction: Set if the images were selected from the source with this ``--val-fraction``.
    """

    def __init__(self, source: Source, color_type: str = 'color', with_masks: bool = False) -> None:
        self.path, self.location, self.with_masks = source.path, str(source.path), with_masks
        self.images: list[Entry] = []
        self.image_directory: str | None = None
        self.annotations: list[Entry] = []
        self.ignore_regions: list[Entry] = []
        self.category_ids: dict[str, Any] = {}
        self.label_files: dict[str, str] = {}
        self.searched: dict[str, str] = {}
        self.skipped: Counter[tuple[str, str]] = Counter()
        self.has_boxes_from_masks = False
        self.val_fraction: float | None = None
        self.faults = FaultLog()
        self._color_type = color_type
        self._by_box: dict[tuple[Any, ...], Entry] = {}
        self._box_validator = BoxValidator()
        with pause_garbage_collection(), self.collect_faults(self.location):
            source.read(self)
            self._by_box.clear()
        self.box_counts = Counter(annotation['class_name'] for annotation in self.annotations)
        if not self.faults.counts:
            self._check_learnable()
        self._box_validator.report_faults(self.faults, self._replace_boxes_from_masks)
        self.faults.raise_if_any()

    @contextmanager
    def collect_faults(self, location: str) -> Iterator[None]:
        """Record an error in the block as a fault at ``location``, and continue after the block."""
        self.location = location
        try:
            yield
        except UnlabeledSplitError:
            raise
        except ENTRY_ERRORS as error:
            self.faults.add_fault(self.location, error)

    def add_image(self, path: str, width: Any = None, height: Any = None) -> Entry:
        """Validate an image file and add it.

        Args:
            path: The absolute path.
            width: The width that the annotations state, if any.
            height: The height that they state, if any.

        Returns:
            Its entry in ``images``.
        """
        size = read_image_size(path, self._color_type)
        stated = int(float(width or 0)), int(float(height or 0))
        if all(stated) and stated != size:
            detail = f'the stated size is {stated[0]:.7g}x{stated[1]:.7g}, but {path!r} loads as {size[0]}x{size[1]}'
            if stated == size[::-1] and has_exif_rotation(path):
                fix = 'If the annotations fit the image as stored, remove the tag: exiftool -Orientation= DIRECTORY'
                raise DataError(f'{detail}, because of its EXIF rotation', 'EXIF rotation', fix)
            raise DataError(detail, 'Wrong image size', 'Use the image that was annotated, or scale the annotations.')
        self.images.append(dict(id=len(self.images) + 1, file_name=path, width=size[0], height=size[1]))
        return self.images[-1]

    def add_annotation(self, annotation: Entry, image: Entry, name: str | None, may_be_corners: bool = False) -> None:
        """Normalize an annotation and add it, unless it is empty or a duplicate.

        Args:
            annotation: In any form that :func:`normalize_annotation` accepts.
            image: A result of :meth:`add_image`.
            name: A result of :func:`normalize_class_name`, or None for a region to ignore.
            may_be_corners: Whether the file could have [x1, y1, x2, y2] in place of [x, y, width, height].
        """
        width, height = image['width'], image['height']
        if not normalize_annotation(annotation, width, height):
            self.skipped[EMPTY_BOX] += 1
            return
        if name == '':
            raise DataError('the class name is empty', 'Empty class name', 'Name every class.')
        annotation['image_id'], annotation['class_name'] = image['id'], name
        self._box_validator.check_annotation(annotation, width, height, self.location, may_be_corners)
        x, y, w, h = annotation['bbox']
        first = self._by_box.setdefault((image['id'], name, x, y, w, h), annotation)
        if x >= width or y >= height or x + w <= 0 or y + h <= 0 or not (w and h):
            self.skipped[EMPTY_BOX] += 1
        elif first is not annotation and all(first[key] == annotation[key] for key in ('segmentation', 'iscrowd')):
            self.skipped[DUPLICATE_BOX] += 1
        elif self.with_masks and not annotation['segmentation']:
            detail = f'the object in {os.path.basename(image["file_name"])!r} has no segmentation'
            raise DataError(detail, 'Missing mask', 'Export the masks too, or use a config without a mask head.')
        else:
            (self.annotations if name else self.ignore_regions).append(annotation)

    def skip_shape(self, shape_type: str, name: str) -> None:
        """Count a line or a point of the class ``name`` as left out."""
        self.skipped[f'{shape_type} shape', f'of the class {name} (lines and points have no area)'] += 1

    def select_images(self, paths: Collection[str], val_fraction: float) -> 'SplitAnnotations':
        """Return a copy with only the images in the set ``paths``, which records ``val_fraction``."""
        subset = copy.copy(self)
        subset.images = [image for image in self.images if image['file_name'] in paths]
        ids = {image['id'] for image in subset.images}
        subset.annotations = [annotation for annotation in self.annotations if annotation['image_id'] in ids]
        subset.ignore_regions = [region for region in self.ignore_regions if region['image_id'] in ids]
        subset.box_counts = Counter(annotation['class_name'] for annotation in subset.annotations)
        subset.val_fraction = val_fraction
        return subset

    def get_paths(self) -> set[str]:
        """Return the paths of all images."""
        return {image['file_name'] for image in self.images}

    def get_labeled_paths(self) -> set[str]:
        """Return the paths of the images that have an annotation which is not a crowd region."""
        ids = {annotation['image_id'] for annotation in self.annotations if not annotation['iscrowd']}
        return {image['file_name'] for image in self.images if image['id'] in ids}

    def to_coco(self, classes: Sequence[str]) -> dict[str, Any]:
        """Build the content of a COCO file.

        Args:
            classes: The classes of the model. They must include every class that has annotations.

        Returns:
            The content, with exactly ``classes`` as its categories and in their order.
        """
        names = [normalize_class_name(name) for name in classes]
        if unknown := sorted(self.box_counts.keys() - set(names)):
            raise SetupError(
                f'{self.path} has annotations of {unknown}, which are not among the classes of the '
                f'model: {list(classes)}. Use a checkpoint or config with those classes.'
            )
        ids = [self.category_ids.get(name) for name in names]
        # COCOeval sorts categories by id. The file's own ids are kept where they agree with that order.
        if not all(isinstance(key, int) for key in ids) or ids != sorted(set(ids), key=get_id_order):
            ids = list(range(1, len(classes) + 1))
        id_by_name = dict(zip(names[::-1], ids[::-1], strict=True))
        # A crowd region applies to its own class only.
        regions = [dict(region, class_name=name, iscrowd=1) for region in self.ignore_regions for name in id_by_name]
        annotations = self.annotations + regions
        for number, annotation in enumerate(annotations, 1):  # COCOeval takes the id 0 for "unmatched"
            annotation['id'], annotation['category_id'] = number, id_by_name[annotation['class_name']]
        categories = [dict(id=key, name=name) for key, name in zip(ids, classes, strict=True)]
        return dict(info={}, images=self.images, annotations=annotations, categories=categories)

    def _check_learnable(self) -> None:
        if not self.annotations and not self.skipped.total():
            raise UnlabeledSplitError(f'{self.path} has no annotations. Label its images, or remove this split.')
        if len(self.box_counts) > MAX_CLASSES:
            raise SetupError(f'{self.path} uses more than {MAX_CLASSES:,} classes. Merge some.')
        if self.annotations and all(annotation['iscrowd'] for annotation in self.annotations):
            raise SetupError(
                f'{self.path} has only crowd regions, or boxes marked as difficult or to be ignored, which are neither '
                'learned nor scored. Set iscrowd, difficult and ignore to 0 for ordinary objects.'
            )
        if not any(not annotation['iscrowd'] and min(annotation['bbox'][2:]) > 1 for annotation in self.annotations):
            skipped = ''.join(
                f' Left out: {noun} {reason} ({n:,}).' for (noun, reason), n in self.skipped.most_common(3)
            )
            raise SetupError(
                f'{self.path} has no annotation larger than one pixel.{skipped} Export polygons, or boxes as '
                '[x, y, width, height] in pixels.'
            )

    def _replace_boxes_from_masks(self) -> bool:
        """Succeeds only if every box has a mask that is inside its image."""
        sizes = {image['id']: (image['width'], image['height']) for image in self.images}
        for annotation in self.annotations:
            mask, size = annotation['segmentation'], sizes[annotation['image_id']]
            if not mask or exceeds_image([0, 0, *compute_mask_corners(mask, *size)[2:]], *size):
                return False
            replacement = dict(annotation, bbox=None, area=None)
            if not normalize_annotation(replacement, *size):
                return False
            annotation.update(replacement)
        self.has_boxes_from_masks = True
        return True


def normalize_class_name(value: Any) -> str:
    """Return one spelling for class names that look alike, and '' for None."""
    if isinstance(value, (list, dict)):  # before str(), which would expand nested YAML aliases
        raise ValueError(f'a class name is a {type(value).__name__}, not a string')
    name = unicodedata.normalize('NFC', '' if value is None else str(value))
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(f'the class name {name[:40]!r} is longer than {MAX_NAME_LENGTH} characters')
    return ' '.join(name.replace('\ufeff', '').replace('\u200b', '').split())  # split() keeps zero-width spaces


def get_id_order(key: Any) -> tuple[bool, Any]:
    """Return a sort key that puts integer ids first, and keeps the order of all others."""
    return (False, key) if isinstance(key, int) else (True, 0)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Annotations have no cycles, and scanning millions of new objects for them takes as long as parsing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # this pair moves them to the oldest generation, or the next allocation would start that scan
        gc.unfreeze()
        if was_enabled:
            gc.enable()
