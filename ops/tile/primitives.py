"""Runs `Code` on tiles. Triton unrolls it into straight-line code as it compiles a kernel."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..spec.code import Code
from .tables import entries_at
from .trigonometry import sine

IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
"""The interpreter runs no assembly."""


@triton.constexpr_function
def length_of(code: Code) -> int:
    return len(code.instructions)


@triton.constexpr_function
def _primitive(code: Code, step: int) -> str:
    return code.instructions[step][0].partition(".")[0]


@triton.constexpr_function
def _type(code: Code, step: int) -> tl.dtype | None:
    """None for ".any", which takes its arguments as they are."""
    name = code.instructions[step][0].partition(".")[2] or "fp32"
    return None if name == "any" else tl.dtype(name)


@triton.constexpr_function
def _arity(code: Code, step: int) -> int:
    return len(code.instructions[step]) - 1


@triton.constexpr_function
def _argument(code: Code, step: int, position: int) -> int:
    return code.instructions[step][1 + position]


@triton.constexpr_function
def _constant(code: Code, step: int) -> float:
    name, text = code.instructions[step]
    return int(text) if "int" in name else float(text)


_PACK_BYTES = tl.constexpr("""{
    .reg .s32 low, high;
    .reg .b32 both;
    cvt.rni.s32.f32 low, $1;
    cvt.rni.s32.f32 high, $2;
    cvt.pack.sat.u8.s32.b32 both, high, low, 0;
    cvt.u16.u32 $0, both;
}""")


@triton.jit
def _nearest_byte(x: tl.tensor) -> tl.tensor:
    """From 0 to 255, and 0 for a NaN."""
    if IS_COMPILED:
        byte = tl.inline_asm_elementwise(_PACK_BYTES, "=h,f,f", [x], tl.uint8, is_pure=True, pack=2)
    else:
        byte = libdevice.rint(tl.minimum(tl.maximum(x, 0.0), 255.0)).to(tl.uint8)
    return byte


@triton.jit
def _unary(PRIMITIVE: tl.constexpr, a: tl.tensor) -> tl.tensor:
    if PRIMITIVE == "abs":
        result = tl.abs(a)
    elif PRIMITIVE == "floor":
        result = tl.floor(a)
    elif PRIMITIVE == "exp":
        result = tl.exp(a)
    elif PRIMITIVE == "exp2":
        result = tl.exp2(a)
    elif PRIMITIVE == "log":
        result = tl.log(a)
    elif PRIMITIVE == "erf":
        result = tl.erf(a)
    elif PRIMITIVE == "sqrt":
        result = tl.sqrt_rn(a)
    elif PRIMITIVE == "sin" or PRIMITIVE == "small_sin":
        result = sine(a, 0, PRIMITIVE == "small_sin")
    elif PRIMITIVE == "cos" or PRIMITIVE == "small_cos":
        result = sine(a, 1, PRIMITIVE == "small_cos")
    elif PRIMITIVE == "bits":
        result = a.to(tl.int32, bitcast=True)
    elif PRIMITIVE == "from_bits":
        result = a.to(tl.float32, bitcast=True)
    elif PRIMITIVE == "byte":
        result = _nearest_byte(a)
    elif PRIMITIVE == "rint":
        result = libdevice.rint(a)
    elif PRIMITIVE == "asin":
        result = libdevice.asin(a)
    elif PRIMITIVE == "acos":
        result = libdevice.acos(a)
    elif PRIMITIVE == "atan":
        result = libdevice.atan(a)
    elif PRIMITIVE == "sinh":
        result = libdevice.sinh(a)
    elif PRIMITIVE == "cosh":
        result = libdevice.cosh(a)
    elif PRIMITIVE == "asinh":
        result = libdevice.asinh(a)
    elif PRIMITIVE == "acosh":
        result = libdevice.acosh(a)
    elif PRIMITIVE == "atanh":
        result = libdevice.atanh(a)
    else:
        tl.static_assert(PRIMITIVE == "copy")
        result = a
    return result


@triton.jit
def _binary(PRIMITIVE: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if PRIMITIVE == "add":
        result = a + b
    elif PRIMITIVE == "sub":
        result = a - b
    elif PRIMITIVE == "mul":
        result = a * b
    elif PRIMITIVE == "div":
        a, b = tl.broadcast(a, b)
        result = tl.div_rn(a, b)
    elif PRIMITIVE == "div_fast":
        result = a / b
    elif PRIMITIVE == "quotient":  # Of integers, towards zero.
        result = a // b
    elif PRIMITIVE == "remainder":
        result = a % b
    elif PRIMITIVE == "max":
        result = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif PRIMITIVE == "max_number":  # It passes over a NaN.
        result = tl.maximum(a, b)
    elif PRIMITIVE == "min":
        result = tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif PRIMITIVE == "and":
        result = a & b
    elif PRIMITIVE == "or":
        result = a | b
    elif PRIMITIVE == "xor":
        result = a ^ b
    elif PRIMITIVE == "shift_left":
        result = a << b
    elif PRIMITIVE == "shift_right":
        result = a >> b
    elif PRIMITIVE == "pow":
        result = libdevice.pow(a, b)
    elif PRIMITIVE == "fmod":  # Unlike `%`, it is exact.
        result = libdevice.fmod(a, b)
    elif PRIMITIVE == "less":
        result = a < b
    elif PRIMITIVE == "less_equal":
        result = a <= b
    elif PRIMITIVE == "at_least":
        result = a >= b
    else:
        tl.static_assert(PRIMITIVE == "equal")
        result = a == b
    return result


@triton.constexpr_function
def _is_short_integer(dtype: tl.dtype) -> bool:
    return dtype.is_int() and dtype.primitive_bitwidth in (8, 16)


@triton.jit
def load_or(pointers: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Triton packs a constant `other` of 8 or 16 bits wrongly, if its highest bit is set."""
    pointers, mask = tl.broadcast(pointers, mask)
    pointers, other = tl.broadcast(pointers, other)
    if _is_short_integer(pointers.dtype.element_ty):
        other = other.to(pointers.dtype.element_ty)
        tile = tl.load(pointers, mask, 0) | tl.where(mask, tl.zeros_like(other), other)
    else:
        tile = tl.load(pointers, mask, other)
    return tile


@triton.jit
def _through_mantissa(short: tl.tensor) -> tl.tensor:
    """The instruction that converts such an integer to a float has an eighth of the usual rate."""
    return (short.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 1.5 * 2**23


@triton.jit
def run(code: "Code", given: "tuple[tl.tensor, ...]") -> "tuple[tl.tensor, ...]":
    """Every value of the code, each in its own type."""
    values = given
    for i in tl.static_range(length_of(code)):
        if _primitive(code, i) == "constant":
            value = tl.full((1, 1), _constant(code, i), _type(code, i))
        else:
            args: "tuple[tl.tensor, ...]" = ()
            for j in tl.static_range(_arity(code, i)):
                arg = values[_argument(code, i, j)]
                if _type(code, i) == tl.float32 and _is_short_integer(arg.dtype):
                    arg = _through_mantissa(arg)
                elif _type(code, i) == tl.bfloat16 and arg.dtype == tl.int1:
                    arg = arg.to(tl.float32)  # The interpreter would take the truth for its bits.
                args = args + (arg if _type(code, i) is None else arg.to(_type(code, i)),)
            if _primitive(code, i) == "load":
                value = load_or(args[0], args[1], args[2])
            elif _primitive(code, i) == "where":
                value = tl.where(args[0].to(tl.int1), args[1], args[2])
            elif _primitive(code, i) == "table":
                value = entries_at(args[0], args[1:])
            elif _primitive(code, i) == "fma":
                value = libdevice.fma(args[0], args[1], args[2])
            elif len(args) == 2:
                value = _binary(_primitive(code, i), args[0], args[1])
            else:
                value = _unary(_primitive(code, i), args[0])
        values = values + (value,)
    return values


@triton.jit
def evaluate(code: "Code", given: "tuple[tl.tensor, ...]") -> tl.tensor:
    """The result of the code, in fp32."""
    values = run(code, given)
    return values[len(values) - 1].to(tl.float32)
