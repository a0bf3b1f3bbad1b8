"""Kernels run on the GPU where there is one, and in Triton's interpreter everywhere else."""

import os

import pytest

from ort_triton import ep

HAS_GPU = ep.execution_mode() is ep.Mode.CUDA
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keeps the user's tuning results out of the tests, and the tests' out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORT_TRITON_CACHE", str(tmp_path_factory.mktemp("cache")))
        ep.preload_cuda_libraries()
        yield
