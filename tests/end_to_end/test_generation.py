"""Several steps of a served decoder, with each past and its present bound to one buffer."""

import numpy as np
import onnxruntime as ort
import pytest
import torch

from ort_triton import InferenceSession, ep

from support.caches import grouped_queries, served_decoder, step
from support.graphs import assert_outputs_agree, run_reference
from support.kernels import DEVICE, ON_GPU
from support.sessions import bind, providers
from support.stand_ins.fake_cuda import graph_count, recorded_launches

LAYERS, ROWS = 2, 8
CACHES = {f"p{kind}{n}": f"{kind}{n}" for n in range(LAYERS) for kind in "kv"}
RESULT = f"x{LAYERS}"


def test_a_generation_in_place_is_that_of_a_growing_cache():
    model = served_decoder(LAYERS)
    session = InferenceSession(model, providers=providers())
    buffers = {name: torch.full((2, 2, ROWS, 16), np.nan, device=DEVICE) for name in CACHES}
    pasts = {name: np.zeros((2, 2, 0, 16), np.float32) for name in CACHES}
    for lengths, new in (([4, 2], 4), ([5, 3], 1), ([6, 4], 1)):
        feed = step(model, lengths, new, 0) | pasts
        expected, *presents = run_reference(model, feed)
        pasts = dict(zip(CACHES, presents, strict=True))

        inputs = {name: torch.from_numpy(feed[name]).to(DEVICE) for name in ("x0", "mask")}
        outputs = {RESULT: torch.empty(2, new, 32, device=DEVICE)}
        outputs |= {CACHES[name]: buffer for name, buffer in buffers.items()}
        before = ep.launch_count()
        session.run_with_iobinding(bind(session, inputs | buffers, outputs))
        assert ep.launch_count() - before == 1 + (3 + ON_GPU) * LAYERS  # Two for fp32 without TF32.
        assert_outputs_agree([outputs[RESULT].cpu().numpy()], [expected])
    for name, buffer in buffers.items():
        assert_outputs_agree([buffer[0, :, :6].cpu().numpy()], [pasts[name][0]])
        assert buffer[:, :, 6:].isnan().all()


@pytest.mark.fake_cuda
def test_one_graph_serves_the_layers_while_the_mask_grows():
    model = served_decoder(LAYERS, "float16")
    session = InferenceSession(model, providers=["CUDAExecutionProvider"])

    def on_gpu(array):
        return ort.OrtValue.ortvalue_from_numpy(array, "cuda")

    feed, binding = step(model, [2], 1, ROWS), session.io_binding()
    binding.bind_ortvalue_input("x0", on_gpu(feed["x0"]))
    binding.bind_ortvalue_output(RESULT, on_gpu(feed["x0"]))
    for past, present in CACHES.items():
        binding.bind_ortvalue_input(past, buffer := on_gpu(feed[past]))
        binding.bind_ortvalue_output(present, buffer)
    for length in range(2, ROWS):
        binding.bind_ortvalue_input("mask", on_gpu(np.ones((1, length), np.int64)))
        replays = graph_count("replayed")
        with recorded_launches() as launches:
            session.run_with_iobinding(binding)
    assert (graph_count("instantiated"), graph_count("replayed") - replays) == (1, 1)
    assert sum(launch.is_ours for launch in launches) == 1 + 3 * LAYERS

    # ONNX Runtime refuses this option for a graph with a Memcpy node, before the session looks.
    graphed = [("CUDAExecutionProvider", {"enable_cuda_graph": 1})]
    assert "CUDAExecutionProvider" in InferenceSession(model, providers=graphed).get_providers()
    with pytest.raises(ValueError, match="the input 'total' is read on the host"):
        InferenceSession(grouped_queries(element="float16"), providers=graphed)
