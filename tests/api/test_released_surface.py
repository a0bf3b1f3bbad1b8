"""What a program written against a release may use. Add to these lists, and never change a line."""

import inspect
import operator
from pathlib import Path

import pytest

import ort_triton
from ort_triton.cli.commands import _parser
from ort_triton.ep.graphs.replays import CudaGraphs
from ort_triton.ep.tuning.tuner import Tuned
from ort_triton.graph_rewrites.report import LeftAlone
from ort_triton.ops.planning.plan import Device

CALLS = Path(__file__).with_name("released_calls.txt").read_text().splitlines()
NEW_DEFAULTS = {"InferenceSession": ["cuda_graph"]}
"""These change only how fast a call is. The changelog has each."""
NAMES = """InferenceSession ModelError Plan Report RewriteResult Tensor TensorMap add_node call
    compile_model functional get_library_path register_op rewrite_model tune"""
MEMBERS = {
    ort_triton.InferenceSession: "report cuda_graphs",
    ort_triton.RewriteResult: "model report",
    ort_triton.Report: "nodes_before nodes_after fused simplified left_alone notes kept_in_fp32",
    ort_triton.Plan: "device",
    ort_triton.Tensor: "shape strides ndim size dtype",
    CudaGraphs: "replays __len__",
    Device: "capability multiprocessors shared_memory tf32",
    LeftAlone: "node op_type reason",
    Tuned: "name choice seconds default_seconds",
}

REWRITING = """m.onnx --precision fp16 --initializers-as-constants --sample-inputs a.npz
    --keep-fp32 a --keep-fp32 b"""
SIZES = "--batch 1 2 --dim a=1 --dim b=2 --shape x=1x2"
SUITE = f"""a b --precision fp32 fp16 {SIZES} --inputs a.npz b.npz --attention sdpa eager --seeded
    --exporter dynamo --exporter torchscript --json r.json --jobs 2 --verbose"""
COMMANDS = [
    "doctor",
    f"rewrite {REWRITING} -o a --output b",
    f"tune {REWRITING} {SIZES} --import a.py --import b --compare-all",
    f"compile {REWRITING} {SIZES} -o a --output b --import a.py --gpu h100",
    "compile m.onnx -o a --batch 1-8 8-64:8 --dim a=64,128 --dim b=1-512",
    f"validate {SUITE} --convert --rewritten m.onnx",
    f"""bench {SUITE} --nodes --also a --runs 1 --time-limit 1 --timeout 1 --keep-caches
        --device cpu --device cuda --chart c.png --from a.json b.json
        --contenders ours ours-graph untuned untuned-graph ort-default ort-best torch-compile""",
    "bench-ops --only a --json r.json",
    """bench-serving a b --parts start bundle soak variants rewriting --precision fp32
        --precision fp16 --exporter dynamo --attention eager --dim a=1 --soak-runs 1 --json r.json
        --gpu a10g --gpu a100 --gpu h100 --gpu h200 --gpu l4 --gpu l40s""",
    "demo --precision fp32 --precision fp16 --weights w",
]


def signature_of(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None"))


def breaks(old, new):
    """The parameters for which a call that fitted `old` fails on `new`, or means something else."""
    problems = []
    for position, was in enumerate(old.parameters.values()):
        now = new.parameters.get(was.name)
        if (
            now is None
            or now.kind not in (was.kind, now.POSITIONAL_OR_KEYWORD)
            or was.default not in (was.empty, now.default)
            or (was.kind <= was.VAR_POSITIONAL and list(new.parameters).index(now.name) != position)
        ):
            problems.append(was.name)
    for name, added in new.parameters.items():
        is_variadic = added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)
        if name not in old.parameters and added.default is added.empty and not is_variadic:
            problems.append(name)
    return problems


@pytest.mark.parametrize(
    ("new", "problems"),
    [
        ("a, b=1, d=0, *, c=2, e=0, **more", []),
        ("a=0, b=1, c=2", []),
        ("x, b=1, *, c=2", ["a", "x"]),
        ("a, d=0, b=1, *, c=2", ["b"]),
        ("a, /, *, b=1, c=2", ["a", "b"]),
        ("a, b=1, *, c=3, d", ["c", "d"]),
    ],
)
def test_additions_pass_and_all_other_changes_fail(new, problems):
    assert breaks(signature_of("a, b=1, *, c=2"), signature_of(new)) == problems


def test_names():
    assert set(NAMES.split()) <= set(ort_triton.__all__)
    assert issubclass(ort_triton.ModelError, ValueError)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.partition("(")[0])
def test_calls(call):
    name, _, parameters = call.removesuffix(")").partition("(")
    function = operator.attrgetter(name)(ort_triton)
    assert breaks(signature_of(parameters), inspect.signature(function)) == NEW_DEFAULTS.get(
        name, []
    )


@pytest.mark.parametrize("kind", MEMBERS, ids=lambda kind: kind.__name__)
def test_members(kind):
    assert set(MEMBERS[kind].split()) <= {*dir(kind), *inspect.get_annotations(kind)}


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split()[0])
def test_commands(command):
    assert callable(_parser().parse_args(command.split()).run)


def test_an_option_cannot_be_abbreviated(capsys):
    with pytest.raises(SystemExit):
        _parser().parse_args(["rewrite", "m.onnx", "--prec", "fp16"])
    assert "unrecognized arguments: --prec" in capsys.readouterr().err
