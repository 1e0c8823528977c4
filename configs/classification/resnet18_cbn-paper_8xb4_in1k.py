_base_ = './resnet18_cbn_8xb4_in1k.py'

model = dict(backbone=dict(norm_cfg=dict(mode='paper', burnin_epochs=25)))
