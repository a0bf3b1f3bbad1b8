"""The example and the docs' code run as they are written, and the reference is complete."""

import re

import pytest

from ort_triton import functional
from ort_triton.graph_rewrites.anchors import ANCHORS
from ort_triton.graph_rewrites.op_bodies import RECIPES
from ort_triton.ops.formulas import FORMULAS

from support.hand_made import ROOT
from support.sessions import run_python


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_rms_norm_example():
    pytest.importorskip("onnxscript", reason="PyTorch's exporter needs it")
    finished = run_python(ROOT / "examples" / "rms_norm.py")
    assert finished.returncode == 0, finished.stderr
    assert "matches PyTorch" in finished.stdout


@pytest.mark.parametrize("page", ["custom-ops.md", "operators.md"])
def test_the_samples_of_a_page_run_as_one_script(page, tmp_path):
    check = "assert ort_triton.ep.launch_count() > 1, 'no kernel ran'"
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.S | re.M)
    script = tmp_path / "samples.py"
    script.write_text("\n".join([*blocks, check]))
    finished = run_python(script)
    assert finished.returncode == 0, finished.stderr


def test_the_reference_names_every_op_and_function():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "operators.md").read_text()))
    assert {*ANCHORS, *FORMULAS, *RECIPES, *functional.__all__} - words == set()
