"""``--data`` parses each annotation file once, and passes the labels to the Runner as arguments."""

from unittest.mock import Mock

from cbn_mmdet.openmmlab import coco
from cbn_mmdet.openmmlab.checkpoints import load_checkpoint_file
from tests.commands.helpers import SAVED_CONFIG_NAME, run_cli, run_train


def test_datasets_and_metrics_reuse_parsed_labels(scenes, tmp_path, monkeypatch):
    read_annotations = Mock(wraps=coco.read_annotations)
    monkeypatch.setattr(coco, 'read_annotations', read_annotations)
    config, checkpoint = tmp_path / SAVED_CONFIG_NAME, tmp_path / 'iter_1.pth'
    run_train(scenes, tmp_path, 1)
    run_cli('test', config, checkpoint, '--data', scenes)
    assert read_annotations.call_count == 0
    assert 'get_labels' not in config.read_text() + load_checkpoint_file(str(checkpoint))['meta']['cfg']

    run_cli('test', config, checkpoint)
    assert read_annotations.call_count == 2  # without --data, the dataset and the metric read the file themselves
