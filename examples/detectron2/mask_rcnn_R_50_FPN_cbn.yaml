# Applied by train_net.py over the model zoo's mask_rcnn_R_50_FPN_1x.yaml. For Faster R-CNN set MASK_ON: False.
MODEL:
  FPN:
    NORM: "CBN"
  ROI_BOX_HEAD:
    NORM: "CBN"
    NUM_CONV: 4
    NUM_FC: 1
  ROI_MASK_HEAD:
    NORM: "CBN"
SOLVER:  # the 1x schedule, at 2 images on one GPU
  REFERENCE_WORLD_SIZE: 1  # on more GPUs, DefaultTrainer scales all of these
  IMS_PER_BATCH: 2
  BASE_LR: 0.0025
  STEPS: (480000, 640000)
  MAX_ITER: 720000
  WARMUP_ITERS: 8000
  CHECKPOINT_PERIOD: 40000
