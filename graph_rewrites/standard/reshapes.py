"""Make Reshapes and Transposes few, and their targets constant."""

from __future__ import annotations

import onnx_ir as ir

from ..graph.builder import Inserter
from ..graph.dims import Dims, dims_of, static
from ..graph.layouts import permutation_of
from ..graph.values import (
    RESHAPES,
    attribute_of,
    constant_of,
    discard_unread,
    input_of,
    is_op,
    next_node,
    producer_of,
    sole_reader,
    supersede,
)
from ..report import Report
from ..shapes.arithmetic import listed_elements
from ..shapes.zero_sizes import ZeroSizes
from .no_ops import bypass


def constant_target(source: ir.Value, wanted: Dims | None) -> list[int] | None:
    """A Reshape target that takes `source` to the wanted dims in every run, if there is one."""
    if wanted is None or 0 in wanted:
        return None
    copied = dict(enumerate(dims_of(source) or ()))
    target = [
        dim if isinstance(dim, int) else 0 if dim == copied.get(axis) else -1
        for axis, dim in enumerate(wanted)
    ]
    # Next to a dynamic dim, -1 has no solution when that dim is 0.
    return None if -1 in target and (0 in target or target.count(-1) > 1) else target


def drop_empty_axes(node: ir.Node) -> None:
    """Given no axes, Squeeze removes every axis of size 1, but ONNX infers that it removes none."""
    if is_op(node, "Squeeze") and dims_of(axes := input_of(node, 1)) == (0,):
        node.resize_inputs(1)
        discard_unread(axes)
    elif is_op(node, "Squeeze") and not attribute_of(node, "axes"):
        node.attributes.pop("axes", None)


def make_target_constant(node: ir.Node) -> bool:
    """Replace a Reshape's computed target by a constant that uses 0 and -1."""
    if not is_op(node, "Reshape") or len(node.inputs) != 2:
        return False
    source, computed = node.inputs
    if source is None or constant_of(computed) is not None:
        return False
    target = constant_target(source, dims_of(node.outputs[0])) or _own_spelling(node, source)
    if target is not None:
        supersede(node, Inserter(node).Reshape(source, target))
    return target is not None


def _own_spelling(node: ir.Node, source: ir.Value) -> list[int] | None:
    """A target such as [batch, -1] already has the -1 that `constant_target` may not add."""
    elements, copied = listed_elements(node.inputs[1]), dict(enumerate(dims_of(source) or ()))
    if not elements or _solves_beside_zero(node) or (_allows_zero(node) and 0 in elements):
        return None
    target = static(
        0 if isinstance(size, str) and size == copied.get(axis) else size
        for axis, size in enumerate(elements)
    )
    return None if target is None else list(target)


def _allows_zero(node: ir.Node) -> bool:
    return is_op(node, "Reshape") and bool(attribute_of(node, "allowzero"))


def _solves_beside_zero(node: ir.Node) -> bool:
    """Only under `allowzero` has such a -1 a solution, and it depends on the source's dims."""
    if not _allows_zero(node):
        return False
    assert node.graph is not None
    if (elements := listed_elements(node.inputs[1])) is None:
        return True
    return bool({-1, None} & set(elements)) and ZeroSizes.of(node.graph).may_be_zero(*elements)


def unflatten_softmax(node: ir.Node) -> bool:
    """ONNX's version converter puts a Softmax of an opset before 13 between two reshapes."""
    rows = input_of(node, 0) if is_op(node, "Reshape") else None
    softmax = producer_of(rows, "LogSoftmax", "Softmax")
    flatten = producer_of(softmax.inputs[0], "Flatten") if softmax else None
    if rows is None or softmax is None or flatten is None or sole_reader(rows) is not node:
        return False
    dims = dims_of(flatten.inputs[0])
    if not dims or dims != dims_of(node.outputs[0]) or attribute_of(softmax, "axis", 1) % 2 == 0:
        return False
    if attribute_of(flatten, "axis", 1) not in (-1, len(dims) - 1):
        return False
    whole = Inserter(node).node(softmax.op_type, flatten.inputs[0], axis=len(dims) - 1)
    whole.name = softmax.name
    supersede(node, whole.outputs[0])
    return True


def merge_reshapes(model: ir.Model, report: Report) -> None:
    """Merge consecutive Reshapes (in any spelling), and consecutive Transposes."""
    for node in model.graph:
        middle = input_of(node, 0)
        first = middle.producer() if middle else None
        if middle is None or first is None or (source := input_of(first, 0)) is None:
            continue
        is_private = sole_reader(middle) is node
        if is_op(node, *RESHAPES) and is_op(first, *RESHAPES):
            merged = is_private and _merge_reshapes(node, source)
        elif is_op(node, "Transpose") and is_op(first, "Transpose"):
            merged = _merge_transposes(first, node, source, is_private)
        else:
            continue
        if merged:
            report.simplified[f"{node.op_type} merged with the one before"] += 1
            discard_unread(middle)


def _merge_reshapes(node: ir.Node, source: ir.Value) -> bool:
    wanted = dims_of(node.outputs[0])
    if wanted is not None and wanted == dims_of(source):
        return bypass(node, source)
    if (target := constant_target(source, wanted)) is not None:
        merged = Inserter(node).Reshape(source, target)
        node.append(merged.producer() or ())  # The sweep reaches it next, and may merge it again.
        supersede(node, merged)
        return True
    if _allows_zero(node) and not _solves_beside_zero(node):
        node.replace_input_with(0, source)  # Its target does not refer to the dims in between.
        return True
    return False


def _merge_transposes(first: ir.Node, second: ir.Node, source: ir.Value, is_private: bool) -> bool:
    inner, outer = permutation_of(first), permutation_of(second)
    if inner is None or outer is None or len(inner) != len(outer):
        return False
    perm = [inner[axis] for axis in outer]
    if perm == sorted(perm):
        return bypass(second, source)
    if is_private:
        second.replace_input_with(0, source)
        second.attributes["perm"] = ir.AttrInt64s("perm", perm)
    return is_private


def unflatten_gemms(model: ir.Model, report: Report) -> None:
    """Reshape([-1, K]) > Gemm > Reshape([..., N]) becomes MatMul + Add on the N-d tensor.

    The activation and the residual come after the second Reshape, and now follow the product.
    """
    for node in model.graph:
        if is_op(node, "Gemm") and _unflatten(node):
            report.simplified["Gemm between Reshapes turned into MatMul"] += 1


def _unflatten(gemm: ir.Node) -> bool:
    rows, weight, bias = gemm.inputs[0], gemm.inputs[1], input_of(gemm, 2)
    before, after = producer_of(rows, *RESHAPES), next_node(gemm, *RESHAPES)
    if before is None or after is None or weight is None or not is_plain_gemm(gemm):
        return False
    source, wanted, matrix = before.inputs[0], dims_of(after.outputs[0]), static(dims_of(weight))
    if source is None or not wanted or matrix is None or len(matrix) != 2:
        return False
    transposed = attribute_of(gemm, "transB")
    depth, columns = matrix[::-1] if transposed else matrix
    if len(wanted) < 3 or wanted[-1] != columns or (bias and dims_of(bias) != (columns,)):
        return False

    op, have, flat = Inserter(after, origin=gemm.outputs[0]), dims_of(source), dims_of(rows)
    if not (have and flat and have[:-1] == wanted[:-1] and have[-1] in (depth, flat[-1])):
        if (target := constant_target(source, (*wanted[:-1], depth))) is not None:
            source = op.Reshape(source, target)
        elif depth == columns and (shape := _own_target(after, source)):
            source = op.Reshape(source, shape)
        else:
            return False
    if transposed:
        weight = Inserter(after, origin=weight).Transpose(weight, perm=[1, 0])
    result = op.MatMul(source, weight)
    (result.producer() or gemm).name = gemm.name
    supersede(after, op.Add(result, bias) if bias else result)
    return True


def _own_target(node: ir.Node, source: ir.Value) -> ir.Value | None:
    """A Reshape's target, if it would give another source of that size the same shape."""
    assert node.graph is not None
    target = input_of(node, 1) if is_op(node, "Reshape") else None
    elements, dims = listed_elements(target), dims_of(source)
    if not elements or dims is None or {0, None} & set(elements) or _solves_beside_zero(node):
        return None
    zeros = ZeroSizes.of(node.graph)
    may_copy = any(map(zeros.zero_without, elements, (*dims, *[None] * len(elements))))
    if not _allows_zero(node):
        may_copy |= zeros.resolve(dims_of(node.inputs[0]), elements) != elements
    return None if may_copy else target


def is_plain_gemm(gemm: ir.Node) -> bool:
    """Whether a MatMul and an Add could do its work, given the weight in the right order."""
    defaults = {"alpha": 1, "beta": 1, "transA": 0}
    return all(attribute_of(gemm, name, value) == value for name, value in defaults.items())
