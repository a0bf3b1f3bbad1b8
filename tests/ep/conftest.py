import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from ort_triton.ops.planning import registry

from support.kernels import ON_GPU


@pytest.fixture(scope="module")
def compiling():
    """`compiling(job, *args)` runs a job in a process that does not use the interpreter."""
    if ON_GPU:
        yield lambda job, *args: job(*args)
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET")
            pool.submit(int).result()
        yield lambda job, *args: pool.submit(job, *args).result()


@pytest.fixture
def register(monkeypatch):
    """`register(name)(planner)` adds an op to the domain `user`, until the test ends."""
    monkeypatch.setattr(registry, "_ops", dict(registry.registered_ops()))
    return lambda name: registry.register_op(name, domain="user")
