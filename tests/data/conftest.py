from unittest.mock import Mock

import pytest


@pytest.fixture(autouse=True)
def isolate_image_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path_factory.getbasetemp() / 'cache'))


@pytest.fixture(autouse=True)
def skip_garbage_collection(monkeypatch):
    monkeypatch.setattr('mmengine.dataset.base_dataset.gc', Mock())  # it would dominate the time of a small dataset
