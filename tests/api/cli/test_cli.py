import numpy as np
import onnx
import pytest

from ort_triton import InferenceSession, ep, rewrite_model
from ort_triton.cli.commands import main
from ort_triton.ep.compile import cache
from ort_triton.ep.cuda import targets
from ort_triton.ep.planning import choices
from ort_triton.session import providers

from support.fp16_cases import OVERFLOWING
from support.graphs import assert_equivalent, op_counts, random_feed
from support.sessions import assert_runs_like, open_session, run_python, small_cnn, small_gemm


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "my modèl.onnx"
    onnx.save(small_cnn(), path)
    return path


def error_line(capsys, *arguments):
    assert main(list(map(str, arguments))) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("ort-triton: ")
    return line


def test_rewrite_imports_neither_torch_nor_triton(path):
    result = run_python("-X", "importtime", "-m", "ort_triton", "rewrite", path)
    assert result.returncode == 0, result.stderr
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "onnx" in imported
    assert not {"torch", "triton"} & imported
    output = path.with_name("my modèl.triton.onnx")
    assert "Fused:" in result.stdout and f"Wrote {output}" in result.stdout
    assert_equivalent(onnx.load(output), small_cnn())


def test_rewrite_to_a_named_file_in_fp16(path):
    output = path.with_name("half.onnx")
    assert main(["rewrite", str(path), "-o", str(output), "--precision", "fp16"]) == 0
    model = onnx.load(output)
    assert op_counts(model)["FusedConv"] == 2
    assert any(w.data_type == onnx.TensorProto.FLOAT16 for w in model.graph.initializer)


def test_rewrite_with_samples_and_names(tmp_path, capsys):
    model, (_, wild) = OVERFLOWING["residual_stream_before_a_norm"]()
    onnx.save(model, path := tmp_path / "model.onnx")
    np.savez(samples := tmp_path / "samples.npz", x=wild["x"].astype(np.float64))
    command = ["rewrite", str(path), "--precision=fp16", f"--sample-inputs={samples}"]
    assert main([*command, "--keep-fp32=h"]) == 0
    report = capsys.readouterr().out
    assert "MatMul: its values are too large for fp16 (o)" in report
    assert "MatMul: it was named (h)" in report
    np.savez(samples, y=wild["x"])
    assert "'y'" in error_line(capsys, *command)


def with_data_at(location):
    model = small_gemm()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


BAD_FILES = {
    "No such file": None,
    "is empty": b"",
    "not an ONNX model": b"not a model",
    "truncated": small_gemm().SerializeToString()[:-100],
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "is missing": with_data_at("absent.data"),
    "outside the model's folder": with_data_at("../weights.data"),
}


@pytest.mark.parametrize("command", ["rewrite", "tune", "compile -o bundle --gpu h100"])
@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_model_is_one_line(command, cause, tmp_path, capfd, monkeypatch):
    for module in (ep, targets):
        monkeypatch.setattr(module, "execution_mode", lambda: ep.Mode.CUDA)
    monkeypatch.setattr(providers, "_say_once", lambda message: None)  # That there is no GPU.
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "bad modèl.onnx"
    if BAD_FILES[cause] is not None:
        path.write_bytes(BAD_FILES[cause])
    assert cause in error_line(capfd, *command.split(), path).partition(f"{path}: ")[2]
    assert list(tmp_path.iterdir()) == [path] * path.exists()


@pytest.mark.parametrize("command", ["validate", "bench --device cpu"])
def test_commands_for_many_models_name_each_bad_one(command, tmp_path, capfd):
    files = {cause: tmp_path / f"bad modèl {n}.onnx" for n, cause in enumerate(BAD_FILES) if n}
    for cause, path in files.items():
        path.write_bytes(BAD_FILES[cause])
    name, *options = command.split()
    assert main([name, *map(str, files.values()), *options]) == 1
    printed = "".join(capfd.readouterr())
    assert "Traceback" not in printed
    for cause, path in files.items():
        assert any(cause in line.partition(f"{path}: ")[2] for line in printed.splitlines())


@pytest.mark.parametrize("cause", list(BAD_FILES)[1:])
def test_bench_serving_stops_at_a_bad_model(cause, path, capsys):
    path.write_bytes(BAD_FILES[cause])
    assert cause in error_line(capsys, "bench-serving", "resnet50", path).partition(f"{path}: ")[2]


def test_a_shape_too_large_for_memory_is_one_line(path, capsys, monkeypatch):
    monkeypatch.setattr(targets, "execution_mode", lambda: ep.Mode.BODIES)
    options = "-o", path.with_name("bundle"), "--gpu", "h100", "--batch", 10**15
    assert "allocate" in error_line(capsys, "compile", path, *options)
    assert list(path.parent.iterdir()) == [path]


def test_an_output_that_cannot_be_written_is_one_line(path, capsys):
    before = path.read_bytes()
    assert path.name in error_line(capsys, "rewrite", path, "-o", path / "out.onnx")
    assert path.read_bytes() == before


def test_tune_without_a_gpu_is_one_line(path, capsys, monkeypatch):
    monkeypatch.setattr(ep, "execution_mode", lambda: ep.Mode.BODIES)
    assert "NVIDIA GPU" in error_line(capsys, "tune", path)


@pytest.mark.gpu
def test_tune_stores_winners_that_new_sessions_use(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("ORT_TRITON_CACHE", str(tmp_path / "cache"))
    model, path = small_gemm(), tmp_path / "my modèl.onnx"
    onnx.save(model, path)
    assert main(["tune", str(path), "--batch=4", "--precision=fp16", "--compare-all"]) == 0
    assert str(tmp_path / "cache") in capsys.readouterr().out
    with ep.record_nodes() as nodes:
        opened = InferenceSession(path, precision="fp16")
        assert_runs_like(opened, model, random_feed(model, N=4), "float16")
        saved = open_session(rewrite_model(model, precision="fp16").model)
        assert_runs_like(saved, model, random_feed(model, N=4), "float16")
    winners = [(call, cache.read("tuning", choices.key_of(call, call.plan()))) for _, call in nodes]
    tuned = [(call, winner) for call, winner in winners if len(call.plan().candidates) > 1]
    assert tuned
    assert all(choices.best_plan(call).choice.encode() == winner for call, winner in tuned)
    assert all(profile.seconds > 0 for profile in ep.profile(nodes))
