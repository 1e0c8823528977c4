"""An import path that the configs of stored studies contain. The code is in ``cbn_mmdet.ablation``."""
