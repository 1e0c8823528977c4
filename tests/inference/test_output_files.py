"""predict, ``test --out`` and export replace only their own unmodified output, and only when they succeed."""

import json
import resource
import shutil
from contextlib import contextmanager

import pytest

from tests.commands.helpers import SAVED_CONFIG_NAME, read_files, run_cli

# The arguments after the checkpoint, with --out last, and the files that the command writes.
COMMANDS = {
    'predict': (['predict', 'a.png', '--out', 'out'], ['predictions.json', 'a.found.png']),
    'test-json': (['test', '--work-dir', 'work', '--out', 'out/a.json'], ['a.json']),
    'test-pickle': (['test', '--work-dir', 'work', '--out', 'out/a.pkl'], ['a.pkl']),
    'export': (['export', '--out', 'out'], ['config.py', 'model.pth']),
}


@pytest.fixture
def run_command(finished_run, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(scenes / 'images' / 'val_0001.png', 'a.png')
    return lambda name, *flags: run_cli(name, finished_run / SAVED_CONFIG_NAME, finished_run / 'iter_4.pth', *flags)


def read_tree(directory):
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob('*')}


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(('arguments', 'names'), COMMANDS.values(), ids=COMMANDS)
def test_only_unmodified_output_is_replaced(arguments, names, run_command, tmp_path):
    run_command(*arguments)
    paths = [tmp_path / 'out' / name for name in names]
    for path in paths:
        content = path.read_bytes()
        path.write_bytes(content + b'\n')
        with pytest.raises(SystemExit, match=f'{path.name} exists, and was edited'):
            run_command(*arguments)
        assert path.read_bytes() == content + b'\n'
        path.write_bytes(content)
    inodes = [path.stat().st_ino for path in paths]
    run_command(*arguments)
    assert all(path.stat().st_ino != inode for path, inode in zip(paths, inodes, strict=True))


@pytest.mark.parametrize(
    ('arguments', 'names'), [*COMMANDS.values(), (['export', '--format', 'onnx', '--out', 'out'], ['model.onnx'])]
)
def test_foreign_file_is_not_replaced(arguments, names, run_command, tmp_path):
    (path := tmp_path / 'out' / names[-1]).parent.mkdir()
    path.write_text('mine')
    with pytest.raises(SystemExit, match='is not recorded as an output of cbn-mmdet'):
        run_command(*arguments)
    assert list(path.parent.iterdir()) == [path] and path.read_text() == 'mine'


@pytest.mark.parametrize(('command', 'byte_count'), [('predict', 20_000), ('export', 100_000)])
def test_failed_write_gives_one_line_and_keeps_earlier_output(command, byte_count, run_command, tmp_path):
    run_command(*COMMANDS[command][0])
    expected = read_tree(tmp_path / 'out')
    with pytest.raises(SystemExit, match=r'^[^\n]*Writing to out failed \(File too large\)[^\n]*$'):  # noqa: SIM117
        with limit_file_size(byte_count):
            run_command(*COMMANDS[command][0])
    assert read_tree(tmp_path / 'out') == expected


def test_predict_with_skipped_files_keeps_earlier_output(run_command, tmp_path, capsys):
    run_command('predict', 'a.png', '--min-score', 0, '--out', 'out')
    expected = read_tree(tmp_path / 'out')
    (tmp_path / 'bad.jpg').write_text('no image')
    with pytest.raises(SystemExit, match='1 of 1 files were skipped'):
        run_command('predict', 'bad.jpg', '--out', 'out')
    assert read_tree(tmp_path / 'out') == expected
    with pytest.raises(SystemExit, match='1 of 2 files were skipped'):
        run_command('predict', 'a.png', 'bad.jpg', '--min-score', 1, '--out', 'out')
    assert 'predictions.json: out/incomplete' in capsys.readouterr().out
    assert len(json.loads((tmp_path / 'out/incomplete/predictions.json').read_text())['images']) == 1
    shutil.rmtree(tmp_path / 'out/incomplete')
    assert read_tree(tmp_path / 'out') == expected


def test_show_dir_does_not_overwrite_the_images(scenes, copied_run, tmp_path):
    images = shutil.copytree(scenes, tmp_path / 'data') / 'images'
    before, arguments = read_files(images), (copied_run / SAVED_CONFIG_NAME, copied_run / 'iter_4.pth')
    with pytest.raises(SystemExit, match='--show-dir would overwrite the image'):
        run_cli('test', *arguments, '--data', images.parent, '--show-dir', images)
    assert read_files(images) == before
