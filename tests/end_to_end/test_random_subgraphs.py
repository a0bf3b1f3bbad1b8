"""Random graphs give the same results when their last nodes are inside If, Loop and Scan.

RANDOM_GRAPHS=20000 lengthens the test.
"""

import math
import os
import random
from functools import partial

import numpy as np
import onnx
import pytest

from ort_triton import InferenceSession, ep, rewrite_model

from support.graphs import assert_outputs_agree, reference_session
from support.nesting import WRAPPERS, wrapped
from support.random_graphs import ROWS, random_graph
from support.sessions import providers

GRAPHS_PER_ROW = math.ceil(int(os.environ.get("RANDOM_GRAPHS", 1)) / len(ROWS))


def nested(case, seed):
    """One or two levels, of which each leaves some nodes outside."""
    rng, model = random.Random(seed), case.model
    for _ in range(rng.choice((1, 1, 2))):
        cut = rng.choice((0, rng.randrange(len(model.graph.node))))
        model = wrapped(model, rng.choice(WRAPPERS), cut)
    return model


def runs_of(model, case):
    """Feeds and their results. Loops on empty tensors are ONNX Runtime's to get right or not."""
    has_flag = "flag" in [each.name for each in model.graph.input]
    for number, (feed, expected) in enumerate(zip(case.feeds, case.expected, strict=True)):
        if all(array.size for array in (*feed.values(), *expected)):
            yield feed | ({"flag": np.array(bool(number % 2))} if has_flag else {}), expected


def bodies_agree(seed, case):
    model = nested(case, seed)
    rewritten = rewrite_model(model).model
    onnx.checker.check_model(rewritten, full_check=True)
    session = reference_session(rewritten, log_severity=4)
    for feed, expected in runs_of(model, case):
        assert_outputs_agree(session.run(None, feed), expected)


def kernels_agree(seed, case):
    model = nested(case, seed)
    session = InferenceSession(model, providers=providers())
    for feed, expected in runs_of(model, case):
        assert_outputs_agree(session.run(None, feed), expected)


@pytest.mark.parametrize("row", ROWS)
def test_bodies(row):
    for seed in range(GRAPHS_PER_ROW):
        random_graph(row, seed).check(partial(bodies_agree, f"{row} {seed}"))


@pytest.mark.parametrize("row", ["Conv", "MatMul", "Softmax"])
def test_kernels(row):
    before = ep.launch_count()
    for seed in range(GRAPHS_PER_ROW + 2):
        random_graph(row, seed).check(partial(kernels_agree, f"{row} {seed}"))
    assert ep.launch_count() > before
