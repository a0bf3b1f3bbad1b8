"""The example and the docs' code run as they are written, and the reference is complete."""

import re
import runpy
import shlex

import numpy as np
import onnx
import pytest

from ort_triton import ep, functional, rewrite_model
from ort_triton.cli import commands
from ort_triton.graph_rewrites.by_hand.op_bodies import RECIPES
from ort_triton.graph_rewrites.nodes.anchors import ANCHORS
from ort_triton.models.feeds import random_feeds
from ort_triton.ops.spec.formulas import FORMULAS

from support.genai_folders import genai_folder, masked_decoder
from support.graphs import parse_model, run_reference
from support.hand_made import ROOT
from support.sessions import run_python

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"])
IMAGES = "images = __import__('numpy').ones((2, 4, 16), 'float32')"
KERNELS_RAN = "assert ort_triton.ep.launch_count() > 0, 'no kernel ran'"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_rms_norm_example():
    pytest.importorskip("onnxscript", reason="PyTorch's exporter needs it")
    finished = run_python(ROOT / "examples" / "rms_norm.py")
    assert finished.returncode == 0, finished.stderr
    assert "matches PyTorch" in finished.stdout


def test_the_generation_example_says_what_the_model_says_of_the_whole_text(tmp_path):
    generate = runpy.run_path(str(ROOT / "examples" / "generate.py"))["generate"]
    launches, prompt = ep.launch_count(), [5, 6, 7]
    text = prompt + list(generate(genai_folder(tmp_path / "model"), prompt, capacity=5))
    assert len(text) == 6 and ep.launch_count() > launches
    model = masked_decoder()
    feed = random_feeds(model, {"new": 5, "past": 0}) | {"input_ids": np.array([text[:-1]])}
    assert run_reference(model, feed)[0][0, 2:].argmax(-1).tolist() == text[3:]


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def pages_with(language, but=()):
    pages = [page for page in PAGES if samples(page, language) and page.name not in but]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with("python", but=["libraries.md"])  # Those are in drop_in/test_libraries.py.
def test_the_samples_of_a_page_run_as_one_script(page, tmp_path):
    model = parse_model(
        "(float[batch,length,16] input) => (y) { p = MatMul(input, w)  y = Relu(p) }", w=(16, 16)
    )
    onnx.save(model, "model.onnx")
    rewrite_model(model, "model.triton.onnx")
    code = "\n".join(samples(page, "python"))
    if "decoder.onnx" in code:
        onnx.save(masked_decoder(), "decoder.onnx")
    before = [IMAGES] + ["import ort_triton"] * ("import ort_triton" not in code)
    after = [KERNELS_RAN] * bool(re.search(r"\.run\(|run_with_iobinding|functional", code))
    script = tmp_path / "samples.py"
    script.write_text("\n".join([*before, code, *after]))
    finished = run_python(script, without_kernels="compile_model" in code)
    assert finished.returncode == 0, finished.stderr


@pages_with("sh")
def test_the_commands_of_a_page_parse(page):
    """Most need a GPU, or minutes. Each command's own tests run it."""
    for line in "".join(samples(page, "sh")).replace("\\\n", "").splitlines():
        if line.startswith("ort-triton "):
            assert commands._parser().parse_args(shlex.split(line, comments=True)[1:]).run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for name, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        if section:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert section in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_reference_names_every_op_and_function():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "operators.md").read_text()))
    assert {*ANCHORS, *FORMULAS, *RECIPES, *functional.__all__} - words == set()
