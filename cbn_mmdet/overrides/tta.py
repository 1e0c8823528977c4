"""``--tta``: test-time augmentation."""

from mmengine.config import Config

from ..errors import SetupError
from ..openmmlab.config_tree import walk_config


def enable_tta(cfg: Config) -> None:
    """Enable the test-time augmentation of ``cfg``, or a horizontal flip if it defines none."""
    dataset = next(node for _, node in walk_config(cfg.test_dataloader) if 'ann_file' in node)
    pack = dict(
        type='PackDetInputs',
        meta_keys=('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor', 'flip', 'flip_direction'),
    )
    flips = dict(type='TestTimeAug', transforms=[[dict(type='RandomFlip', prob=p) for p in (1.0, 0.0)], [pack]])
    dataset['pipeline'] = cfg.get('tta_pipeline') or [*dataset['pipeline'][:-1], flips]
    if 'tta_model' not in cfg and any(path[-1:] == ('mask_head',) for path, _ in walk_config(cfg.model)):
        raise SetupError("--tta merges boxes only, as mmdet's DetTTAModel does. Remove --tta for a model with masks.")
    tta_model = cfg.get('tta_model') or dict(
        type='DetTTAModel', tta_cfg=dict(nms=dict(type='nms', iou_threshold=0.5), max_per_img=100)
    )
    cfg.model = dict(tta_model, module=cfg.model)
