# mmdet's RetinaNet at 4 GPUs of 4 images. Each CBN layer of the head pools all five pyramid levels.
_base_ = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['cbn_mmdet'])

norm_cfg = dict(type='CBN')
model = dict(neck=dict(norm_cfg=norm_cfg), bbox_head=dict(norm_cfg=norm_cfg))
train_dataloader = dict(batch_size=4)
optim_wrapper = dict(clip_grad=dict(max_norm=35))
