"""Under a profiler each launch lies in a range that names its node, in a bundle too."""

import importlib.metadata
from pathlib import Path

import onnx
import pytest

from support.bundles import RELEASE, build, copy_of, for_the_cpu, job, run_jobs
from support.sessions import custom_nodes

LAUNCHES = (RELEASE / "launches.txt").read_text().splitlines()


@pytest.fixture(scope="module")
def profiler(tmp_path_factory):
    packages = importlib.metadata.distributions()
    files = (file for each in packages if "nvtx" in each.name for file in each.files)
    header = next((file.locate() for file in files if file.match("nvtx3/nvToolsExt.h")), None)
    if header is None:
        pytest.skip("needs the NVTX headers that a CUDA build of torch brings")
    library, source = tmp_path_factory.mktemp("nvtx") / "profiler.so", Path(__file__).parent
    build("-shared", "-fPIC", "-I", header.parents[1], source / "profiler.cc", "-o", library)
    return str(library)


def log_of(folder, **changes):
    bundle = copy_of(RELEASE / "bundle", folder / "bundle", for_the_cpu)
    [outcome] = run_jobs(job(bundle, **changes))
    return outcome["launch"]


def test_each_launch_lies_in_its_nodes_range(profiler, tmp_path, monkeypatch):
    monkeypatch.setenv("NVTX_INJECTION64_PATH", profiler)
    inside, launches = "nothing", []
    for line in log_of(tmp_path, sizes=[2]):
        if line.startswith("launch in "):
            assert (inside == "nothing") != line.endswith(" nothing")
            inside = line.removeprefix("launch in ")
        else:
            launches.append((inside, line))
    nodes = custom_nodes(onnx.load(RELEASE / "bundle" / "model.onnx"))
    assert {name for name, _ in launches} == {f"{n.op_type} node '{n.name}'" for n in nodes}
    assert ([line for _, line in launches], inside) == (LAUNCHES, "nothing")


def test_a_node_that_fails_closes_its_range(profiler, tmp_path, monkeypatch):
    monkeypatch.setenv("NVTX_INJECTION64_PATH", profiler)
    opened, closed = log_of(tmp_path, sizes=[7])
    assert " node '" in opened and closed == "launch in nothing"


@pytest.mark.parametrize("other", [None, "/no/such/library.so", "libc.so.6"])
def test_a_profiler_that_refuses_or_is_none_changes_nothing(profiler, other, tmp_path, monkeypatch):
    monkeypatch.setenv("NVTX_INJECTION64_PATH", other or profiler)
    monkeypatch.setenv("PROFILER_REFUSES", "1")
    assert log_of(tmp_path, sizes=[2]) == LAUNCHES
