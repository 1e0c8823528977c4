"""A LazyConfig for Detectron2's tools/lazyconfig_train_net.py: the 1x schedule on 4 GPUs of 4 images."""

from detectron2 import model_zoo

from cbn_mmdet.detectron2 import CBN

_base = model_zoo.get_config('COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.py')
model, dataloader, train = _base.model, _base.dataloader, _base.train
optimizer, lr_multiplier = _base.optimizer, _base.lr_multiplier

model.backbone.norm = model.roi_heads.box_head.conv_norm = model.roi_heads.mask_head.conv_norm = CBN
model.roi_heads.box_head.conv_dims = [256] * 4
model.roi_heads.box_head.fc_dims = [1024]
