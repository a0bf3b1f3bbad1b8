"""Small models with ONNX Runtime's contrib ops, which their text writes as `ms.Op`."""

import numpy as np

from ort_triton.graph_rewrites import rewrite_model

from .graphs import assert_equivalent, assert_outputs_agree, parse_model, random_feed, run_reference
from .sessions import assert_kernels_agree

TYPES = {"float": np.float32, "float16": np.float16}


def contrib_model(text, /, *, element="float", opset=11, **constants):
    """`REAL` in the text is the element type, which the constants get too."""
    text = text.replace("ms.", "com.microsoft.").replace("REAL", element)
    dtype = TYPES.get(element, np.float64)
    return parse_model(text, opset=opset, domains=["com.microsoft"], dtype=dtype, **constants)


def spelled(model, feeds=None, *, like=None, kernels=False):
    """The rewritten model, once it has left nothing alone and agrees with the CPU provider.

    For an op that has no CPU kernel, `like` is a model of standard ops that should equal it.
    """
    result = rewrite_model(model)
    assert not result.report.left_alone
    feeds = feeds or [random_feed(model, B=3, S=5, T=7)]
    assert_equivalent(result.model, like or model, feeds)
    if kernels:
        assert_kernels_agree(result.model, like or model, feeds)
    return result.model


def reasons(model, feed=None):
    """Why each node was left alone. Given a feed, the result must agree with the original."""
    result = rewrite_model(model)
    if feed is not None:
        assert_outputs_agree(run_reference(result.model, feed), run_reference(model, feed))
    return {entry.op_type: entry.reason for entry in result.report.left_alone}
