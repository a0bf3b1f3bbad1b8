"""Weights that are stored as small integers, as the passes see them.

Whatever its spelling, such a weight is the result of a stand-in for the step `DequantizeBlocks`,
whose inputs are the packed integers, the scales and any zero points. Each reader has its own.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from .values import constant_of, given_inputs, producer_of

DEQUANTIZE = "DequantizeBlocks"
"""The stand-in's op type, and the key of its `Packing` in its `meta`."""


class Packing(NamedTuple):
    """The step's attributes."""

    bits: int
    block_size: int
    size: int

    @property
    def blocks(self) -> int:
        return -(-self.size // self.block_size)

    @property
    def default_zero(self) -> int:
        return 2 ** (self.bits - 1)


def packing_of(node: ir.Node | None) -> Packing | None:
    """None unless the node is such a stand-in."""
    return node.meta.get(DEQUANTIZE) if node and node.op_type == DEQUANTIZE else None


def dequantizer_of(value: ir.Value | None) -> ir.Node | None:
    """The stand-in that makes this matrix from constants, perhaps with a Transpose after it."""
    if transpose := producer_of(value, "Transpose"):
        value = transpose.inputs[0]
    node = value.producer() if value else None
    if node is None or not packing_of(node):
        return None
    return node if all(constant_of(x) is not None for x in given_inputs(node)) else None


def is_layer_weight(value: ir.Value | None) -> bool:
    """Whether it is a constant, in floats or quantised."""
    return constant_of(value) is not None or dequantizer_of(value) is not None
