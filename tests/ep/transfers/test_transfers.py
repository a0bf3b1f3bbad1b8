"""Arrays cross the bus through pinned memory, and a caller sees nothing of it but the speed.

The models only copy, which the stand-in for CUDA can do too. So each check runs on it and on a GPU.
"""

import gc
import os
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
import torch

import ort_triton
from ort_triton.ep.host.library import native_library
from ort_triton.ep.transfers.results import pinned_bytes
from ort_triton.ep.transfers.runner import ArrayRunner

from support.graphs import parse_model, run_reference
from support.stand_ins import fake_cuda
from support.stand_ins.fake_cuda import bytes_copied, bytes_held, exhausted, memory_at

MIB = 2**20
CUDA = "CUDAExecutionProvider"
ECHO = "(float[N,C] x) => (float[N,C] y) { y = Identity(x) }"
MIXED = """(float[N,C] x, uint8[B] bytes, int64[2] target, float16 scalar, float[U] unread)
    => (float[?,?] y, uint8[B] same_bytes, int64[2] shape, float16 same_scalar, int32[2] fixed)
    <int32[2] fixed = {3, 4}> {
    y = Reshape<allowzero=1>(x, target)  same_bytes = Identity(bytes)
    shape = Shape(x)  same_scalar = Identity(scalar)
}"""

on_both = pytest.mark.parametrize(
    "_where",
    [
        pytest.param("stand-in", marks=pytest.mark.fake_cuda),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ],
)


def stock(text, **cuda_options):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    model = parse_model(text).SerializeToString()
    return ort.InferenceSession(model, options, [(CUDA, cuda_options)], enable_fallback=0)


def echo(gpu=0, **cuda_options):
    """A function from an array to its copy. It has seen large outputs, and so expects more."""
    runner = ArrayRunner.of(stock(ECHO, device_id=gpu, **cuda_options), gpu)
    runner.run(None, {"x": noise(600)})
    return lambda x: runner.run(None, {"x": x})[0]


def noise(rows, seed=0):
    """A row has a little over a KiB, so that sizes are multiples of no piece."""
    return np.random.default_rng(seed).random((rows, 257), np.float32)


def mixed_feed(x, count):
    return {
        "x": x,
        "bytes": np.arange(count).astype(np.uint8),
        "target": np.array(x.shape[::-1]),
        "scalar": np.array(1.5, np.float16),
        "unread": np.zeros(3, np.float32),
    }


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert type(ours) is np.ndarray and ours.flags.writeable and ours.flags.c_contiguous
        np.testing.assert_array_equal(ours, theirs, strict=True)


@on_both
def test_any_array_and_any_choice_of_outputs_gives_the_results_of_onnx_runtime(_where):
    session = stock(MIXED)
    runner, large = ArrayRunner.of(session, 0), noise(5000)
    read_only = np.frombuffer(large.tobytes(), np.float32).reshape(large.shape)
    misaligned = np.frombuffer(b"-" + large.tobytes(), np.float32, offset=1).reshape(large.shape)
    repeated = np.broadcast_to(large[0], large.shape)
    views = [large.T, large[::-2], read_only, misaligned, repeated, np.ma.array(large)]
    for x in [large, *views, noise(0), noise(1), noise(700), noise(12_000)]:
        for count, names in [(0, None), (3 * MIB + 1, ("same_bytes", "y")), (7, ["shape"])]:
            feed = mixed_feed(x, count)
            assert_same(runner.run(names, feed), session.run(names, feed))
    assert pinned_bytes()

    for x in (large, noise(1)):
        swapped = mixed_feed(x.astype(">f4"), 1)
        assert_same(runner.run(None, swapped), session.run(None, mixed_feed(x, 1)))
        assert swapped["x"].dtype == ">f4"


@on_both
def test_a_session_answers_and_refuses_unusual_requests_as_onnx_runtime_does(_where):
    def outcome(session, *request):
        try:
            return [result.tobytes() for result in session.run(*request)]
        except Exception as error:
            return type(error), str(error)

    text, x = "(float[N,257] x) => (float[N,257] y) { y = Identity(x) }", noise(2000)
    ours, theirs = ort_triton.InferenceSession(parse_model(text)), stock(text)
    kept = ours.run(None, {"x": x})
    assert pinned_bytes() >= kept[0].nbytes
    values = [x, x[:2].tolist(), x.astype(np.float64), x.ravel(), x.T]
    for request in [
        *((None, {"x": value}) for value in [*values, ort.OrtValue.ortvalue_from_numpy(x)]),
        *((names, {"x": x}) for names in ([], ["y", "y"], ["z"], ["x"])),
        *((None, feed) for feed in ({}, {"z": x}, {"x": x, "z": x})),
        (None, {"x": x}, ort.RunOptions()),
    ]:
        assert outcome(ours, *request) == outcome(theirs, *request)


@on_both
def test_a_result_belongs_to_the_caller_for_as_long_as_any_view_of_it(_where):
    run, x = echo(), noise(3000)
    view = run(x)[1::2]
    address = run(noise(3000, seed=1)).ctypes.data
    assert run(noise(2900, seed=2)).ctypes.data == address
    del run
    gc.collect()
    assert_same([view.copy(), pickle.loads(pickle.dumps(view))], [x[1::2]] * 2)
    view += 1
    np.testing.assert_array_equal(view, x[1::2] + 1)


@on_both
def test_a_caller_who_keeps_every_result_pins_no_more_than_the_limit(_where, monkeypatch):
    gc.collect()
    native_library().ort_triton_trim_pinned()  # What earlier tests have left.
    monkeypatch.setenv("ORT_TRITON_PINNED_MIB", "32")
    run, inputs = echo(), [noise(4000 + 97 * index, index) for index in range(12)]
    kept = [run(x) for x in inputs]
    assert_same(kept, inputs)
    assert pinned_bytes() == 32 * MIB and kept[-1].flags.owndata

    del kept  # Two small slabs now make way for a large one.
    assert not run(noise(20_000)).flags.owndata
    assert pinned_bytes() == 32 * MIB
    del run
    gc.collect()
    assert pinned_bytes() == 0


@on_both
def test_threads_get_their_own_results_for_ever_new_shapes(_where):
    run, source = echo(), noise(6000)

    def serve(seed):
        random, previous = np.random.default_rng(seed), (source[:0], source[:0])
        for start, stop in np.sort(random.integers(len(source), size=(40, 2))):
            latest = run(source[start:stop]), source[start:stop]
            assert np.array_equal(*latest) and np.array_equal(*previous)
            previous = latest

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(serve, range(8)))


@on_both
def test_after_a_fork_each_process_has_its_own_copy_of_a_result(_where):
    run, x = echo(), noise(3000)
    kept, dropped = run(x), run(x)
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        try:
            os.read(reading, 1)
            is_whole = np.array_equal(kept, x) and np.array_equal(dropped, x)
            kept[:] = 0
            del kept
            os._exit(0 if is_whole else 1)
        finally:
            os._exit(2)
    try:
        kept += 1  # The parent now has other pages than those that were pinned.
        dropped[:] = 0
        del dropped
        assert_same([run(kept), run(kept), run(x)], [x + 1, x + 1, x])
    finally:
        os.write(writing, b"-")
        status = os.waitpid(child, 0)[1]
    assert status == 0
    assert_same([kept], [x + 1])


@pytest.mark.fake_cuda(90, 90)
def test_large_arrays_cross_once_from_pinned_memory_and_small_ones_are_left_to_onnx_runtime():
    runner, x = ArrayRunner.of(stock(ECHO, device_id=1), 1), noise(3000)
    runner.run(None, {"x": noise(4)})
    assert bytes_copied("pinned") == bytes_held("pinned") == 0

    (y,) = runner.run(None, {"x": x})
    assert memory_at(y.ctypes.data) == "pinned"
    assert (bytes_copied("pinned"), bytes_copied(None)) == (2 * x.nbytes, 0)

    for _ in range(100):
        runner.run(None, {"x": noise(4)})
    before = bytes_copied("pinned")
    runner.run(None, {"x": noise(4)})
    assert bytes_copied("pinned") == before


@pytest.mark.fake_cuda
def test_memory_is_flat_over_new_shapes_and_goes_with_the_session():
    idle = bytes_held("device")
    run, source = echo(), noise(4000)
    run(source)
    held = bytes_held("device"), pinned_bytes()
    for rows in range(1, len(source), 13):
        run(source[:rows])
    assert (bytes_held("device"), pinned_bytes()) == held
    del run
    assert (bytes_held("device"), pinned_bytes()) == (idle, 0)


@pytest.mark.fake_cuda
def test_runs_do_without_the_memory_that_the_driver_refuses():
    session, x = stock(ECHO), noise(3000)
    runner = ArrayRunner.of(session, 0)
    session.run(None, {"x": x})  # The arena now has room.
    with exhausted("pinned"):
        with exhausted("device"):
            assert_same(runner.run(None, {"x": x}), [x])
        assert_same(runner.run(None, {"x": x}), [x])
    assert (bytes_copied(None), pinned_bytes()) == (3 * x.nbytes, 0)


@pytest.mark.fake_cuda
def test_copies_go_on_the_stream_that_the_caller_gave():
    stream, waits, x = 0x4201, [], noise(3000)
    run = echo(user_compute_stream=str(stream))
    with fake_cuda.recorded_launches(waits.append):
        assert_same([run(x)], [x])
    assert bytes_copied("pinned") and set(waits) == {stream}


@pytest.mark.gpu
def test_results_and_pinned_inputs_work_with_torch():
    stream, x = torch.cuda.Stream(), noise(20_000)
    run = echo(user_compute_stream=str(stream.cuda_stream))
    on_gpu = torch.from_numpy(run(x)).cuda()
    pinned = torch.zeros(x.shape, pin_memory=True)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        pinned.copy_(on_gpu, non_blocking=True)
    assert_same([run(pinned.numpy())], [x])


@pytest.mark.gpu
def test_kernels_see_each_upload_and_an_overflow_is_noticed_among_large_outputs():
    model = parse_model("(float[N,256] x) => (y) { h = MatMul(x, w)  y = Relu(h) }", w=(256, 256))
    session = ort_triton.InferenceSession(model, precision="fp16")
    for seed, scale in enumerate([1, 1, 1, 1, 1, 1e6, 1]):
        feed = {"x": scale * noise(8000, seed)[:, :256]}
        (expected,) = run_reference(model, feed)
        np.testing.assert_allclose(session.run(None, feed)[0], expected, atol=0.01 * scale)
    assert pinned_bytes()


@pytest.mark.fake_cuda
def test_a_model_with_unusual_values_is_left_to_onnx_runtime():
    for text in [
        "(string[N] x) => (string[N] y) { y = Identity(x) }",
        "(float[N] x) => (seq(float[N]) y) { y = SequenceConstruct(x) }",
        "(float[N] x) => (float[N] x, float[N] y) { y = Identity(x) }",
    ]:
        assert ArrayRunner.of(stock(text), 0) is None
