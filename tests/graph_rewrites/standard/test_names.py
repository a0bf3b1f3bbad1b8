"""The names that ONNX Runtime looks things up by keep their meaning."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hard_cases import CASES
from onnx import numpy_helper

from ort_triton.graph_rewrites import rewrite_model

from support.graphs import assert_outputs_agree, ints, parse_model, random_feed, run_reference
from support.random_graphs import ROWS, random_graph


def weights_of(graph):
    """Each initializer and Constant at any depth, as its name, type, shape and bytes."""
    tensors = [(tensor.name, tensor) for tensor in graph.initializer]
    found = set()
    for node in graph.node:
        for attribute in node.attribute:
            found |= weights_of(attribute.g)
            if (node.op_type, attribute.name) == ("Constant", "value"):
                tensors.append((node.output[0], attribute.t))
    arrays = ((name, numpy_helper.to_array(tensor)) for name, tensor in tensors)
    return found | {(name, array.dtype, array.shape, array.tobytes()) for name, array in arrays}


def assert_names_keep_their_weights(model):
    before = weights_of(model.graph)
    names = {name for name, *_ in before}
    for precision in (None, "fp16"):
        after = weights_of(rewrite_model(model, precision=precision).model.graph)
        assert not names & {name for name, *_ in after - before}


@pytest.mark.parametrize("name", CASES)
def test_a_changed_weight_loses_its_name_in_hard_cases(name):
    assert_names_keep_their_weights(CASES[name]().model)


@pytest.mark.parametrize("row", ROWS)
def test_a_changed_weight_loses_its_name_in_random_graphs(row):
    assert_names_keep_their_weights(random_graph(row, seed=0).model)


def test_a_repacked_constant_node_loses_its_name():
    text = """(float[3,2] x) => (y) {
        w = Constant<value = float[2,2] {1, 2, 3, 4}>()  y = MatMul(x, w)
    }"""
    assert_names_keep_their_weights(parse_model(text))


def test_a_new_constant_does_not_take_the_name_of_a_dead_weight():
    text = """(float[N,6] x) => (float[N,2,3] y) {
        n = Shape<end=1>(x)  to = Concat<axis=0>(n, rest)  y = Reshape(x, to)
    }"""
    assert_names_keep_their_weights(parse_model(text, rest=ints(2, 3), shape=ints(7, 7, 7)))


def test_overrides_reach_unchanged_weights_and_spare_repacked_ones():
    model = parse_model("(float[3,4] x) => (y) { y = Gemm(x, w, b) }", w=(4, 4), b=(4,))
    w, b = map(numpy_helper.to_array, model.graph.initializer)
    overrides = {"w": ort.OrtValue.ortvalue_from_numpy(w.copy())}
    overrides["b"] = ort.OrtValue.ortvalue_from_numpy(b + 1)
    options, feed = ort.SessionOptions(), random_feed(model)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for name, value in overrides.items():
        options.add_initializer(name, value)
    content = rewrite_model(model).model.SerializeToString()
    session = ort.InferenceSession(content, options, ["CPUExecutionProvider"])
    assert_outputs_agree(session.run(None, feed), [feed["x"] @ w + b + 1])


def search(op_type):
    """The main graph has every name of the decoder's interface but `past_0`."""
    beams = ", least, two, two, penalty" if op_type == "BeamSearch" else ""
    text = f"""(int32[B,S] input_ids) => (int32[] tokens) {{
        position_ids = Abs(input_ids)
        logits = com.microsoft.{op_type}<eos_token_id=11, pad_token_id=11, decoder = decode (
            int32[B,L] input_ids, int32[B,L] position_ids, int32[B,T] attention_mask,
            float[2,B,1,P,3] past_0
        ) => (float[B,L,12] logits, float[2,B,1,T,3] present_0) {{
            rows = Gather(table, input_ids)  logits = MatMul(rows, head)
            one = Unsqueeze(rows, axes)  pair = Concat<axis=0>(one, one)
            present_0 = Concat<axis=3>(past_0, pair)
        }}>(position_ids, most{beams})
        tokens = Abs(logits)
    }}"""
    weights = {"table": (12, 3), "head": (3, 12), "axes": ints(0, 2)}
    sizes = {"most": np.int32([7]), "least": np.int32([1]), "two": np.int32([2])}
    return parse_model(text, domains=["com.microsoft"], **weights, **sizes, penalty=[1.0])


@pytest.mark.parametrize("op_type", ["GreedySearch", "BeamSearch", "Sampling"])
def test_a_search_keeps_the_interface_of_its_decoder(op_type):
    model, feed = search(op_type), {"input_ids": np.int32([[3, 1, 4], [1, 5, 9]])}
    rewritten = rewrite_model(model).model
    assert_outputs_agree(run_reference(rewritten, feed), run_reference(model, feed))


def test_a_kept_interface_does_not_shadow_what_the_subgraph_captures():
    text = """(float[2] x) => (float[2] y) {
        same = Identity(x)
        y = acme.Apply<body = g (float[2] x) => (float[2] z) { z = Sub(x, same) }>()
    }"""
    copy, node = rewrite_model(parse_model(text, domains=["acme"])).model.graph.node
    body = onnx.helper.get_node_attr_value(node, "body")
    assert (copy.op_type, copy.input, body.input[0].name) == ("Identity", ["x"], "x")
    assert body.node[0].input == ["x", copy.output[0]]
