import subprocess
import sys

import numpy as np
import pytest

from ort_triton.ep.cuda.context import Context
from ort_triton.models.bench.serving import machine


def test_serving_goes_on_while_a_child_computes():
    script = "import time\nwhile time.process_time() < 0.7: pass\nprint(flush=True)\ninput()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as child:
        assert not machine.outlast_background(list, 0.1)
        assert machine.outlast_background(list, 600)
        child.kill()
        assert child.stdout.read() == b"\n"


def pinned_growth(size):
    before, context = machine.pinned_bytes(), Context(0)
    with context.current():
        memory = np.zeros(size, np.uint8)
        context.call("cuMemHostRegister", memory.ctypes.data, size, 0)
        growth = machine.pinned_bytes() - before
        context.call("cuMemHostUnregister", memory.ctypes.data)
    return growth


@pytest.mark.fake_cuda
def test_the_driver_is_asked_what_is_pinned():
    assert pinned_growth(32 << 20) == pytest.approx(32 << 20, abs=1 << 20)


@pytest.mark.gpu
def test_registered_and_allocated_pinned_memory_is_seen():
    assert machine.gpu_bytes() > 0
    assert pinned_growth(32 << 20) == pytest.approx(32 << 20, abs=1 << 20)
    before, context = machine.pinned_bytes(), Context(0)
    with context.current():
        address = context.call("cuMemHostAlloc", 64 << 20, 0)
        assert machine.pinned_bytes() - before == pytest.approx(64 << 20, abs=2 << 20)
        context.call("cuMemFreeHost", address)
