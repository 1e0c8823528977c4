# The tiny detector with a mask head, and with larger images and smaller anchors for small objects.
_base_ = './faster-rcnn_tiny_cbn.py'

model = dict(
    type='MaskRCNN',
    data_preprocessor=dict(pad_mask=True),
    rpn_head=dict(anchor_generator=dict(scales=[2])),
    roi_head=dict(
        mask_roi_extractor=dict(
            type='SingleRoIExtractor', roi_layer=dict(type='RoIAlign', output_size=7, sampling_ratio=0),
            out_channels=32, featmap_strides=[8, 16, 32]),
        mask_head=dict(
            type='FCNMaskHead', num_convs=2, in_channels=32, conv_out_channels=32, num_classes=80,
            norm_cfg=dict(type='CBN'))),
    train_cfg=dict(rcnn=dict(mask_size=14)),
    test_cfg=dict(rcnn=dict(mask_thr_binary=0.5)))

_base_.train_dataloader.dataset.pipeline[1].with_mask = True
_base_.train_dataloader.dataset.pipeline[2].scale = (320, 320)
_base_.val_dataloader.dataset.pipeline[1].scale = (320, 320)
_base_.test_dataloader.dataset.pipeline[1].scale = (320, 320)
train_cfg = dict(max_iters=1500)
val_evaluator = dict(metric=['bbox', 'segm'])
test_evaluator = val_evaluator
