"""Attention as exporters and people spell it, in ONNX text. Four heads of size 8."""

import numpy as np

from .graphs import ints, parse_model, random_feed

INPUTS = "float[B,S,32] x, int64[B,S] mask"

PROJECTIONS = """
    q0 = MatMul(x, wq)  q1 = Add(q0, bq)
    k1 = MatMul(x, wk)
    v0 = MatMul(x, wv)  v1 = Add(bv, v0)"""
SPLIT = """
    q2 = Reshape(q1, heads)  q = Transpose<perm=[0,2,1,3]>(q2)
    k2 = Reshape(k1, heads)  k = Transpose<perm=[0,2,1,3]>(k2)  kt = Transpose<perm=[0,2,3,1]>(k2)
    v2 = Reshape(v1, heads)  v = Transpose<perm=[0,2,1,3]>(v2)"""
PADDING = "m4 = Reshape(mask, keys)  keep = Cast<to=9>(m4)"
POSITIONS = """
    size = Shape(x)  length = Gather(size, i1)  range = Range(i0, length, i1)
    rows = Reshape(range, column)  past = LessOrEqual(range, rows)"""
PRODUCT = "raw = MatMul(q, kt)  s = Mul(raw, scale)"
WEIGH = "p = Softmax<axis=3>(masked)  o = MatMul(p, v)"
GUARDED = """
    p = Softmax<axis=3>(masked)  nan = IsNaN(p)  safe = Where(nan, zero, p)  o = MatMul(safe, v)"""
MERGE = "o1 = Transpose<perm=[0,2,1,3]>(o)  y = Reshape(o1, hidden)"

SPELLINGS = {
    "dynamo SDPA": f"""
        n = Shape<start=2, end=3>(k)  b = Shape<end=2>(k)  d = Shape<start=3>(k)
        folded = Concat<axis=0>(any, n, d)  unfolded = Concat<axis=0>(b, d, n)
        k3 = Reshape(k, folded)  k4 = Transpose<perm=[0,2,1]>(k3)  k5 = Reshape(k4, unfolded)
        qs = Mul(q, scale)  ks = Mul(k5, scale)  s = MatMul(qs, ks)
        bias = Where(keep, zero, lowest)  masked = Add(s, bias)  {GUARDED}""",
    "script SDPA": f"""
        qs = Mul(q, scale)  ks = Mul(scale, kt)  s = MatMul(qs, ks)
        bias = Where(keep, zero, never)  masked = Add(s, bias)  {GUARDED}""",
    "eager": f"{PRODUCT}  bias = Where(keep, zero, lowest)  masked = Add(s, bias)  {WEIGH}",
    "arithmetic mask": f"""
        raw = MatMul(q, kt)  s = Div(raw, scale)  ones = Where(keep, one, zero)
        holes = Sub(one, ones)  bias = Mul(holes, lowest)  masked = Add(s, bias)  {WEIGH}""",
    "masked fill": f"{PRODUCT}  hole = Not(keep)  masked = Where(hole, large, s)  {WEIGH}",
    "unguarded": f"{PRODUCT}  masked = Where(keep, s, never)  {WEIGH}",
    "soft cap": f"{PRODUCT}  t = Tanh(s)  c = Clip(t, large, scale)  masked = Neg(c)  {WEIGH}",
    "causal": f"{PRODUCT}  {POSITIONS}  masked = Where(past, s, lowest)  {WEIGH}",
    "causal and padded": f"""
        {PRODUCT}  {POSITIONS}  both = And(past, keep)  bias = Where(both, zero, never)
        masked = Add(s, bias)  {GUARDED}""",
    "op": "o = Attention<scale=0.3>(q, k, v)",
    "causal op": "o = Attention<is_causal=1>(q, k, v)",
    "masked op": f"""
        {POSITIONS}  all = Or(past, keep)  square = And(all, keep)
        o = Attention<softcap=2.0>(q, k, v, square)""",
    "additive op": f"""
        {POSITIONS}  all = Or(past, keep)  square = And(all, keep)
        bias = Where(square, scale, lowest)  o = Attention<is_causal=1>(q, k, v, bias)""",
}


def model_of(body, *, inputs=INPUTS, outputs="float[B,S,32] y", dtype=np.float32, **constants):
    """Floats take `dtype`. Only the constants that the body names are included."""
    available = {
        **dict.fromkeys(("wq", "wk", "wv"), (32, 32)),
        **dict.fromkeys(("bq", "bv"), (32,)),
        "heads": ints(0, 0, 4, 8),
        "hidden": ints(0, 0, 32),
        "keys": ints(0, 1, 1, -1),
        "column": ints(-1, 1),
        "any": ints(-1),
        **{f"i{number}": np.int64(number) for number in range(3)},
        "zero": 0.0,
        "one": 1.0,
        "scale": 0.6,
        "large": -1e4,
        "lowest": float(np.finfo(np.float16 if dtype == np.float16 else np.float32).min),
        "never": -np.inf,
    }
    words = set("".join(c if c.isalnum() else " " for c in body).split())
    used = {name: value for name, value in available.items() if name in words}
    signature = f"({inputs}) => ({outputs})".replace("float[", f"{_TYPES[np.dtype(dtype).name]}[")
    options = {"opset": 23 if "Attention" in words else 18, "ir_version": 10, "dtype": dtype}
    return parse_model(f"{signature} {{ {body} }}", **(options | used | constants))


_TYPES = {"float32": "float", "float16": "float16", "bfloat16": "bfloat16", "float64": "double"}


def layer(core, **options):
    """Projections, heads and a padding mask around a core that computes `o`."""
    return model_of(f"{PROJECTIONS} {SPLIT} {PADDING} {core} {MERGE}", **options)


def padded_feeds(model, *, empty_rows=True):
    """With padding on the right, and then on the left and throughout, which masks whole rows."""
    masks = [[[1]], [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]]]
    if empty_rows:
        masks.append([[0, 0, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0]])
    feeds = []
    for mask in map(np.array, masks):
        feed = random_feed(model, B=mask.shape[0], S=mask.shape[1], T=3)
        feeds.append(feed | ({"mask": mask} if "mask" in feed else {}))
    return feeds
