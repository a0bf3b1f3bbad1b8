"""A bundle on a real GPU, in a process that has imported only ONNX Runtime and NumPy."""

import numpy as np
import pytest

import ort_triton
from ort_triton.models.bench.serving.bundles import plain_host

from support.bundles import LIBRARY
from support.graphs import assert_outputs_agree, random_feed, run_reference
from support.sessions import custom_nodes, small_cnn

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_bundle_gives_the_bits_of_the_usual_session(tmp_path, precision):
    model, folder = small_cnn(), tmp_path / "bundle"
    ort_triton.compile_model(model, folder, batches=[1, 3], precision=precision)
    nodes = custom_nodes(ort_triton.rewrite_model(model, precision=precision).model)
    inputs, outputs = tmp_path / "inputs.npz", tmp_path / "outputs.npz"

    with plain_host(folder / "model.onnx", folder / LIBRARY) as host:
        launches, results = 0, {}
        for batch, tf32 in [(1, 1), (3, 1), (3, 0)]:
            feed, options = random_feed(model, N=batch), {"use_tf32": tf32}
            np.savez(inputs, **feed)
            facts = host("run", inputs, outputs, options)
            assert facts["imported"] == [] and facts["launches"] >= launches + len(nodes)
            launches, results[batch, tf32] = facts["launches"], np.load(outputs)["y"]
            providers = [("CUDAExecutionProvider", options)]
            usual = ort_triton.InferenceSession(model, providers=providers, precision=precision)
            np.testing.assert_array_equal(results[batch, tf32], usual.run(None, feed)[0])
        assert precision or (results[3, 1] != results[3, 0]).any(), "use_tf32 changes nothing"

        np.savez(inputs, **(feed := random_feed(model, N=2)))  # A general plan serves it.
        host("run", inputs, outputs, {"use_tf32": 0})
        expected, computed_in = run_reference(model, feed), precision and "float16"
        assert_outputs_agree([np.load(outputs)["y"]], expected, computed_in=computed_in)

        np.savez(inputs, **random_feed(model, N=0))
        with pytest.raises(RuntimeError, match=r"node '.+': .*no plan .*\[0,3,8,8\].*x=\(1,3\)x3"):
            host("run", inputs, outputs, {})
