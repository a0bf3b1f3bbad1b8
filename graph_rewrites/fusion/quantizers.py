"""A node that makes a tensor quantises it too, since its kernel can note the range as it stores."""

from __future__ import annotations

import onnx_ir as ir

from ...ops.kernels.rowwise import DYNAMIC_QUANTIZE
from ...ops.spec.program import NO_STEPS, QUANTIZED_RESULT, RETURN, Program, Step
from ..graph.values import given_inputs, remove_node, take_place_of
from ..nodes.description import Fusion, Fusions, Operation

_NAMES = ("quantized", "quantized_scale", "quantized_zero")


def join_quantizers(fusions: Fusions) -> list[ir.Node]:
    """Once values have their layouts. Returns the nodes that have taken one in."""
    hosts = []
    for node, fusion in list(fusions.items()):
        if fusion.op is not DYNAMIC_QUANTIZE or "prologues" in fusion.attributes:
            continue
        (x,) = given_inputs(node)
        host, index = x.producer(), x.index()
        if host in fusions and index is not None and _has_room(fusions[host]):
            _extend(fusions[host], index, fusions.pop(node))
            host.resize_outputs(len(host.outputs) + len(node.outputs))
            for old, new in zip(node.outputs, host.outputs[-len(node.outputs) :], strict=True):
                take_place_of(old, new)
            remove_node(node)
            hosts.append(host)
    return hosts


def _has_room(host: Fusion) -> bool:
    """Whether it has an epilogue's results, and no other outputs."""
    return len(host.attributes.get("epilogue", NO_STEPS).results) == len(host.output_views)


def _extend(host: Fusion, index: int, quantizer: Fusion) -> None:
    epilogue: Program = host.attributes.get("epilogue", NO_STEPS)
    ending = Step(RETURN, tuple(epilogue.results), {QUANTIZED_RESULT: index})
    host.attributes["epilogue"] = Program((*epilogue.named_steps.values(), ending))
    assert isinstance(host.body, list) and isinstance(quantizer.body, list)
    (operation,) = quantizer.body
    assert isinstance(operation, Operation)
    first, *further = _NAMES
    host.body.append(Operation(first, operation.op_type, (host.results[index],), (), (*further,)))
    host.results = [*host.results, *_NAMES]
    host.output_views += quantizer.output_views
