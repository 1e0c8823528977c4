"""The check of the installed packages, which runs before every command."""

from importlib import import_module

import torch

from ..errors import SetupError

_INSTALL_COMMAND = (
    "pip install 'mmcv-lite==2.1.0' 'mmdet==3.3.0' 'mmengine==0.10.7' 'setuptools<81' torchvision "
    '(omit mmcv-lite if you have a compiled mmcv)'
)


def check_installation() -> None:
    """Raise SetupError, with the command that fixes it, if a package is missing or incompatible."""
    if torch.__version__ < '2.6':
        raise SetupError(
            f'The commands need torch 2.6 or later to load checkpoints safely, not {torch.__version__}. '
            'Run: pip install --upgrade torch torchvision'
        )
    for name in ('mmengine', 'mmcv', 'mmdet', 'torchvision', 'mmdet.models'):
        try:
            import_module(name)
        except ImportError as error:
            raise SetupError(f'{name} cannot be imported ({error}). {_suggest_fix(error)}') from error
        except AssertionError as error:  # mmdet's own version check
            raise SetupError(
                f'mmdet does not accept this installation: {error} With mmcv 2.2.0 you can instead set '
                "mmcv_maximum_version = '2.3.0' in mmdet/__init__.py."
            ) from error


def _suggest_fix(error: ImportError) -> str:
    if 'libGL' in str(error) or 'libg' in str(error):
        return "OpenCV's system libraries are missing. Run: apt-get install libgl1 libglib2.0-0"
    if 'undefined symbol' in str(error):
        return 'It was compiled for another torch. Install a build for this one, or the torch that it was built for.'
    return f'Run: {_INSTALL_COMMAND}'
