"""A registered pattern is found inside subgraphs too."""

import numpy as np
import pytest

import ort_triton

from support.graphs import assert_equivalent, random_feed
from support.nesting import WRAPPERS, all_op_counts, wrapped
from support.user_patterns import RMS_NORM, between_products, own_registries  # noqa: F401


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("op_type", WRAPPERS)
def test_with_its_input_and_its_constants_outside(op_type, precision):
    ort_triton.register_pattern(RMS_NORM)
    model = wrapped(between_products(), op_type, cut=1)
    result = ort_triton.rewrite_model(model, precision=precision)
    assert all_op_counts(result.model)["RMSNorm"] == (2 if op_type == "If" else 1)
    assert not result.report.unmatched
    feeds = [random_feed(model)]
    assert_equivalent(result.model, model, feeds, computed_in=precision and np.float16)
