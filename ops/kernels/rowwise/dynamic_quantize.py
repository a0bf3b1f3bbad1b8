"""DynamicQuantizeLinear as an op, for a tensor that no other op quantises as it returns it."""

from __future__ import annotations

from collections.abc import Sequence

from ...planning.plan import Plan
from ...planning.registry import register_op
from ...planning.tensor import Tensor
from ...spec.program import Program
from ...tile.dynamic_quantization import dynamic_quantize
from ...tile.programs import loaded
from . import DYNAMIC_QUANTIZE


@register_op(DYNAMIC_QUANTIZE.name)
def quantize(plan: Plan, *inputs: Tensor, prologues: Sequence[Program] = ()) -> None:
    dynamic_quantize(plan, loaded(prologues, inputs, 0))
