"""The table of a model's CBN layers."""

from collections import Counter
from collections.abc import Callable, Sequence

from torch import nn

from .norm import CBN, named_cbn_layers

Render = Callable[[Sequence[Sequence[str]]], str]
"""Formats a header and rows as text, with whatever library the framework has."""

_HEADER = ('layer', 'convolution', 'trains as', 'calls', 'images pooled', 'window KiB')


def format_layer_summary(model: nn.Module, batch_size: int | None, render: Render) -> str:
    """Describe each CBN layer as of its last training forward pass.

    Args:
        model: Any module.
        batch_size: The images in a batch, if known.
        render: Formats the table.

    Returns:
        The table, a line of totals, and the back ends in use.
    """
    names: dict[nn.Module | None, str] = {module: name for name, module in model.named_modules()}
    layers = dict(named_cbn_layers(model))
    rows = [_HEADER]
    for name, layer in layers.items():
        image_count = (batch_size or 0) * (layer.window if is_pooling(layer) else 1)
        rows.append(
            (
                name,
                names.get(layer.state.source, '-'),
                _get_status(layer),
                str(layer.state.log.call_count),
                str(image_count) if layer.training and image_count else '-',
                f'{_get_window_bytes(layer) / 2**10:.1f}',
            )
        )
    total_mib = sum(map(_get_window_bytes, layers.values())) / 2**20
    backends = Counter(layer.state.backend.NAME for layer in layers.values() if layer.training and layer.state.backend)
    return (
        f'{render(rows)}\n{sum(map(is_pooling, layers.values()))} of {len(layers)} CBN layers train as CBN, '
        f'with {total_mib:.1f} MiB of windows per device.'
        + ''.join(f'\nBack end: {name}, in {count} layers.' for name, count in backends.items())
    )


def get_part_name(layer_name: str) -> str:
    """Return the model part that contains a layer, such as 'backbone' or 'roi_head.bbox_head'."""
    keys = layer_name.split('.')
    depth = next((index for index, key in enumerate(keys) if key not in ('roi_head', 'student', 'teacher')), 0)
    return '.'.join(keys[: depth + 1])


def is_pooling(layer: CBN) -> bool:
    return layer.training and layer.window > 1 and layer.state.window is not None


def _get_status(layer: CBN) -> str:
    if not layer.training:
        return 'frozen'
    if not layer.state.log.call_count:
        return 'not called yet'
    if not is_pooling(layer):
        return 'BN (window=1)' if layer.window == 1 else 'BN (no plain convolution)'
    return f'CBN ({layer.mode})'


def _get_window_bytes(layer: CBN) -> int:
    return layer.state.window.nbytes if layer.state.window and layer.training else 0
