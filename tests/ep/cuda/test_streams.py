"""The real cuda-bindings on the stand-in driver. test_cuda_graphs.py has the real driver."""

import numpy as np
import pytest

from ort_triton.ep.cuda.context import Context
from ort_triton.ep.cuda.streams import NotReplayable, Stream

from support.sessions import run_python
from support.stand_ins import fake_cuda


@pytest.mark.fake_cuda
def test_copies_captures_and_errors():
    stream, owner = Stream(0), Context(0)
    memory, address = owner.map_page()
    page = np.frombuffer(memory, np.uint8)
    given, result = np.frombuffer(bytes(range(8)), np.float16), np.zeros(8, np.uint8)

    def download():
        stream.download(stream.address, result)
        stream.synchronize()
        return result.tolist()

    with stream.current():
        stream.reserve(8)
        stream.upload(stream.address, given)
        stream.fill(200, 2)
        assert download() == [200, 200, 2, 3, 4, 5, 6, 7]

        scalar = np.zeros((), np.int64)  # It converts to an int, and yet is no address.
        stream.download(stream.address, scalar)
        assert scalar.tobytes() == result.tobytes()

        graph = stream.capture(lambda: stream.upload(stream.address, page[:8]))
        page[:] = 9
        stream.launch(graph)
        assert download() == [9] * 8
        stream.capture(lambda: None)
        with pytest.raises(NotReplayable, match="takes data from the CPU"):
            stream.capture(lambda: stream.upload(stream.address, given))
        with pytest.raises(NotReplayable, match="hands its result to the CPU"):
            stream.capture(download)
        with pytest.raises(RuntimeError, match="Unregister failed with CUDA error 1: refused"):
            stream.capture(lambda: stream.call("cuMemHostUnregister", result))

    addresses = stream.address, address
    assert [*map(fake_cuda.memory_at, addresses)] == ["device", "pinned"]
    stream.close()
    del owner
    assert [*map(fake_cuda.memory_at, addresses)] == [None, None]


def test_a_process_that_needs_no_stream_does_not_import_the_bindings():
    script = """import sys, ort_triton
ort_triton.InferenceSession, ort_triton.get_library_path()
print("cuda.bindings" in sys.modules)"""
    assert run_python("-c", script, without_kernels=True).stdout == "False\n"
