import re
import shutil

import pytest

from ort_triton import InferenceSession
from ort_triton.ep.compile import cache, compiler
from ort_triton.ep.planning import plans

from support.graphs import random_feed
from support.sessions import small_gemm


@pytest.mark.fake_cuda
def test_a_first_run_is_logged_printably_and_a_steady_one_not_at_all(caplog, capfd):
    model = small_gemm()
    model.graph.node[0].name = "dense\n\x1b[2J%s"
    feed = random_feed(model, N=2)

    def logged_by(session):
        caplog.clear()
        session.run(None, feed)
        return [each.getMessage() for each in caplog.records if each.threadName == "MainThread"]

    assert logged_by(InferenceSession(model)) == []
    assert capfd.readouterr().out == ""

    caplog.set_level("DEBUG", "ort_triton")
    compiler.binaries.clear()
    plans._foreseen.clear()
    shutil.rmtree(cache.folder() / cache.PLANS)
    best, general, *_, found, planned = logged_by(session := InferenceSession(model))
    for chosen in (best, general):
        assert re.fullmatch(r"FusedMatMul for .*: choice .*, from the planner", chosen)
    assert re.fullmatch(r"found kernel \w+ \(\w{8}\) in the cache", found)
    assert re.match(r"planned \w+ node '.*dense.*' for \[\[2, 16\], .* in [\d.]+ ms", planned)
    assert planned.isprintable()
    assert logged_by(session) == []
    assert logged_by(InferenceSession(model)) == []  # Its plans are in the cache now.

    *_, compiled, _ = logged_by(
        InferenceSession(model, None, [("CUDAExecutionProvider", {"use_tf32": 0})])
    )
    assert re.fullmatch(r"compiled (kernel \w+ \(\w{8}\)|\d of \d kernels) in [\d.]+ s.*", compiled)
