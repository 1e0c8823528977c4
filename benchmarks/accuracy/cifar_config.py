# One pass over the 16,000 images that splits.py packs. Use it with --data.
_base_ = 'mmpretrain::_base_/default_runtime.py'
custom_imports = dict(imports=['cbn_mmdet', 'benchmarks.accuracy.cifar'])

model = dict(
    type='ImageClassifier',
    backbone=dict(type='PlainNet', norm_cfg=dict(type='CBN')),
    neck=dict(type='GlobalAveragePooling'),
    head=dict(type='LinearClsHead', num_classes=20, in_channels=64),
)
data_preprocessor = dict(mean=[125] * 3, std=[64] * 3)

dataset = dict(type='PackedImages', data_root='', serialize_data=False, pipeline=[dict(type='PackInputs')])
train_dataloader = dict(
    batch_size=2, dataset=dict(**dataset, ann_file='train.npz'), sampler=dict(type='DefaultSampler', shuffle=True)
)
val_dataloader = dict(
    batch_size=100, dataset=dict(**dataset, ann_file='val.npz'), sampler=dict(type='DefaultSampler', shuffle=False)
)
val_evaluator = dict(type='Accuracy')

train_cfg = dict(by_epoch=True, max_epochs=1)
val_cfg = dict(type='ValLoop')
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.01, momentum=0.9, weight_decay=0.0005, foreach=True))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.01, by_epoch=False, end=320),
    dict(type='CosineAnnealingLR', by_epoch=False),
]
default_hooks = dict(logger=dict(interval=400))
