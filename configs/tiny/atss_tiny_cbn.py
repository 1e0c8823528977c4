# A one-stage detector for the CPU, whose head shares each CBN layer between five pyramid levels. Use it with --data.
_base_ = 'mmdet::atss/atss_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['cbn_mmdet'])

norm_cfg = dict(type='CBN')
model = dict(
    backbone=dict(
        depth=18, base_channels=16, stem_channels=16, norm_cfg=norm_cfg, norm_eval=False, frozen_stages=-1,
        init_cfg=None),
    neck=dict(in_channels=[16, 32, 64, 128], out_channels=32, norm_cfg=norm_cfg),
    bbox_head=dict(
        in_channels=32, feat_channels=32, stacked_convs=2, norm_cfg=norm_cfg,
        anchor_generator=dict(octave_base_scale=4)))

train_dataloader = dict(
    batch_size=2, num_workers=0, persistent_workers=False, sampler=dict(type='InfiniteSampler'), batch_sampler=None)
val_dataloader = dict(num_workers=0, persistent_workers=False)
test_dataloader = val_dataloader
_base_.train_dataloader.dataset.pipeline[2].scale = (256, 256)
_base_.val_dataloader.dataset.pipeline[1].scale = (256, 256)
_base_.test_dataloader.dataset.pipeline[1].scale = (256, 256)

train_cfg = dict(_delete_=True, type='IterBasedTrainLoop', max_iters=1000, val_interval=500)
# In such a short run, SGD reaches only two thirds of this AP.
optim_wrapper = dict(optimizer=dict(_delete_=True, type='AdamW', lr=0.003, weight_decay=0.05))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.01, by_epoch=False, end=50),
    dict(type='CosineAnnealingLR', by_epoch=False),
]
auto_scale_lr = dict(base_batch_size=2)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=500))
log_processor = dict(by_epoch=False)
