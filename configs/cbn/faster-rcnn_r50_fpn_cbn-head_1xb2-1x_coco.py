# One GPU: eight batches of 2 images make one optimizer step of 16.
_base_ = '../baselines/faster-rcnn_r50_fpn_4conv1fc_1x_coco.py'

norm_cfg = dict(type='CBN')
model = dict(
    neck=dict(norm_cfg=norm_cfg),
    roi_head=dict(bbox_head=dict(norm_cfg=norm_cfg)))
train_dataloader = dict(batch_size=2)
optim_wrapper = dict(accumulative_counts=8)
auto_scale_lr = dict(base_batch_size=2)  # mmengine does not count accumulation
_base_.param_scheduler[0].end = 8 * 500  # the warmup counts batches
