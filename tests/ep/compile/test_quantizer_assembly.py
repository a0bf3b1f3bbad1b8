"""What the interpreter cannot show of dynamic quantisation: its machine code."""

import re
from dataclasses import replace

import numpy as np
import torch

from ort_triton.ops.planning.plan import Device, Output

from support import assembly
from support.kernels import step, trial_of_shapes

HOPPER = Device("H100", 90, 132, 227 * 1024, tf32=False)


def test_a_norm_notes_its_range_and_whole_vectors_are_quantised(compiling):
    epilogue = [step("Return", "anchor", quantized=0)]
    call = trial_of_shapes("FusedLayerNorm", [(999, 768)], torch.float16, epilogue=epilogue).call(
        HOPPER
    )
    further = [Output(np.dtype(each)) for each in (np.int8, np.float32, np.int8)]
    (norm, _, _), (quantizer, _, _) = compiling(
        assembly.assemble, replace(call, outputs=[*call.outputs, *further])
    )
    assert re.findall(r"(?:atom|red)\.global\S*\.max\.([su])32", norm) == ["s", "u"]
    assert "ld.global.v4" in quantizer and "st.global.v4" in quantizer
    assert ".local" not in quantizer and "div.full" not in quantizer
