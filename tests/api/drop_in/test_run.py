"""`ort-triton run`, in processes of its own. These run the nodes' bodies, which start sooner."""

import json
import os
import signal
import subprocess
import sys
import venv

import onnx
import pytest

from ort_triton.cli.commands import _parser

from support.graphs import parse_model
from support.sessions import small_gemm

RUN = [sys.executable, "-m", "ort_triton", "run"]
FACTS = """import json, sys
print(json.dumps([__name__, sys.argv, sys.path, sys.stdin.read()]))
sys.exit(7)"""
WORKERS = """import multiprocessing, subprocess, sys
from onnxruntime import InferenceSession

def serve():
    session = InferenceSession("model.onnx", providers=["CUDAExecutionProvider"])
    return session.report.fused.total()

if __name__ == "__main__":
    INSTALL
    for method in sys.argv[1:]:
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(method, pool.apply(serve), flush=True)
    subprocess.run([sys.executable, "-c", "import app; print('plain', app.serve())"], check=True)
    assert "ort_triton.ep" not in sys.modules, "a parent that may fork has looked for a GPU"
"""
MY_OPS = """import ort_triton
print("imported", flush=True)

@ort_triton.register_op
def Folded(plan, x):
    plan.launch(kernel, x.size, x, plan.output(x.shape))

import triton
import triton.language as tl

@triton.jit
def kernel(x, y):
    tl.store(y + tl.program_id(0), -tl.abs(tl.load(x + tl.program_id(0))))

ort_triton.register_pattern('<opset_import: ["": 18]> Folded (x) => (y) { a = Abs(x)  y = Neg(a) }')
"""
MOVING = """import multiprocessing, os, sys
from onnxruntime import InferenceSession

def serve(provider):
    session = InferenceSession("../model.onnx", providers=[provider])
    return getattr(session, "report", None) and session.report.fused["Folded"]

if __name__ == "__main__":
    os.chdir("elsewhere")
    print(serve("CPUExecutionProvider"), flush=True)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(serve, ["CUDAExecutionProvider"] * 2))
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def finish(*command):
    return subprocess.run(command, input="typed", capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("program", [["app.py"], ["-m", "app"]])
def test_a_program_sees_what_it_would_under_python(tmp_path, program):
    (tmp_path / "app.py").write_text(FACTS)
    arguments = [*program, "--precision", "int4", "--", "-m", "-h", "", "a b"]
    ours, plain = finish(*RUN, "--no-cuda-graph", *arguments), finish(sys.executable, *arguments)
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, plain.stdout, "")
    assert json.loads(ours.stdout)[1][1:] == arguments[len(program) :]


def test_a_program_is_the_process_that_was_started(tmp_path):
    (tmp_path / "app.py").write_text("import os; print(os.getpid(), flush=True); input()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*RUN, "app.py"], **pipes) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
        assert process.wait() == -signal.SIGTERM


def test_a_program_without_onnx_runtime_imports_nothing_else_that_is_installed():
    code = "import sys; print(*{name.partition('.')[0] for name in sys.modules})"
    plain = finish(sys.executable, "-c", code).stdout.split()
    ours = finish(*RUN, "env", sys.executable, "-c", code).stdout.split()
    assert {*ours} - {*plain} - sys.stdlib_module_names == {"ort_triton"}


@pytest.mark.parametrize(
    ("command", "install", "methods"),
    [
        ([*RUN, "--precision", "fp16"], "pass", ["fork", "spawn"]),
        ([sys.executable], "__import__('ort_triton').install(precision='fp16')", ["forkserver"]),
    ],
    ids=["run", "install"],
)
def test_workers_are_served_with_the_same_options(tmp_path, command, install, methods):
    onnx.save(small_gemm(), "model.onnx")
    (tmp_path / "app.py").write_text(WORKERS.replace("INSTALL", install))
    finished = finish(*command, "app.py", *methods)
    assert finished.returncode == 0, finished.stderr
    assert [line.split()[0] for line in finished.stdout.splitlines()] == [*methods, "plain"]
    assert ["for fp16" in line for line in finished.stderr.splitlines()] == [True] * (
        len(methods) + 1
    )


@pytest.fixture
def _a_pattern_and_its_model(tmp_path):
    onnx.save(parse_model("(float[N] x) => (y) { a = Abs(x)  y = Neg(a) }"), "model.onnx")
    (tmp_path / "my_ops.py").write_text(MY_OPS)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/app.py").write_text(MOVING)


@pytest.mark.usefixtures("_a_pattern_and_its_model")
@pytest.mark.parametrize("source", ["my_ops.py", "my_ops"])
def test_a_worker_imports_patterns_for_its_first_session(source):
    finished = finish(*RUN, "--import", source, "elsewhere/app.py")
    assert finished.stdout.splitlines() == ["None", "imported", "[1, 1]"], finished.stderr


@pytest.mark.usefixtures("_a_pattern_and_its_model")
def test_an_import_that_fails_gives_stock_sessions():
    finished = finish(*RUN, "--import", "absent", "elsewhere/app.py")
    assert finished.stdout.splitlines() == ["None", "[None, None]"], finished.stderr
    assert finished.stderr.count("left to ONNX Runtime: ValueError: cannot import 'absent'") == 2


@pytest.mark.usefixtures("_a_pattern_and_its_model")
def test_the_rewrite_command_imports_them_too():
    finish(*RUN[:-1], "rewrite", "model.onnx", "--import", "my_ops.py").check_returncode()
    assert [node.op_type for node in onnx.load("model.triton.onnx").graph.node] == ["Folded"]


def test_another_sitecustomize_still_runs(tmp_path, monkeypatch):
    (folder := tmp_path / "site").mkdir()
    (folder / "sitecustomize.py").write_text("import onnxruntime; print('first')")
    monkeypatch.setenv("PYTHONPATH", str(folder))
    (tmp_path / "app.py").write_text(
        "import sitecustomize as s; print(s.__file__, s.onnxruntime.InferenceSession.run.__code__)"
    )
    *_, first, line = finish(*RUN, "app.py").stdout.splitlines()
    assert first == "first" and line.startswith(str(folder)) and "patches.py" in line


def test_a_python_without_ort_triton_is_undisturbed(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    finished = finish(*RUN, "env", tmp_path / "other/bin/python", "-c", "print(1)")
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "1\n", "")


def test_a_program_whose_files_hide_our_imports_gets_the_stock_session(tmp_path):
    onnx.save(small_gemm(), "model.onnx")
    (tmp_path / "onnx_ir.py").write_text("raise ImportError('mine')")
    (tmp_path / "app.py").write_text(
        "import onnxruntime as ort\n"
        "session = ort.InferenceSession('model.onnx', providers=['CUDAExecutionProvider'])\n"
        "assert session.report is None"
    )
    finished = finish(*RUN, "app.py")
    assert finished.returncode == 0 and "left to ONNX Runtime: ImportError: mine" in finished.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["--keep-fp32", "a", "app.py"], "needs precision"),
        (["--import", "a.py", "app.py"], "no such file"),
    ],
)
def test_bad_options_stop_before_the_program(arguments, message, capsys):
    args, before = _parser().parse_args(["run", *arguments]), dict(os.environ)
    with pytest.raises(SystemExit, match="2"):
        args.run(args)
    assert message in capsys.readouterr().err and os.environ == before
