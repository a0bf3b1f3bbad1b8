import numpy as np
import pytest
from onnx import numpy_helper

from support.fused import configs, op_types, rewritten
from support.graphs import ints, op_counts

NHWC = (0, 3, 1, 2)


def stored_shapes(model):
    infos = (*model.graph.value_info, *model.graph.output)
    return {
        i.name: [d.dim_param or d.dim_value for d in i.type.tensor_type.shape.dim] for i in infos
    }


def test_activations_are_channels_last_between_the_ends():
    result = rewritten(
        """(float[N,3,6,5] x) => (y) {
            a = Conv(x, w)  p = MaxPool<kernel_shape=[1,2]>(a)  b = Conv(p, u)  y = Add(b, p)
        }""",
        w=(7, 3, 1, 1),
        u=(7, 7, 1, 1),
    )
    first, pool, last = configs(result.model)
    assert (first.input_views, first.output_views) == ({}, {0: NHWC})
    assert (pool.input_views, pool.output_views) == ({0: NHWC}, {0: NHWC})
    assert (last.input_views, last.output_views) == ({0: NHWC, 1: NHWC, 2: NHWC}, {})
    shapes = stored_shapes(result.model)
    assert (shapes["a"], shapes["y"]) == (["N", 6, 5, 7], ["N", 7, 6, 4])


PASSAGES = [
    (18, "m = Concat<axis=-2>(a, a)", 4),
    (18, "m, rest = Split<axis=1, num_outputs=2>(a)", 2),
    (18, "m = Slice(a, one, three, one)", 2),
    (18, "m = Slice(a, starts, ends)", 2),
    (9, "m = Slice<starts=[0,1], ends=[9,3]>(a)", 2),
    (18, "m = Pad(a, pads)", 4),
    (9, "m = Pad<pads=[0,1,2,0,0,0,0,1]>(a)", 5),
    (9, "m = Upsample(a, scales)", 4),
    (10, "m = Resize(a, scales)", 4),
    (11, "m = Resize(a, nothing, nothing, sizes)", 4),
    (18, "m = Resize(a, , scales)", 4),
    (18, "s = Shape(x) m = Resize(a, , , s)", 3),
    (18, "s = Shape<start=-3>(a) z = Concat<axis=0>(one, s) m = Resize(a, , , z)", 4),
    (18, 'm = Resize<mode="linear">(a, , scales)', 4),
]


@pytest.mark.parametrize(("opset", "nodes", "channels"), PASSAGES)
def test_layout_passes_through(opset, nodes, channels):
    result = rewritten(
        f"(float[N,3,H,W] x) => (float[?,?,?,?] y) {{ a = Conv(x, w) {nodes} y = Conv(m, u) }}",
        opset=opset,
        feeds=[{"x": np.random.default_rng(0).normal(size=(1, 3, 4, 5)).astype(np.float32)}],
        w=(4, 3, 1, 1),
        u=(2, channels, 1, 1),
        one=ints(1),
        three=ints(3),
        starts=ints(0, 1),
        ends=ints(9, 3),
        pads=ints(0, 0, 1, 2, 0, 0, 3, 0),
        scales=[1, 1, 2.5, 3],
        sizes=ints(1, 4, 7, 3),
        nothing=[],
    )
    first, *_, last = configs(result.model)
    assert first.output_views[0] == last.input_views[0] == NHWC
    assert "Transpose" not in op_types(result.model)


def test_standard_readers_of_a_channels_last_value_share_one_copy():
    result = rewritten(
        """(float[1,3,4,5] x) => (y, s, t) {
            a = Conv(x, w)  y = Conv(a, w)  s = LRN<size=1>(a)  t = Hardmax(a)
        }""",
        w=(3, 3, 1, 1),
    )
    assert op_counts(result.model) == {
        "FusedConv": 2,
        "FusedElementwise": 1,
        "LRN": 1,
        "Hardmax": 1,
    }
    assert configs(result.model)[0].output_views == {0: NHWC}


@pytest.mark.parametrize(
    "node",
    [
        "Hardmax(a)",
        'Resize<axes=[-1,2], keep_aspect_ratio_policy="not_larger">(a, , , sizes)',
    ],
)
def test_neighbours_take_the_view_around_a_node_that_needs_nchw(node):
    result = rewritten(
        f"(float[1,3,4,5] x) => (y) {{ a = Conv(x, w) m = {node} y = Conv(m, w) }}",
        w=(3, 3, 1, 1),
        sizes=ints(7, 9),
    )
    first, last = configs(result.model)
    assert not first.output_views and 0 not in last.input_views


def test_a_convnext_block_loses_its_transposes():
    result = rewritten(
        """(float[N,3,5,6] x) => (y) {
            a = Conv(x, stem)  d = Conv<group=4, pads=[1,1,1,1]>(a, depthwise)
            t = Transpose<perm=[0,2,3,1]>(d)  n = LayerNormalization(t, g)  p = MatMul(n, w)
            back = Transpose<perm=[0,3,1,2]>(p)  k = Mul(scale, back)  s = Add(k, a)
            m = GlobalAveragePool(s)  mt = Transpose<perm=[0,2,3,1]>(m)
            mn = LayerNormalization(mt, g)  mb = Transpose<perm=[0,3,1,2]>(mn)  y = Flatten(mb)
        }""",
        stem=(4, 3, 1, 1),
        depthwise=(4, 1, 3, 3),
        g=(4,),
        w=(4, 4),
        scale=(4, 1, 1),
    )
    assert op_types(result.model) == [
        *("FusedConv", "FusedConv", "FusedLayerNorm", "FusedMatMul"),
        *("FusedReduce", "FusedLayerNorm"),
    ]
    matmul = configs(result.model)[3]
    assert 0 not in matmul.input_views and matmul.output_views == {0: NHWC}


@pytest.mark.parametrize(
    ("node", "x", "shape", "order"),
    [
        ("Conv(x, w)", [1, 6, 5, 5], (4, 6, 2, 5), (0, 2, 3, 1)),
        ("Conv(x, w)", [1, 3, 5, 5], (4, 3, 2, 5), (0, 1, 2, 3)),
        ("Conv(x, w)", [1, 6, 5], (4, 6, 2), (0, 2, 1)),
        ("Conv<group=3>(x, w)", [1, 3, 5, 5], (6, 1, 2, 4), (1, 2, 3, 0)),
        ("ConvTranspose(x, w)", [1, 3, 2, 2], (3, 4, 2, 5), (1, 2, 3, 0)),
        ("MatMul(x, w)", [2, 3], (3, 4), (1, 0)),
        ("Gemm<transB=1>(x, w)", [2, 3], (4, 3), (0, 1)),
    ],
)
def test_weights_are_repacked_with_no_second_copy(node, x, shape, order):
    weight = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    result = rewritten(f"(float{x} x) => (y) {{ y = {node} }}", w=weight)
    (stored,) = result.model.graph.initializer
    np.testing.assert_array_equal(numpy_helper.to_array(stored), weight.transpose(order))


def test_a_full_size_constant_operand_follows_the_output():
    result = rewritten(
        "(float[1,3,4,5] x) => (y) { a = Conv(x, w) s = Add(a, k) y = Conv(s, w) }",
        w=(3, 3, 1, 1),
        k=(3, 4, 5),
    )
    assert stored_shapes(result.model)["k_rewritten"] == [4, 5, 3]


def test_a_table_that_a_product_shares_is_read_in_place():
    result = rewritten(
        """(int64[3] ids) => (y) {
            e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t)
        }""",
        table=(8000, 64),
    )
    assert [list(tensor.dims) for tensor in result.model.graph.initializer] == [[8000, 64]]
    assert op_types(result.model) == ["FusedElementwise", "FusedMatMul"]


@pytest.mark.parametrize("depth", [63, 64, 150])
def test_a_large_matrix_is_repacked_whole(depth):
    result = rewritten(f"(float[2,{depth}] x) => (y) {{ y = MatMul(x, w) }}", w=(depth, 5))
    assert result.model.graph.initializer[0].dims == [5, depth]
