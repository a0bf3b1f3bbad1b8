import subprocess
import sys

import numpy as np
import pytest
from hard_cases import CASES

from ort_triton.graph_rewrites import rewrite_model

from support.graphs import assert_equivalent, op_counts, parse_model
from support.normalising import normalise


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", CASES)
def test_hard_case_survives_normalisation(name, precision):
    case = CASES[name]()
    result = normalise(case.model, precision=precision)
    assert_equivalent(result.model, case.model, case.feeds, computed_in=precision and np.float16)


@pytest.mark.parametrize("name", CASES)
def test_rewriting_is_pure_and_idempotent(name):
    case = CASES[name]()
    original = case.model.SerializeToString()
    once = rewrite_model(case.model).model
    assert case.model.SerializeToString() == original
    twice = rewrite_model(once).model
    assert twice.SerializeToString() == once.SerializeToString()
    assert_equivalent(twice, case.model, case.feeds)


def test_other_processes_get_the_same_bytes_without_torch_or_triton(tmp_path, monkeypatch):
    for name, make in CASES.items():
        (tmp_path / name).write_bytes(make().model.SerializeToString())
    script = """import hashlib, sys
from ort_triton.graph_rewrites import rewrite_model
for path in sys.argv[1:]:
    for precision in (None, "fp16"):
        result = rewrite_model(path, precision=precision)
        content = result.model.SerializeToString() + str(result.report).encode()
        print(path, precision, hashlib.sha256(content).hexdigest())
assert not {"torch", "triton"} & sys.modules.keys()"""
    printed = []
    for seed in ("1", "2"):
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        command = [sys.executable, "-c", script, *CASES]
        printed.append(subprocess.check_output(command, cwd=tmp_path, text=True).splitlines())
    assert len(printed[0]) == 2 * len(CASES)
    assert printed[0] == printed[1]


def test_chains_longer_than_the_recursion_limit():
    length = sys.getrecursionlimit() + 100
    chain = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(length))
    text = f"(float[N] v0) => (int64 y) {{ {chain}  s = Shape(v{length})  y = Size(s) }}"
    assert op_counts(rewrite_model(parse_model(text)).model) == {}


def test_unknown_precision_is_refused():
    with pytest.raises(ValueError, match="not 'half'"):
        rewrite_model(b"", precision="half")
