"""Users' own ops in a stock session: what they can do, and what each mistake is told."""

import os
import sys
from collections.abc import Sequence
from typing import Literal

import numpy as np
import onnx
import pytest
import torch
import triton
import triton.language as tl
from onnx import TensorProto, helper, parser

import ort_triton
from ort_triton import add_node, ep, register_op
from ort_triton.cli.commands import main
from ort_triton.ops.planning import registry

from support.graphs import op_counts, parse_model, run_reference
from support.hand_made import ROOT, run_kernels
from support.kernels import ON_GPU
from support.sessions import open_session, run_python

pytestmark = pytest.mark.filterwarnings("ignore:ort-triton is not using a GPU")

X = np.array([[-3, 0, 1, 2, 5], [4, -1, 7, 0, 0]], np.float32)


@pytest.fixture(autouse=True)
def _private_registry(monkeypatch):
    monkeypatch.setattr(registry, "_ops", dict(registry.registered_ops()))


@triton.jit
def affine(x, y, count, scale, shift, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < count) * scale + shift, at < count)


@triton.jit
def row_maximum(x, largest, position, width, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * width + cols, cols < width, other=float("-inf"))
    tl.store(largest + row, tl.max(values, 0))
    tl.store(position + row, tl.argmax(values, 0))


@triton.jit
def broken(x, y):
    tl.store(y, tl.lod(x))


def launch_affine(plan, x, y, scale=1.0, shift=0.0, block=8):
    plan.launch(affine, triton.cdiv(x.size, block), x, y, x.size, scale, shift, BLOCK=block)


def register_scale(**options):
    @register_op("Scale", **options)
    def scale(plan, x, *, factor: float, shift: float = 0.5):
        launch_affine(plan, x, plan.output(x.shape, x.dtype), factor, shift)


def model_of(nodes, outputs="float[N,5] y"):
    text = f"(float[N,5] x) => ({outputs}) {{ {nodes} }}"
    return parse_model(text, domains=["ort_triton", "com.example"])


def run(nodes, outputs="float[N,5] y"):
    return run_kernels(model_of(nodes, outputs), {"x": X})


def test_every_kind_of_attribute_reaches_the_planner():
    seen = []

    @register_op
    def Everything(
        plan,
        x,
        *,
        count: int,
        factor: float,
        label: str,
        mode: Literal["up", "down"],
        flag: bool,
        sizes: list[int],
        weights: Sequence[float],
        absent: int | None = None,
    ):
        seen.append((count, factor, label, mode, flag, sizes, weights, absent))
        launch_affine(plan, x, plan.output(x.shape), factor * count, sum(sizes) + sum(weights))

    (y,) = run(
        'y = ort_triton.Everything<count=-3, factor=0.5, label="é x", mode="up", flag=1, '
        "sizes=[4,5], weights=[0.25,1.5]>(x)"
    )
    assert seen[0] == (-3, 0.5, "é x", "up", True, [4, 5], (0.25, 1.5), None)
    np.testing.assert_array_equal(y, X * -1.5 + 10.75)


def test_several_outputs_of_different_types():
    @register_op("RowMaximum")
    def planner(plan, x):
        rows, width = x.shape
        outputs = plan.output([rows]), plan.output([rows], np.int64)
        plan.launch(row_maximum, rows, x, *outputs, width, triton.next_power_of_2(width))

    largest, position = run("a, b = ort_triton.RowMaximum(x)", "float[N] a, int64[N] b")
    assert (largest.tolist(), position.tolist(), position.dtype) == ([5, 7], [4, 2], np.int64)
    results = ort_triton.call("RowMaximum", torch.tensor(X, device="cuda" if ON_GPU else "cpu"))
    assert [result.tolist() for result in results] == [[5, 7], [4, 2]]


def test_several_launches_pass_values_through_scratch_memory():
    @register_op("Chain")
    def planner(plan, x, *, factors: list[float]):
        for factor in factors:
            x, source = plan.scratch(x.shape, np.float32), x
            launch_affine(plan, source, x, factor, 1.0)
        launch_affine(plan, x, plan.output(x.shape))

    before = ep.launch_count()
    (y,) = run("y = ort_triton.Chain<factors=[2.0,3.0]>(x)")
    assert ep.launch_count() - before == 3
    np.testing.assert_array_equal(y, (X * 2 + 1) * 3 + 1)


def test_an_op_in_its_own_domain_between_standard_nodes():
    register_scale(domain="com.example")
    model = parse_model("(float[N,5] x) => (float[N,5] y) { a = Relu(x)  y = Neg(b) }")
    add_node(model, "Scale", ["a"], ["b"], domain="com.example", factor=2)
    expected = -(np.maximum(X, 0) * 2 + 0.5)
    np.testing.assert_array_equal(run_kernels(model, {"x": X})[0], expected)
    session = ort_triton.InferenceSession(model)
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], expected)


def test_a_range_of_shapes_is_planned_once_and_an_empty_one_launches_nothing():
    plans = []

    @register_op("Copy")
    def planner(plan, x):
        plans.append(plan)
        launch_affine(plan, x, plan.output(x.shape))

    session = open_session(model_of("y = ort_triton.Copy(x)"))
    for x, is_planned in [(X, True), (X[:1], False), (X[:0], True), (X, False), (X[:0], False)]:
        plans.clear()
        before = ep.launch_count()
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], x)
        assert (bool(plans), ep.launch_count() - before) == (is_planned, x.size > 0)


SCALE_BODY = """
    <domain: "any", opset_import: ["": 17]>
    AnyName <factor, shift> (x) => (y) {
        a = Constant<value_float: float = @factor>()
        b = Constant<value_float: float = @shift>()
        product = Mul(x, a)
        y = Add(product, b)
    }
"""


def test_a_body_runs_without_the_library_and_survives_rewriting():
    register_scale()
    model = parse_model("(float[N,5] x) => (float[N,5] y) {}")
    add_node(model, "Scale", ["x"], ["y"], body=parser.parse_function(SCALE_BODY), factor=3)
    rewritten = ort_triton.rewrite_model(model).model
    onnx.checker.check_model(rewritten, full_check=True)
    assert op_counts(rewritten) == {"Scale": 1}
    for runner in (run_reference, run_kernels):
        np.testing.assert_array_equal(runner(rewritten, {"x": X})[0], X * 3 + 0.5)


@pytest.mark.parametrize(
    ("opset", "inputs", "options", "message"),
    [
        (18, ["x"], {"factor": 1.0}, "'shift' is missing, and the body reads it"),
        (18, ["x", "x"], {"factor": 1.0, "shift": 1.0}, r"body has 1 input\(s\).*node has 2"),
        (13, ["x"], {"factor": 1.0, "shift": 1.0}, "Mul.*write the body for opset 13"),
        (18, ["x"], {"domain": "com.example"}, "must be in the domain 'ort_triton'"),
    ],
)
def test_a_body_that_does_not_fit(opset, inputs, options, message):
    model = parse_model("(float[N,5] x) => () {}", opset=opset)
    with pytest.raises(ValueError, match=message):
        add_node(model, "Scale", inputs, ["y"], body=parser.parse_function(SCALE_BODY), **options)


@pytest.mark.parametrize(
    ("nodes", "outputs", "message"),
    [
        ("y = ort_triton.Scale(x)", "float[N,5] y", r"'factor' is missing.*default in scale\(\)"),
        ('y = ort_triton.Scale<factor="2">(x)', "float[N,5] y", "'factor' must be a number"),
        ("y = ort_triton.Scale<factor=2.0>(x, x)", "float[N,5] y", r"inputs \(x\), but got 2"),
        (
            "y, z = ort_triton.Scale<factor=2.0>(x)",
            "float[N,5] y, float[N,5] z",
            r"declared 1 output\(s\) but 2 are expected: call plan.output once for each",
        ),
        (
            "y = ort_triton.Scale<factor=2.0>(x)",
            "int64[N,5] y",
            "planned as float32.*int64.*plan.output",
        ),
    ],
)
def test_a_node_that_does_not_fit_its_planner(nodes, outputs, message):
    register_scale()
    with pytest.raises(Exception, match=f"Scale node 'mine': .*{message}"):
        run(f"[mine] {nodes}", outputs)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = ort_triton.Scale<factor=2.0, shfit=1.0>(x)", "no attribute 'shfit'.*factor, shift"),
        ("y = ort_triton.Scale<factor=2.0, shift=float {1.0}>(x)", "'shift' is of type TENSOR"),
        ("a = ort_triton.Scale<factor=2.0>(x)  y = Neg(a)", "'a' has no type: add a value_info"),
        ("y = ort_triton.Skale(x)", "'Skale'.*not registered: import the module"),
    ],
)
def test_what_only_our_session_can_see(nodes, message):
    register_scale()
    with pytest.raises(ValueError, match=message):
        ort_triton.InferenceSession(model_of(nodes))


def test_add_node_checks_a_registered_op_at_once():
    register_scale()
    with pytest.raises(ValueError, match="no attribute 'shfit'"):
        add_node(model_of(""), "Scale", ["x"], ["y"], factor=1, shfit=1)


def test_add_node_takes_an_output_of_another_type():
    @register_op("Truncate")
    def planner(plan, x, *, unused: list[int]):
        launch_affine(plan, x, plan.output(x.shape), 1.5)

    model = parse_model("(float[N,5] x) => () {}")
    result = helper.make_tensor_value_info("y", TensorProto.INT32, ["N", 5])
    model.graph.output.extend(add_node(model, "Truncate", ["x"], [result], unused=[]))
    np.testing.assert_array_equal(run_kernels(model, {"x": X})[0], (X * 1.5).astype(np.int32))


def test_an_unregistered_op_in_a_stock_session():
    with pytest.raises(Exception, match=r"Skale.*not a registered"):
        run("y = ort_triton.Skale(x)")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda plan, x, y: plan.launch(broken, 1, x, y), "kernel broken (?s:.*)lod"),
        (lambda plan, x, y: plan.launch(affine, 1, x, y), "wrong arguments for kernel affine"),
        (
            lambda plan, x, y: plan.launch(affine, 1, x, y, 1, 1.0, 1.0, BLOK=8),
            "wrong arguments for kernel affine.*BLOCK",
        ),
        (
            lambda plan, x, y: plan.launch(affine, lambda meta: (1,), x, y, 1, 1.0, 1.0, 8),
            "grid must be one to three integers",
        ),
        (
            lambda plan, x, y: plan.launch(affine, 1, np.ones(3), y, 1, 1.0, 1.0, 8),
            "argument 'x' of kernel affine is an array with data",
        ),
        (lambda plan, x, y: plan.choose([triton.Config({})]), "repr.*numbers, strings or tuples"),
        (lambda plan, x, y: None, "nothing writes output 0.*plan.launch"),
        (lambda plan, x, y: x.numel(), r"AttributeError.*numel.*test_user_ops.py:\d+"),
    ],
)
def test_a_mistake_in_a_planner_or_kernel(mistake, message):
    @register_op("Faulty")
    def planner(plan, x):
        mistake(plan, x, plan.output(x.shape))

    with pytest.raises(Exception, match=f"Faulty node 'mine': .*{message}"):
        run("[mine] y = ort_triton.Faulty(x)")


def test_mistakes_in_registering():
    def with_words(plan, x, *, words: list[str] | None = None): ...

    with pytest.raises(TypeError, match="decorates a planner"):
        register_op(affine)
    with pytest.raises(ValueError, match="FusedConv is a built-in op"):
        register_op("FusedConv")(launch_affine)
    with pytest.raises(TypeError, match="'words' is a list of strings"):
        register_op(with_words)


COMPILE_FOR_HOPPER = """
import numpy as np, triton, triton.language as tl
import rms_norm
from ort_triton.ep.host.executable import described
from ort_triton.ops.planning.plan import Device, Plan
from ort_triton.ops.planning.tensor import Buffer, Role, Tensor

@triton.jit
def broken(x):
    tl.store(x + tl.arange(0, 3), 1.0)

x, weight = (
    Tensor.contiguous(Buffer(Role.INPUT, i), np.dtype("float16"), shape)
    for i, shape in enumerate([(8, 768), (768,)])
)
plan = Plan(Device("H100", 90, 132, 227 * 1024, True), [x, weight])
rms_norm.rms_norm(plan, x, weight)
[((_, _, cubin, _), *_)] = described(plan, with_cubins=True)[2]
assert b"ELF" in cubin
plan.launch(broken, 1, x)
try:
    described(plan)
except RuntimeError as error:
    print(error)
"""


def test_the_example_compiles_for_a_gpu_and_a_broken_kernel_is_quoted(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(COMPILE_FOR_HOPPER)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples"), prepend=os.pathsep)
    finished = run_python(tmp_path / "script.py", without_kernels=True)
    assert finished.returncode == 0, finished.stderr
    assert "kernel broken does not compile" in finished.stdout
    assert "tl.arange(0, 3)" in finished.stdout
    assert "power of 2" in finished.stdout


@pytest.mark.gpu
def test_tuning_finds_a_faster_candidate_and_new_sessions_use_it():
    chosen = []

    @register_op("Tunable")
    def planner(plan, x):
        chosen.append(plan.choose([1, 1024]))  # A program for each element is far slower.
        launch_affine(plan, x, plan.output(x.shape), 2.0, block=chosen[-1])

    model, feed = model_of("[mine] y = ort_triton.Tunable(x)"), {"x": np.tile(X, (50_000, 1))}
    (result,) = ort_triton.tune(model, feed)
    assert (result.name, result.choice) == ("mine", "1024")
    chosen.clear()
    np.testing.assert_array_equal(run_kernels(model, feed)[0], feed["x"] * 2)
    assert chosen[-1] == 1024


@pytest.mark.parametrize("source", [str(ROOT / "examples" / "rms_norm.py"), "rms_norm"])
def test_the_tune_command_imports_ops(source, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT / "examples")
    monkeypatch.setattr("sys.path", list(sys.path))
    path, text = (
        tmp_path / "m.onnx",
        "(float[N,64] x) => (float[N,64] y) {y=ort_triton.RMSNorm(x,w)}",
    )
    onnx.save(parse_model(text, domains=["ort_triton"], w=(64,)), path)
    status = main(["tune", str(path), "--import", source])
    assert registry.users_op("RMSNorm", "ort_triton")
    printed = capsys.readouterr()
    if ON_GPU:
        assert (status, "1 distinct nodes tuned" in printed.out) == (0, True), printed
    else:
        assert (status, "this process has none" in printed.err) == (1, True)


@pytest.mark.parametrize("source", ["no_such_module", "no/such/file.py", "misspelt.py"])
def test_the_tune_command_names_what_it_cannot_import(source, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "misspelt.py").write_text("def (:")
    monkeypatch.setattr("sys.path", list(sys.path))
    assert main(["tune", "m.onnx", "--import", source]) == 1
    assert f"cannot import {source!r}" in capsys.readouterr().err


def test_only_the_annotations_of_attributes_must_resolve():
    @register_op("Annotated")
    def planner(plan: "Unimported", x: "Unimported", *, scale: "float" = 1.0):  # noqa: F821
        launch_affine(plan, x, plan.output(x.shape), scale)

    model = model_of("y = ort_triton.Annotated<scale=3>(x)")
    np.testing.assert_array_equal(run_kernels(model, {"x": X})[0], X * 3)
