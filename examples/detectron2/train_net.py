"""Train Detectron2's Mask R-CNN with CBN: python train_net.py [--num-gpus N] [--resume] [KEY VALUE ...]"""

from argparse import Namespace
from pathlib import Path

from detectron2 import model_zoo
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, default_argument_parser, default_setup, launch
from detectron2.evaluation import COCOEvaluator

from cbn_mmdet.detectron2 import register_norm


class Trainer(DefaultTrainer):
    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> COCOEvaluator:
        return COCOEvaluator(dataset_name, output_dir=cfg.OUTPUT_DIR)


def main(args: Namespace) -> None:
    cfg = model_zoo.get_config('COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml')
    cfg.merge_from_file(args.config_file or str(Path(__file__).with_name('mask_rcnn_R_50_FPN_cbn.yaml')))
    cfg.merge_from_list(args.opts)
    default_setup(cfg, args)

    register_norm()
    trainer = Trainer(cfg)
    trainer.resume_or_load(resume=args.resume)
    if args.eval_only:
        trainer.test(cfg, trainer.model)
    else:
        trainer.train()


if __name__ == '__main__':
    arguments = default_argument_parser().parse_args()
    launch(main, arguments.num_gpus, arguments.num_machines, arguments.machine_rank, arguments.dist_url, (arguments,))
