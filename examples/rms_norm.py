"""RMSNorm as your own ONNX op. With no GPU: TRITON_INTERPRET=1 python examples/rms_norm.py"""

import onnxruntime as ort
import torch
import triton
import triton.language as tl

import ort_triton


@triton.jit
def rms_norm_kernel(x, weight, y, width, eps, BLOCK: tl.constexpr):
    start, cols = tl.program_id(0).to(tl.int64) * width, tl.arange(0, BLOCK)
    row = tl.load(x + start + cols, cols < width, other=0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / width + eps)
    tl.store(y + start + cols, row * tl.load(weight + cols, cols < width), cols < width)


@ort_triton.register_op("RMSNorm")
def rms_norm(plan, x, weight, *, eps: float = 1e-6):
    y, width = plan.output(x.shape), x.shape[-1]
    if weight.shape != (width,):
        raise ValueError(f"weight has shape {weight.shape}, but a row has {width} elements")
    block, warps = triton.next_power_of_2(width), plan.choose([4, 1, 2, 8])
    plan.launch(rms_norm_kernel, x.size // width, x, weight, y, width, eps, block, num_warps=warps)


class RMSNorm(torch.nn.RMSNorm):
    def forward(self, x):
        if not torch.onnx.is_in_onnx_export():
            return super().forward(x)
        node = "ort_triton::RMSNorm", [x, self.weight], {"eps": self.eps}
        return torch.onnx.ops.symbolic(*node, dtype=x.dtype, shape=x.shape, version=1)


if __name__ == "__main__":
    if not (torch.cuda.is_available() or triton.knobs.runtime.interpret):
        raise SystemExit("There is no GPU: set TRITON_INTERPRET=1 to run the kernel on the CPU.")
    module, x = RMSNorm(768, eps=1e-5).eval(), torch.randn(8, 768)
    torch.nn.init.normal_(module.weight)
    torch.onnx.export(module, (x,), "rms_norm.onnx", dynamic_shapes=[{0: "rows"}], verbose=False)

    options = ort.SessionOptions()
    options.register_custom_ops_library(ort_triton.get_library_path())
    provider = "CUDAExecutionProvider" if torch.cuda.is_available() else "CPUExecutionProvider"
    session = ort.InferenceSession("rms_norm.onnx", options, providers=[provider])
    (y,) = session.run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), module(x))
    print("ONNX Runtime ran the Triton kernel, and it matches PyTorch.")
