import re

import numpy as np
import onnx
import pytest

from ort_triton.graph_rewrites import load_model, rewrite_model
from ort_triton.graph_rewrites.files.saving import to_proto
from ort_triton.models.validate.quantizers import is_quantized, make_weights_unsigned
from ort_triton.models.validate.requests import Request
from ort_triton.models.validate.suite import validate

from support.graphs import parse_model, random_feed, run_reference

LAYERS, DAMAGED = 4, 1


def network(scale=1.0, zero=0, truncate=False, nudge=1.0):
    """Convolutions in QDQ. The arguments change one layer's output, or `nudge` all of them."""
    random, text = np.random.default_rng(0), "q0 = QuantizeLinear(x, step, zero)"
    constants = {"step": 0.031, "zero": np.int8(-3), "w_step": 0.0017, "w_zero": np.int8(0)}
    for i in range(LAYERS):
        result = f"c{i}"
        text += f"""
            f{i} = DequantizeLinear(q{i}, step, zero)  v{i} = DequantizeLinear(w{i}, w_step, w_zero)
            c{i} = Conv<pads=[1,1,1,1]>(f{i}, v{i})
        """
        if truncate and i == DAMAGED:
            result, constants["half"] = "lowered", 0.031 / 2
            text += f"lowered = Sub(c{i}, half)"
        text += f" q{i + 1} = QuantizeLinear({result}, step{i}, zero{i})"
        constants[f"w{i}"] = random.integers(-127, 128, (8, 8, 3, 3), np.int8)
        constants[f"step{i}"] = 0.031 * nudge * (scale if i == DAMAGED else 1)
        constants[f"zero{i}"] = np.int8(-3 + zero * (i == DAMAGED))
    text += f" y = DequantizeLinear(q{LAYERS}, step, zero)"
    return parse_model(f"(float[1,8,8,8] x) => (y) {{ {text} }}", **constants)


def validated(folder, candidate, precision="fp32", original=network):
    onnx.save(original(), path := folder / "original.onnx")
    conversion = None if precision == "fp32" else precision
    rewrite_model(candidate, rewritten := folder / "rewritten.onnx", precision=conversion)
    (row,) = validate(Request(path, precision, rewritten=rewritten))
    return row


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_correct_rewrite_passes(tmp_path, precision):
    row = validated(tmp_path, network(), precision)
    assert (row.problem, row.precision) == (None, precision)
    assert row.launches


def test_flips_pass_however_far_they_spread(tmp_path):
    row = validated(tmp_path, network(nudge=1 + 2**-12))
    assert row.problem is None
    assert row.error > 5e-3


@pytest.mark.parametrize(
    "damage", [{"scale": 1.01}, {"zero": 1}, {"truncate": True}], ids=lambda each: next(iter(each))
)
def test_a_fault_in_one_layer_is_found_there(tmp_path, damage):
    problem = validated(tmp_path, network(**damage)).problem
    assert re.match(f"value '[qf]{DAMAGED + 1}' is off by", problem)


def projections(k_step=0.031):
    """Three products of one input, which merge, and a move between equal pairs."""
    random, text = np.random.default_rng(0), "q = QuantizeLinear(x, step, zero)"
    text += " f = DequantizeLinear(q, step, zero)"
    constants = {"step": 0.031, "k_step": k_step, "zero": np.int8(-3), "w_step": 0.0017}
    for name, step in zip("akv", ("step", "k_step", "step"), strict=True):
        constants[f"w{name}"] = random.integers(-127, 128, (32, 32), np.int8)
        text += f"""
            m{name} = DequantizeLinear(w{name}, w_step)  p{name} = MatMul(f, m{name})
            q{name} = QuantizeLinear(p{name}, {step}, zero)
            {name} = DequantizeLinear(q{name}, step, zero)
        """
    text += """
        turned = Transpose<perm=[0,2,1]>(k)  moved = QuantizeLinear(turned, step, zero)
        keys = DequantizeLinear(moved, step, zero)
        s = MatMul(a, keys)  p = Softmax(s)  y = MatMul(p, v)
    """
    return parse_model(f"(float[1,24,32] x) => (y) {{ {text} }}", **constants)


def test_each_of_merged_products_is_judged_by_itself(tmp_path):
    assert validated(tmp_path, projections(), original=projections).problem is None
    problem = validated(tmp_path, projections(0.0313), original=projections).problem
    assert problem.startswith("value 'qk' is off by")


def test_quantised_weights_alone_are_judged_as_floats():
    text = """(float[2,4] x) => (y) {
        q = QuantizeLinear(w, step)  v = DequantizeLinear(q, step)  y = MatMul(x, v)
    }"""
    assert not is_quantized(load_model(parse_model(text, w=(4, 4), step=0.1)))
    assert is_quantized(load_model(network()))


def test_unsigned_weights_give_the_same_sums():
    text = "(uint8[4,16] x) => (y) { y = MatMulInteger(x, w, x_zero, w_zero) }"
    w = np.random.default_rng(0).integers(-128, 128, (16, 8), np.int8)
    original = parse_model(text, w=w, x_zero=np.uint8(7), w_zero=np.int8(-5))
    assert make_weights_unsigned(model := load_model(original))
    assert model.graph[0].inputs[1].const_value.numpy().dtype == np.uint8
    feed = random_feed(original)
    assert (run_reference(to_proto(model), feed)[0] == (feed["x"] - 7.0) @ (w + 5.0)).all()
