"""Let a convolution write its pixels as tokens: an image's patches, or a detector's boxes.

Exporters reshape its result and transpose that, and for patches may then add the positions. The
Transpose and the Add each take a pass over memory, unless they come before the Reshape.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..contents.arrangements import Arrangement
from ..graph.dims import dims_of, product, static
from ..graph.values import (
    RESHAPES,
    add_constant,
    constant_of,
    discard_unread,
    given_inputs,
    is_op,
    next_node,
    replace_node,
    sole_reader,
    supersede,
)
from ..report import Report
from ..shapes.inference import TypedInserter
from ..standard.reshapes import constant_target

_PIXELS_FIRST = (0, 2, 3, 1)


def write_pixels_as_tokens(model: ir.Model, report: Report) -> None:
    for node in model.graph:
        swap = next_node(next_node(node, *RESHAPES), "Transpose") if is_op(node, "Conv") else None
        if swap and _reorder(node.outputs[0], swap):
            report.simplified["pixels written as tokens"] += 1


def _reorder(grid: ir.Value, swap: ir.Node) -> bool:
    assert swap.graph is not None
    dims, tokens = dims_of(grid) or (), dims_of(swap.outputs[0])
    target = constant_target(grid, tokens)
    if target is None or 0 in target[1:] or not _puts_channels_last(grid, swap):
        return False

    op = TypedInserter(swap)
    result = op.Transpose(grid, perm=_PIXELS_FIRST)
    is_row_per_pixel = tokens == (dims[0], product(dims[2:]), dims[1])
    sizes = static((*dims[2:], dims[1])) if is_row_per_pixel else None
    if sizes and (positions := _take_positions(swap.outputs[0])) is not None:
        result = op.Add(result, add_constant(swap.graph, "positions", positions.reshape(sizes)))
    supersede(swap, op.Reshape(result, target))
    return True


def _puts_channels_last(grid: ir.Value, swap: ir.Node) -> bool:
    """Whether the Reshape and this Transpose leave the elements in the order of NHWC."""
    if len(dims := dims_of(grid) or ()) != len(_PIXELS_FIRST):
        return False
    start = Arrangement.of(dims)
    reshaped = start.after(given_inputs(swap)[0])
    found = reshaped and reshaped.after(swap.outputs[0])
    return found is not None and found == start.transposed(_PIXELS_FIRST).reshaped(found.dims)


def _take_positions(tokens: ir.Value) -> np.ndarray | None:
    """Remove the Add of a table with a row for each token, and return the table."""
    reader, dims = sole_reader(tokens), dims_of(tokens) or ()
    if reader is None or not is_op(reader, "Add"):
        return None
    other = next((value for value in given_inputs(reader) if value is not tokens), tokens)
    table = constant_of(other)
    if table is None or table.shape not in (dims[1:], (1, *dims[1:])):
        return None
    replace_node(reader, tokens)
    discard_unread(other)
    return table
