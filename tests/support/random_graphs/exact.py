"""The rows whose results must be exact: integers, booleans, and floats that jump."""

import numpy as np
from onnx import TensorProto, helper

from .builder import require

_INTEGERS = (np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.int64, np.int64)
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def _cast(g, x, dtype):
    return g.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _clear_of_jumps(x):
    """No error within the tolerance may carry an element past a multiple of one half."""
    for array in x.arrays:
        require((abs(2 * array - np.rint(2 * array)) > 1e-4 * (1 + abs(array))).all())
    return x


def whole_number(g, x):
    op_type = g.choice(["Ceil", "Floor", "Mod", "Round"])
    if op_type == "Mod":
        return g.op("Mod", _clear_of_jumps(x), g.choice([1.5, -0.5]), fmod=1)
    return g.op(op_type, _clear_of_jumps(x))


def _integer_step(g, n):
    dtype = n.arrays[0].dtype
    other = g.weight([g.choice([dim, 1]) for dim in n.dims], dtype=dtype)
    # ONNX Runtime crashes on a divisor of 0, and on the least integer over -1.
    divisor = np.array(g.choice([2, 3, 7, -2, -5, 100])).astype(dtype)
    match g.choice(["ring", "ring", "bits", "order", "unary", "Div", "Mod", "Cast"]):
        case "ring":
            return g.op(g.choice(["Add", "Mul", "Sub"]), *g.sample([n, other], 2))
        case "bits":
            return g.op(g.choice(["BitwiseAnd", "BitwiseOr", "BitwiseXor"]), n, other)
        case "order":
            return g.op("Where", g.op(g.choice(_COMPARISONS), n, other), n, other)
        case "unary":
            return g.op(g.choice(["Abs", "BitwiseNot", "Neg"]), n)
        case "Cast":
            return _cast(g, n, g.choice(_INTEGERS))
        case op_type:
            return g.op(op_type, n, divisor)


def integers(g, x):
    """The remainder at the end depends on every bit, and leaves little for a float to round."""
    if g.chance(0.3):
        n = _cast(g, _clear_of_jumps(x), g.choice([np.int32, np.int64]))
    else:
        n = g.input([g.choice([dim, dim, 1]) for dim in x.dims], g.choice(_INTEGERS))
    for _ in range(g.randint(1, 4)):
        n = _integer_step(g, n)
    n = g.op("Mod", n, np.array(11, n.arrays[0].dtype))
    return g.op("Add", x, g.op("Cast", n, to=TensorProto.FLOAT))


def logic(g, x):
    ids = g.input([g.choice([dim, 1]) for dim in x.dims], np.int64)
    mask = g.op(g.choice(_COMPARISONS), ids, np.int64(g.randint(-1, 1)))
    for op_type in g.choices(["And", "Not", "Or", "Xor"], k=g.randint(1, 3)):
        other = g.weight(x.dims, dtype=bool) if g.chance(0.8) else g.op("IsInf", x)
        mask = g.op(op_type, mask, None if op_type == "Not" else other)
    return g.op("Where", mask, x, -2.0) if g.chance() else g.op("Mul", x, _cast(g, mask, "f4"))
