"""Odd parameters give ONNX Runtime's results through the kernels."""

import numpy as np
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.graphs import parse_model
from support.sessions import assert_kernels_agree


@pytest.mark.parametrize(("low", "high"), [(np.nan, 1.0), (0.0, np.nan), (2.0, 1.0)])
@pytest.mark.parametrize("is_constant", [False, True])
def test_clip_ignores_a_bound_that_is_nan(low, high, is_constant):
    bounds = {"low": np.array(low, np.float32), "high": np.array(high, np.float32)}
    feed = {"x": np.float32([np.nan, -np.inf, -3, 0.5, 3, np.inf])}
    if is_constant:
        model = parse_model("(float[6] x) => (y) { y = Clip(x, low, high) }", **bounds)
    else:
        model = parse_model("(float[6] x, float low, float high) => (y) { y = Clip(x, low, high) }")
        feed |= bounds
    assert_kernels_agree(rewrite_model(model).model, model, [feed])
