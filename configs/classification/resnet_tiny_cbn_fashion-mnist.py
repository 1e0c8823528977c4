# A 10-convolution ResNet that sees 9,600 Fashion-MNIST images, in a minute on a CPU. Needs mmpretrain.
_base_ = 'mmpretrain::_base_/default_runtime.py'
custom_imports = dict(imports=['cbn_mmdet'])

model = dict(
    type='ImageClassifier',
    backbone=dict(
        type='ResNet', depth=18, in_channels=1, stem_channels=32, base_channels=32, zero_init_residual=False,
        num_stages=2, strides=(1, 2), dilations=(1, 1), out_indices=(1,), norm_cfg=dict(type='CBN')),
    neck=dict(type='GlobalAveragePooling'),
    head=dict(type='LinearClsHead', num_classes=10, in_channels=64))
data_preprocessor = dict(mean=[73], std=[90])

dataset = dict(
    type='FashionMNIST', data_root='data/fashion-mnist', download=False, serialize_data=False,
    pipeline=[dict(type='PackInputs')])
train_dataloader = dict(batch_size=2, dataset=dataset, sampler=dict(type='InfiniteSampler'))
val_dataloader = dict(
    batch_size=100, dataset=dict(**dataset, split='test', test_mode=True),
    sampler=dict(type='DefaultSampler', shuffle=False))
val_evaluator = dict(type='Accuracy')
test_dataloader, test_evaluator = val_dataloader, val_evaluator

train_cfg = dict(type='IterBasedTrainLoop', max_iters=4800, val_interval=4800)
val_cfg = test_cfg = dict()
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.01, momentum=0.9, weight_decay=0.0005))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.01, by_epoch=False, end=160),
    dict(type='CosineAnnealingLR', by_epoch=False),
]
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=4800), logger=dict(interval=400))
log_processor = dict(by_epoch=False)
