"""Inference without a Runner, for the predict and export commands."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from mmcv.transforms import Compose
from mmdet.apis import inference_detector
from mmdet.registry import DATASETS, MODELS
from mmdet.utils import get_test_pipeline_cfg
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope

from ..engine.checkpoints import check_weights_match, get_checkpoint_classes, get_state_dict, read_checkpoint
from ..errors import SetupError
from ..openmmlab.config_tree import walk_config
from ..overrides.config import is_detector, load_config
from ..overrides.dataset import get_color_type, set_class_count
from ..overrides.fitting import restore_fitted_settings


class Predictor:
    """A detector in evaluation mode on the CPU, with the weights and classes of a checkpoint.

    Args:
        cfg: A detector config with a ``test_dataloader``. Its class count and fitted settings are set in place.
        checkpoint_path: A file, URL or other checkpoint name that mmengine can load.
        option_keys: The keys of ``--cfg-options``, which take precedence over the checkpoint's fitted settings.
    """

    def __init__(self, cfg: Config, checkpoint_path: str, option_keys: Iterable[str] = ()) -> None:
        if not is_detector(cfg) or not cfg.get('test_dataloader'):
            raise SetupError(f'{cfg.filename} is not a detector config with a test_dataloader. Pass a config that is.')
        init_default_scope(cfg.get('default_scope') or 'mmdet')
        checkpoint = read_checkpoint(checkpoint_path)
        restore_fitted_settings(cfg, option_keys, checkpoint)
        self.cfg, self.color_type = cfg, get_color_type(cfg)
        self.classes = tuple(get_checkpoint_classes(checkpoint) or _get_dataset_classes(cfg))
        set_class_count(cfg, len(self.classes))
        self.model: Any = revert_sync_batchnorm(MODELS.build(cfg.model)).eval()
        self.model.cfg = cfg
        fix = 'Use the config that its run saved in the work directory.'
        check_weights_match(self.model, checkpoint, checkpoint_path, fix)
        self.model.load_state_dict(get_state_dict(checkpoint), strict=False)
        load_transform, *transforms = get_test_pipeline_cfg(cfg)
        self.pipeline = Compose([dict(load_transform, type='mmdet.LoadImageFromNDArray'), *transforms])

    @classmethod
    def from_arguments(cls, args: Namespace) -> 'Predictor':
        return cls(load_config(args.config, args.cfg_options), args.checkpoint, args.cfg_options or ())

    def __call__(self, pixels: np.ndarray) -> Any:
        """Return mmdet's ``pred_instances`` for a loaded image of shape (H, W) or (H, W, C)."""
        return inference_detector(self.model, pixels, self.pipeline).pred_instances

    def disable_score_thresholds(self) -> None:
        """Set every ``score_thr`` of the model to 0, so that it returns predictions for any image."""
        for module in self.model.modules():
            for _, node in walk_config(getattr(module, 'test_cfg', None)):
                if 'score_thr' in node:
                    node['score_thr'] = 0.0


def _get_dataset_classes(cfg: Config) -> Sequence[str]:
    dataset = next(node for _, node in walk_config(cfg.test_dataloader) if 'pipeline' in node)
    return DATASETS.build(dict(dataset, lazy_init=True)).metainfo['classes']
