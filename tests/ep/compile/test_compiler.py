"""Compiling for a made-up GPU, in processes that are interrupted or find a damaged cache."""

import os
import pty
import signal
import subprocess
import sys
import termios
import time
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

needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


@pytest.fixture(autouse=True)
def _empty_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_TRITON_CACHE", str(tmp_path / "ours"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@needs_two_cores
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
        [helper] = children_of(process.pid)
        workers = children_of(helper)
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
    os.close(screen)
    assert len(workers) == 2
    wait_for_end_of(helper, *workers)
    assert len(list((tmp_path / "ours" / "kernels").iterdir())) < 20


@needs_two_cores
def test_workers_serve_a_daemons_thread_and_leave_nothing_behind(tmp_path, monkeypatch):
    script = """import multiprocessing, os, threading
print("started", flush=True)

def compile_some():
    wanted = list(variants(4))
    compiler.Variant.compile = None  # Only a worker can.
    thread = threading.Thread(target=compiler.compile_ahead, args=[wanted])
    thread.start(), thread.join()
    print(all(map(compiler.cached, wanted)))
    try:
        os.wait()
    except ChildProcessError:
        print("alone")

daemon = multiprocessing.get_context("fork").Process(target=compile_some, daemon=True)
daemon.start(), daemon.join()"""
    (tmp_path / "unguarded.py").write_text(VARIANTS + script)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.delenv("TRITON_CACHE_DIR")
    for name in ("TRITON_HOME", "TMPDIR"):
        monkeypatch.setenv(name, str(scratch))
    result = run_python(tmp_path / "unguarded.py")
    assert (result.stdout.split(), result.stderr) == (["started", "True", "alone"], "")
    assert not list(scratch.iterdir())


@needs_two_cores
@pytest.mark.parametrize("victim", ["worker", "helper", "caller"])
def test_the_others_end_when_one_process_is_killed(victim, tmp_path, monkeypatch):
    script = """compiler._MAX_WORKERS = 2
wanted = list(variants(100))
compiler.compile_ahead(wanted)
assert not all(map(compiler.cached, wanted))
assert compiler.compiled(wanted[-1]).cubin"""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with subprocess.Popen([sys.executable, "-c", VARIANTS + script]) as caller:
        workers = []
        while len(workers) < 2:
            assert caller.poll() is None
            time.sleep(0.05)
            for helper in children_of(caller.pid):
                workers = children_of(helper)
        pids = {"worker": workers[0], "helper": helper, "caller": caller.pid}
        os.kill(pids[victim], signal.SIGKILL)
        assert caller.wait(120) == (-signal.SIGKILL if victim == "caller" else 0)
    wait_for_end_of(helper, *workers)
    assert len(list(tmp_path.glob("triton/*"))) < 20


def parent_of(pid):
    """None if the process has ended."""
    try:
        state, parent, *_ = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else int(parent)


def children_of(parent):
    return [pid for f in Path("/proc").glob("[0-9]*") if parent_of(pid := int(f.name)) == parent]


def wait_for_end_of(*pids):
    deadline = time.monotonic() + 120
    while any(map(parent_of, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_neither_cache_is_executed_or_unpickled_whatever_it_holds(tmp_path):
    script = """import pickle, shutil
from pathlib import Path

folder, events = Path(sys.argv[1]), []

def audit(event, arguments):
    from_cache = event in ("compile", "import", "ctypes.dlopen") and str(folder) in str(arguments)
    if from_cache or event == "pickle.find_class":
        events.append(event)

def compile_afresh():
    compiler.binaries.clear()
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
