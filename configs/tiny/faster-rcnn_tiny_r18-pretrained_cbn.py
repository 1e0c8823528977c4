# The tiny detector on a full-width ImageNet ResNet-18, whose BatchNorm layers become CBN layers.
_base_ = './faster-rcnn_tiny_cbn.py'

model = dict(
    backbone=dict(
        base_channels=64, stem_channels=64, frozen_stages=1,
        init_cfg=dict(_delete_=True, type='Pretrained', checkpoint='hf://timm/resnet18.a1_in1k')),
    neck=dict(in_channels=[128, 256, 512]),
    rpn_head=dict(anchor_generator=dict(scales=[2])))
train_cfg = dict(max_iters=800, val_interval=800)
