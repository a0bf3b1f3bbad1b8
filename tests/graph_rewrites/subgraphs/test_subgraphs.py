"""Every pass works inside If, Loop and Scan, on what is proven of the values that enter them."""

from itertools import pairwise

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from ort_triton.graph_rewrites import rewrite_model
from ort_triton.graph_rewrites.files import saving

from support.graphs import (
    assert_equivalent,
    assert_outputs_agree,
    ints,
    parse_model,
    random_feed,
    run_reference,
)
from support.nesting import WRAPPERS, all_op_counts, graphs_in, weights_of, wrapped
from support.sessions import small_cnn


def both_ways(model, **sizes):
    return [random_feed(model, **sizes) | {"flag": np.array(flag)} for flag in (True, False)]


def branches(then, otherwise, before="", inputs="float[N,16] x", **constants):
    """They compute `t` and `e`."""
    text = f"""({inputs}, bool flag) => (float[?,?] y) {{ {before}  y = If(flag) <
        then_branch = a () => (float[?,?] t) {{ {then} }},
        else_branch = b () => (float[?,?] e) {{ {otherwise} }}> }}"""
    return parse_model(text, **constants)


def loop(step, state="float[N,16]", **constants):
    """It computes `next` from `h`, which starts as `x`."""
    text = f"""(float[N,16] x, int64 count) => (float[?,?] y) {{ y = Loop(count, "", x) <
        body = step (int64 i, bool more, {state} h) => (bool again, {state} next) {{
            again = Identity(more)  {step} }}> }}"""
    return parse_model(text, **constants)


def counts(model):
    return [random_feed(model) | {"count": np.array(count)} for count in (0, 1, 3)]


def checked(model, feeds, **options):
    result = rewrite_model(model, **options)
    computed_in = np.float16 if options.get("precision") else None
    assert_equivalent(result.model, model, feeds, computed_in=computed_in)
    return result


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("inner", WRAPPERS)
@pytest.mark.parametrize("outer", WRAPPERS)
def test_a_network_is_rewritten_as_it_is_outside(outer, inner, precision):
    plain = rewrite_model(small_cnn(), precision=precision)
    model = wrapped(wrapped(small_cnn(), inner), outer)
    feeds = both_ways(model) if "If" in (inner, outer) else None
    result = checked(model, feeds, precision=precision)
    copies = 2 ** [inner, outer].count("If")
    assert all(result.report.fused[label] == copies * n for label, n in plain.report.fused.items())
    assert sorted(w.tobytes() for w in weights_of(result.model)) == sorted(
        w.tobytes() for w in weights_of(plain.model)
    )
    assert result.report.nodes_after == all_op_counts(result.model).total()


@pytest.mark.parametrize("op_type", WRAPPERS)
def test_a_second_rewrite_changes_nothing(op_type):
    once = rewrite_model(wrapped(small_cnn(), op_type, cut=2)).model
    assert rewrite_model(once).model == once


def test_a_weight_that_each_branch_folds_alike_is_stored_once():
    layer = "k{0} = Transpose(w)  s{0} = Mul(k{0}, half)  p{0} = MatMul(x, s{0})"
    then, otherwise = f"{layer.format(1)}  t = Relu(p1)", f"{layer.format(2)}  e = Tanh(p2)"
    model = branches(then, otherwise, w=(8, 16), half=0.5)
    result = checked(model, both_ways(model))
    assert all_op_counts(result.model) == {"If": 1, "FusedMatMul": 2}
    assert len(weights_of(result.model)) == 1


@pytest.mark.parametrize(
    "otherwise",
    ["e = Gemm<transB=1>(x, w)", 'm = Hardmax(x)  e = Einsum<equation="ij,jj->ij">(m, w)'],
)
@pytest.mark.parametrize("before", ["", "unused = Neg(w)"])
def test_branches_that_read_a_weight_in_different_layouts_share_it(otherwise, before):
    model = branches("t = MatMul(x, w)", otherwise, before, w=(16, 16))
    assert len(weights_of(checked(model, both_ways(model)).model)) == 1


def test_the_main_graph_shares_a_weight_too():
    model = branches("t = MatMul(h, w)", "e = Neg(h)", "h = MatMul(x, w)", w=(16, 16))
    assert len(weights_of(checked(model, both_ways(model), precision="fp16").model)) == 1


def test_keep_fp32_names_nodes_of_one_branch_of_both_or_their_if():
    def types(*names):
        model = branches(
            '["dense"] p = MatMul(x, w)  ["first"] t = MatMul(p, u)',
            '["dense"] q = MatMul(x, w)  e = MatMul(q, u)',
            w=(16, 16),
            u=(16, 8),
        )
        result = checked(model, both_ways(model), precision="fp16", keep_fp32=names)
        return sorted((w.size, w.itemsize) for w in weights_of(result.model))

    assert types("first") == [(128, 2), (128, 4), (256, 2)]
    assert types("dense") == [(128, 2), (256, 4)]
    assert types("y") == [(128, 4), (256, 4)]


def test_an_override_by_name_cannot_reach_only_some_readers():
    model = branches("t = Add(x, k)", "e = Mul(x, k)", k=np.ones((1, 1), np.float32) * 3)
    rewritten = checked(model, both_ways(model)).model
    names = [tensor.name for graph in graphs_in(rewritten.graph) for tensor in graph.initializer]
    assert "k" not in names


def test_an_initializer_that_a_run_may_feed_is_no_constant_inside():
    model = branches(
        "t = MatMul(x, w)", "e = Neg(w)", inputs="float[N,16] x, float[16,16] w", w=(16, 16)
    )
    other = {"w": np.eye(16, dtype=np.float32)}
    checked(model, both_ways(model) + [feed | other for feed in both_ways(model)])


def test_a_branch_may_return_a_constant_or_what_it_captures():
    model = branches("t = Neg(w)", "e = Identity(x)", w=(4, 16))
    assert all_op_counts(checked(model, both_ways(model)).model) == {"If": 1, "Identity": 2}


def test_weights_go_to_external_data_once(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_INLINE_BYTES", 0)
    model = branches("t = MatMul(x, w)", "p = MatMul(x, w)  e = Relu(p)", w=(16, 1024))
    onnx.save(model, tmp_path / "in.onnx", save_as_external_data=True, location="in.data")
    rewrite_model(tmp_path / "in.onnx", tmp_path / "out.onnx")
    (data,) = tmp_path.glob("out.onnx.*.data")
    assert data.stat().st_size == 16 * 1024 * 4
    for feed in both_ways(model):
        outputs = (run_reference(tmp_path / name, feed) for name in ("out.onnx", "in.onnx"))
        assert_outputs_agree(*outputs)


def test_ifs_on_ranks_and_sizes_are_inlined_at_any_depth():
    squeeze = """s = Shape(x)  last = Gather(s, two)  is_thin = Equal(last, one)
        flat = If(is_thin) <then_branch = c () => (float[] f) { f = Squeeze(x, axes) },
                            else_branch = d () => (float[] g) { g = Identity(x) }>
        dims = Shape(flat)  rank = Size(dims)  is_matrix = Equal(rank, two)  is_not = Not(is_matrix)
        t = If(is_not) <then_branch = c () => (float[] j) { j = Conv(flat, w) },
                        else_branch = d () => (float[] k) { k = MatMul(flat, w) }>"""
    constants = {"w": (16, 16), "one": np.int64(1), "two": np.int64(2), "axes": ints(2)}
    model = branches(squeeze, "e = Flatten(x)", inputs="float[N,16,1] x", **constants)
    ops = all_op_counts(checked(model, both_ways(model)).model)
    assert (ops["If"], ops["FusedMatMul"], ops["Conv"]) == (1, 1, 0)


@pytest.mark.parametrize(
    "failing",
    [
        "e = MatMul(r, w)",
        "e = Add(r, w)",
        "s = Shape(r)  n = Gather(s, far)  f = Cast<to=1>(n)  e = Mul(r, f)",
        "e = Reshape(r, odd)",
        "p = Relu(r)  q = MatMul(p, w)  e = Tanh(q)",
        "p = Tanh(r)  q = Add(p, w)  z = MatMul(q, w)  e = Softmax(z)",
    ],
)
def test_a_branch_that_would_fail_does_no_harm_until_it_is_taken(failing):
    """Only the rewrite finds out the shape of `r`, and shows it to ONNX Runtime's loader."""
    before = "given = Shape(x)  target = Mul(given, ones)  r = Reshape(x, target)"
    constants = {"w": (5, 5), "far": ints(7), "odd": ints(5, 5), "ones": ints(1, 1)}
    model = branches("t = Relu(r)", failing, before, **constants)
    taken, other = both_ways(model)
    once = rewrite_model(model).model
    for result in (once, rewrite_model(once).model):
        session = ort.InferenceSession(result.SerializeToString(), None, ["CPUExecutionProvider"])
        assert_outputs_agree(session.run(None, taken), run_reference(model, taken))
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            session.run(None, other)


@pytest.mark.parametrize("shape", ["N,16", "N,1,8"])
def test_a_recurrence_that_is_not_taken_may_get_the_wrong_rank_or_width(shape):
    before = """given = Shape(x)  n = Shape(given)  rank = Abs(n)
        target = Slice(given, zero, rank)  r = Reshape(x, target)"""
    failing = 'q = Relu(r)  "", h = LSTM<hidden_size=1>(q, w, u)  e = Flatten(h)'
    constants = {"zero": ints(0), "w": (1, 4, 16), "u": (1, 4, 1)}
    model = branches("t = Flatten(r)", failing, before, f"float[{shape}] x", **constants)
    taken, _ = both_ways(model)
    once = rewrite_model(model).model
    for result in (once, rewrite_model(once).model):
        session = ort.InferenceSession(result.SerializeToString(), None, ["CPUExecutionProvider"])
        assert_outputs_agree(session.run(None, taken), run_reference(model, taken))


def test_the_shapes_that_branches_declare_are_not_believed():
    text = """(float[N,4] x, bool flag) => (int64[2] y) { z = If(flag) <
        then_branch = a () => (float[N,4] t) { t = Relu(x) },
        else_branch = b () => (float[N,4] e) { e = Concat<axis=0>(x, x) }>  y = Shape(z) }"""
    model = parse_model(text)
    checked(model, both_ways(model))


def test_what_one_branch_learns_of_a_size_does_not_hold_in_the_other():
    before = "n = Shape(other)  k = Slice(x, zeros, n)"
    constants = {"w": (8, 4), "zeros": ints(0, 0)}
    otherwise = "s = Shape(k)  e = ConstantOfShape(s)"
    model = branches(
        "t = MatMul(k, w)", otherwise, before, "float[N,16] x, float[N,M] other", **constants
    )
    checked(model, [both_ways(model, M=8)[0], both_ways(model, M=5)[1]])


def state_shape(model):
    (_, body) = graphs_in(model.graph)
    return [dim.dim_value or None for dim in body.input[2].type.tensor_type.shape.dim]


def test_a_state_that_keeps_its_shape_is_known_inside_whatever_is_declared():
    model = loop("p = MatMul(h, w)  s = Add(p, x)  next = Tanh(s)", "float[]", w=(16, 16))
    result = checked(model, counts(model))
    assert result.report.fused == {"MatMul + residual + Tanh": 1}
    assert state_shape(result.model) == [None, 16]


def test_a_state_that_grows_is_not_taken_at_its_first_or_its_declared_size():
    step = """s = Shape<start=1>(h)  n = Cast<to=1>(s)  scaled = Div(h, n)
        next = Concat<axis=1>(scaled, x)"""
    model = loop(step, "float[N,W]")
    assert state_shape(checked(model, counts(model)).model) == [None, None]


def test_a_change_that_takes_many_iterations_to_reach_a_state():
    names = [f"h{n}" for n in range(12)]
    states = ", ".join(f"float[] {name}" for name in names)
    results = ", ".join(f"float[] {name}_next" for name in names)
    shifts = " ".join(f"{b}_next = Neg({a})" for a, b in pairwise(names))
    text = f"""(float[2] x, int64 count) => (int64[1] y) {{
        {", ".join(f"{name}_last" for name in names)} = Loop(count, "", {", ".join(["x"] * 12)}) <
            body = step (int64 i, bool more, {states}) => (bool again, {results}) {{
                again = Identity(more)  h0_next = Concat<axis=0>(h0, x)  {shifts} }}>
        y = Shape(h11_last) }}"""
    model = parse_model(text)
    checked(model, [random_feed(model) | {"count": np.array(count)} for count in (3, 14)])


def test_a_state_may_change_its_rank():
    model = loop(
        "s = Shape(h)  r = Size(s)  f = Cast<to=1>(r)  m = Mul(h, f)  next = Unsqueeze(m, axes)",
        "float[]",
        axes=ints(0),
    )
    rewritten = rewrite_model(model).model
    for feed in counts(model):
        assert_outputs_agree(run_reference(rewritten, feed), run_reference(model, feed))


def test_stacked_results_keep_their_shape_after_no_iterations():
    text = """(float[3,16] x, int64 count) => (float[?,?,?] y) { all = Loop(count, "") <
        body = step (int64 i, bool more) => (bool again, float[3,8] p) {
            again = Identity(more)  p = MatMul(x, w) }>  y = Relu(all) }"""
    model = parse_model(text, w=(16, 8))
    checked(model, counts(model))


def test_a_scan_along_other_axes():
    text = """(float[N,T,16] x, float[N,8] first) => (float[N,8] last, float[?,?,?] y) {
        last, all = Scan(first, x) <
            num_scan_inputs=1, scan_input_axes=[-2], scan_output_axes=[-1],
            scan_input_directions=[1],
            body = step (float[N,8] h, float[N,16] row) => (float[N,8] next, float[N,8] out) {
                p = MatMul(row, w)  q = Gemm(h, u, p)  next = Tanh(q)  out = Sigmoid(q) }>
        s = Shape(all)  y = ConstantOfShape(s) }"""
    model = parse_model(text, w=(16, 8), u=(8, 8))
    ops = all_op_counts(checked(model, [random_feed(model, N=3, T=5)]).model)
    assert ops["FusedMatMul"] == 2


def test_conditions_counters_and_sizes_stay_with_onnx_runtime():
    text = """(float[N,16] x, int64 count) => (float[N,16] y) {
        limit = Add(count, one)  go = Less(zero, limit)
        k, y = Loop(limit, go, zero, x) <
            body = step (int64 i, bool more, int64 n, float[N,16] h)
                     => (bool again, int64 m, float[N,16] next) {
                m = Add(n, one)  again = Less(m, count)  next = MatMul(h, w) }> }"""
    model = parse_model(text, w=(16, 16), zero=np.int64(0), one=np.int64(1))
    ops = all_op_counts(checked(model, counts(model)).model)
    assert ops == {"Add": 2, "Less": 2, "Loop": 1, "FusedMatMul": 1}


def test_a_size_that_is_computed_outside_still_fuses_inside():
    before = "s = Shape(x)  n = Gather(s, zero)"
    then = "end = Unsqueeze(n, axes)  r = Slice(w, axes, end)  t = Add(r, x)"
    model = branches(then, "e = Neg(x)", before, zero=np.int64(0), axes=ints(0), w=(9, 16))
    ops = all_op_counts(checked(model, both_ways(model, N=3)).model)
    assert ops == {"If": 1, "FusedElementwise": 2}


def test_loops_nest_deeply_without_their_guesses_multiplying():
    depth, text = 16, "next16 = Concat<axis=0>(h16, h16)"
    for n in range(depth, 0, -1):
        text = f"""next{n - 1} = Loop(count, "", h{n - 1}) <
            body = step (int64 i{n}, bool more{n}, float[] h{n})
                     => (bool again{n}, float[] next{n}) {{
                again{n} = Identity(more{n})  {text} }}>"""
    model = parse_model(f"(float[2] h0, int64 count) => (float[?] next0) {{ {text} }}")
    result = checked(model, [random_feed(model) | {"count": np.array(1)}])
    assert result.report.fused == {"Concat": 1}
