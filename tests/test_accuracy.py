"""The accuracy studies tune on other data than they report, and pair their seeds."""

import json

import mmcv
import numpy as np
import pytest

from benchmarks.accuracy import runs, splits
from benchmarks.accuracy.studies import Arm, Study, Task
from benchmarks.accuracy.tables import Result, build_table_rows
from cbn_mmdet.ablation import store
from cbn_mmdet.commands.parser import build_parser


def test_difference_is_paired_by_seed_and_bold_if_significant():
    def create_result(name, *tables):
        return Result(name, *({key: dict(enumerate(scores)) for key, scores in table.items()} for table in tables))

    results = [
        create_result('CBN', {0.5: [1, 3], 1: [4, 6]}, {1: [10, 20, 30], 2: [10, 20, 30]}),
        create_result('BN', {0.5: [2, 2], 1: [1, 3]}, {1: [9, 18, 27], 2: [9, 21, 27]}),
        create_result('GN', {0.5: [3, 5], 1: [0, 2]}, {1: [10, 21, 29], 2: [12, 23, 34]}),
    ]
    # Three seeds need 4.3 standard errors.
    assert build_table_rows('task', results)[1:] == [
        ['CBN', '2.0, **5.0**', '20.0 ± 5.8', '', '20.0 ± 5.8', ''],
        ['BN', '**2.0**, 2.0', '18.0 ± 5.2', '+2.0 ± 0.6', '19.0 ± 5.3', '+1.0 ± 1.2'],
        ['GN', '**4.0**, 1.0', '20.0 ± 5.5', '+0.0 ± 0.6', '23.0 ± 6.4', '**-3.0 ± 0.6**'],
    ]


def test_learning_rate_is_chosen_on_held_out_images_and_a_diverged_seed_counts(monkeypatch, tmp_path):
    def run_fake_ablation(command):
        """In tuning, the factor 2 scores highest, but one of its seeds diverges. A score equals its factor."""
        args = build_parser().parse_args(command)
        assert (args.data == 'tuning') == (args.seed == [10, 11]) == ('short=True' in args.cfg_options)
        cells = [
            dict(batch_size=batch, lr_factor=factor, seed=seed, status='diverged')
            if (factor, seed) == (2, 10)
            else dict(batch_size=batch, lr_factor=factor, seed=seed, status='done', metrics=dict(top1=factor / 100))
            for seed in args.seed
            for batch in args.batch_size
            for factor in args.lr_factor
        ]
        (work_dir := tmp_path / args.work_dir).mkdir(parents=True, exist_ok=True)
        store.write_json(work_dir / 'results.json', dict(cells=cells))

    monkeypatch.setattr(runs.cli, 'main', run_fake_ablation)
    monkeypatch.setattr(runs, 'prepare_dataset', lambda source, tuning, out: 'tuning' if tuning else 'report')
    task = Task('task', 'config', 'data', seeds=(0, 1), lr_factors=(1, 1.5, 2), tuning_options='short=True')
    large_batch = Arm('large', '--norm BN', (16,), tuning_batch_size=16, lr_factors=(0.25, 0.5))
    study = Study(task, (Arm('small', '--norm CBN', (1, 2)),), reference=large_batch)
    small, reference = runs.Runs(tmp_path, tmp_path, jobs=1).run_study(study)
    assert small.trials == {1: {10: 1, 11: 1}, 1.5: {10: 1.5, 11: 1.5}, 2: {10: 0, 11: 2}}
    assert small.scores == {1: {0: 1.5, 1: 1.5}, 2: {0: 1.5, 1: 1.5}}
    assert reference.scores == {1: {0: 0.5, 1: 0.5}, 2: {0: 0.5, 1: 0.5}}


def test_voc_is_tuned_without_its_validation_images(tmp_path):
    (lists := tmp_path / 'VOC2012/ImageSets/Main').mkdir(parents=True)
    for split, image_ids in (('train', range(1, 21)), ('val', range(21, 28))):
        (lists / f'{split}.txt').write_text(''.join(f'{image_id}\n' for image_id in image_ids))

    def read_image_ids(tuning, split):
        directory = splits.prepare_dataset(tmp_path / 'VOC2012', tuning, tmp_path)
        return list(map(int, (directory / f'ImageSets/Main/{split}.txt').read_text().split()))

    assert read_image_ids(True, 'val') == [10, 20]
    assert read_image_ids(True, 'train') == [*range(1, 10), *range(11, 20)]
    assert (read_image_ids(False, 'train'), read_image_ids(False, 'val')) == (list(range(1, 21)), [23, 26])


@pytest.mark.parametrize('name', list(splits.COCO_TRAINING))
def test_a_detection_split_for_tuning_divides_the_training_set(name, real_data, tmp_path):
    whole = json.loads((real_data / name / splits.COCO_TRAINING[name][0]).read_bytes())
    directory = splits.prepare_dataset(real_data / name, True, tmp_path)
    train, val = (json.loads((directory / file).read_bytes()) for file in ('train.json', 'val.json'))
    for key in ('images', 'annotations'):
        assert sorted(each['id'] for each in train[key] + val[key]) == sorted(each['id'] for each in whole[key])
    assert len(val['images']) / len(whole['images']) == pytest.approx(0.2, abs=0.01)
    assert all((directory / 'images' / image['file_name']).is_file() for image in val['images'])


def test_cifar_is_tuned_without_its_test_images(monkeypatch, tmp_path):
    monkeypatch.setattr(splits, 'CIFAR_TRAINING_COUNT', 70)
    monkeypatch.setattr(splits, 'CIFAR_HELD_OUT_COUNT', 30)
    classes = ' '.join(splits.SUPERCLASSES).split()
    for start, split in ((0, 'train'), (100, 'test')):
        for index, name in enumerate(classes):
            mmcv.imwrite(np.full((2, 2, 3), start + index, np.uint8), f'{tmp_path}/cifar-100/{split}/{name}/0.png')

    def read_pixel_values(tuning, split):
        with np.load(splits.prepare_dataset(tmp_path / 'cifar-100', tuning, tmp_path) / f'{split}.npz') as arrays:
            assert (arrays['labels'] == arrays['images'][:, 0, 0, 0] % 100 // 5).all()
            return arrays['images'][:, 0, 0, 0].tolist()

    assert sorted(read_pixel_values(True, 'train') + read_pixel_values(True, 'val')) == list(range(100))
    assert read_pixel_values(False, 'train') == read_pixel_values(True, 'train') and sorted(
        read_pixel_values(False, 'val')
    ) == list(range(100, 200))
