"""Random graphs around every op give ONNX Runtime's results, through bodies and through kernels.

RANDOM_GRAPHS=20000 lengthens the test. One graph in twenty goes through the kernels.
"""

import itertools
import math
import os
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from ort_triton import ep, rewrite_model, warm_up
from ort_triton.ep.compile import compiler
from ort_triton.graph_rewrites.nodes.anchors import ANCHORS

from support.graphs import assert_outputs_agree, op_counts, parse_model, reference_session
from support.kernels import ON_GPU
from support.random_graphs import ROWS, random_graph
from support.sessions import custom_nodes, open_session

GRAPHS_PER_ROW = math.ceil(int(os.environ.get("RANDOM_GRAPHS", 400)) / len(ROWS))
FIRST_FEEDS = None if "RANDOM_GRAPHS" in os.environ else 1
FUSED = {*ANCHORS, "Attention", "Softmax"}

# On empty tensors, ONNX Runtime 1.30 ignores a reduction's negative axes and a Gemm's beta. On a
# GPU, cuDNN refuses them in the nodes that are left to it.
TRUSTS_EMPTY = not ort.__version__.startswith("1.30.")


def is_trusted(feed, on_gpu):
    return (TRUSTS_EMPTY and not on_gpu) or all(array.size for array in feed.values())


def assert_gives_results(session, case):
    for feed, expected in zip(case.feeds, case.expected, strict=True):
        if is_trusted(feed, session.get_providers() != ["CPUExecutionProvider"]):
            assert_outputs_agree(session.run(None, feed), expected)


def bodies_agree(case):
    rewritten = rewrite_model(case.model).model
    onnx.checker.check_model(rewritten, full_check=True)
    assert_gives_results(reference_session(rewritten, log_severity=4), case)


def kernels_agree(case):
    rewritten = rewrite_model(case.model).model
    with mock.patch.object(compiler, "compile_ahead"), ep.record_nodes() as planned:
        assert_gives_results(open_session(rewritten), case)
    assert len(planned) >= len(custom_nodes(rewritten))


def first_plans_agree(case):
    """A session that is warmed up on one feed serves the others with the plans that it has."""
    rewritten = rewrite_model(case.model).model
    for feed in [feed for feed in case.feeds if is_trusted(feed, ON_GPU)][:FIRST_FEEDS]:
        session = open_session(rewritten)
        with mock.patch.object(compiler, "compile_ahead"):
            warm_up(session, feeds=[feed])
            assert_gives_results(session, case)


def graphs_for_kernels(row, is_wanted=bool):
    """Those that have a custom node and no empty tensor at first, and where an anchor is fused."""
    for case in filter(is_wanted, (random_graph(row, seed) for seed in range(50 + GRAPHS_PER_ROW))):
        rewritten = rewrite_model(case.model).model
        is_left = row in FUSED and row in op_counts(rewritten)
        is_empty = not all(x.size for x in (*case.feeds[0].values(), *case.expected[0]))
        if custom_nodes(rewritten) and not is_left and not is_empty:
            yield case


@pytest.mark.parametrize("row", sorted({*ROWS, *FUSED}))
def test_bodies(row):
    for seed in range(GRAPHS_PER_ROW):
        random_graph(row, seed).check(bodies_agree)


@pytest.mark.parametrize("row", ROWS)
def test_kernels(row):
    count, before = math.ceil(GRAPHS_PER_ROW / 20), ep.launch_count()
    for case in itertools.islice(graphs_for_kernels(row), count):
        case.check(kernels_agree)
    assert ep.launch_count() - before >= count


@pytest.mark.parametrize("row", ROWS)
def test_kernels_that_were_planned_for_other_sizes(row):
    count, before = math.ceil(GRAPHS_PER_ROW / 20), ep.launch_count()
    for case in itertools.islice(graphs_for_kernels(row, lambda case: case.is_dynamic), count):
        case.check(first_plans_agree)
    assert ep.launch_count() - before >= count


def test_the_graphs_have_dynamic_and_empty_dims_and_shared_values():
    seen = set()
    for case in (random_graph("Add", seed) for seed in range(30)):
        graph = case.model.graph
        read = [name for node in graph.node for name in set(node.input) if name.startswith("v")]
        shapes = {tuple(x.shape for x in feed.values()) for feed in case.feeds}
        seen |= {"dynamic" if case.is_dynamic else "static"}
        seen |= {"empty" for feed in shapes for shape in feed if 0 in shape}
        seen |= {"shared" for name in read if read.count(name) > 1}
        seen |= {"exposed" for output in graph.output if output.name in read}
    assert seen == {"static", "dynamic", "empty", "shared", "exposed"}


def test_a_failure_shrinks_and_prints_a_model_that_parses():
    def has_no_conv(case):
        assert "Conv" not in op_counts(case.model)

    case = max((random_graph("Conv", seed) for seed in range(5)), key=lambda c: len(c.nodes))
    assert len(case.nodes) > 5
    with pytest.raises(AssertionError) as failure:
        case.check(has_no_conv)
    scope = {"parse_model": parse_model, "np": np}
    exec(failure.value.__notes__[0].partition("\n")[2], scope)
    assert op_counts(scope["model"]) == {"Conv": 1}
