"""The samples of docs/libraries.md, on the real libraries and models, with us and without.

With no GPU, MiniLM's kernels run in the interpreter. The far larger work of RapidOCR and piper runs
as the rewritten nodes' bodies. The models that are not in a wheel come from Hugging Face.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support.hand_made import ROOT
from support.kernels import ON_GPU

PYTHON = ROOT / ".venv" / "programs" / "bin" / "python"
SAMPLE = re.compile(r"^## (\S+)\n.*?^```python\n(.*?)^```", re.S | re.M)
SAMPLES = dict(SAMPLE.findall((ROOT / "docs" / "libraries.md").read_text()))
TEXT = ["Fused kernels", "read this page"]

pytestmark = pytest.mark.skipif(not PYTHON.exists(), reason="`make programs` installs them")


def results_of(folder, libraries, names, sessions, may_interpret=False):
    """For each of the samples' variables, its value under `ort-triton run` and under Python."""
    saving = f"import numpy; numpy.savez('results', {', '.join(names)})"
    (folder / "app.py").write_text("\n".join([*map(SAMPLES.get, libraries), saving]))
    environment = os.environ | {"NVIDIA_TF32_OVERRIDE": "0"}
    environment |= {} if may_interpret else {"TRITON_INTERPRET": "0"}
    ours = r"\([1-9]\d+ fused\); running " + "Triton kernels" * (may_interpret or ON_GPU)
    results = []
    for launcher, served in ((["-m", "ort_triton", "run"], sessions), ([], 0)):
        command = [PYTHON, *launcher, "app.py"]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        lines = re.findall(r"^ort-triton: .*", done.stderr, re.M)
        assert len(lines) == served and all(re.search(ours, line) for line in lines)
        with np.load(folder / "results.npz") as saved:
            results.append(list(saved.values()))
    return zip(*results, strict=True)


def test_every_sample_is_tested():
    assert list(SAMPLES) == ["Optimum", "sentence-transformers", "RapidOCR", "piper"]


def test_optimum_and_sentence_transformers_give_the_same_embeddings(tmp_path):
    libraries, names = ["Optimum", "sentence-transformers"], ["states", "embeddings"]
    for ours, stock in results_of(tmp_path, libraries, names, sessions=2, may_interpret=True):
        assert stock.shape[-1] == 384
        np.testing.assert_allclose(ours, stock, atol=1e-4)


def test_optimum_generates_the_same_text(tmp_path):
    command = [PYTHON, "-m", "ort_triton", "run", Path(__file__).with_name("generating.py")]
    environment = os.environ | {"NVIDIA_TF32_OVERRIDE": "0", "TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = re.findall(r"^ort-triton: .*", done.stderr, re.M)
    assert len(lines) == 8 and all(re.search(r"\([1-9]\d* fused\)", line) for line in lines)
    said = json.loads(done.stdout)
    assert list(said) == ["llama", "whisper"]
    for stock, unbound, bound in said.values():
        assert stock == unbound == bound and len(set(stock[0])) > 2


def test_rapidocr_reads_the_same_text(tmp_path):
    from PIL import Image, ImageDraw, ImageFont

    page, font = Image.new("RGB", (400, 400), "white"), ImageFont.load_default(32)
    ImageDraw.Draw(page).multiline_text((20, 20), "\n".join(TEXT), "black", font, spacing=30)
    page.save(tmp_path / "page.png")
    [(ours, stock)] = results_of(tmp_path, ["RapidOCR"], ["lines"], sessions=3)
    assert list(ours) == list(stock) == TEXT


def test_piper_gives_the_same_audio(tmp_path):
    from huggingface_hub import hf_hub_download

    for name in ("en_US-ljspeech-medium.onnx", "en_US-ljspeech-medium.onnx.json"):
        path = hf_hub_download("rhasspy/piper-voices", f"en/en_US/ljspeech/medium/{name}")
        (tmp_path / name).symlink_to(path)
    [(ours, stock)] = results_of(tmp_path, ["piper"], ["audio"], sessions=1)
    assert stock.size > 10_000 and stock.std() > 0.01
    np.testing.assert_allclose(ours, stock, atol=1e-3)
