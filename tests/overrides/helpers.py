"""Applying the flags of the train command to a config, without training."""

import json

import numpy as np
from PIL import Image

from cbn_mmdet.commands.parser import build_parser
from cbn_mmdet.errors import SetupError
from cbn_mmdet.overrides import recipe
from cbn_mmdet.overrides.config import load_config
from tests.openmmlab.helpers import MMDET_FILES


def apply_flags(config, *flags, options=None, world_size=1):
    """Return the config that a run would use, and the notes on its fitted settings."""
    args, lines = build_parser().parse_args(['train', str(config), *map(str, flags)]), []
    args.cfg_options, cfg = options, load_config(str(config), options)
    if args.data:
        recipe.apply_data_flags(cfg, args, lines.append)
    recipe.apply_optimization_flags(cfg, args, args.batch_size, world_size, image_count=1000)
    return cfg, lines[1:]


def write_boxes(root, boxes, size=(256, 256), names=('object',)):
    """Write a dataset with ``boxes``, as (x, y, width, height), in each of two training and one validation image."""
    root.mkdir(exist_ok=True)
    for split, count in (('train', 2), ('val', 1)):
        images = [dict(id=key, file_name=f'{split}{key}.png', width=size[0], height=size[1]) for key in range(count)]
        for image in images:
            pixels = np.random.default_rng(list(image['file_name'].encode())).integers(256, size=size[::-1])
            Image.fromarray(pixels.astype(np.uint8)).save(root / image['file_name'])
        annotations = [
            dict(id=len(boxes) * key + index + 1, image_id=key, category_id=index % len(names) + 1, bbox=list(box))
            for key in range(count)
            for index, box in enumerate(boxes)
        ]
        categories = [dict(id=key, name=name) for key, name in enumerate(names, 1)]
        (root / f'{split}.json').write_text(
            json.dumps(dict(images=images, annotations=annotations, categories=categories))
        )
    return root


def iter_stock_configs():
    """Yield the name and the config of each of mmdet's configs that loads and can train."""
    directory = MMDET_FILES / 'configs'
    for path in sorted(directory.glob('[a-z]*/**/*.py')):
        if 'common' not in path.parts and path.name != 'override_category.py':
            try:
                cfg = load_config(str(path))
            except SetupError:  # its base or a custom import is missing
                continue
            if cfg.get('train_cfg') and cfg.get('model') and (cfg.get('train_dataloader') or {}).get('batch_size'):
                yield str(path.relative_to(directory)), cfg
