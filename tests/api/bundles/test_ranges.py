"""A bundle serves every size in its ranges, and says truly which those are."""

import json
import multiprocessing
import random
import re
from concurrent.futures import ProcessPoolExecutor

import pytest

from ort_triton import compile_model, rewrite_model
from ort_triton.bundles import compiling
from ort_triton.ep.compile import compiler
from ort_triton.ep.compile.variants import Binary, Variant
from ort_triton.ep.cuda.devices import device_at
from ort_triton.ops.planning import registry
from ort_triton.warming import coverage
from ort_triton.warming.input_shapes import Axes

from support.bundles import copy_of, for_the_cpu, job, run_jobs
from support.graphs import ints, parse_model
from support.kernels import ORDINAL
from support.user_ops import launch_scale

CONVOLUTIONS = """(float16[1,8,H,W] x) => (float16[1,8,A,B] y) {
    c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w)  r = Relu(c)
    y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
}"""
ATTENTION = """(float16[B,2,S,16] q, float16[B,2,S,16] k, float16[B,2,S,16] v) => (y) {
    t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)
}"""
RANGES = {
    "convolutions": {"H": (32, 2048), "W": (32, 2048)},
    "attention": {"B": (1, 8), "S": (1, 2048)},
}


def pretend_to_compile(variant):
    """The mock driver runs nothing, and the real kernels for these ranges would take minutes."""
    maps = re.findall(r"tensordesc<\w+(\[.*?\])", repr(variant.signature))
    layouts = [{"elem_type": 6, "swizzle": 0, "block_size": json.loads(block)} for block in maps]
    return Binary(variant.kernel.__name__, 4, 0, 0, b"\x7fELF".ljust(20_000), layouts)


def compile_ranges(folder):
    Variant.compile, compiler.compile_ahead = pretend_to_compile, list
    convolutions = parse_model(CONVOLUTIONS, dtype="float16", w=(8, 8, 3, 3))
    for name, model, ranges in [
        ("convolutions", convolutions, RANGES["convolutions"]),
        ("tenth", convolutions, {"H": (32, 2048, 10), "W": (32, 2048)}),
        ("attention", parse_model(ATTENTION), RANGES["attention"]),
    ]:
        dims = {axis: range(low, high + 1, *step) for axis, (low, high, *step) in ranges.items()}
        compile_model(model, folder / name, dims=dims, gpu="h100")


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranges")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORT_TRITON_CACHE", str(folder / "cache"))
        patch.setenv("TRITON_INTERPRET", "0")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(compile_ranges, folder).result()
    return folder


def shape_of_result(H=None, W=None, B=None, S=None):
    return [B, 2, S, 16] if B else [1, 8, (H + 1) // 4, (W + 1) // 4]


@pytest.mark.parametrize("name", RANGES)
def test_every_size_is_served(bundles, name, tmp_path):
    rng, dims = random.Random(7), RANGES[name]
    sizes = [{n: each[end] for n, each in dims.items()} for end in (0, 1)]
    for _ in range(3000):
        most = rng.choice([64, 300, 2048])
        sizes.append({n: rng.randint(low, min(high, most)) for n, (low, high) in dims.items()})
    [outcome] = run_jobs(job(copy_of(bundles / name, tmp_path / name, for_the_cpu), sizes=sizes))
    assert (outcome["error"], outcome["imported"]) == (None, [])
    assert outcome["each"] == [[shape_of_result(**each)] for each in sizes]
    assert len(outcome["launch"]) >= len(sizes)


def test_ten_times_the_shapes_take_about_the_same_room(bundles):
    few, many = (bundles / name for name in ("tenth", "convolutions"))
    assert (many / "plans.bin").stat().st_size < 1.25 * (few / "plans.bin").stat().st_size
    assert [json.loads((x / "manifest.json").read_text())["shapes"] for x in (few, many)] == [
        "batch=1 H=(32-2042:10) W=(32-2048)",
        "batch=1 H=(32-2048) W=(32-2048)",
    ]


@pytest.fixture
def covered(tmp_path, monkeypatch):
    """`covered(text, H=..., W=...)` is the coverage of a dry run, in which 100 shapes are many."""
    monkeypatch.setattr(registry, "_ops", dict(registry.registered_ops()))
    monkeypatch.setattr(coverage, "MAX_SHAPES", 100)
    monkeypatch.setattr(compiling, "_SAMPLES", 200)

    def covered(body, constants=(), **dims):
        text = f"(float[H,W] x) => (float[A,B] y) {{ {body} }}"
        model = parse_model(text, domains=["user"], **dict(constants))
        rewrite_model(model, path := tmp_path / "model.onnx")
        axes, device = Axes.of(None, dims, None, ()), device_at(ORDINAL, False)
        return compiling.dry_run(path, device, axes, (), fit=lambda drafts: False)[1]

    return covered


def register(check):
    @registry.register_op("Checked", domain="user")
    def planner(plan, x):
        check(*x.shape)
        launch_scale(plan, x, plan.output(x.shape), 2)


def refuse_unless(condition):
    if not condition:
        raise ValueError("not these")


def test_sizes_that_the_model_refuses_are_left_out_of_the_summary(covered):
    register(lambda rows, columns: refuse_unless(rows % 4 == 0 and columns % 4 == 0))
    # The first sizes are out of step, so the diagonal has none that runs.
    found = covered('["mine"] y = user.Checked(x)', H=range(4, 41), W=range(5, 41))
    assert found.summary() == "batch=1 H=(4-40:4) W=(8-40:4)"
    with pytest.warns(UserWarning, match="the model does not run") as caught:
        found.warn_of_refusals()
    [warning] = [str(each.message) for each in caught]
    assert warning.endswith(
        f"x=4x5 (Checked node 'mine': not these). That leaves {found.summary()}"
    )


def test_a_summary_admits_that_some_combinations_fail(covered):
    found = covered("y = Reshape(x, s)", {"s": ints(-1, 4)}, H=range(4, 41), W=range(4, 41))
    assert found.summary() == "batch=1 H=(4-40) W=(4-40), as far as the model runs on them"
    with pytest.warns(
        UserWarning, match=r"such as x=\d+x\d+ \(The input tensor cannot be reshaped"
    ):
        found.warn_of_refusals()


@pytest.mark.parametrize("error", [MemoryError(), KeyError("tile"), RuntimeError("no compiler")])
@pytest.mark.parametrize("last", [9, 40])
def test_a_failure_that_is_not_the_models_stops_the_compile(covered, error, last):
    def check(rows, columns):
        if rows == 7:
            raise error

    register(check)
    with pytest.raises(RuntimeError, match=r"the run on x=7x1 failed: .*Checked node"):
        covered("y = user.Checked(x)", H=range(1, last + 1), W=range(1, last + 1))


def test_a_planner_that_needs_exact_sizes_gets_each_shape_or_an_error(covered):
    register(lambda rows, columns: (int(rows), int(columns)))
    assert covered("y = user.Checked(x)", H=range(1, 9), W=range(1, 9)).summary() == "x=(1-8)x(1-8)"
    with pytest.raises(ValueError, match="the plans of Checked node 'mine' serve too few sizes"):
        covered('["mine"] y = user.Checked(x)', H=range(100, 200), W=range(100, 200))
