"""Compiling for a made-up GPU, in processes that are interrupted or find a damaged cache."""

import os
import pty
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from support.sessions import run_python

VARIANTS = """import sys
import numpy as np
from ort_triton.ep.compile import compiler
from ort_triton.ep.host import executable
from ort_triton.ops.planning.plan import Device
from ort_triton.ops.planning.registry import Call, find_op
from ort_triton.ops.planning.tensor import Buffer, Role, Tensor
from ort_triton.ops.spec.node_format import Config

def variants(count):
    gpu = Device("H100", 90, 132, 227 * 1024, True)
    for depth in range(16, 16 + 16 * count, 16):
        shapes = enumerate([(16, depth), (depth, 16)])
        inputs = [Tensor.contiguous(Buffer(Role.INPUT, i), np.dtype("f2"), s) for i, s in shapes]
        plan = Call(find_op("FusedMatMul"), Config(), inputs, [], gpu).plan()
        yield executable.variants_of(plan)[0]
"""


@pytest.fixture(autouse=True)
def _empty_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_TRITON_CACHE", str(tmp_path / "ours"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_progress_shows_on_a_terminal_and_ctrl_c_leaves_no_worker(tmp_path):
    script = """import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
compiler._MAX_WORKERS = 2
try:
    compiler.compile_ahead(variants(100))
except KeyboardInterrupt:
    sys.exit(130)"""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with subprocess.Popen([sys.executable, "-c", VARIANTS + script], stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        while b"Compiling kernels" not in shown:
            shown += os.read(screen, 1024)
        workers = children_of(process.pid)
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
    os.close(screen)
    assert len(workers) == 2
    assert not any(worker.exists() for worker in workers)
    assert len(list((tmp_path / "ours" / "kernels").iterdir())) < 20


def children_of(parent):
    def is_child(folder):
        try:
            return (folder / "stat").read_text().rpartition(")")[2].split()[1] == str(parent)
        except OSError:
            return False

    return list(filter(is_child, Path("/proc").glob("[0-9]*")))


def test_neither_cache_is_executed_or_unpickled_whatever_it_holds(tmp_path):
    script = """import pickle, shutil
from pathlib import Path

folder, events = Path(sys.argv[1]), []

def audit(event, arguments):
    from_cache = event in ("compile", "import", "ctypes.dlopen") and str(folder) in str(arguments)
    if from_cache or event == "pickle.find_class":
        events.append(event)

def compile_afresh():
    compiler._binaries.clear()
    return compiler.compiled(*variants(1))

first = compile_afresh()
sys.addaudithook(audit)
assert compile_afresh() == first
shutil.rmtree(folder / "ours")
assert compile_afresh() == first
for content, pattern in ((b"[]", "*.json"), (pickle.dumps(Path()), "*")):
    for path in [*folder.glob(f"triton/*/{pattern}"), *folder.glob("ours/*/*")]:
        path.write_bytes(content)
    assert compile_afresh() == first
print(events)
pickle.loads(content)
print(events[0])"""
    result = run_python("-c", VARIANTS + script, tmp_path)
    assert result.stdout.split() == ["[]", "pickle.find_class"], result.stderr
