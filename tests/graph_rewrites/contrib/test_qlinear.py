"""Each op of the QOperator form gives what its CPU kernel gives, but for flipped roundings."""

import numpy as np
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.contrib import contrib_model, reasons
from support.flips import assert_same_but_for_flips
from support.graphs import run_reference
from support.pairs import integers

X, OTHER, Y = "x, sx, zx", "other, so, zo", "sy, zy"
POOL = "kernel_shape=[3,2], pads=[1,0,1,1], strides=[2,1]"
CALLS = [
    f"QLinearConv<pads=[1,1,0,1]>({X}, filters, each, zw, {Y}, bias)",
    f"QLinearConv<group=2>({X}, halves, sw, zw, {Y})",
    f"ms.QLinearConv<channels_last=1>({X}, filters, each, zw, {Y}, bias)",
    f"QLinearMatMul({X}, matrix, each, zeros, {Y})",
    f"QLinearMatMul({X}, {OTHER}, wide, zy)",
    f"ms.QGemm<transB=1, alpha=0.7>(rows, sx, zx, matrix, each, zeros, bias, {Y})",
    f"ms.QGemm<transA=1>(square, sx, zx, matrix, sw, zw, , {Y})",
    f"ms.QLinearAdd({X}, {OTHER}, {Y})",
    f"ms.QLinearMul({X}, {OTHER}, {Y})",
    f"ms.QLinearConcat<axis=-1>({Y}, {X}, {OTHER}, x, {Y})",
    f"ms.QLinearAveragePool<{POOL}, count_include_pad=1>({X}, {Y})",
    f"ms.QLinearAveragePool<{POOL}, channels_last=1>({X}, {Y})",
    f"ms.QLinearGlobalAveragePool<channels_last=0>({X}, {Y})",
    f"ms.QLinearGlobalAveragePool<channels_last=1>({X}, {Y})",
    f"ms.QLinearLeakyRelu<alpha=0.3>({X}, {Y})",
    f"ms.QLinearSigmoid({X}, fine, zy)",
    f"ms.QLinearSoftmax<opset=12, axis=3>({X}, fine, lowest)",
    f"ms.QLinearSoftmax<opset=13, axis=-1>({X}, fine, lowest)",
    f"ms.QLinearWhere(mask, {X}, {OTHER}, {Y})",
    f"ms.NhwcMaxPool<{POOL}>(x)",
]


def model_of(call, dtype=np.uint8, result=None):
    name, middle = np.dtype(dtype).name, 128 * (dtype == np.uint8)
    shapes = {"x": (3, 6, 6, 6), "other": (3, 6, 6, 6), "rows": (40, 6), "square": (6, 40)}
    feed = {key: integers(*shape, dtype=dtype) for key, shape in shapes.items() if key in call}
    feed |= {"other": feed["other"][::-1].copy()} if "other" in feed else {}
    inputs = ", ".join(f"{name}{list(array.shape)} {key}" for key, array in feed.items())
    dims = "?,?" if "QGemm" in call else "?,?,?,?"
    weights = {"filters": (6, 6, 3, 2), "halves": (4, 3, 1, 1), "matrix": (6, 6)}
    constants = {key: integers(*shape, low=-60, high=60) for key, shape in weights.items()}
    constants |= {key: dtype(middle + z) for key, z in {"zx": -9, "zo": 14, "zy": 5}.items()}
    constants |= {"sx": 0.0213, "so": 0.0171, "sy": 0.0437, "sw": 0.00313, "wide": 0.113}
    constants |= {"fine": 0.00638, "lowest": dtype(middle - 128), "zw": np.int8(0)}
    constants |= {"each": np.linspace(0.0011, 0.0037, 6, dtype="f4"), "zeros": np.zeros(6, "i1")}
    constants |= {"bias": integers(6, dtype=np.int32, high=9000), "mask": integers(6, 1) > 0}
    text = f"({inputs}) => ({result or name}[{dims}] y) {{ y = {call} }}"
    return contrib_model(text, opset=12, **constants), feed


@pytest.mark.parametrize("call", CALLS)
def test_it_is_fused_and_agrees_with_its_kernel(call):
    for dtype in (np.uint8, np.int8):
        model, feed = model_of(call, dtype)
        result = rewrite_model(model)
        assert not result.report.left_alone
        assert_same_but_for_flips(*(run_reference(m, feed)[0] for m in (result.model, model)))


def test_a_gemm_with_a_float_result():
    model, feed = model_of("ms.QGemm(rows, sx, zx, matrix, each, zeros, bias)", result="float")
    assert not reasons(model, feed)


def test_a_softmax_over_other_axes_than_the_opset_has_is_left_alone():
    model, feed = model_of(f"ms.QLinearSoftmax<opset=13, axis=1>({X}, fine, lowest)")
    assert "opset" in reasons(model, feed)["QLinearSoftmax"]
