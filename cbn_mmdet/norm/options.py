"""CBN's own options: their validation, and the burn-in schedule."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, get_args

from .clock import Clock

Mode = Literal['differentiable', 'paper', 'naive']
DEFAULT_WINDOWS: dict[Mode, int] = {'differentiable': 16, 'paper': 8, 'naive': 8}


@dataclass(frozen=True)
class Options:
    """What CBN adds to BatchNorm's arguments. :class:`~cbn_mmdet.CBN` describes each."""

    window: int
    mode: Mode
    burnin_iters: int | None
    burnin_epochs: float | None
    burnin_ramp: bool
    exact: bool

    def __post_init__(self) -> None:
        _check_option(
            'window',
            self.window,
            _is_at_least(self.window, Integral, 1),
            'an integer of at least 1: the iterations pooled, the current one included',
        )
        _check_option('mode', self.mode, self.mode in get_args(Mode), f'one of {get_args(Mode)}')
        _check_option(
            'burnin_iters',
            self.burnin_iters,
            self.burnin_iters is None or _is_at_least(self.burnin_iters, Integral, 0),
            'an integer of at least 0',
        )
        _check_option(
            'burnin_epochs',
            self.burnin_epochs,
            self.burnin_epochs is None or _is_at_least(self.burnin_epochs, Real, 0),
            'a number of at least 0',
        )
        _check_option('burnin_ramp', self.burnin_ramp, isinstance(self.burnin_ramp, bool), 'True or False')
        _check_option('exact', self.exact, isinstance(self.exact, bool), 'True or False')
        burnin_count = (self.burnin_iters is not None) + (self.burnin_epochs is not None)
        if burnin_count == 2:
            raise ValueError('CBN got both burnin_iters and burnin_epochs. Keep one, and set the other to None.')
        if self.burnin_ramp and not burnin_count and self.is_differentiable:
            raise ValueError('CBN got burnin_ramp=True but has no burn-in. Set burnin_iters or burnin_epochs.')

    @property
    def is_differentiable(self) -> bool:
        return self.mode == 'differentiable'

    def get_burnin_iters(self, clock: Clock | None) -> int | None:
        """Return the length of the burn-in in iterations, or None if ``clock`` lacks the values that it needs."""
        if self.window == 1 or self.burnin_epochs == 0:
            return 0
        if self.burnin_iters is not None:
            return self.burnin_iters
        if self.burnin_epochs is not None:
            return round(self.burnin_epochs * clock.iters_per_epoch) if clock and clock.iters_per_epoch else None
        if self.is_differentiable:
            return 0
        return clock.max_iters // 4 if clock and clock.max_iters else None

    def get_window_length(self, iteration: int, burnin_iters: int) -> int:
        """Return the number of iterations that are pooled at ``iteration``."""
        if iteration >= burnin_iters:
            return self.window
        return 1 + (self.window - 1) * iteration // burnin_iters if self.burnin_ramp else 1


def reject_unknown_arguments(arguments: dict[str, Any]) -> None:
    """Raise for keywords that CBN does not take, with the equivalent where there is one."""
    # mmengine's config merging leaves these two in a norm_cfg. They say nothing about the layer.
    unknown = {name: value for name, value in arguments.items() if name not in ('_delete_', '_scope_')}
    if unknown:
        raise TypeError(
            ' '.join(f'CBN takes no {name}={value!r}: {_get_fix(name, value)}.' for name, value in unknown.items())
        )


def _get_fix(name: str, value: Any) -> str:
    if name == 'buffer_num':
        window = value + 1 if isinstance(value, int) else 'buffer_num + 1'
        return f"write window={window}, which counts the current iteration too, and mode='paper' for that method"
    if name == 'burnin':
        return 'write burnin_epochs or burnin_iters (the paper burns in for 3 of its 12 COCO epochs)'
    if name == 'rho':
        return "write mode='paper' for rho=1 (full compensation) or mode='naive' for rho=0 (none)"
    if name == 'num_groups':
        return "it was merged in from a GN base config, so write norm_cfg=dict(_delete_=True, type='CBN')"
    return f"in addition to BatchNorm2d's, its options are {', '.join(Options.__dataclass_fields__)}"


def _is_at_least(value: Any, number_type: type, minimum: int) -> bool:
    number: Any = value
    return isinstance(value, number_type) and not isinstance(value, bool) and minimum <= number < math.inf


def _check_option(name: str, value: Any, is_valid: bool, expected: str) -> None:
    if not is_valid:
        raise ValueError(f'CBN got {name}={value!r}. It must be {expected}.')
