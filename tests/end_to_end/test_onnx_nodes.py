"""ONNX's own node tests give ONNX Runtime's results after rewriting."""

import contextlib
import copy
import functools
import importlib
import pkgutil
import warnings

import numpy as np
import pytest
from onnx import TensorProto, defs, helper, numpy_helper
from onnx.backend.test.case import node as node_tests

from ort_triton import rewrite_model
from ort_triton.graph_rewrites.composites.decompositions import _DECOMPOSITIONS
from ort_triton.graph_rewrites.graph.values import RESHAPES
from ort_triton.graph_rewrites.nodes.anchors import ANCHORS
from ort_triton.graph_rewrites.nodes.movements import MOVING
from ort_triton.ops.spec.quantization import QUANTIZERS, TABLE
from ort_triton.ops.spec.typed_steps import ELEMENTWISE_OPS

from support.graphs import assert_outputs_agree, parse_model, random_feed, run_reference
from support.sessions import assert_kernels_agree, custom_nodes

ONLY_FUSED_WITH_OTHERS = {"And", "Identity", "Not", "Or", "Xor", *RESHAPES}
ONLY_FUSED_WITH_OTHERS |= {"ConstantOfShape", "Range"}  # They take their sizes from a tensor.
NEWEST_QUANTIZERS = 23  # ORT loads later opsets than it has these kernels for.


@functools.cache
def newest_versions():
    """The newest opset and IR version that ORT loads. ONNX's cases may be stamped with later."""
    for opset in range(defs.onnx_opset_version(), 0, -1):
        ir_version = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
        text = "(float x) => (y) { y = Neg(x) }"
        with contextlib.suppress(Exception):
            model = parse_model(text, opset=opset, ir_version=ir_version)
            run_reference(model, random_feed(model))
            return opset, ir_version


def cases_of(op_type):
    """The operator's cases, and those that spell it out. Collecting all of ONNX's is slow."""
    for module in pkgutil.iter_modules(node_tests.__path__):
        if module.name.replace("_", "").removesuffix("op") == op_type.lower():
            with warnings.catch_warnings(action="ignore"):
                importlib.import_module(f"{node_tests.__name__}.{module.name}")
    cases = node_tests._NodeTestCases
    names = {c.name for c in cases if [n.op_type for n in c.model.graph.node] == [op_type]}
    return [case for case in cases if case.name.partition("_expanded")[0] in names]


def forms_of(case):
    """The model and its feed: as given, and as a network would hold the node.

    That is with all inputs but the first as constants, and without outputs such as a norm's mean.
    """
    values = [
        numpy_helper.to_array(value) if isinstance(value, TensorProto) else value
        for value in case.data_sets[0][0]
    ]
    if not all(isinstance(value, np.ndarray | np.generic) for value in values):
        return
    names = [value.name for value in case.model.graph.input]
    feed = dict(zip(names, map(np.asarray, values), strict=True))
    model, (opset, ir_version) = copy.deepcopy(case.model), newest_versions()
    model.ir_version = min(model.ir_version, ir_version)
    if any(node.op_type in QUANTIZERS for node in model.graph.node):
        opset = min(opset, NEWEST_QUANTIZERS)
    for imported in model.opset_import:
        imported.version = min(imported.version, opset)
    yield model, feed
    if len(names) > 1:
        model = copy.deepcopy(model)
        model.ir_version = max(model.ir_version, 4)
        del model.graph.input[1:], model.graph.output[1:]
        if len(model.graph.node) == 1:
            outputs = model.graph.node[0].output
            del outputs[[*outputs].index(model.graph.output[0].name) + 1 :]
        model.graph.initializer.extend(numpy_helper.from_array(feed[n], n) for n in names[1:])
        yield model, {names[0]: feed[names[0]]}


@pytest.mark.parametrize(
    "op_type",
    [
        *ANCHORS,
        *_DECOMPOSITIONS,
        *sorted({*ELEMENTWISE_OPS} - {TABLE}),
        *MOVING,
        "BatchNormalization",
        "CastLike",
    ],
)
def test_node_cases(op_type):
    compared = fused = 0
    for case in cases_of(op_type):
        for model, feed in forms_of(case):
            try:
                expected = run_reference(model, feed)
            except Exception:  # ORT lacks some types and attributes.
                continue
            try:
                rewritten = rewrite_model(model).model
                assert_outputs_agree(run_reference(rewritten, feed), expected)
                compared += 1
                # A spelled-out case tests the rewriter, and has nothing new for the kernels.
                if custom_nodes(rewritten) and "_expanded" not in case.name:
                    assert_kernels_agree(rewritten, model, [feed])
                    fused += 1
            except Exception as error:
                error.add_note(f"in {case.name}, fed {list(feed)}")
                raise
    assert compared
    assert fused or op_type in ONLY_FUSED_WITH_OTHERS
