"""Evaluator settings: per-class AP, and which checkpoints are kept."""

from typing import Any

from mmengine.config import Config


def enable_classwise_metrics(evaluator: Any) -> None:
    """Make a COCO evaluator config report the AP of each class, unless it sets ``classwise`` itself."""
    if reports_coco_ap(evaluator):
        evaluator.setdefault('classwise', True)


def set_checkpoint_defaults(cfg: Config) -> None:
    """Keep the last two checkpoints, and the best: by the first COCO AP or, for other evaluators, the first metric."""
    hook, evaluator = (cfg.get('default_hooks') or {}).get('checkpoint'), cfg.get('val_evaluator')
    if hook:
        hook.setdefault('max_keep_ckpts', 2)
    if hook and evaluator and 'save_best' not in hook:
        metric = 'auto'
        if reports_coco_ap(evaluator):
            metric = f'{evaluator.get("prefix") or "coco"}/{get_iou_types(evaluator)[0]}_mAP'
        hook.update(save_best=metric, rule='greater')


def get_iou_types(evaluator: Any) -> list[str]:
    """Return those of 'bbox' and 'segm' that a ``CocoMetric`` config evaluates, in its order."""
    metric = evaluator.get('metric', 'bbox')
    return [name for name in ([metric] if isinstance(metric, str) else metric) if name in ('bbox', 'segm')]


def is_coco_metric(evaluator: Any) -> bool:
    """Return True if ``evaluator`` is the config of a single ``CocoMetric`` or ``CheckedCocoMetric``."""
    return isinstance(evaluator, dict) and str(evaluator.get('type')).endswith('CocoMetric')


def reports_coco_ap(evaluator: Any) -> bool:
    """Return True if ``evaluator`` is a COCO metric config that reports box AP or mask AP."""
    return (
        is_coco_metric(evaluator)
        and bool(get_iou_types(evaluator))
        and 'mAP' in (evaluator.get('metric_items') or ['mAP'])
    )
