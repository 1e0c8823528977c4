"""Validating an image file as mmdet's loader will decode it, from the header alone where possible."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import mmcv
import numpy as np
from PIL import ExifTags, Image

from .faults import DataError

IMAGE_SUFFIXES = (
    '.jpg',
    '.jpeg',
    '.jfif',
    '.png',
    '.bmp',
    '.tif',
    '.tiff',
    '.webp',
    '.pgm',
    '.ppm',
    '.jp2',
    '.gif',
    '.avif',
)

_HEADER_FORMATS = ('JPEG', 'PNG', 'TIFF', 'WEBP', 'BMP')
_NEAR_BLACK = 48  # of 255. Values of up to 13 bits in a 16-bit file stay below it.
_ROTATING_COLOR_TYPES = ('color', 'grayscale')
_Tag = ExifTags.Base


def is_image(name: str) -> bool:
    """Return True if ``name`` has the suffix of an image."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def load_image(path: str, color_type: str = 'color') -> np.ndarray:
    """Decode an image as ``LoadImageFromFile`` does. Raise DataError if that fails or gives a black image.

    Args:
        path: The file.
        color_type: The argument of ``LoadImageFromFile``.

    Returns:
        An array of shape (height, width, 3) in BGR order, for the default ``color_type``.
    """
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise DataError(f'{path!r} cannot be opened ({error.strerror})', 'Unreadable file', 'Check the path.') from None
    pixels = _decode_image(content, color_type)
    # The brightest thousandth decides, since sensors have a few pixels that are always white.
    if pixels is None or (pixels.dtype == np.uint8 and np.count_nonzero(pixels >= _NEAR_BLACK) <= pixels.size / 1000):
        stored = _decode_image(content, 'unchanged')
        if stored is not None and stored.dtype != np.uint8:
            kind = f'{stored.dtype.itemsize * 8}-bit{" float" if stored.dtype.kind == "f" else ""}'
            raise DataError(
                f'{path!r} has {kind} values from {stored.min():g} to {stored.max():g}, which would load as near black '
                'or not at all',
                'Unsupported bit depth',
                'Scale such images to 0-255, and save them with 8 bits.',
            )
    if pixels is None:
        fix = 'Copy it again, or save it as JPEG or PNG.'
        raise DataError(f'{path!r} is truncated, corrupt or not an image', 'Corrupt image', fix)
    return pixels


def read_image_size(path: str, color_type: str = 'color') -> tuple[int, int]:
    """Return the (width, height) of what :func:`load_image` returns for these arguments, or raise its errors."""
    try:
        with Image.open(path, formats=_HEADER_FORMATS) as image:
            is_rotated = color_type in _ROTATING_COLOR_TYPES and _is_rotated(image)
            # Pillow and OpenCV, in all their versions, agree on the rotation of JPEG only.
            if _is_complete_8_bit(image) and (image.format in ('JPEG', 'MPO') or not _is_rotated(image)):
                return image.size[::-1] if is_rotated else image.size
    except Image.DecompressionBombError as error:
        raise DataError(f'{path!r} is too large ({error})', 'Oversized image', 'Split it into tiles.') from None
    except (OSError, SyntaxError, ValueError):
        pass  # the loader decides
    height, width = load_image(path, color_type).shape[:2]
    return width, height


def has_exif_rotation(path: str) -> bool:
    """Return True if the EXIF orientation of the image ``path`` swaps its width and height."""
    with suppress(OSError), Image.open(path) as image:
        return _is_rotated(image)
    return False


def _decode_image(content: bytes, color_type: str) -> np.ndarray | None:
    level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # the DataError reports the failure
    try:
        return mmcv.imfrombytes(content, color_type, backend='cv2')
    except cv2.error:
        return None
    finally:
        cv2.utils.logging.setLogLevel(level)


def _is_rotated(image: Any) -> bool:
    # Not getexif(), which decodes a PNG, and reads an orientation from XMP, which the loader ignores.
    if image.format == 'TIFF':
        tags = image.tag_v2
    elif 'exif' in image.info:
        tags = Image.Exif()
        tags.load(image.info['exif'])
    else:
        return False
    return tags.get(_Tag.Orientation) in (5, 6, 7, 8)


def _is_complete_8_bit(image: Any) -> bool:
    """Return True if the header shows 8 bits and the file ends where its format specifies. False if unknown."""
    if image.format == 'WEBP':
        return True  # opening it checks that
    if image.format == 'TIFF':
        tags = image.tag_v2
        starts = tags.get(_Tag.StripOffsets) or tags.get(_Tag.TileOffsets, ())
        lengths = tags.get(_Tag.StripByteCounts) or tags.get(_Tag.TileByteCounts, ())
        ends = [start + length for start, length in zip(starts, lengths, strict=True)]
        return max(tags.get(_Tag.BitsPerSample, (1,))) <= 8 and max(ends) <= image.fp.seek(0, os.SEEK_END)
    if image.format == 'BMP':
        image.fp.seek(2)
        return int.from_bytes(image.fp.read(4), 'little') == image.fp.seek(0, os.SEEK_END)
    image.fp.seek(-8, os.SEEK_END)
    if image.format == 'PNG':
        return image.fp.read(4) == b'IEND' and ';16' not in image.tile[0][3]
    return image.fp.read().endswith(b'\xff\xd9')
