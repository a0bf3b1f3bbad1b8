"""examples/run_bundle.cc builds against ONNX Runtime's header, and runs a bundle with no Python."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

from ort_triton.ep.cuda.devices import device_at
from ort_triton.models.bench.serving.bundles import environment_for_cuda

from support.bundles import RELEASE, build, copy_of, for_the_cpu, with_mock_driver
from support.graphs import run_reference
from support.hand_made import ROOT


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """It links to the library that ORT's wheel has for hosts in C."""
    if not (include := os.environ.get("ORT_INCLUDE_DIR")):
        pytest.skip("set ORT_INCLUDE_DIR to the folder that has core/session/onnxruntime_cxx_api.h")
    folder, wheel = tmp_path_factory.mktemp("example"), Path(ort.__file__).parent / "capi"
    for library in wheel.glob("libonnxruntime*"):
        (folder / re.sub(r"(\.so\.1)\..*", r"\1", library.name)).symlink_to(library)
    source, program = ROOT / "examples" / "run_bundle.cc", folder / "run_bundle"
    headers = ["-isystem", f"{include}/core/session"]
    libraries = [folder / "libonnxruntime.so.1", f"-Wl,-rpath,{folder}"]
    build("-Wall", "-Wextra", "-Werror", *headers, source, *libraries, "-o", program)

    def run(bundle, size, environment):
        command = [program, bundle.name, str(size)]  # The library's path is then a relative one.
        return subprocess.run(
            command, cwd=bundle.parent, env=environment, capture_output=True, text=True
        )

    return run


def assert_prints_the_results(finished):
    assert finished.returncode == 0, finished.stderr
    zeros = {name: np.zeros_like(x) for name, x in np.load(RELEASE / "inputs.npz").items()}
    expected = run_reference(RELEASE / "bundle" / "model.onnx", zeros)
    printed = re.findall(r"shape ([\d ]+)(?:, first value (\S+))?", finished.stdout)
    for (shape, value), output in zip(printed, expected, strict=True):
        assert tuple(map(int, shape.split())) == output.shape
        if output.dtype == np.float32:
            assert float(value) == pytest.approx(output.flat[0], abs=2e-3)  # TF32 may be in use.


def test_without_a_gpu_it_runs_the_bodies(example, tmp_path):
    bundle = copy_of(RELEASE / "bundle", tmp_path / "my bündle")
    assert_prints_the_results(example(bundle, 2, with_mock_driver(capability=0)))


def test_with_a_driver_it_launches_the_kernels(example, tmp_path):
    bundle, log = copy_of(RELEASE / "bundle", tmp_path / "bundle", for_the_cpu), tmp_path / "log"
    finished = example(bundle, 2, with_mock_driver() | {"MOCK_LOG": str(log)})
    assert finished.returncode == 0, finished.stderr
    launches = [line for line in log.read_text().splitlines() if line.startswith("launch")]
    assert launches == (RELEASE / "launches.txt").read_text().splitlines()

    finished = example(bundle, 5, with_mock_driver())
    assert finished.returncode == 1 and "has no plan for the inputs" in finished.stderr


@pytest.mark.gpu
def test_on_a_gpu(example, tmp_path):
    if device_at(0, False).capability != 90:
        pytest.skip("the saved bundle needs compute capability 9.0")
    finished = example(copy_of(RELEASE / "bundle", tmp_path / "bundle"), 2, environment_for_cuda())
    assert_prints_the_results(finished)
    assert "Trying the CPU" not in finished.stderr
