"""`ort-triton compile` on a model folder of onnxruntime-genai, and that program on the result."""

import json
import subprocess

import onnx
import pytest

from ort_triton.bundles import compiling
from ort_triton.bundles.genai import CONFIG, GenaiFolder
from ort_triton.cli.commands import main
from ort_triton.models.feeds import random_feeds
from ort_triton.warming.input_shapes import Axes

from support.bundles import LIBRARY, copy_of, for_the_cpu, job, run_jobs
from support.genai_folders import genai_folder, masked_decoder
from support.hand_made import ROOT
from support.sessions import run_python

PROGRAMS = ROOT / ".venv" / "programs" / "bin" / "python"
# Other tests compile these kernels, which would take half a minute. The mock driver runs none.
COMPILE = """import os, sys
os.environ["ORT_TRITON_CACHE"] = sys.argv[1]
from ort_triton.cli.commands import main
from ort_triton.ep.compile import compiler, variants

compiler.compile_ahead = list
variants.Variant.compile = lambda _: variants.Binary("kernel", 4, 0, 0, b"\\x7fELF" + bytes(60))
sys.exit(main(["compile", *sys.argv[2:]]))"""
GENERATE = """import sys
import numpy as np
import onnxruntime_genai as og

for folder in sys.argv[1:]:
    config = og.Config(folder)
    config.clear_providers()
    model = og.Model(config)
    parameters = og.GeneratorParams(model)
    parameters.set_search_options(max_length=8, min_length=8)
    generator = og.Generator(model, parameters)
    generator.append_tokens(np.int32([5, 6]))
    while not generator.is_done():
        generator.generate_next_token()
    print(*generator.get_sequence(0), sep=",")
assert "/bundle/libort_triton.so" in open("/proc/self/maps").read()"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("genai")
    source = genai_folder(folder / "source", log_id="mine")
    sizes = "--batch=1", "--dim=max_length=8", "--dim=prompt_length=2", "--gpu=h100"
    command = "-c", COMPILE, folder / "cache", source, "-o", folder / "bundle", *sizes
    done = run_python(*command, without_kernels=True)
    assert done.returncode == 0 and not done.stderr, done.stderr
    assert "batch=1, prompt_length up to 2, max_length up to 8" in done.stdout
    return folder / "bundle"


def test_the_bundle_is_a_model_folder_that_names_the_library(bundle):
    files = {CONFIG, "tokenizer.json", "model.onnx", "plans.bin", LIBRARY}
    assert json.loads((bundle / "manifest.json").read_text())["files"].keys() == files
    before, after = (
        json.loads((f / CONFIG).read_text()) for f in (bundle.parent / "source", bundle)
    )
    before["model"]["decoder"]["session_options"] = {
        "log_id": "mine",
        "provider_options": [{"cuda": {}}],
        "custom_ops_library": LIBRARY,
    }
    assert after == before
    nodes = onnx.load(bundle / "model.onnx").graph.node
    assert [node.op_type for node in nodes if node.domain] == ["FusedRegion"]


def test_it_has_plans_for_prompts_and_steps_however_the_caches_are_bound(bundle, tmp_path):
    runs = [(2, 8, 2), (1, 8, 3), (1, 8, 8), (2, 0, 2), (1, 2, 3)]
    named = ({"new": new, "past": past, "total": total} for new, past, total in runs)
    sizes = [each | {"batch": 1, "kv_cache_dim": 16} for each in named]
    [outcome] = run_jobs(job(copy_of(bundle, tmp_path / "copy", for_the_cpu), sizes=sizes))
    assert outcome["error"] is None and outcome["imported"] == []
    assert [(logits[1], keys[2]) for logits, keys, _ in outcome["each"]] == [
        (new, max(past, total)) for new, past, total in runs
    ]
    assert len(outcome["launch"]) >= 6 * len(runs)


def test_onnxruntime_genai_says_the_same_with_the_bundle(bundle, monkeypatch):
    finding = [PROGRAMS, "-c", "import onnxruntime_genai"]
    if not PROGRAMS.exists() or subprocess.run(finding, capture_output=True).returncode:
        pytest.skip("`make programs` installs onnxruntime-genai")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # Its CPU package runs the bodies.
    command = [PROGRAMS, "-c", GENERATE, bundle.parent / "source", bundle]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    stock, ours = (line.split(",") for line in done.stdout.split())
    assert ours == stock and len(stock) == 8 and len(set(stock)) > 3


def test_by_default_it_covers_all_that_the_config_allows(tmp_path):
    axes = GenaiFolder.at(genai_folder(tmp_path / "model")).axes(
        Axes.of(None, None, None, ()), False
    )
    assert str(axes) == "batch=(1-8), prompt_length up to 32, max_length up to 32"

    def lengths(*point):
        feeds = random_feeds(masked_decoder(), **axes.sizing(point))
        return feeds["attention_mask"].shape[1], feeds["past_key_values.0.key"].shape[2]

    assert [lengths(binding, 1, 4, 20) for binding in range(3)] == [(20, 16), (20, 20), (12, 20)]
    assert [lengths(binding, 2, 4, 20) for binding in range(3)] == [(4, 0), (20, 20), (4, 20)]


def test_a_windowed_cache_becomes_a_whole_one(tmp_path):
    folder, model = genai_folder(tmp_path / "model"), masked_decoder()
    [attention] = (node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    window = {"local_window_size": 4, "sliding_window_cache": 1}
    attention.attribute.extend(onnx.helper.make_attribute(*pair) for pair in window.items())
    onnx.save(model, folder / "model.onnx")
    config = (folder / CONFIG).read_text()
    (folder / CONFIG).write_text(config.replace('"filename"', '"sliding_window": {}, "filename"'))

    with pytest.warns(UserWarning, match="1 layer.* takes more memory"):
        saved = GenaiFolder.at(folder).with_whole_caches(tmp_path).read_bytes()
    assert [name.encode() in saved for name in window] == [True, False]
    GenaiFolder.at(folder).complete(tmp_path)
    assert "sliding_window" not in (tmp_path / CONFIG).read_text()


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ('"search"', "search", [], "is not JSON"),
        ('"head_size": 16', '"head_size": "16"', [], "model.decoder.head_size is missing or not"),
        ('"model.onnx"', '"absent.onnx"', [], "absent.onnx: cannot be read"),
        ('"provider_options": []', '"custom_ops_library": "a.so"', [], "already loads the library"),
        ('"filename"', '"pipeline": [{}], "filename"', [], "a pipeline of several models"),
        ("", "", ["--dim", "new=4"], "are its batch, prompt_length and max_length"),
    ],
)
def test_a_folder_that_cannot_be_compiled_is_one_line(
    old, new, options, message, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(compiling, "target", lambda gpu: None)
    config = genai_folder(tmp_path / "model") / CONFIG
    config.write_text(config.read_text().replace(old, new))
    target = ["-o", str(tmp_path / "bundle"), "--gpu", "h100"]
    assert main(["compile", str(config.parent), *target, *options]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "bundle").exists()
