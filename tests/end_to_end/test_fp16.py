"""Models rewritten to fp16 give the original's answers, through their bodies and their kernels."""

import pytest

from ort_triton import ep, rewrite_model

from support.fp16_cases import DELICATE, OVERFLOWING, assert_near
from support.graphs import run_reference
from support.sessions import open_session


def on_kernels(model, feed):
    before = ep.launch_count()
    outputs = open_session(model).run(None, feed)
    assert ep.launch_count() > before
    return outputs


both_ways = pytest.mark.parametrize("run", [run_reference, on_kernels], ids=["bodies", "kernels"])


@both_ways
@pytest.mark.parametrize("name", DELICATE)
def test_delicate_values_stay_in_fp32(name, run):
    model, feeds = DELICATE[name]()
    rewritten = rewrite_model(model, precision="fp16").model
    for feed in feeds:
        assert_near(run(rewritten, feed), run_reference(model, feed))


@both_ways
@pytest.mark.parametrize("name", OVERFLOWING)
def test_samples_prevent_an_overflow(name, run):
    model, feeds = OVERFLOWING[name]()
    rewritten = rewrite_model(model, precision="fp16", sample_inputs=feeds).model
    for feed in feeds:
        assert_near(run(rewritten, feed), run_reference(model, feed))
