import importlib

import pytest

from ort_triton.ops.planning.registry import registered_ops
from ort_triton.ops.spec.migration import RETIRED
from ort_triton.ops.spec.traits import Traits, never

FUSED = {
    op.name: op
    for op in registered_ops().values()
    if op.is_built_in and "epilogue" in op.attributes and op.name not in RETIRED
}


@pytest.mark.parametrize("op", FUSED.values(), ids=FUSED)
def test_an_op_declares_beside_its_planner_what_that_takes(op):
    family = importlib.import_module(op.planner.__module__.rpartition(".")[0])
    [traits] = [t for t in vars(family).values() if isinstance(t, Traits) and t.name == op.name]
    assert bool(traits.operands) == ("prologues" in op.attributes)
    assert (traits.takes_shortcut is not never) == ("shortcut" in op.attributes)
