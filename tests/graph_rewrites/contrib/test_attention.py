"""The attention ops with every kind of mask, and rotary embeddings, against the CPU kernels."""

import numpy as np
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.contrib import TYPES, contrib_model, reasons, spelled
from support.fused import configs, op_types
from support.graphs import assert_equivalent, random_feed, run_reference

LOWEST = "-3.4028234e38"
ROWS = [[1, 1, 1, 0, 0], [0, 0, 1, 2, -1], [0, 0, 0, 0, 0]]
SUMMED = "m = ReduceSum<axes=[1], keepdims=0>(given)"
MASKS = {
    "rows": ("[B,S]", ROWS, ""),
    "lengths": ("[B]", [3, 0, 9], ""),
    "summed rows": ("[B,S]", ROWS, SUMMED),
    "matrices": ("[B,S,S]", np.random.default_rng(0).integers(-1, 3, (3, 5, 5)), ""),
    "one column": ("[B,1]", [[0], [1], [0]], ""),
    "one column at run time": ("[B,W]", [[0], [1], [0]], ""),
}
SHARED_MASKS = list(MASKS)[:4]
WEIGHTS = {"w": (8, 24), "b": (24,)}
ATTENTION = 'ms.Attention<num_heads=2{}>(x, w, b, m, "", {})'
MULTI_HEAD = "ms.MultiHeadAttention<num_heads=2{}>(x, x, x, b, m, {})"


def masked(call, mask, options="", bias='""', **keywords):
    shape, values, nodes = MASKS[mask]
    text = f"""(REAL[B,S,8] x, int32{shape} {"given" if nodes else "m"}, REAL[1,2,S,S] bias)
        => (REAL[B,S,8] y) {{ {nodes}  y = {call.format(options, bias)} }}"""
    model = contrib_model(text, **WEIGHTS, **keywords)
    return model, random_feed(model, B=3, S=5) | {model.graph.input[1].name: np.int32(values)}


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(
    "fill, element", [("-2.0", "float"), (LOWEST, "float"), (LOWEST, "float16")]
)
@pytest.mark.parametrize(
    "call, mask",
    [(ATTENTION, mask) for mask in MASKS] + [(MULTI_HEAD, mask) for mask in SHARED_MASKS],
)
def test_masks(call, mask, fill, causal, element):
    options = f", unidirectional={causal}, mask_filter_value={fill}"
    model, feed = masked(call, mask, options, element=element, opset=11 + causal)
    kernels = (call, fill, element) == (ATTENTION, LOWEST, "float16" if causal else "float")
    ops = op_types(spelled(model, [feed], kernels=kernels))
    assert ops.count("FusedAttention") == 1
    assert all(op.startswith("Fused") for op in ops)


@pytest.mark.parametrize("call", [ATTENTION, MULTI_HEAD])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("opset", [11, 18])
def test_a_bias_on_the_scores_and_a_scale(call, causal, opset):
    options = f", unidirectional={causal}, scale=0.3, mask_filter_value=-50.0"
    model, feed = masked(call, "rows", options, "bias", opset=opset)
    assert "FusedAttention" in op_types(spelled(model, [feed]))


def test_ends_and_starts():
    text = "(float[3,S,8] x, int32[6] m) => (float[3,S,8] y) { y = %s }"
    model = contrib_model(text % ATTENTION.format(", mask_filter_value=-20.0", '""'), **WEIGHTS)
    feed = random_feed(model, S=5) | {"m": np.int32([4, 9, 1, 1, -1, 3])}
    spelled(model, [feed], kernels=True)


def test_a_causal_mask_is_never_loaded():
    text = "(float[B,S,8] x) => (float[B,S,8] y) { y = ms.Attention<%s>(x, w, b) }"
    model = spelled(contrib_model(text % "num_heads=2, unidirectional=1", **WEIGHTS), kernels=True)
    assert op_types(model) == ["FusedMatMul", "FusedAttention"]
    assert configs(model)[1].attributes["causal"]


def test_values_may_be_wider_than_keys():
    text = """(float[B,S,8] x) => (float[B,S,16] y) {
        y = ms.Attention<num_heads=2, qkv_hidden_sizes=[4,4,16]>(x, w, b)
    }"""
    assert op_types(spelled(contrib_model(text, **WEIGHTS))) == ["FusedMatMul", "FusedAttention"]


@pytest.mark.parametrize("bias", ["", ", b"])
@pytest.mark.parametrize("keys, values", [("B,T,8", "B,T,8"), ("B,2,T,4", "B,2,T,4")])
def test_cross_attention(keys, values, bias):
    text = f"""(float[B,S,8] q, float[{keys}] k, float[{values}] v) => (float[B,S,8] y) {{
        y = ms.MultiHeadAttention<num_heads=2>(q, k, v{bias})
    }}"""
    assert op_types(spelled(contrib_model(text, b=(24,))))[-1] == "FusedAttention"


@pytest.mark.parametrize("parts, inputs", [("qkv", "p"), ("kv", "x, p")])
def test_packed_inputs_equal_separate_ones(parts, inputs):
    """Only the CUDA provider takes them."""
    head = f"(float[B,S,8] x, float[B,S,2,{len(parts)},4] p) => (float[B,S,8] y)"
    call = "y = ms.MultiHeadAttention<num_heads=2>"
    unpack = " ".join(f"{n}4 = Gather<axis=3>(p, i{n})  {n} = Reshape({n}4, flat)" for n in parts)
    indices = {f"i{name}": np.int64(index) for index, name in enumerate(parts)}
    separate = f"{head} {{ {unpack}  {call}({'q' if 'q' in parts else 'x'}, k, v) }}"
    like = contrib_model(separate, flat=np.int64([0, 0, 8]), **indices)
    model = spelled(contrib_model(f"{head} {{ {call}({inputs}) }}"), like=like, kernels=True)
    assert op_types(model) == ["FusedAttention"]


def test_a_mask_with_more_rows_than_it_declares_is_an_error():
    model, feed = masked(ATTENTION, "lengths")
    feed |= {"x": feed["x"][:1], "m": np.int32([3, 1])}
    with pytest.raises(Exception, match="Reshape"):
        run_reference(rewrite_model(model).model, feed)


def cached_steps(model):
    feeds = [
        random_feed(model, B=2, S=new, P=old, T=old + new) for old, new in ((0, 3), (3, 1), (2, 3))
    ]
    for feed in feeds:
        feed["m"][:, 0] = 1
    return feeds


@pytest.mark.parametrize("causal", [0, 1])
def test_layers_with_pasts_share_a_mask_and_append_in_their_nodes(causal):
    call = f"ms.MultiHeadAttention<num_heads=2, unidirectional={causal}>"
    pasts = ", ".join(f"float[B,2,P,4] p{n}" for n in range(4))
    presents = ", ".join(f"float[B,2,T,4] n{n}" for n in range(4))
    text = f"""(float[B,S,8] x, int32[B,T] m, {pasts}) => (float[B,S,8] y, {presents}) {{
        h, n0, n1 = {call}(x, x, x, b, m, "", p0, p1)
        y, n2, n3 = {call}(h, h, h, b, m, "", p2, p3)
    }}"""
    model = contrib_model(text, opset=14, b=(24,))
    rewritten = spelled(model, cached_steps(model), kernels=bool(causal))
    assert op_types(rewritten) == ["FusedElementwise", "FusedAttention", "FusedAttention"]
    assert all("cache" in config.attributes for config in configs(rewritten)[1:])


@pytest.mark.parametrize(
    "call, presents",
    [
        ("y, p = ms.Attention<num_heads=2, unidirectional=1>(x, w, b, m, past)", "float[] p"),
        ("y, p = ms.Attention<num_heads=2>(x, w, b, m, past)", "float[] p"),
        ("y, p = ms.Attention<num_heads=2, unidirectional=1>(x, w, b)", "float[] p"),
        ("y, k, v = ms.MultiHeadAttention<num_heads=2>(x, x, x, b)", "float[] k, float[] v"),
    ],
)
def test_stacked_caches_and_first_presents(call, presents):
    inputs = "float[B,S,8] x, int32[B,T] m, float[2,B,2,P,4] past"
    model = contrib_model(f"({inputs}) => (float[] y, {presents}) {{ {call} }}", **WEIGHTS)
    assert op_types(spelled(model, cached_steps(model))).count("FusedAttention") == 1


@pytest.mark.parametrize(
    "extra, call, reason",
    [
        (
            "float[2,B,2,T,4] e, int32 n",
            'y, p = ms.Attention<num_heads=2, past_present_share_buffer=1>(x, w, b, "", e, "", n)',
            "shares a buffer",
        ),
        ("int32[M] e", "y = ms.Attention<num_heads=2>(x, w, b, e)", "one or two bounds"),
        ("int32[B,1,T,T] e", "y = ms.Attention<num_heads=2>(x, w, b, e)", "1 or 2 or 3 axes"),
        ("int32 e", "y = ms.Attention<num_heads=2, do_rotary=1>(x, w, b)", "rotates"),
        ("float[8,771] e", "y = ms.Attention<num_heads=1>(x, e)", "wider than 256"),
        ("int32 e", "y = ms.Attention<num_heads=3>(x, w, b)", "cannot be split"),
        (
            "float[B,T,8] e",
            "y = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(x, e, e)",
            "as many as its keys",
        ),
        (
            "float[B,2,T,4] e, int32[1] n",
            'y = ms.MultiHeadAttention<num_heads=2>(x, x, x, "", "", "", e, e, n)',
            "shares a buffer",
        ),
        ("float[B,2,T,4] e", "z, y = ms.MultiHeadAttention<num_heads=2>(x, e, e)", "output 1 is"),
    ],
)
def test_forms_that_are_left_alone(extra, call, reason):
    model = contrib_model(f"(float[B,S,8] x, {extra}) => (float[] y) {{ {call} }}", **WEIGHTS)
    (found,) = reasons(model).values()
    assert reason in found


@pytest.mark.parametrize("element", TYPES)
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", ["[B,S]", "[1]"])
@pytest.mark.parametrize(
    "shape, options, half",
    [
        ("B,S,16", "", 4),
        ("B,2,S,8", "", 4),
        ("B,S,16", ", num_heads=2, rotary_embedding_dim=4", 2),
        ("B,2,S,8", ", num_heads=2, rotary_embedding_dim=4", 2),
    ],
)
def test_rotary_embedding(shape, options, half, positions, interleaved, element):
    text = f"""(REAL[{shape}] x, int64{positions} p) => (REAL[{shape}] y) {{
        y = ms.RotaryEmbedding<interleaved={interleaved}{options}>(x, p, cos, sin)
    }}"""
    model = contrib_model(text, element=element, cos=(12, half), sin=(12, half))
    feed = random_feed(model, B=3, S=5)
    feed["p"] = feed["p"] * 4 + 2
    assert op_types(spelled(model, [feed])) == ["FusedElementwise"]


def test_a_branch_is_spelled_too():
    text = """(float[B,S,8] x, int32[B] m, bool flag) => (float[B,S,8] y) {
        y = If(flag) <
            then_branch = yes () => (float[B,S,8] t) { t = ms.Attention<num_heads=2>(x, w, b, m) },
            else_branch = no () => (float[B,S,8] e) { e = ms.Gelu(x) }
        >
    }"""
    model = contrib_model(text, **WEIGHTS)
    feeds = [random_feed(model, S=5) | {"flag": np.array(flag)} for flag in (True, False)]
    result = rewrite_model(model)
    assert {entry.op_type for entry in result.report.left_alone} <= {"If"}
    assert result.report.fused["Attention + mask"] == 1
    assert_equivalent(result.model, model, feeds)
