import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import cbn_mmdet  # noqa: F401  with mmcv-lite, mmdet's models import only after this

settings.register_profile('seeded', derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile('seeded')
os.environ.setdefault('CUBLAS_WORKSPACE_CONFIG', ':4096:8')  # for deterministic runs on a GPU


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)
    yield
    torch.use_deterministic_algorithms(False)  # a Runner leaves it on


@pytest.fixture(params=['cpu', 'cuda'])
def device(request):
    if request.param == 'cuda' and not torch.cuda.is_available():
        pytest.skip('needs a CUDA device')
    return request.param


@pytest.fixture(scope='session')
def real_data():
    if 'CBN_DATA' not in os.environ:
        pytest.skip('set CBN_DATA to a directory with the coco, chess, nuclei and exports samples')
    return Path(os.environ['CBN_DATA']).resolve()


@pytest.fixture(scope='session')
def scenes(tmp_path_factory):
    from cbn_mmdet.data.synthetic import write_synthetic_dataset

    root = tmp_path_factory.mktemp('scenes')
    write_synthetic_dataset(root, train=8, val=4)
    return root


@pytest.fixture(scope='session')
def short_run(scenes, tmp_path_factory):
    """A Mask R-CNN after ten iterations that always returns five detections, its saved config and its checkpoint."""
    from tests.openmmlab.helpers import MASK_RCNN_CONFIG, build_test_runner, get_short_run_options

    work_dir = tmp_path_factory.mktemp('short_run')
    options = get_short_run_options(10, **{'model.test_cfg.rcnn.score_thr': 0.0, 'model.test_cfg.rcnn.max_per_img': 5})
    runner = build_test_runner(MASK_RCNN_CONFIG, scenes, work_dir, options)
    runner.dump_config()
    model = runner.train().cpu().eval()
    return model, str(work_dir / Path(MASK_RCNN_CONFIG).name), str(work_dir / 'iter_10.pth')


@pytest.fixture(scope='session')
def finished_run(scenes, tmp_path_factory):
    """The work directory of a run of four iterations. Tests must not modify it."""
    from tests.commands.helpers import run_train

    work_dir = tmp_path_factory.mktemp('finished')
    run_train(scenes, work_dir, 4)
    return work_dir


@pytest.fixture
def copied_run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / 'copy')
