"""Attention with a key/value cache, in ONNX text. Four heads of size 16 share two in the cache."""

import numpy as np

from .contrib import contrib_model
from .graphs import ints, random_feed

TABLE_ROWS = 12
PASTS = "REAL[B,2,P,16] pk, REAL[B,2,P,16] pv"
RESULTS = "REAL[B,S,64] y, REAL[B,2,T,16] k, REAL[B,2,T,16] v"

PROJECTED = (
    "h = Tanh(x)  p0 = MatMul(h, wq)  q0 = Add(p0, b)  k0 = MatMul(h, wk)  v0 = MatMul(h, wv)"
)
WEIGHTS = {"wq": (128, 64), "wk": (128, 32), "wv": (128, 32), "b": (64,), "u": (64, 64)}


def tables(half=8):
    angles = np.outer(np.arange(TABLE_ROWS), 0.7 ** np.arange(half))
    return {"cos": np.cos(angles).tolist(), "sin": np.sin(angles).tolist()}


def grouped_queries(
    options="", more="", inputs="", *, factors='x, "", ""', pasts="pk, pv", **given
):
    """One GroupQueryAttention. `more` are its inputs after the total, and `inputs` the graph's."""
    nodes, results = given.pop("nodes", ""), given.pop("results", RESULTS)
    text = f"""(REAL[B,S,128] x, {PASTS}, int32[B] last, int32 total {inputs}) => ({results}) {{
        {nodes}
        y, k, v = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2 {options}>
            ({factors}, {pasts}, last, total {more})
    }}"""
    return contrib_model(text, **{"opset": 21} | (tables() if "cos" in more else {}) | given)


def step(model, lengths, new, rows, total=None, **given):
    """A feed with `new` tokens, and pasts of so many `rows` that hold NaN where they are unused."""
    total = total or max(lengths)
    feed = random_feed(model, B=len(lengths), S=new, P=rows, T=total)
    for past in (feed[name] for name in feed if name.startswith(("pk", "pv"))):
        for item, length in zip(past, lengths, strict=True):
            item[:, max(length - new, 0) :] = np.nan
    mask = np.arange(total) < np.c_[lengths]
    counts = {"last": np.int32(lengths) - 1, "total": np.array(total, np.int32)}
    known = counts | {"mask": mask.astype(np.int64)} | given
    return feed | {name: value for name, value in known.items() if name in feed}


def steps(model, padding=2):
    """A first prompt with padding, single tokens in a growing cache and in a roomy one, a chunk."""
    shapes = ([4, 4 - padding], 4, 0), ([5, 3], 1, 4), ([3, 6], 1, 9), ([7], 3, 9)
    return [step(model, *each) for each in shapes]


def served_decoder(layers=2, element="float"):
    """As onnxruntime-genai writes it: the lengths and the total come from a mask."""
    pasts = "".join(f", REAL[B,2,P,D] pk{n}, REAL[B,2,P,D] pv{n}" for n in range(layers))
    presents = "".join(f", REAL[B,2,T,D] k{n}, REAL[B,2,T,D] v{n}" for n in range(layers))
    nodes = "".join(
        f"""packed{n} = MatMul(x{n}, w)
        a{n}, k{n}, v{n} = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>
            (packed{n}, "", "", pk{n}, pv{n}, last, total, cos, sin)
        o{n} = MatMul(a{n}, u)  x{n + 1} = Add(x{n}, o{n})
        """
        for n in range(layers)
    )
    text = f"""(REAL[B,S,32] x0, int64[B,T] mask {pasts}) => (REAL[B,S,32] x{layers} {presents}) {{
        count = ReduceSum<keepdims=0>(mask, one)  less = Sub(count, one)  last = Cast<to=6>(less)
        shape = Shape(mask)  width = Gather(shape, second)  total = Cast<to=6>(width)
        {nodes}
    }}""".replace(",D]", ",16]")
    sizes = {"one": ints(1), "second": np.int64(1)}
    return contrib_model(
        text, element=element, opset=21, w=(32, 128), u=(64, 32), **sizes, **tables()
    )


HEADS = """
    q0, k0, v0 = Split<axis=2>(x, widths)
    q1 = Reshape(q0, heads)  q = Transpose<perm=[0,2,1,3]>(q1)
    k1 = Reshape(k0, heads)  nk = Transpose<perm=[0,2,1,3]>(k1)
    v1 = Reshape(v0, heads)  nv = Transpose<perm=[0,2,1,3]>(v1)"""
ROTATED = """
    {x}_front = Slice({x}, i0, i8, i3)  {x}_back = Slice({x}, i8, i16, i3)  {x}_neg = Neg({x}_back)
    {x}_swap = Concat<axis=-1>({x}_neg, {x}_front)  {x}_c = Mul({x}, c)  {x}_s = Mul({x}_swap, s)
    r{x} = Add({x}_c, {x}_s)"""
APPEND = "k = Concat<axis=-2>(pk, rnk)  v = Concat<axis=-2>(pv, nv)"
REPEATED = """
    {x}_size = Shape({x})  {x}_b = Gather({x}_size, i0)  {x}_t = Gather({x}_size, i2)
    {x}_apart = Concat<axis=0>({x}_b, i2, i2, {x}_t, i16)
    {x}_joined = Concat<axis=0>({x}_b, i4, {x}_t, i16)
    {x}5 = Unsqueeze({x}, i2)  {x}6 = Expand({x}5, {x}_apart)
    all_{x} = Reshape({x}6, {x}_joined)"""
ATTEND = """
    size = Shape(all_k)  count = Gather(size, i2)  cut = Slice(shown, i0, count, i3)
    kt = Transpose<perm=[0,1,3,2]>(all_k)  qs = Mul(rq, scale)  ks = Mul(kt, scale)
    raw = MatMul(qs, ks)  bias = Where(cut, zero, never)  scores = Add(raw, bias)
    p = Softmax<axis=3>(scores)  nan = IsNaN(p)  safe = Where(nan, zero, p)
    o = MatMul(safe, all_v)"""
MERGE = "o1 = Transpose<perm=[0,2,1,3]>(o)  y = Reshape(o1, flat)"
LLAMA = f"""{HEADS} {ROTATED.format(x="q")} {ROTATED.format(x="nk")}
    {APPEND} {REPEATED.format(x="k")} {REPEATED.format(x="v")} {ATTEND}
    {MERGE}"""
"""As Optimum exports it."""


def exported(nodes=LLAMA, inputs="", results=RESULTS, **options):
    """Standard nodes between the same ends, and a mask and angles that are fed."""
    inputs = f", bool[B,1,S,T] shown, REAL[B,1,S,16] c, REAL[B,1,S,16] s {inputs}"
    numbers = {f"i{n}": ints(n) for n in (0, 1, 2, 3, 4, 8, 16)}
    shapes = {"widths": ints(64, 32, 32), "heads": ints(0, 0, -1, 16), "flat": ints(0, 0, 64)}
    given = {"opset": 18, "scale": 0.5, "zero": 0.0, "never": -np.inf} | numbers | shapes | options
    return contrib_model(
        f"(REAL[B,S,128] x, {PASTS} {inputs}) => ({results}) {{ {nodes} }}", **given
    )


def growing_steps(model):
    """A prompt, one token and a chunk, each with the whole past."""
    return [
        random_feed(model, B=2, S=new, P=old, T=old + new) for old, new in ((0, 3), (3, 1), (4, 2))
    ]
