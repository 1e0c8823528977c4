# The tiny ATSS with the anchor-free head of FCOS, and half its range of object sizes on each pyramid level.
_base_ = './atss_tiny_cbn.py'

model = dict(
    type='FCOS',
    bbox_head=dict(
        _delete_=True, type='FCOSHead', num_classes=80, in_channels=32, feat_channels=32, stacked_convs=2,
        norm_cfg=_base_.norm_cfg, strides=[8, 16, 32, 64, 128],
        regress_ranges=((-1, 32), (32, 64), (64, 128), (128, 256), (256, 1e8)),
        center_sampling=True, norm_on_bbox=True, centerness_on_reg=True, loss_bbox=dict(type='GIoULoss')),
    train_cfg=None)
