"""Real output of both PyTorch exporters, with the spellings that the passes exist for."""

import numpy as np
import onnx
import pytest

from support.graphs import assert_equivalent, op_counts, random_feed
from support.normalising import normalise

torch = pytest.importorskip("torch")


class Mixture(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 8, 3, stride=2)
        self.up = torch.nn.ConvTranspose2d(4, 4, 2, stride=2)
        self.norm = torch.nn.BatchNorm2d(4)
        self.weight = torch.nn.Parameter(torch.randn(4, 6))
        self.bias = torch.nn.Parameter(torch.randn(6))
        torch.nn.init.uniform_(self.norm.running_var, 0.5, 2)

    def forward(self, x):
        left, right = self.conv(torch.nn.functional.pad(x, (0, 1, 0, 1))).chunk(2, dim=1)
        tokens = self.norm(self.up(left * right.sigmoid())).flatten(2).transpose(1, 2)
        rows = torch.addmm(self.bias, tokens.reshape(-1, tokens.size(-1)), self.weight)
        return rows.view(*tokens.shape[:-1], 6).relu()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_export_with_a_dynamic_batch(tmp_path, dynamo):
    if dynamo:
        pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    path, axes = tmp_path / "model.onnx", {0: "batch"}
    dynamic = {"dynamic_shapes": [axes]} if dynamo else {"dynamic_axes": {"x": axes}}
    example = (torch.randn(2, 3, 8, 8),)
    torch.onnx.export(Mixture().eval(), example, path, input_names=["x"], dynamo=dynamo, **dynamic)
    original = onnx.load(path)
    feeds = [random_feed(original, batch=batch) for batch in (1, 3)]

    rewritten = normalise(path).model
    left = op_counts(rewritten)
    assert not left.keys() & {"BatchNormalization", "Constant", "Gemm", "Pad", "Shape"}
    assert (left["MatMul"], left["Reshape"]) == (1, 1)
    assert_equivalent(rewritten, original, feeds)
    halved = normalise(path, precision="fp16").model
    assert_equivalent(halved, original, feeds, computed_in=np.float16)
