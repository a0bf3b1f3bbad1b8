"""Build small ONNX models from text, run them on stock ONNX Runtime and compare the results."""

import math
from collections import Counter

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper, parser, shape_inference

# The error allowed in an element, relative to its own size plus the tensor's root mean square.
# Every other dtype must match exactly.
TOLERANCES = {
    np.dtype(np.float64): 1e-12,
    np.dtype(np.float32): 2e-5,
    np.dtype(np.float16): 4e-3,
    np.dtype(ml_dtypes.bfloat16): 3e-2,
}


def ints(*values):
    return np.array(values, np.int64)


def parse_model(text, /, *, opset=18, ir_version=8, domains=(), dtype=np.float32, **initializers):
    """Parse `(float[N,4] x) => (y) { ... }`; untyped outputs get their inferred type.

    An initializer is a shape tuple (seeded random values), a Python number or list (stored as
    `dtype`), or a numpy array or scalar (stored as it is). `domains` are imported at version 1.
    """
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in domains)])
    model = parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> main {text}")
    rng = np.random.default_rng(0)
    for name, spec in initializers.items():
        if isinstance(spec, tuple):
            spec = (rng.standard_normal(spec) / math.sqrt(math.prod(spec[1:]))).astype(dtype)
        array = np.asarray(spec, None if isinstance(spec, np.ndarray | np.generic) else dtype)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    if not all(output.HasField("type") for output in model.graph.output):
        inferred = shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
        for output, typed in zip(model.graph.output, inferred.graph.output, strict=True):
            if not output.HasField("type"):
                output.CopyFrom(typed)
    return model


def random_feed(model, /, *, seed=0, **sizes):
    """Values for each input without an initializer. Dynamic dims take `sizes[name]`, or 2."""
    rng = np.random.default_rng(seed)
    initialized = {tensor.name for tensor in model.graph.initializer}
    feed = {}
    for info in model.graph.input:
        if info.name not in initialized:
            tensor = info.type.tensor_type
            shape = [
                dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param, 2)
                for dim in tensor.shape.dim
            ]
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            values = rng.integers(0, 2, shape) if dtype.kind in "biu" else rng.normal(size=shape)
            feed[info.name] = np.asarray(values).astype(dtype)
    return feed


def reference_session(model, log_severity=3):
    """A ModelProto or file on the CPU provider, with graph optimisations off."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = log_severity
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"], enable_fallback=0)


def run_reference(model, feed):
    return reference_session(model).run(None, feed)


def assert_outputs_agree(actual, expected, *, computed_in=None):
    """Check shapes, dtypes, NaN and Inf positions, and values.

    `computed_in` is the narrowest float type on the way to the outputs, if not their own.
    """
    assert len(actual) == len(expected)
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        label = f"output {index}"
        assert got.shape == want.shape, f"{label} has shape {got.shape}, not {want.shape}"
        assert got.dtype == want.dtype, f"{label} has dtype {got.dtype}, not {want.dtype}"
        if want.dtype not in TOLERANCES:
            np.testing.assert_array_equal(got, want, err_msg=label)
            continue
        tolerance = TOLERANCES[np.dtype(computed_in or want.dtype)]
        got, want = got.astype(np.float64), want.astype(np.float64)
        finite = want[np.isfinite(want)]
        scale = math.sqrt(np.mean(finite**2)) if finite.size else 0.0
        # assert_allclose also requires NaN, +Inf and -Inf at the same positions.
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale, err_msg=label)


def assert_equivalent(rewritten, original, feeds=None, *, computed_in=None):
    """The rewritten model is valid ONNX and gives the original's outputs for every feed."""
    onnx.checker.check_model(rewritten, full_check=True)
    assert [o.name for o in rewritten.graph.output] == [o.name for o in original.graph.output]
    sessions = reference_session(rewritten), reference_session(original)
    for feed in feeds or [random_feed(original)]:
        actual, expected = (session.run(None, feed) for session in sessions)
        assert_outputs_agree(actual, expected, computed_in=computed_in)


def op_counts(model):
    """How many nodes of each op type the main graph has."""
    return Counter(node.op_type for node in model.graph.node)
