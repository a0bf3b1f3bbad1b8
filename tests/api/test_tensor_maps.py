"""A user's kernel can take `TensorMap` arguments."""

import numpy as np
import onnx
import pytest
import torch
import triton
import triton.language as tl

import ort_triton
from ort_triton.ops.planning import registry

from support.graphs import parse_model
from support.hand_made import ROOT
from support.kernels import DEVICE, ON_GPU
from support.sessions import open_session, run_python

BLOCK = 32


@triton.jit
def double_blocks(x, y, BLOCK: tl.constexpr):
    at = [tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK]
    y.store(at, x.load(at) * 2)


def double(plan, x):
    maps = [ort_triton.TensorMap(each, (BLOCK, BLOCK)) for each in (x, plan.output(x.shape))]
    plan.launch(double_blocks, [triton.cdiv(n, BLOCK) for n in x.shape], *maps, BLOCK=BLOCK)


@pytest.fixture
def model():
    model = parse_model("(float[N,40] x) => (y) { y = Identity(x) }")
    model.graph.node[0].domain, model.graph.node[0].op_type = "ort_triton", "Double"
    model.opset_import.append(onnx.helper.make_opsetid("ort_triton", 1))
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    return model


@pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (9,), reason="needs Hopper")
def test_blocks_may_overhang_the_tensor(model, monkeypatch):
    monkeypatch.setattr(registry, "_ops", dict(registry.registered_ops()))
    ort_triton.register_op("Double")(double)
    x = np.arange(50 * 40, dtype=np.float32).reshape(50, 40)
    np.testing.assert_array_equal(open_session(model).run(None, {"x": x})[0], 2 * x)


def test_it_compiles_for_hopper_and_an_older_gpu_is_named(model, tmp_path):
    onnx.save(model, tmp_path / "model.onnx")
    script = f"""
import runpy, sys, ort_triton
sys.path.append({str(ROOT / "tests")!r})
ort_triton.register_op("Double")(runpy.run_path({__file__!r})["double"])
for gpu in ("h100", "a100"):
    print(ort_triton.compile_model(sys.argv[1], sys.argv[2], gpu=gpu)["kernels"], flush=True)
"""
    done = run_python("-c", script, tmp_path / "model.onnx", tmp_path / "out", without_kernels=True)
    assert done.stdout == "1\n", done.stderr
    assert "takes a TensorMap, and NVIDIA A100" in done.stderr


def test_rows_that_tma_cannot_read_are_refused_in_planning(monkeypatch):
    monkeypatch.setattr(registry, "_ops", dict(registry.registered_ops()))
    ort_triton.register_op("Double")(double)
    with pytest.raises(ValueError, match=r"16-byte vectors, unlike float32 of shape \[4, 30\]"):
        ort_triton.call("Double", torch.ones(4, 30, device=DEVICE))
