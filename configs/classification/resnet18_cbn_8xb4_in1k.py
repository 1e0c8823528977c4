# ResNet-18 on ImageNet at 4 images per GPU. Needs mmpretrain.
_base_ = 'mmpretrain::resnet/resnet18_8xb32_in1k.py'
custom_imports = dict(imports=['cbn_mmdet'])

model = dict(backbone=dict(norm_cfg=dict(type='CBN')))
train_dataloader = dict(batch_size=4)
optim_wrapper = dict(optimizer=dict(lr=0.1 * 32 / 256))
auto_scale_lr = dict(base_batch_size=32)
