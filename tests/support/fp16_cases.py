"""Models with values that fp16 would spoil. Each function returns a model and its feeds."""

import numpy as np

from .graphs import ints, parse_model, random_feed

DELICATE = {}
"""Right after any rewrite to fp16."""
OVERFLOWING = {}
"""Their last feed makes an activation pass 65504, and the others do not."""


def case(table):
    return lambda make: table.setdefault(make.__name__, make)


def assert_near(actual, expected):
    """Within 3% of each output's peak. Integers must be equal."""
    assert len(actual) == len(expected)
    for got, want in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        peak = abs(want[np.isfinite(want)]).max() if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, want, rtol=0, atol=0.03 * peak)


def floats(*values):
    return np.array(values, np.float32)


@case(DELICATE)
def mask_fed_with_a_hidden_row():
    text = """(float[1,2,4,8] q, float[1,2,4,8] k, float[1,2,4,8] v, float[1,1,4,4] mask) => (y) {
        keys = Transpose<perm=[0,1,3,2]>(k)  scores = MatMul(q, keys)  masked = Add(scores, mask)
        weights = Softmax(masked)  y = MatMul(weights, v)
    }"""
    model = parse_model(text)
    hidden = np.eye(4, dtype=bool)[2][None, None, :, None].repeat(4, 3)
    fills = np.finfo(np.float32).min, -1e4
    return model, [random_feed(model) | {"mask": hidden * np.float32(fill)} for fill in fills]


@case(DELICATE)
def guarded_row_of_minus_infinity():
    text = """(float[1,4,8] x, bool[4,4] keep) => (y) {
        h = MatMul(x, w)  keys = Transpose<perm=[0,2,1]>(h)  scores = MatMul(h, keys)
        mask = Where(keep, zero, hidden)  masked = Add(scores, mask)  p = Softmax(masked)
        bad = IsNaN(p)  safe = Where(bad, zero, p)  y = MatMul(safe, h)
    }"""
    model = parse_model(text, w=(8, 8), zero=0.0, hidden=-np.inf)
    return model, [random_feed(model) | {"keep": np.tri(4, k=-1, dtype=bool)}]


@case(DELICATE)
def diffusion_timestep():
    text = """(float[3,1] step) => (y) {
        angle = Mul(step, rates)  wave = Cos(angle)  y = MatMul(wave, w)
    }"""
    model = parse_model(text, rates=np.geomspace(1, 1e-3, 8).tolist(), w=(8, 4))
    return model, [{"step": floats(999, 877.5, 513)[:, None]}]


@case(DELICATE)
def rotary_angles_by_a_product():
    text = """(float[1,S,4] x, int64[1,1,S] positions) => (y) {
        real = Cast<to=1>(positions)  angles = MatMul(rates, real)
        by_token = Transpose<perm=[0,2,1]>(angles)  wave = Cos(by_token)
        h = MatMul(x, w)  turned = Mul(h, wave)  y = MatMul(turned, w)
    }"""
    model = parse_model(text, rates=[[[1], [0.7], [0.2], [0.03]]], w=(4, 4))
    positions = (np.arange(at, at + 40)[None, None] for at in (0, 3000, 100_000))
    return model, [random_feed(model, S=40) | {"positions": each} for each in positions]


@case(DELICATE)
def fourier_features_of_pixel_coordinates():
    text = """(float[40,2] xy) => (y) {
        angles = MatMul(xy, basis)  wave = Sin(angles)  y = MatMul(wave, w)
    }"""
    model = parse_model(text, basis=(2, 16), w=(16, 4))
    return model, [{"xy": random_feed(model)["xy"] * 2000}]


def of_large_coordinates(wave):
    text = f"(float[8,4] p) => (y) {{ angles = MatMul(p, basis)  {wave}  y = MatMul(wave, w) }}"
    model = parse_model(text, basis=(4, 16), w=(16, 4))
    return model, [{"p": random_feed(model)["p"] * 2000}]


@case(DELICATE)
def squared_sine():
    return of_large_coordinates("sine = Sin(angles)  wave = Mul(sine, sine)")


@case(DELICATE)
def sine_of_a_rectified_angle():
    return of_large_coordinates("positive = Relu(angles)  wave = Sin(positive)")


@case(DELICATE)
def distances_by_a_product():
    text = """(float[16,8] x) => (y) {
        t = Transpose(x)  gram = MatMul(x, t)  twice = Add(gram, gram)
        rows = ReduceSumSquare(x, last)  columns = Transpose(rows)  both = Add(rows, columns)
        squared = Sub(both, twice)  positive = Relu(squared)  y = Sqrt(positive)
    }"""
    model = parse_model(text, last=ints(1))
    return model, [{"x": random_feed(model)["x"] + 12}]


@case(DELICATE)
def ratio_of_small_exponentials():
    text = """(float[4,8] x) => (y) {
        h = MatMul(x, w)  low = Sub(h, shift)  e = Exp(low)
        top = MatMul(e, w)  bottom = MatMul(e, ones)  y = Div(top, bottom)
    }"""
    model = parse_model(text, w=(8, 8), ones=np.ones((8, 8), "f"), shift=19.0)
    return model, [random_feed(model)]


@case(DELICATE)
def messages_summed_into_one_node():
    text = """(float[5000,4] x, float[2,4] nodes) => (y) {
        h = MatMul(x, w)  messages = Sigmoid(h)  own = MatMul(nodes, w)
        total = ScatterND<reduction="add">(own, targets, messages)  y = MatMul(total, w)
    }"""
    model = parse_model(text, w=(4, 4), targets=np.zeros((5000, 1), np.int64))
    return model, [random_feed(model)]


@case(DELICATE)
def slopes_times_positions_in_the_scores():
    text = """(float[4,8] x, int64[1,8] positions) => (y) {
        real = Cast<to=1>(positions)  bias = MatMul(slopes, real)
        scores = MatMul(x, w)  biased = Add(scores, bias)  p = Softmax(biased)  y = MatMul(p, w)
    }"""
    model = parse_model(text, slopes=[[0.9], [0.7], [0.5], [0.3]], w=(8, 8))
    return model, [random_feed(model) | {"positions": np.arange(6001, 6009)[None]}]


@case(DELICATE)
def ids_among_float_features():
    text = """(float[2,5] x) => (y, next) {
        id, features = Split<axis=1>(x, widths)  index = Cast<to=7>(id)  row = Gather(table, index)
        h = MatMul(features, w)  y = Add(row, h)
        centred = Sub(id, middle)  next = Gemm(centred, u)
    }"""
    model = parse_model(text, widths=ints(1, 4), table=(4200, 4), w=(4, 4), middle=4098.0, u=(1, 4))
    feed = random_feed(model)
    feed["x"][:, 0] = 4097, 4099
    return model, [feed]


@case(DELICATE)
def areas_of_predicted_boxes():
    text = """(float[3,4] x) => (area, share) {
        h = MatMul(x, w)  unit = Sigmoid(h)  pixels = Mul(unit, side)
        across, down = Split<axis=1, num_outputs=2>(pixels)
        area = Mul(across, down)  share = Div(across, area)
    }"""
    model = parse_model(text, w=(4, 2), side=1280.0)
    return model, [random_feed(model)]


@case(DELICATE)
def log_of_small_probabilities():
    text = (
        "(float[2,4] x) => (y) { h = MatMul(x, w)  p = Softmax(h)  l = Log(p)  y = MatMul(l, w) }"
    )
    return parse_model(text, w=np.eye(4, dtype="f")), [{"x": floats([30, 0, 1, 2], [0, 1, 0, -28])}]


@case(DELICATE)
def log_mel_spectrum_of_faint_sound():
    text = """(float[1,1,64] sound) => (y) {
        spectrum = Conv<strides=[8]>(sound, basis)  power = Mul(spectrum, spectrum)
        mel = MatMul(bands, power)  floored = Max(mel, floor)  y = Log(floored)
    }"""
    model = parse_model(text, basis=(8, 1, 16), bands=np.tri(4, 8, 2, "f"), floor=1e-12)
    return model, [{"sound": random_feed(model)["sound"] * np.float32(2e-4)}]


@case(DELICATE)
def fed_resize_scales():
    text = """(float[1,2,50,50] x, float[2] ratio) => (float[1,2,?,?] y) {
        c = Conv(x, w)  scales = Concat<axis=0>(ones, ratio)
        r = Resize(c, , scales)  y = Conv(r, w)
    }"""
    model = parse_model(text, w=(2, 2, 1, 1), ones=[1, 1])
    return model, [random_feed(model) | {"ratio": floats(0.4, 0.8)}]


@case(DELICATE)
def boxes_moved_apart_by_class():
    text = """(float[1,4,4] boxes, float[1,4,1] classes, float[1,1,4] scores) => (int64[?,3] kept) {
        offset = Mul(classes, side)  moved = Add(boxes, offset)
        kept = NonMaxSuppression(moved, scores, most, overlap)
    }"""
    model = parse_model(text, side=7680.0, most=ints(4), overlap=[0.5])
    boxes = floats(*([at, at, at + 40, at + 40] for at in (0, 2, 100, 103)))[None]
    feed = {"classes": floats(3, 3, 70, 70).reshape(1, 4, 1), "scores": floats([[4, 3, 2, 1]])}
    return model, [feed | {"boxes": boxes}]


@case(DELICATE)
def sampling_grid_with_predicted_offsets():
    text = """(float[1,2,1,4096] image, float[1,1,8,2] grid, float[1,1,8,4] x) => (y) {
        shift = MatMul(x, w)  small = Mul(shift, step)  at = Add(grid, small)
        y = GridSample(image, at)
    }"""
    model = parse_model(text, w=(4, 2), step=1e-3)
    feed = random_feed(model)
    return model, [feed | {"grid": np.tanh(feed["grid"]) * floats(0.9, 0)}]


def divided_by_its_peak(guard, opset, **constants):
    text = f"""(float[2,4] x) => (y) {{
        h = MatMul(x, w)  size = Abs(h)  peak = ReduceMax<axes=[1]>(size)  {guard}
        n = Div(h, safe)  y = MatMul(n, w)
    }}"""
    feed = {"x": floats([1, -2, 3, 0.5], [0, 0, 0, 0])}
    return parse_model(text, opset=opset, w=(4, 4), **constants), [feed]


@case(DELICATE)
def epsilon_for_each_channel():
    return divided_by_its_peak("safe = Add(peak, epsilon)", 17, epsilon=[1e-10] * 4)


@case(DELICATE)
def epsilon_in_an_attribute():
    return divided_by_its_peak("safe = Clip<min=1e-10>(peak)", 10)


def overflowing(text, **weights):
    """`big` takes the second feed to several times 65504, and the first nowhere near."""
    noise = np.random.default_rng(1).normal(size=(8, 8)).astype("f")
    model = parse_model(text, big=300 * noise, **weights)
    x = random_feed(model)["x"]
    return model, [{"x": x / 100}, {"x": x * 300}]


@case(OVERFLOWING)
def residual_stream_before_a_norm():
    text = """(float[4,8] x) => (y) {
        h = MatMul(x, w)  r = Relu(h)  o = MatMul(r, big)  s = Add(o, h)
        squares = Pow(s, two)  mean = ReduceMean(squares, last)  safe = Add(mean, epsilon)
        root = Sqrt(safe)  n = Div(s, root)  y = MatMul(n, w)
    }"""
    return overflowing(text, w=(8, 8), two=2.0, last=ints(-1), epsilon=1e-6)


def hidden_by(ending, **weights):
    text = f"(float[4,8] x) => (y) {{ h = MatMul(x, big)  z = MatMul(h, faint)  {ending} }}"
    noise = np.random.default_rng(2).normal(size=(8, 8)).astype("f")
    return overflowing(text, faint=noise * 2e-6 + np.eye(8, dtype="f") * 1e-4, **weights)


@case(OVERFLOWING)
def hidden_by_argmax():
    return hidden_by("y = ArgMax<axis=1>(z)")


@case(OVERFLOWING)
def hidden_by_a_comparison():
    return hidden_by("y = Greater(z, limit)", limit=3.0)


@case(OVERFLOWING)
def hidden_by_a_masked_output():
    return hidden_by("y = Add(z, mask)", mask=[0, -np.inf] * 4)


@case(OVERFLOWING)
def hidden_by_nan_to_num():
    return hidden_by("bad = IsNaN(z)  y = Where(bad, zero, z)", zero=0.0)


@case(OVERFLOWING)
def hidden_by_a_minimum():
    return hidden_by("y = ReduceMin(z, rows)", rows=ints(0))


@case(OVERFLOWING)
def hidden_by_a_soft_cap():
    text = """(float[1,1,4,8] x, float[1,1,4,8] k, float[1,1,4,8] v) => (y) {
        q = MatMul(x, one_large)  y = Attention<softcap=20.0>(q, k, v)
    }"""
    model = parse_model(text, opset=23, one_large=np.diag(floats(1e3, *[1] * 7)))
    feed = random_feed(model)
    feed["k"][..., 0] *= 1e-4
    return model, [feed, feed | {"x": feed["x"] + floats(100, *[0] * 7)}]


@case(OVERFLOWING)
def hidden_by_saturation():
    """Only one channel overflows, so the next product has infinities and no NaN."""
    text = """(float[4,8] x) => (y) {
        h = MatMul(x, one_large)  z = MatMul(h, faint)  c = Clip(z, zero, six)
        g = MatMul(c, w)  y = Tanh(g)
    }"""
    one_large = np.diag(floats(2e3, *[1] * 7))
    faint = np.full((8, 8), 1e-3, "f") * floats(2e-3, *[1] * 7)[:, None]
    model = parse_model(text, one_large=one_large, faint=faint, zero=0.0, six=6.0, w=(8, 8))
    x = abs(random_feed(model)["x"]) + 1
    return model, [{"x": x}, {"x": x * 100}]


@case(OVERFLOWING)
def hidden_by_relu_and_a_pool():
    """One pixel overflows, into a channel whose every weight is negative."""
    text = """(float[1,2,4,4] x) => (y) {
        h = Conv(x, one_large)  z = Conv(h, faint, bias)  r = Relu(z)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)  y = Conv(p, w)
    }"""
    one_large = np.diag(floats(1e3, 1)).reshape(2, 2, 1, 1)
    faint = floats([-1e-4, 1], [-2e-4, 1]).reshape(2, 2, 1, 1)
    model = parse_model(text, one_large=one_large, faint=faint, bias=[30, 30], w=(2, 2, 1, 1))
    calm = random_feed(model)["x"]
    spiked = calm.copy()
    spiked[0, :, 0, 1] = 100, 40
    return model, [{"x": calm}, {"x": spiked}]


@case(OVERFLOWING)
def hidden_by_attentions_guard_against_nan(opset=18):
    text = """(float[1,4,8] x) => (y) {
        q = MatMul(x, big)  k = MatMul(x, faint)  v = MatMul(x, w)
        keys = Transpose<perm=[0,2,1]>(k)  scores = MatMul(q, keys)  p = Softmax<axis=2>(scores)
        bad = IsNaN(p)  safe = Where(bad, zero, p)  y = MatMul(safe, v)
    }"""
    return overflowing(text, faint=np.eye(8, dtype="f") * 1e-4, w=(8, 8), zero=0.0, opset=opset)


@case(OVERFLOWING)
def hidden_by_that_guard_in_an_old_opset():
    return hidden_by_attentions_guard_against_nan(9)


@case(OVERFLOWING)
def after_a_pool_whose_size_onnx_mispredicts():
    text = """(float[1,1,5,2] x) => (float[A,B] y) {
        p = MaxPool<auto_pad="SAME_UPPER", dilations=[2,1], kernel_shape=[2,2]>(x)
        shape = Concat<axis=0>(rest, eight)  row = Reshape(p, shape)
        h = MatMul(row, big)  y = MatMul(h, w)
    }"""
    return overflowing(text, rest=ints(-1), eight=ints(8), w=(8, 8))


@case(OVERFLOWING)
def input_beyond_the_range():
    text = "(float[4,8] x) => (y) { h = MatMul(x, w)  y = Softmax(h) }"
    model = parse_model(text, w=np.eye(8, dtype="f") * 1e-4)
    x = random_feed(model)["x"]
    return model, [{"x": x}, {"x": x * 1e5}]
