"""What the studies compare."""

from dataclasses import dataclass
from pathlib import Path

CONFIG_DIRECTORY = Path(__file__).parent
THREE_SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Task:
    name: str
    config: str
    data: str
    options: str = ''  # for --cfg-options
    seeds: tuple[int, ...] = (0, 1, 2, 3, 4)
    lr_factors: tuple[float, ...] = (0.25, 0.5, 1)  # the candidates in tuning
    tuning_seeds: tuple[int, ...] = (10, 11)
    tuning_options: str = ''  # added to `options` in tuning


@dataclass(frozen=True)
class Arm:
    """One configuration in a comparison."""

    name: str
    flags: str  # ablate's
    batch_sizes: tuple[int, ...] = (2,)
    tuning_batch_size: int = 2  # at the others, the learning rate scales with the batch
    lr_factors: tuple[float, ...] = ()  # replace the task's


@dataclass(frozen=True)
class Study:
    task: Task
    arms: tuple[Arm, ...]  # the others are compared with the first
    reference: Arm | None = None  # at one batch size, for the first arm at each of its own


VOC = Task(
    'Pascal VOC',
    'faster-rcnn_r18_fpn_cbn-all_voc',
    'VOC2012',
    seeds=THREE_SEEDS,
    lr_factors=(0.4, 1, 2.5),
    tuning_seeds=(10,),
    tuning_options='train_cfg.max_iters=750',
)
CIFAR = Task(
    'CIFAR-100', str(CONFIG_DIRECTORY / 'cifar_config.py'), 'cifar-100', seeds=THREE_SEEDS, lr_factors=(0.16, 0.4, 1)
)
NUCLEI = Task(
    'Faster R-CNN, nuclei',
    'faster-rcnn_tiny_cbn',
    'nuclei',
    'train_cfg.max_iters=1200 model.rpn_head.anchor_generator.scales=[2] model.train_cfg.rcnn.sampler.num=32',
    tuning_seeds=(10,),
)
CHESS = Task('Faster R-CNN, chess', 'faster-rcnn_tiny_cbn', 'chess', 'train_cfg.max_iters=1200', tuning_seeds=(10,))
RETINANET = Task(
    'RetinaNet, chess', 'retinanet_tiny_cbn', 'chess', 'train_cfg.max_iters=600', lr_factors=(0.16, 0.4, 1)
)

NORMS = {'CBN': '--norm CBN', 'BN': '--norm BN', 'GN': '--norm GN', 'paper': '--norm CBN --mode paper'}
FROZEN_BACKBONE = {
    name: Arm(f'frozen BN + {name}', f'--backbone FrozenBN --head {name}') for name in ('CBN', 'none', 'BN', 'GN')
}

STUDIES = {
    'voc': Study(
        VOC,
        (*(Arm(name, NORMS[name]) for name in ('CBN', 'BN', 'paper')), FROZEN_BACKBONE['GN'], FROZEN_BACKBONE['none']),
        # AdamW's learning rate scales with the square root of the batch size, so these are VOC's factors / sqrt(8).
        Arm('BN at 16', NORMS['BN'], (16,), tuning_batch_size=16, lr_factors=(0.14, 0.35, 0.88)),
    ),
    'voc-head': Study(VOC, tuple(FROZEN_BACKBONE.values())),
    'classification': Study(
        CIFAR,
        tuple(Arm(name, NORMS[name], (1, 2, 4)) for name in ('CBN', 'BN', 'GN')),
        Arm('BN at 16', NORMS['BN'], (16,), tuning_batch_size=16),
    ),
    'nuclei': Study(NUCLEI, tuple(Arm(name, NORMS[name], (1,)) for name in ('CBN', 'BN'))),
    'chess': Study(CHESS, tuple(Arm(name, NORMS[name]) for name in ('CBN', 'BN', 'GN'))),
    'one-stage': Study(RETINANET, tuple(Arm(name, f'--head {name}') for name in ('CBN', 'BN', 'GN'))),
    'unnormalized-neck': Study(
        RETINANET, tuple(Arm(f'{name} in the head only', f'--neck none --box-head {name}') for name in ('CBN', 'GN'))
    ),
}
