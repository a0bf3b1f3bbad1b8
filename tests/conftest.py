"""Kernels run on the GPU where there is one, and in Triton's interpreter everywhere else."""

import gc
import os

import pytest

from ort_triton import ep

from support.stand_ins import fake_cuda

HAS_GPU = ep.execution_mode() is ep.Mode.CUDA
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.


def pytest_addoption(parser):
    parser.addoption("--first-cases", action="store_true", help="run one case of each test")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "fake_cuda(*capabilities): see support/stand_ins/fake_cuda.py"
    )
    # A session that falls back gives right answers, and would hide a failure of the rewriter.
    config.addinivalue_line("filterwarnings", "error:ort-triton serves this model as it is")


def pytest_collection_modifyitems(config, items):
    if config.getoption("first_cases"):
        firsts = {}
        for item in items:
            firsts.setdefault((item.path, item.originalname), item)
        items[:] = firsts.values()


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks all that torch and its like have imported.


def pytest_pyfunc_call(pyfuncitem):
    if (mark := pyfuncitem.get_closest_marker("fake_cuda")) and not fake_cuda.IS_ACTIVE:
        fake_cuda.run_apart(pyfuncitem, mark.args)
        return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keeps the user's tuning results out of the tests, and the tests' out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORT_TRITON_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ORT_TRITON_CACHE_MODELS", "none")  # Or a test could skip its rewrite.
        ep.preload_cuda_libraries()
        yield
