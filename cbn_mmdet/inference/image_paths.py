"""The input and output image paths of the predict command."""

import os
from pathlib import Path

from ..data.file_index import DRAWING_TAG, list_files
from ..data.images import is_image
from ..errors import SetupError

_VIDEO_SUFFIXES = ('.3gp', '.avi', '.flv', '.m4v', '.mkv', '.mov', '.mp4', '.mpeg', '.mpg', '.mts', '.webm', '.wmv')


def find_images(paths: list[str]) -> tuple[str, list[str]]:
    """Expand files and directories to image files.

    Args:
        paths: Image files, or directories to search recursively.

    Returns:
        The common parent directory of ``paths``, and the absolute image paths without duplicates.
    """
    directories, image_paths = [], []
    for path in map(os.path.abspath, paths):
        if os.path.isdir(path):
            directories.append(path)
            image_paths += [file for file in list_files(path) if _is_input_file(Path(file))]
        else:
            directories.append(os.path.dirname(path))
            image_paths.append(path)
    if not any(map(os.path.exists, image_paths)):
        raise SetupError(f'No images found in {", ".join(paths)}. Pass image files, or directories that contain some.')
    return os.path.commonpath(directories), list(dict.fromkeys(image_paths))


def get_visualization_path(image_path: Path) -> Path:
    """Return the output path for ``image_path``. Formats other than JPEG and PNG are written as JPEG."""
    if image_path.suffix.lower() in ('.jpg', '.jpeg', '.png'):
        return image_path.with_stem(image_path.stem + DRAWING_TAG)
    return image_path.with_name(f'{image_path.name}{DRAWING_TAG}.jpg')


def is_video(path: str | Path) -> bool:
    """Return True if ``path`` has the suffix of a video."""
    return str(path).lower().endswith(_VIDEO_SUFFIXES)


def _is_input_file(path: Path) -> bool:
    # Videos and HEIC files cannot be decoded. They are included so that they are reported, not silently ignored.
    return is_image(path.name) or is_video(path) or path.suffix.lower() in ('.heic', '.heif')
