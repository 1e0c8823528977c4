import pytest
import torch

from cbn_mmdet.norm import ops


@pytest.fixture
def select_backend(monkeypatch):
    """A function that sets the environment variable as if the process had started with it."""

    def select(name):
        monkeypatch.setenv(ops.BACKEND_VARIABLE, name)
        ops.load_backend.cache_clear()

    yield select
    ops.load_backend.cache_clear()


@pytest.fixture(scope='session')
def kernel_device():
    """The device on which the Triton kernels run: a GPU, or the CPU under Triton's interpreter."""
    pytest.importorskip('triton')
    return 'cuda' if torch.cuda.is_available() else 'cpu'


@pytest.fixture(params=['torch', 'triton'])
def backend_device(request, select_backend):
    """Selects each back end in turn, and gives a device on which it runs."""
    select_backend(request.param)
    return request.getfixturevalue('kernel_device') if request.param == 'triton' else 'cpu'
