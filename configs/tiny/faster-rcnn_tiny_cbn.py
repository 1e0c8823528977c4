# A detector that learns a small dataset from scratch on a CPU in minutes. Use it with --data.
_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['cbn_mmdet'])

norm_cfg = dict(type='CBN')
model = dict(
    backbone=dict(
        depth=18, base_channels=16, stem_channels=16, out_indices=(1, 2, 3),
        norm_cfg=norm_cfg, norm_eval=False, frozen_stages=-1, init_cfg=None),
    neck=dict(in_channels=[32, 64, 128], out_channels=32, num_outs=3, norm_cfg=norm_cfg),
    rpn_head=dict(in_channels=32, feat_channels=32, anchor_generator=dict(scales=[3], strides=[8, 16, 32])),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=32, featmap_strides=[8, 16, 32]),
        bbox_head=dict(
            type='Shared4Conv1FCBBoxHead', in_channels=32, conv_out_channels=32, fc_out_channels=128,
            norm_cfg=norm_cfg)),
    train_cfg=dict(
        rpn_proposal=dict(nms_pre=300, max_per_img=200),
        rcnn=dict(sampler=dict(num=64, pos_fraction=0.5))),
    test_cfg=dict(rpn=dict(nms_pre=300, max_per_img=200)))

train_dataloader = dict(
    batch_size=1, num_workers=0, persistent_workers=False, sampler=dict(type='InfiniteSampler'), batch_sampler=None)
val_dataloader = dict(num_workers=0, persistent_workers=False)
test_dataloader = val_dataloader
_base_.train_dataloader.dataset.pipeline[2].scale = (256, 256)
_base_.val_dataloader.dataset.pipeline[1].scale = (256, 256)
_base_.test_dataloader.dataset.pipeline[1].scale = (256, 256)

# The cosine schedule and the last validation depend on max_iters, so only that entry needs changing.
train_cfg = dict(_delete_=True, type='IterBasedTrainLoop', max_iters=2000, val_interval=500)
optim_wrapper = dict(optimizer=dict(lr=0.02))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.01, by_epoch=False, end=100),
    dict(type='CosineAnnealingLR', by_epoch=False),
]
auto_scale_lr = dict(base_batch_size=1)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=500))
log_processor = dict(by_epoch=False)
