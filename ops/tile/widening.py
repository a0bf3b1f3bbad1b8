"""Factors of 8 bits as fp16, for a kernel or a GPU that cannot multiply them as they are.

That type holds each of them exactly, also less its zero point, and fp32 adds up their products.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..maps.mapped import Source
from ..planning.plan import Plan
from ..planning.tensor import Tensor
from ..spec.code import Expr, assemble, constant
from ..spec.quantization import FLOAT8S, dequantize
from .elementwise import bind, launch_elementwise


def widened(plan: Plan, *factors: tuple[Source, Source | None, Sequence[int]]) -> list[Tensor]:
    """In one launch. Each comes with its zero point, and the order in which to store its axes."""
    copies, results = [], []
    for x, zero, order in factors:
        stored = plan.scratch([x.shape[axis] for axis in order], np.float16)
        copies.append(stored.view(*map(order.index, range(x.ndim))))
        operands = [x, zero] if zero else [x]
        given = [Expr("given") for _ in operands]
        float8 = next((code for code, dtype in FLOAT8S.items() if dtype == x.dtype), 0)
        number = dequantize(given[0], constant(1), *given[1:], float8=float8)
        results.append(bind(copies[-1:], assemble(given, [number]), operands))
    launch_elementwise(plan, *results)
    return copies
