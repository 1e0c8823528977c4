"""train, test and a resume agree on the images that are held out of an unsplit dataset."""

import json
import shutil

import pytest

from tests.commands.helpers import SAVED_CONFIG_NAME, IterationRecorder, run_cli, run_train
from tests.openmmlab.helpers import FASTER_RCNN_CONFIG


def test_commands_share_the_holdout(scenes, tmp_path):
    data, work_dir = shutil.copytree(scenes, tmp_path / 'data'), tmp_path / 'run'
    (data / 'annotations' / 'val.json').unlink()
    run_train(data, work_dir, 4, '--val-fraction', 0.5)
    trained = set(IterationRecorder.images)
    run_train(data, work_dir, 8, '--resume')
    assert set(IterationRecorder.images) == trained and any(work_dir.glob('best_*.pth'))
    for flags in ([], ['--data', data]):
        output = tmp_path / 'predictions.json'
        run_cli('test', work_dir / SAVED_CONFIG_NAME, work_dir / 'iter_8.pth', '--out', output, *flags)
        tested = {image['file_name'].rpartition('/')[2] for image in json.loads(output.read_text())['images']}
        assert tested and not tested & trained and len(tested | trained) == 8


def test_flag_requires_data():
    with pytest.raises(SystemExit, match='Pass --data DIR too'):
        run_cli('train', FASTER_RCNN_CONFIG, '--val-fraction', 0.1)


@pytest.mark.parametrize('value', ['1', '20', '-0.1', 'nan'])
def test_fraction_out_of_range_is_rejected(value, capsys):
    with pytest.raises(SystemExit):
        run_cli('train', FASTER_RCNN_CONFIG, '--data', '.', f'--val-fraction={value}')
    assert 'is not a fraction from 0 to below 1' in capsys.readouterr().err
