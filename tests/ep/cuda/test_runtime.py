import onnxruntime as ort
import pytest

from ort_triton.ep.cuda import runtime

from support.graphs import parse_model, random_feed


@pytest.mark.fake_cuda
def test_an_error_that_the_runtime_keeps_fails_the_next_kernel_unless_it_is_cleared():
    runtime.preload_cuda_libraries()
    model = parse_model("(float[2,4] x) => (y) { y = Neg(x) }")
    session = ort.InferenceSession(
        model.SerializeToString(), providers=[runtime.CUDA_PROVIDER], enable_fallback=0
    )
    assert runtime.cuda_provider().cudaSetDevice(99)
    with pytest.raises(Exception, match="cudaErrorMock"):
        session.run(None, random_feed(model))

    assert runtime.cuda_provider().cudaSetDevice(99)
    runtime.clear_last_error()
    assert session.run(None, random_feed(model))[0].shape == (2, 4)
