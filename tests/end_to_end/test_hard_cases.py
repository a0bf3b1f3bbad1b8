"""The hard cases, rewritten and run on the kernels."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from hard_cases import CASES
from onnx import TensorProto, helper, inliner, numpy_helper, version_converter

from ort_triton import rewrite_model

from support.graphs import assert_equivalent, op_counts, parse_model, random_feed
from support.sessions import assert_kernels_agree, custom_nodes

FLOAT_CASES = [name for name in CASES if name != "qdq_conv"]
OWN_TYPES = {"fp16_large_sums": np.float16}
NO_BF16 = {
    # ONNX Runtime has no bf16 kernel for a node that these leave to it.
    *("maxpool_with_indices", "maxpool_all_negative", "weights_fed_at_run_time"),
    "layout_resize_between_convs",
    "opset9_attribute_forms",  # That opset has no bf16.
}


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    case = CASES[name]()
    rewritten = rewrite_model(case.model).model
    assert not op_counts(rewritten).keys() & set(case.must_absorb)
    assert_kernels_agree(rewritten, case.model, case.feeds, OWN_TYPES.get(name))


@pytest.mark.gpu
@pytest.mark.parametrize("name", FLOAT_CASES)
def test_case_in_fp16(name):
    case = CASES[name]()
    rewritten = rewrite_model(case.model, precision="fp16").model
    assert_kernels_agree(rewritten, case.model, case.feeds, np.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in FLOAT_CASES if name not in NO_BF16])
def test_case_in_bf16(name):
    case = CASES[name]()
    rewritten = rewrite_model(in_bf16(case.model)).model
    assert not op_counts(rewritten).keys() & set(case.must_absorb)
    assert_kernels_agree(rewritten, case.model, case.feeds, ml_dtypes.bfloat16)


def in_bf16(model):
    """The model computing in bf16, between Casts from and to its fp32 inputs and outputs."""
    model = inliner.inline_local_functions(model)
    model = version_converter.convert_version(model, 22)  # Conv and the pools gained bf16 here.
    model.ir_version = 10
    graph = model.graph
    subgraphs = [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    nodes = [node for each in (graph, *subgraphs) for node in each.node]
    scales = [name for node in nodes if node.op_type == "Resize" for name in node.input[1:]]
    for each in (graph, *subgraphs):
        del each.value_info[:]
    for value in (value for each in subgraphs for value in (*each.input, *each.output)):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.BFLOAT16
    inputs, outputs = (
        [value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT]
        for values in (graph.input, graph.output)
    )
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and tensor.name not in inputs + scales:
            narrow = numpy_helper.to_array(tensor).astype(ml_dtypes.bfloat16)
            tensor.CopyFrom(numpy_helper.from_array(narrow, tensor.name))
    for node in nodes:
        for attribute in node.attribute:
            if attribute.name == "value_float":
                narrow = numpy_helper.from_array(np.array(attribute.f, ml_dtypes.bfloat16))
                attribute.CopyFrom(helper.make_attribute("value", narrow))
        for names in (node.input, node.output):
            names[:] = [f"{name}.bf16" if name in inputs + outputs else name for name in names]
    for name in inputs:
        cast = helper.make_node("Cast", [name], [f"{name}.bf16"], to=TensorProto.BFLOAT16)
        graph.node.insert(0, cast)
    for name in outputs:
        graph.node.append(helper.make_node("Cast", [f"{name}.bf16"], [name], to=TensorProto.FLOAT))
    onnx.checker.check_model(model, full_check=True)
    return model


@pytest.mark.parametrize("op", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, "])
def test_a_pool_whose_input_is_shorter_than_its_window(op):
    text = f"(float[1,2,2,5] x) => (y) {{ y = {op}kernel_shape=[3,3], strides=[2,2]>(x) }}"
    model = parse_model(text, opset=19)
    assert_kernels_agree(rewrite_model(model).model, model, [random_feed(model)])


@pytest.mark.parametrize("window", ["[2], strides=[2], dilations=[2]", "[2], strides=[5]"])
def test_same_padding_that_onnx_runtime_reads_its_own_way_is_left_to_it(window):
    pool = f'AveragePool<auto_pad="SAME_UPPER", kernel_shape={window}>'
    model = parse_model(f"(float[1,2,L] x) => (y) {{ y = {pool}(x) }}", opset=19)
    result = rewrite_model(model)
    assert not custom_nodes(result.model)
    assert "SAME padding" in result.report.left_alone[0].reason
    assert_equivalent(result.model, model, [random_feed(model, L=9)])
