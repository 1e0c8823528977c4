_base_ = '../baselines/faster-rcnn_r50_fpn_4conv1fc_1x_coco.py'

norm_cfg = dict(type='CBN')
model = dict(
    neck=dict(norm_cfg=norm_cfg),
    roi_head=dict(bbox_head=dict(norm_cfg=norm_cfg)))
