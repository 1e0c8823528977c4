_base_ = './faster-rcnn_r50_fpn_cbn-head_1x_coco.py'

model = dict(backbone=dict(norm_cfg=_base_.norm_cfg, norm_eval=False))
