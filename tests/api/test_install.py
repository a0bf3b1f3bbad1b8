"""The package as a user gets it: built from its sdist, and installed away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.graphs import assert_outputs_agree, random_feed, run_reference
from support.sessions import small_gemm

ROOT = Path(__file__).parents[2]
FOLDERS = ["api", "ep", "graph_rewrites", "models", "ops"]
FILES = ["MANIFEST.in", "README.md", "pyproject.toml", "setup.py"]
JOB = """import numpy as np
import ort_triton

session = ort_triton.InferenceSession("model.triton.onnx")
np.save("y.npy", session.run(None, {"x": np.load("x.npy")})[0])
assert ort_triton.ep.launch_count() > 0
print(ort_triton.get_library_path())"""


def run(folder, *command):
    environment = os.environ | {"CXXFLAGS": "-O0", "NVIDIA_TF32_OVERRIDE": "0"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def build(kind, source, output):
    script = f"import sys, setuptools.build_meta as backend; backend.build_{kind}(sys.argv[1])"
    assert "would be ignored" not in run(source, sys.executable, "-c", script, output).stderr
    [built] = output.iterdir()
    return built


def modules_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.py")}


@pytest.fixture
def installed(tmp_path):
    """An environment with the wheel. It borrows our dependencies, but no editable install."""
    source, environment = tmp_path / "source", tmp_path / "environment"
    for name in FOLDERS:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    for name in FILES:
        shutil.copy(ROOT / name, source)
    shutil.unpack_archive(build("sdist", source, tmp_path / "sdist"), tmp_path / "unpacked")
    [unpacked] = (tmp_path / "unpacked").iterdir()
    wheel = build("wheel", unpacked, tmp_path / "wheel")

    venv.create(environment, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    shutil.unpack_archive(wheel, packages, "zip")
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"ort_triton"}
    assert modules_in(packages / "ort_triton") == {
        path if name == "api" else name / path
        for name in FOLDERS
        for path in modules_in(source / name)
    }
    borrowed = [path for path in sys.path if Path(path).name.endswith("-packages")]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    return environment


def test_the_wheel_runs_beside_a_users_own_models_and_ops(installed, tmp_path):
    project, python, model = tmp_path / "project", installed / "bin" / "python", small_gemm()
    for name in FOLDERS:
        (project / name).mkdir(parents=True)
        (project / name / "__init__.py").write_text("raise SystemExit('the wrong package')")
    feed = random_feed(model)
    onnx.save(model, project / "model.onnx")
    np.save(project / "x.npy", feed["x"])

    run(project, python, "-m", "ort_triton", "rewrite", "model.onnx")
    library = run(project, python, "-c", JOB).stdout.strip()
    assert Path(library).is_relative_to(installed)
    assert_outputs_agree([np.load(project / "y.npy")], run_reference(model, feed))
