"""Run models in stock ONNX Runtime sessions that have the library."""

import os
import subprocess
import sys
from unittest import mock

import onnx
import onnxruntime as ort

import ort_triton
from ort_triton import ep
from ort_triton.ep.compile import compiler
from ort_triton.ops.spec.node_format import DOMAIN

from .graphs import assert_outputs_agree, parse_model, run_reference
from .kernels import DEVICE, ON_GPU, numpy_dtype


def small_cnn():
    """Convolutions, a pool and a product, with a standard node among them and any batch size."""
    text = """(float[N,3,8,8] x) => (y) {
        c = Conv<pads=[1,1,1,1]>(x, w, b)  r = Relu(c)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
        last = Constant<value_int=3>()  s = CumSum(p, last)
        d = Conv(s, u)  g = GlobalAveragePool(d)  f = Flatten(g)
        y = Gemm(f, v)
    }"""
    return parse_model(text, w=(8, 3, 3, 3), b=(8,), u=(16, 8, 1, 1), v=(16, 5))


def small_gemm():
    return parse_model(
        '(float[N,16] x) => (y) { ["dense"] p = Gemm(x, w, b)  y = Tanh(p) }', w=(16, 8), b=(8,)
    )


def deep_chain(tail="y = Tanh(e)", outputs="y", **constants):
    """Five products in one region, with a skip past three. `tail` reads their results, a to e."""
    text = f"""(float[N,16] x) => ({outputs}) {{
        a = MatMul(x, u)  b = MatMul(a, v)  c = MatMul(b, w)  p = MatMul(c, u)  d = Add(p, a)
        e = MatMul(d, u)  {tail}
    }}"""
    return parse_model(text, u=(16, 16), v=(16, 48), w=(48, 16), **constants)


def providers(**cuda_options):
    """TF32 is off unless asked for, so that results compare as tightly as on the CPU."""
    cuda = ("CUDAExecutionProvider", {"use_tf32": 0} | cuda_options)
    return [cuda if ON_GPU else "CPUExecutionProvider"]


def library_options():
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.register_custom_ops_library(ort_triton.get_library_path())
    return options


def open_session(model, options=None, **cuda_options):
    source, options = model.SerializeToString(), options or library_options()
    return ort.InferenceSession(source, options, providers(**cuda_options), enable_fallback=0)


def open_rewritten(model, **cuda_options):
    return open_session(ort_triton.rewrite_model(model).model, **cuda_options)


def bind(session, inputs, outputs):
    """An IOBinding to torch tensors, given by name."""
    binding = session.io_binding()
    for add, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, tensor in tensors.items():
            dtype = numpy_dtype(tensor.dtype).type
            add(name, DEVICE.type, 0, dtype, list(tensor.shape), tensor.data_ptr())
    return binding


def custom_nodes(model):
    return [node for node in model.graph.node if node.domain == DOMAIN]


def assert_runs_like(session, original, feed, computed_in=None):
    """The session launches kernels, unless it has nothing to compute, and gives ORT's results."""
    before = ep.launch_count()
    actual = session.run(None, feed)
    assert ep.launch_count() > before or not all(x.size for x in (*feed.values(), *actual))
    assert_outputs_agree(actual, run_reference(original, feed), computed_in=computed_in)


def assert_kernels_agree(rewritten: onnx.ModelProto, original, feeds, computed_in=None):
    """Each custom node goes through the library, and the outputs are the original's."""
    session = open_session(rewritten)
    # Tests already run side by side, so starting compile workers would only slow them down.
    with mock.patch.object(compiler, "compile_ahead"), ep.record_nodes() as planned:
        for feed in feeds:
            assert_runs_like(session, original, feed, computed_in)
    assert len(planned) >= len(custom_nodes(rewritten))


def launches_of(rewritten, feed):
    session, before = open_session(rewritten), ep.launch_count()
    session.run(None, feed)
    return ep.launch_count() - before


def run_python(*arguments, without_kernels=False):
    """Run Python in a new process. `without_kernels` hides the GPU and the interpreter."""
    environment = dict(os.environ)
    if without_kernels:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
