"""`ort-triton compile`, and its bundles in a host that has only ONNX Runtime and a mock driver."""

import hashlib
import itertools
import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from ort_triton import compile_model, rewrite_model
from ort_triton.bundles.folder import replacing_bundle, write_manifest
from ort_triton.cli import size_options
from ort_triton.cli.commands import _parser
from ort_triton.ep.host import wire
from ort_triton.warming import input_shapes

from support.bundles import LIBRARY, RELEASE, SUPPORT, copy_of, for_the_cpu, job, run_jobs
from support.graphs import ints, parse_model
from support.sessions import run_python, small_gemm
from support.user_ops import one_node

# Only ORT knows the size of `picked`, and the two products are one kind of node with two shapes.
LAYERS = """(float16[N,16] x) => (float16[M,16] y) {
    p = MatMul(x, w)  r = Relu(p)  twice = Tile(r, repeats)  picked = Slice(twice, one, end)
    ["second"] q = MatMul(picked, u)  y = Relu(q)
}"""
HOSTILE = "../escaped\n\x1b[2J'\"; $(touch escaped) {0} %s "
BRANCHES = """(float[N] x, bool flag) => (float[N] y) {
    y = If(flag) <
        then_branch = yes () => (float[N] a) { ["taken"] a = user.Scale<factor=2.0>(x) },
        else_branch = no () => (float[N] b) { ["other"] b = user.Scale<factor=3.0>(x) }
    >
}"""
USERS_OP = """import ort_triton
from support.user_ops import launch_scale

@ort_triton.register_op("Scale", domain="user")
def scale(plan, x, *, factor: float):
    launch_scale(plan, x, plan.output(x.shape), factor, block=plan.choose([128, 32]))
"""
COMPILE = """import contextlib, io, json, os, sys, warnings
sys.path.insert(0, sys.argv[1])
os.chdir(sys.argv[2])
import numpy as np
import ort_triton
from ort_triton.cli.commands import main
from ort_triton.ep.bundle import dry_run
from ort_triton.ep.planning import choices

def command(line):
    with contextlib.redirect_stderr(io.StringIO()) as text, contextlib.redirect_stdout(text):
        return main(["compile", *line.split()]), text.getvalue()

said = {
    "layers": command("layers.onnx -o layers --gpu h100 --batch 1-2 4"),
    "again": command("layers/model.onnx -o again --gpu h100 --batch 1-2 4"),
    "named": command("named.onnx -o named --gpu h100 --batch 1-2 4"),
    "not imported": command("user.onnx -o user --gpu h100"),
    "user": command("user.onnx -o user --gpu h100 --dim N=100,300 --import my_op.py"),
    "misspelt": command("misspelt.onnx -o user --gpu h100"),
    "misfit": command("misfit.onnx -o user --gpu h100 --batch 4-5"),
    "no GPU": command("layers.onnx -o layers"),
    "unknown GPU": command("layers.onnx -o layers --gpu abacus"),
    "unknown axis": command("layers.onnx -o layers --gpu h100 --dim length=3"),
}

def tuning_first(call, best_plan=dry_run.best_plan):
    choices.store(choices.key_of(call, call.plan()), "32")
    return best_plan(call)

feeds = [{"x": np.ones(5, np.float32), "flag": np.array(flag)} for flag in (True, False)]
for count in (1, 2):
    with warnings.catch_warnings(record=True) as caught:
        ort_triton.compile_model("branches.onnx", "branches", feeds=feeds[:count], gpu="h100")
    said[f"{count} branches"] = [str(warning.message) for warning in caught]
dry_run.best_plan = tuning_first
ort_triton.compile_model("user.onnx", "tuned", batches=[600], gpu="h100")
print(json.dumps(said))"""


def renamed(model):
    """Every node, value and axis gets a name that could be read as a path or as code."""
    model = onnx.compose.add_prefix(model, HOSTILE)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param += HOSTILE
    return model


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """A folder of bundles, and what each command said. One process makes them all."""
    folder = tmp_path_factory.mktemp("café ")
    constants = {"repeats": ints(3, 1), "one": ints(1), "end": ints(99)}
    models = {
        "layers": parse_model(LAYERS, dtype="float16", w=(16, 16), u=(16, 16), **constants),
        "user": one_node("Scale<factor=2.0>"),
        "misspelt": one_node("Scale<factor=2.0, facter=3.0>"),
        "misfit": parse_model("(float[N] x) => (y) { y = Reshape(x, s) }", s=ints(2, -1)),
        "branches": parse_model(BRANCHES, domains=["user"]),
    }
    models["named"] = renamed(models["layers"])
    for name, model in models.items():
        onnx.save(model, folder / f"{name}.onnx")
    (folder / "my_op.py").write_text(USERS_OP)
    result = run_python("-c", COMPILE, SUPPORT.parent, folder, without_kernels=True)
    assert result.returncode == 0, result.stderr
    for name in ("layers", "user", "tuned"):
        copy_of(folder / name, folder / f"{name} on the CPU", for_the_cpu)
    return folder, json.loads(result.stdout)


@pytest.fixture
def layers(compiled):
    return compiled[0] / "layers on the CPU"


def test_the_folder_and_its_manifest(compiled):
    folder, said = compiled
    assert said["layers"][0] == 0
    assert re.match(
        r"Wrote layers for NVIDIA H100.*: \d+ plans .* x=\(1-2,4\)x16", said["layers"][1]
    )
    manifest = json.loads((folder / "layers" / "manifest.json").read_text())
    files = {path.name: path.read_bytes() for path in (folder / "layers").iterdir()}
    released = json.loads((RELEASE / "bundle" / "manifest.json").read_text())
    assert manifest.keys() >= released.keys()
    assert all(manifest[part].keys() >= released[part].keys() for part in ("made_with", "gpu"))
    assert files.keys() == {"manifest.json", "model.onnx", "plans.bin", LIBRARY}
    del files["manifest.json"]
    assert manifest["files"] == {name: hashlib.sha256(x).hexdigest() for name, x in files.items()}
    assert files["plans.bin"].count(b"\x7fELF") == manifest["kernels"] < manifest["plans"]
    assert not [*folder.glob(".partial*")]


def test_compiling_a_bundles_model_gives_the_same_bundle(compiled):
    first, second = (compiled[0] / name / "manifest.json" for name in ("layers", "again"))
    assert first.read_text() == second.read_text()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("no GPU", "there is no GPU here: name the one to compile for with --gpu .*h100"),
        ("unknown GPU", "the GPU 'abacus' is not known"),
        ("not imported", "user:Scale.* not a registered function/op .import your own ops first"),
        ("misspelt", "Scale has no attribute 'facter'"),
        ("misfit", "the model does not run on x=5: .*Reshape"),
        ("unknown axis", "no dimension named 'length'"),
    ],
)
def test_a_command_that_fails_says_why_in_one_line(compiled, case, message):
    status, text = compiled[1][case]
    assert status == 1
    assert re.fullmatch(f"ort-triton: .*{message}.*\n", text)


def test_a_branch_that_was_not_taken_is_reported(compiled):
    [warning] = compiled[1]["1 branches"]
    assert "1 node(s), such as 'other', ran for none" in warning
    assert compiled[1]["2 branches"] == []


def test_bundles_launch_what_python_would_and_share_a_process_with_it(compiled, layers):
    user, sizes = compiled[0] / "user on the CPU", [1, 4, 2, 4]
    alone, other, usual, beside = run_jobs(
        job(layers, sizes=sizes),
        job(user, sizes=[100, 300]),
        job(layers, sizes=sizes, libraries=[None]),
        job(layers, sizes=sizes),
    )
    assert [outcome["error"] for outcome in (alone, other, usual, beside)] == [None] * 4
    assert other["imported"] == [] and "triton" in usual["imported"]
    assert len(alone["launch"]) >= 2 * len(sizes) and alone["shapes"] == [[11, 16]]
    assert alone["launch"] == usual["launch"] == beside["launch"]
    assert {*alone["load"]} <= {*usual["load"]}  # Python loads the general plans' kernels too.
    assert alone["load"] and not {*alone["load"]} & {*beside["load"]}
    assert [line.split()[2] for line in other["launch"]] == ["1", "3"]  # Blocks of 128.


def test_names_in_a_model_reach_neither_kernels_nor_paths(compiled):
    folder, said = compiled
    assert said["named"][0] == 0 and "\x1b" not in said["named"][1]
    plain, named = ((folder / name / "plans.bin").read_bytes() for name in ("layers", "named"))
    assert named.count(HOSTILE.encode()) == 1  # The input's name, for errors to quote.
    assert named.partition(b"x16")[2] == plain.partition(b"x16")[2]
    assert not [*folder.parent.rglob("*escaped*")]


def test_a_tuned_winner_is_used(compiled):
    [outcome] = run_jobs(job(compiled[0] / "tuned on the CPU", sizes=[600]))
    assert [line.split()[2] for line in outcome["launch"]] == ["19"]  # Blocks of 32.


def test_without_a_gpu_the_bodies_run(compiled):
    [outcome] = run_jobs(job(compiled[0] / "layers", sizes=[7]), capability=0)
    assert (outcome["error"], outcome["launch"], outcome["shapes"]) == (None, [], [[20, 16]])


def test_another_gpu_is_refused_when_the_session_opens(layers):
    [outcome] = run_jobs(job(layers), capability=89)
    assert outcome["stage"] == "open"
    assert re.search(
        r"FusedMatMul node '.+': .*for NVIDIA H100 .*sm_90.* is .*sm_89", outcome["error"]
    )


def test_each_fault_is_named_before_any_launch(compiled, layers, tmp_path):
    def changed(name, change):
        return job(copy_of(layers, tmp_path / name, change))

    without_plans = changed("lost", bytes)
    (tmp_path / "lost" / "plans.bin").unlink()
    foreign = tmp_path / "foreign.onnx"
    rewrite_model(small_gemm(), foreign)
    node = "FusedMatMul node '[^']+': "
    weight = r"float16\[16,16\]"
    cases = [
        (
            job(layers, sizes=[0]),
            "run",
            rf"{node}.*plans.bin has no plan for the inputs \(float16\[0,16\], {weight}\). It was "
            rf"compiled for x=\(1-2,4\)x16",
        ),
        (job(layers, misaligned=True), "run", f"{node}input 0 does not start at a multiple of 16"),
        (job(layers, model=foreign), "open", f"{node}.*compiled for another model"),
        (job(compiled[0] / "layers"), "open", f"{node}ONNX Runtime placed this node on the CPU"),
        (without_plans, "register", "cannot read .*lost/plans.bin: No such file"),
        (changed("empty", lambda x: b""), "register", "plans.bin is truncated"),
        (changed("cut", lambda x: x[:1000]), "register", r"is truncated: it has 1000 of \d+ bytes"),
        (changed("long", lambda x: x + b"\0"), "register", "is damaged"),
        (changed("flipped", lambda x: x.replace(b"ELF", b"ELG")), "register", "checksum is wrong"),
        (changed("text", lambda x: b"version https://git-lfs"), "register", "is not a file of"),
        (
            changed("newer", lambda x: x[:16] + wire.encode(3) + x[24:]),
            "register",
            "has format version 3, and this library reads 1 to 2",
        ),
        (
            job(layers, libraries=[layers / LIBRARY, compiled[0] / "user" / LIBRARY]),
            "register",
            "given another bundle",
        ),
    ]
    for (_, stage, message), outcome in zip(cases, run_jobs(*(c[0] for c in cases)), strict=True):
        assert re.search(message, outcome["error"] or "no error"), outcome
        assert (outcome["stage"], outcome["launch"]) == (stage, [])


def write_bundle(folder, content, fail=False):
    with replacing_bundle(folder) as draft:
        (draft / content).write_text(content)
        write_manifest(draft, {})
        if fail:
            raise KeyboardInterrupt


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_bundle_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr("ort_triton.ops.files._exchange", lambda *folders: False)
    folder = tmp_path / "bundle"

    def everything():
        return {path.name for path in tmp_path.rglob("*")} - {"bundle", "manifest.json"}

    write_bundle(folder, "first")
    with pytest.raises(KeyboardInterrupt):
        write_bundle(folder, "second", fail=True)
    assert everything() == {"first"}
    write_bundle(folder, "third")
    assert everything() == {"third"}

    Path(folder, "notes").write_text("mine")
    with pytest.raises(FileExistsError, match="'notes' there is not part of a bundle"):
        write_bundle(folder, "fourth")
    with pytest.raises(NotADirectoryError):
        write_bundle(folder / "notes", "fifth")
    assert everything() == {"third", "notes"}


def combinations(options):
    args = _parser().parse_args(["compile", "m.onnx", "-o", "out", *options.split()])
    axes = input_shapes.Axes.of(**size_options.bundle_sizes(args), feeds=())
    return [*map(axes.sizing, itertools.product(*axes.sizes))]


def test_sizes_cross_and_whole_shapes_pair_up():
    crossed = combinations("--batch 1-2 8 --dim s=16-48:16 --dim s=100")
    assert [(each["batch"], each["dims"]["s"]) for each in crossed] == [
        (batch, size) for batch in (1, 2, 8) for size in (16, 32, 48, 100)
    ]
    paired = combinations("--shape a=1x2 --shape b=7 --shape a=3x4 --shape b=8 --shape c=5")
    assert [each["shapes"] for each in paired] == [
        {"a": (1, 2), "b": (7,), "c": (5,)},
        {"a": (3, 4), "b": (8,), "c": (5,)},
    ]
    assert len(combinations("--batch 1-64 --dim s=1-512")) == 64 * 512


@pytest.mark.parametrize("sizes", ["0", "8-1", "1-", "1-4:0", "two", "1-99999999999999999999"])
def test_sizes_that_make_no_sense(sizes, capsys):
    with pytest.raises(SystemExit):
        combinations(f"--batch {sizes}")
    assert "argument --batch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"batches": 4}, "batches must be a list of sizes, not 4"),
        ({"batches": [-1]}, "batches must be a list of sizes"),
        ({"dims": {"N": "128"}}, r"dims\['N'\] must be a list of sizes"),
        ({"shapes": {"x": (2, 16)}}, r"each of shapes\['x'\] must be a list of sizes, not 2"),
        ({"feeds": {"x": [1.0]}}, "feeds must be a list"),
        ({"feeds": [[1.0]]}, "feeds must be a list, with a dictionary"),
        ({"shapes": [(2, 16)]}, r"shapes must map names to lists, as in .*, not \[\(2, 16\)\]"),
        ({"dims": [128]}, "dims must map names to lists"),
        ({"dims": {0: [128]}}, "dims must map names to lists"),
        ({"shapes": {"x": 2}}, r"shapes\['x'\] must be a list, as in"),
        ({"batches": np.array(4)}, "batches must be a list of sizes"),
        ({"gpu": 0}, "the GPU 0 is not known"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(mistake, message, tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match=message):
        compile_model(small_gemm(), tmp_path / "bundle", **{"gpu": "h100"} | mistake)


def test_batches_that_a_static_model_cannot_take_are_not_dropped_in_silence(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    onnx.save(parse_model("(float[2,4] x) => (y) { y = Identity(x) }"), path := tmp_path / "m.onnx")
    command = "-m", "ort_triton", "compile", path, "-o", tmp_path / "bundle", "--gpu", "h100"
    assert run_python(*command).stderr == ""
    [line] = run_python(*command, "--batch", "2-8").stderr.splitlines()
    assert line.startswith("ort-triton: warning: the bundle does not serve batch 3")


def test_a_summary_claims_no_shape_that_was_left_out():
    shapes = [(1, 64), (2, 64), (1, 128), (2, 128)]
    assert input_shapes.summary([{"x": s, "t": ()} for s in shapes]) == "x=(1-2)x(64,128) t=scalar"
    assert input_shapes.summary([{"x": s} for s in shapes[:3]]) == "x=1x64,1x128,2x64"
    sizes = [1, 2, 3, 8, 16, 24, 32, 50, 60, 70]
    assert input_shapes.summary([{"x": [n]} for n in sizes]) == "x=(1-3,8-32:8,50,60,70)"
