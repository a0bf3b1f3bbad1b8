"""Find the tensors that a value is only a rearrangement of, or that it is rearranged into."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from ..graph.dims import dims_of
from ..graph.operands import number_of
from ..graph.values import is_op, sole_reader
from .arrangements import REARRANGING, Arrangement

_LONGEST_CHAIN = 16


class Origin(NamedTuple):
    value: ir.Value
    arrangement: Arrangement
    scale: float


def origins(value: ir.Value, *, through_scales: bool = False) -> Iterator[Origin]:
    """Each tensor that gives `value` when rearranged and scaled, the earliest first.

    The last is `value` itself, if its rank is known.
    """
    chain = [value]
    factors: list[float | None] = []
    while len(chain) < _LONGEST_CHAIN and (node := chain[-1].producer()):
        if is_op(node, *REARRANGING) and (source := node.inputs[0]):
            factors.append(None)
        elif through_scales and (scaling := _scaling(node)):
            source, factor = scaling
            factors.append(factor)
        else:
            break
        chain.append(source)
    for length in reversed(range(len(chain))):
        dims = dims_of(chain[length])
        arrangement = None if dims is None else Arrangement.of(dims)
        for index in reversed(range(length)):
            if arrangement and factors[index] is None:
                arrangement = arrangement.after(chain[index])
        if arrangement:
            yield Origin(chain[length], arrangement, math.prod(filter(None, factors[:length])))


def destinations(value: ir.Value, start: Arrangement) -> list[tuple[ir.Value, Arrangement]]:
    """`value`, which holds `start`, and each rearrangement that is the only use of the last."""
    found = [(value, start)]
    while len(found) < _LONGEST_CHAIN and (reader := sole_reader(value)):
        if reader.inputs[0] is not value or not is_op(reader, *REARRANGING):
            break
        value = reader.outputs[0]
        if len(reader.outputs) > 1 or (arrangement := found[-1][1].after(value)) is None:
            break
        found.append((value, arrangement))
    return found


def _scaling(node: ir.Node) -> tuple[ir.Value, float] | None:
    """What a node multiplies by an ordinary number, and that number."""
    if not is_op(node, "Mul", "Div"):
        return None
    for source, other in (node.inputs, node.inputs[::-1])[: 2 if node.op_type == "Mul" else 1]:
        number = number_of(other) if other else None
        if source and number and dims_of(source) == dims_of(node.outputs[0]):
            return source, number if node.op_type == "Mul" else 1 / number
    return None
