"""The table of the noise, and the norm that it suggests for each model part."""

from ..tables import format_plain_table
from .measurement import NoiseReport

NOISE_THRESHOLD = 0.3
"""docs/inspect.md compares it with the accuracy studies."""


def format_noise_table(report: NoiseReport) -> str:
    """Return a row for each model part, with the mean noise of its layers at each batch size."""
    rows = [['Statistics noise', 'layers', *(f'batch {size}' for size in report.batch_sizes)]]
    for part, layers in report.parts.items():
        rows.append([part, str(len(layers)), *(f'{value:.2f}' for value in report.compute_part_noise(part))])
    return format_plain_table(rows)


def format_advice(report: NoiseReport) -> str:
    """Return a line for each model part."""
    lines = [f'Advice at batch size {report.batch_sizes[0]}, where noise above {NOISE_THRESHOLD} favors CBN:']
    for part in report.parts:
        advice = 'BN is enough'
        if _has_shared_layers(report, part):
            advice = 'use CBN, whatever the noise: BN fails in layers that pyramid levels share'
        elif _needs_cbn(report, part):
            values = zip(report.batch_sizes, report.compute_part_noise(part), strict=True)
            enough = next((size for size, value in values if value <= NOISE_THRESHOLD), None)
            advice = 'use CBN' + (f', or BN at batch size {enough}' if enough else '')
        frozen = '. The config freezes its statistics, which also avoids the noise' * (part in report.frozen_parts)
        lines.append(f'  {part}: {advice}{frozen}.')
    lines += [
        f'  {part}: has no BatchNorm. To measure it, add {_get_flag(part)} BN.' for part in report.unmeasured_parts
    ]
    return '\n'.join(lines)


def suggest_norm_flags(report: NoiseReport) -> list[str]:
    """Return the flags of the train command that follow the advice. One flag covers the neck and all heads."""
    norms = {_get_flag(part): 'BN' for part in report.parts if part not in report.frozen_parts}
    norms.update({_get_flag(part): 'CBN' for part in report.parts if _needs_cbn(report, part)})
    if len(norms) == 2 and norms['--backbone'] == norms['--head']:
        return ['--norm', norms['--head']]
    return [word for pair in sorted(norms.items()) for word in pair]


def _needs_cbn(report: NoiseReport, part: str) -> bool:
    return report.compute_part_noise(part)[0] > NOISE_THRESHOLD or _has_shared_layers(report, part)


def _has_shared_layers(report: NoiseReport, part: str) -> bool:
    """BN trains on each call's own statistics and evaluates with one set, so the calls drift apart in training."""
    return any(layer.is_shared for layer in report.parts[part])


def _get_flag(part: str) -> str:
    return '--backbone' if part.endswith('backbone') else '--head'
