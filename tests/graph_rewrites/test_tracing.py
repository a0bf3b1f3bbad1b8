import logging
import re

import pytest
from hard_cases import CASES

from ort_triton.cli.commands import main
from ort_triton.graph_rewrites import rewrite_model
from ort_triton.graph_rewrites.pipeline import conversion_for, passes, probing_passes
from ort_triton.graph_rewrites.tracing import pass_name

from support.graphs import parse_model


def dense(width=5):
    return parse_model(
        "(float[N,4] x) => (y) { p = MatMul(x, w)  same = Identity(p)  y = Relu(same) }",
        w=(4, width),
    )


def test_each_pass_leaves_a_small_file_that_shows_its_work(tmp_path):
    (path := tmp_path / "dense.onnx").write_bytes(dense(100_000).SerializeToString())
    folder = tmp_path / "new/passes"
    assert main(["rewrite", str(path), "--dump-dir", str(folder)]) == 0
    files = sorted(folder.iterdir())
    assert [file.stem[3:] for file in files] == ["input", *map(pass_name, passes())]
    assert max(file.stat().st_size for file in files) < 1000
    texts = {file.stem[3:]: file.read_text() for file in files}
    assert "Identity(p)" in texts["input"] and "Identity" not in texts["simplify"]
    assert "p: FLOAT[N,100000] = MatMul(x, w: FLOAT[4,100000])" in texts["simplify"]
    assert "ort_triton.FusedMatMul(" in texts["fuse"]


@pytest.mark.parametrize("name", CASES)
def test_dumping_does_not_change_the_result(name, tmp_path):
    model = CASES[name]().model
    assert rewrite_model(model, dump_dir=tmp_path).model == rewrite_model(model).model


def test_a_name_cannot_start_a_line_of_its_own(tmp_path):
    model = dense()
    model.graph.node[0].name = "a\nb\x1b"
    rewrite_model(model, dump_dir=tmp_path)
    lines = (tmp_path / "00-input.txt").read_text().splitlines()
    assert len(lines) == 5 and lines[1].endswith(r"# a\nb\x1b")


def test_each_pass_logs_its_time_and_node_count(caplog):
    with caplog.at_level(logging.DEBUG, "ort_triton"):
        rewrite_model(dense())
    logged = [re.fullmatch(r"\d\d (\w+): [\d.]+ ms, (\d) nodes", line) for line in caplog.messages]
    assert [match[1] for match in logged] == list(map(pass_name, passes()))
    assert (logged[0][2], logged[-1][2]) == ("3", "1")


def test_every_pass_has_a_name_that_suits_a_file():
    fp16 = conversion_for("fp16")
    for run_pass in (*passes(fp16, True), *probing_passes(fp16, True)):
        assert re.fullmatch(r"[A-Za-z][\w.]+", pass_name(run_pass))
