# The tiny ATSS with RetinaNet's anchors, losses and head.
_base_ = './atss_tiny_cbn.py'

model = dict(
    type='RetinaNet',
    bbox_head=dict(
        _delete_=True, type='RetinaHead', num_classes=80, in_channels=32, feat_channels=32, stacked_convs=2,
        norm_cfg=_base_.norm_cfg,
        anchor_generator=dict(
            type='AnchorGenerator', octave_base_scale=3, scales_per_octave=3, ratios=[0.5, 1.0, 2.0],
            strides=[8, 16, 32, 64, 128]),
        loss_cls=dict(type='FocalLoss', use_sigmoid=True), loss_bbox=dict(type='L1Loss')),
    train_cfg=dict(
        assigner=dict(_delete_=True, type='MaxIoUAssigner', pos_iou_thr=0.5, neg_iou_thr=0.4),
        sampler=dict(type='PseudoSampler')),
    test_cfg=dict(nms=dict(iou_threshold=0.5)))
