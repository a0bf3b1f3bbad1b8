import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from ort_triton.graph_rewrites.graph.builder import Builder, Inserter
from ort_triton.graph_rewrites.shapes.inference import TypedInserter


def model_of(op, x, y):
    y.dtype, y.shape = ir.DataType.FLOAT, ir.Shape([None, None])
    graph = ir.Graph([x], [y], nodes=op.nodes, opset_imports={"": op.opset}, name="built")
    return ir.Model(graph, ir_version=10)


def matrix():
    return ir.val("x", ir.DataType.FLOAT, ir.Shape([3, 4]))


@pytest.mark.parametrize("opset", range(9, 23))
def test_one_expression_serves_every_opset(opset):
    op, x = Builder(opset), matrix()
    columns = op.Slice(op.Clip(x, max=9.0), starts=[1], ends=[4], axes=[1])
    _, rest = op.node("Split", columns, split=[1, 2], axis=1, results=2).outputs
    sums = op.ReduceSum(rest, axes=[1], keepdims=0)
    y = op.Add(op.Unsqueeze(sums, axes=[1]), op.ReduceMax(x, axes=range(2)))
    model = ir.to_proto(model_of(op, x, op.Mul(y, 0.5)))
    onnx.checker.check_model(model, full_check=True)
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    (result,) = session.run(None, {"x": np.arange(12, dtype=np.float32).reshape(3, 4)})
    assert result.tolist() == [[8], [12], [14.5]]


@pytest.mark.parametrize(
    ("literal", "dtype"),
    [(1.0, "float32"), (1, "int64"), ([], "int64"), (np.ones(2, np.float16), "float16")],
)
def test_a_literal_has_the_type_that_onnx_expects(literal, dtype):
    constant = Builder(20).value(literal).producer()
    assert constant.attributes["value"].value.numpy().dtype == dtype


@pytest.mark.parametrize(("inserter", "shape"), [(Inserter, None), (TypedInserter, [2, 6])])
def test_inserted_nodes_read_initializers_and_take_free_names(inserter, shape):
    op, x = Builder(20), matrix()
    graph = model_of(op, x, op.Relu(x)).graph
    results = [inserter(graph[-1], origin=x).Reshape(x, [2, -1]) for _ in range(2)]
    assert [node.op_type for node in graph] == ["Reshape", "Reshape", "Relu"]
    assert len(graph.initializers) == 2
    assert [result.name for result in results] == ["x_reshape", "x_reshape_2"]
    assert results[0].shape == shape
