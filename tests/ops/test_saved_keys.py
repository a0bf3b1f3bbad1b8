"""Files call a prologue "head" and an epilogue "tail", and so may callers."""

import json

import pytest
import torch

from ort_triton import call
from ort_triton.ops.planning.registry import Op
from ort_triton.ops.spec.node_format import Config

from support.kernels import DEVICE, step

PROLOGUE, EPILOGUE = [step("Abs", "input0")], [step("Neg", "anchor")]


def test_programs_are_saved_under_the_keys_of_the_first_release():
    saved = json.loads(Config({"prologue": PROLOGUE, "epilogue": EPILOGUE}).to_json())
    assert saved == {"version": 1, "attributes": {"head": PROLOGUE, "tail": EPILOGUE}}


def test_a_call_takes_the_saved_keys():
    x = torch.tensor([1.0, -2.0, 4.0], device=DEVICE)
    assert call("FusedReduce", x, kind="sum", axes=[0], head=PROLOGUE, tail=EPILOGUE).item() == -7
    with pytest.raises(ValueError, match="'tail' and 'epilogue' are one attribute"):
        call("FusedReduce", x, kind="sum", axes=[0], tail=EPILOGUE, epilogue=EPILOGUE)


def test_a_users_op_keeps_its_own_head_and_tail():
    def trim(plan, x, *, head: int, tail: int):
        pass

    given = {"head": 1, "tail": 2}
    assert Op("mine", "Trim", trim).check_attributes(given) == given
