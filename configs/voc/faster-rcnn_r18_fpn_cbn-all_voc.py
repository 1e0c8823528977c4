# The paper's detector (ImageNet backbone, FPN, 4conv1fc head), reduced until one CPU core trains it in ten minutes.
# Use it with --data on Pascal VOC 2012.
_base_ = '../tiny/faster-rcnn_tiny_r18-pretrained_cbn.py'

model = dict(
    neck=dict(out_channels=64),
    rpn_head=dict(in_channels=64, feat_channels=64, anchor_generator=dict(scales=[2.5, 3.5])),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=64, finest_scale=32),
        bbox_head=dict(in_channels=64, conv_out_channels=64, fc_out_channels=256, reg_class_agnostic=True)),
    train_cfg=dict(rpn_proposal=dict(max_per_img=100), rcnn=dict(sampler=dict(num=32))),
    test_cfg=dict(rpn=dict(max_per_img=50), rcnn=dict(score_thr=0.005)))

train_dataloader = dict(batch_size=2)
_base_.train_dataloader.dataset.pipeline[2].scale = (160, 128)
_base_.val_dataloader.dataset.pipeline[1].scale = (160, 128)
_base_.test_dataloader.dataset.pipeline[1].scale = (160, 128)

train_cfg = dict(max_iters=1500, val_interval=1500)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type='AdamW', lr=0.0008, weight_decay=0.05, fused=True),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.25))))
auto_scale_lr = dict(base_batch_size=2)
default_hooks = dict(checkpoint=dict(interval=1500))
