"""A norm becomes part of the product that reads it, where there may be only a few rows.

The product's kernel then normalises them as it loads them. With more rows the node takes the same
two launches as before, so several products repeat one norm only if its rows are surely few.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ...ops.kernels.gemm import FEW_ROWS, MATMUL
from ...ops.kernels.rowwise import LAYER_NORM
from ..graph.dims import dims_of, product, rank_of, static_factor
from ..graph.layouts import Layout, moves_data
from ..graph.values import FLOATS, RESHAPES, is_op
from .dataflow import Dataflow
from .groups import Group, Norm


def join_norms(
    flow: Dataflow, groups: Sequence[Group], layouts: Mapping[ir.Value, Layout]
) -> list[Group]:
    """The groups that remain. Layouts are chosen first, so that none changes because of this."""
    readers: dict[ir.Value, dict[Group, list[ir.Value]]] = defaultdict(dict)
    for group in filter(_takes_norm, groups):
        views = sorted(group.prologues.get(0, ()), key=flow.position.__getitem__)
        if all(_keeps_rows(flow, view) for view in views):
            readers[flow.sources[views[0]][0] if views else group.operand(0)][group] = views

    joined = set()
    for group in filter(_normalises_rows, groups):
        (result,) = group.results
        products = readers[result]
        is_reordered = result in layouts and moves_data(layouts[result], dims_of(result) or ())
        if is_reordered or not (_are_all_readers(flow, group, products) and _pays(group, products)):
            continue
        own_views = [value for value in group.spine if value in flow.movements]
        norms = {reader: Norm(group, own_views + views) for reader, views in products.items()}
        if all(_has_row_affine(flow, norm) for norm in norms.values()):
            joined.add(group)
            for reader, norm in norms.items():
                reader.norm = norm
                reader.prologues.pop(0, None)
    return [group for group in groups if group not in joined]


def _takes_norm(group: Group) -> bool:
    if not group.anchor or group.anchor.op is not MATMUL:
        return False
    a, b, *_ = group.anchor.operands
    return a.view is None and a.value.dtype in FLOATS and rank_of(b.value) == 2


def _normalises_rows(group: Group) -> bool:
    if not group.anchor or group.anchor.op is not LAYER_NORM or len(group.results) > 1:
        return False
    attributes, dims = group.anchor.attributes, dims_of(group.spine[0])
    if not dims or not isinstance(dims[-1], int) or attributes.keys() & {"groups", "factor"}:
        return False
    return (attributes.get("axes") or [attributes["axis"]]) in ([-1], [len(dims) - 1])


def _are_all_readers(
    flow: Dataflow, norm: Group, products: Mapping[Group, Sequence[ir.Value]]
) -> bool:
    """Apart from Shapes, if the norm's input is stored and can tell them the same."""
    (result,) = norm.results
    is_alike = not norm.prologues and dims_of(norm.operand(0)) == dims_of(result)
    shapes = [node for node in result.consumers() if is_alike and is_op(node, "Shape")]
    views = {view for each in products.values() for view in each}
    ends = [reader for x in (result, *views) for reader in flow.readers[x] if reader not in views]
    return 0 < len(products) == len(ends) - len(shapes)


def _pays(norm: Group, products: Mapping[Group, object]) -> bool:
    rows = product((dims_of(norm.spine[0]) or ())[:-1])
    return static_factor(rows) <= FEW_ROWS and (len(products) == 1 or isinstance(rows, int))


def _has_row_affine(flow: Dataflow, norm: Norm) -> bool:
    """Whether its epilogue keeps the rows' shape, and gives the same if the views come first."""
    group, spine = norm.group, set(norm.group.spine)
    assert group.anchor is not None
    operands = [operand.value for operand in group.anchor.operands[1:]]
    for step in spine.difference(norm.views, group.spine[:1]):
        if any(x in spine and dims_of(x) != dims_of(step) for x in flow.sources[step]):
            return False
        operands += [x for x in flow.sources[step] if x not in spine]
    return not norm.views or (
        all(_keeps_rows(flow, view) for view in norm.views)
        and all(rank_of(x) in (0, 1) for x in operands)
        and flow.movements.keys().isdisjoint(group.epilogue - spine)
    )


def _keeps_rows(flow: Dataflow, step: ir.Value) -> bool:
    """Whether it only picks or rearranges whole rows."""
    if not flow.is_view(step):
        return False
    movement, (source,) = flow.movements[step], flow.sources[step]
    before, after = dims_of(source) or (), dims_of(step) or ()
    if not before or before[-1:] != after[-1:]:
        return False
    last, attributes = len(before) - 1, movement.attributes
    if movement.op == "Transpose":
        return attributes["perm"][-1] == last
    if movement.op in ("Select", "Slice", "Split"):
        return last not in attributes.get("axes", [attributes.get("axis")])
    return movement.op in RESHAPES
