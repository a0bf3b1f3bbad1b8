"""Whatever the GPU, a node runs with kernels that it has room for. This takes no GPU."""

from dataclasses import replace

import pytest
import torch

import ort_triton
from ort_triton.ep.cuda import targets
from ort_triton.ep.cuda.devices import Mode
from ort_triton.ep.host import nodes

from support import assembly, user_products
from support.graphs import parse_model, random_feed
from support.kernels import step, trial_of_shapes
from support.stand_ins.fake_cuda import recorded_launches
from support.user_ops import FEED, one_node

HALF, FLOAT = torch.float16, torch.float32
GPUS = {"a100": 80, "rtx3090": 86, "l4": 89, "h100": 90, "b200": 100, "rtx5090": 120}
IMAGE = (32, 256, 56, 56)


def planar(trial):
    return replace(trial, inputs=[tensor.contiguous() for tensor in trial.inputs])


def summing(count, dtype):
    """A 1x1 convolution that loads a block of each of so many images in every step."""
    prologue = [step("Sum", "input0", *(f"input{index}" for index in range(2, count + 1)))]
    shapes = [IMAGE, (256, 256, 1, 1), *[IMAGE] * (count - 1)]
    return trial_of_shapes("FusedConv", shapes, dtype, prologues=[prologue])


def attention(dtype):
    shapes, scores = [(64, 512, 256)] * 3 + [(64, 512, 512)], [step("Add", "anchor", "input3")]
    return trial_of_shapes("FusedAttention", shapes, dtype, scores=scores)


GROUPED = trial_of_shapes("FusedConv", [(8, 64, 28, 28), (64, 8, 5, 5)], HALF, group=8)
ALEXNET_STEM = planar(
    trial_of_shapes("FusedConv", [(8, 3, 224, 224), (64, 3, 11, 11)], FLOAT, strides=[4, 4])
)
HUNGRY = {
    "wide heads": attention(HALF),
    "large product": trial_of_shapes("FusedMatMul", [(8, 1024, 4096), (4096, 4096)], HALF),
    "3xTF32": trial_of_shapes("FusedConv", [(64, 32, 56, 56), (256, 32, 3, 3)], FLOAT),
    "prologue": summing(4, FLOAT),
}
PLANNERS = HUNGRY | {
    "wide heads": attention(FLOAT),
    "grouped": GROUPED,
    "stem": planar(
        trial_of_shapes("FusedConv", [(8, 4, 64, 64), (128, 4, 7, 7)], HALF, strides=[2, 2])
    ),
    "transposed": trial_of_shapes("FusedConvTranspose", [IMAGE, (256, 256, 4, 4)], FLOAT),
    "gradient": trial_of_shapes("ConvGradWeight", [IMAGE] * 2, FLOAT, kernel_shape=[1, 1]),
    "integers": trial_of_shapes("FusedMatMul", [(8, 1024, 4096), (4096, 4096)], torch.uint8),
}


@pytest.fixture
def call_on(monkeypatch):
    monkeypatch.setattr(targets, "execution_mode", lambda: Mode.BODIES)
    return lambda gpu, trial: replace(trial, tf32=True).call(targets.target(gpu))


def assert_fits(needs, device):
    assert needs
    for _, shared_bytes, columns in needs:
        assert shared_bytes <= device.shared_memory and columns <= 512


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", HUNGRY)
def test_hungry_nodes_fit_each_architecture(compiling, call_on, name, gpu):
    call = call_on(gpu, HUNGRY[name])
    assert call.device.capability == GPUS[gpu]
    assert_fits(compiling(assembly.needs_when_fitted, call), call.device)


@pytest.mark.parametrize("gpu", ["l4", "b200"], ids=["least shared memory", "tensor memory"])
@pytest.mark.parametrize("name", PLANNERS)
def test_each_planner_ends_in_a_candidate_that_fits(compiling, call_on, name, gpu):
    call = replace(call_on(gpu, PLANNERS[name]), last_resort=True)
    assert_fits(compiling(assembly.needs_of_last_candidate, call), call.device)


@pytest.mark.parametrize(
    ("gpu", "trial"),
    [("l4", GROUPED), ("b200", ALEXNET_STEM), ("l4", summing(36, HALF))],
    ids=["shared memory", "tensor memory", "no usual tile"],
)
def test_a_first_choice_that_is_too_large_gives_way(compiling, call_on, gpu, trial):
    call = call_on(gpu, trial)
    needs = compiling(assembly.needs_when_fitted, call)
    assert_fits(needs, call.device)
    assert (needs[-1][2] > 0) == (gpu == "b200")


@pytest.mark.fake_cuda(89)
def test_sessions_and_bundles_fall_back_alike(monkeypatch, tmp_path):
    text = """(float16[8,28,28,64] x) => (y) {
        t = Transpose<perm=[0,3,1,2]>(x)  y = Conv<group=8>(t, w)
    }"""
    model = parse_model(text, dtype="float16", w=(64, 8, 5, 5))
    # Whether the usual kernel overfills a real L4 depends on Triton's version.
    monkeypatch.setitem(targets._GPUS, "l4", ("NVIDIA L4", 89, 58, 48))
    monkeypatch.setattr(nodes, "device_at", lambda *_: targets.target("l4"))
    with recorded_launches() as launches:
        ort_triton.InferenceSession(model).run(None, random_feed(model))
    assert [launch.kernel for launch in launches if launch.is_ours] == ["_conv"]
    assert ort_triton.compile_model(model, tmp_path, gpu="l4")["kernels"] == 1
    assert b"_narrow_groups" not in (tmp_path / "plans.bin").read_bytes()


@pytest.mark.fake_cuda
def test_a_users_next_candidate_is_taken_and_with_none_left_the_error_says_why(register):
    def run_with(candidates):
        @register("Staged")
        def staged(plan, x):
            factor, stages = plan.scratch((64, 4096), "float16"), plan.choose(candidates)
            plan.output(x.shape)
            arguments = factor, factor, plan.outputs[0], 4096
            plan.launch(user_products.one_product, 1, *arguments, num_stages=stages)

        with recorded_launches() as launches:
            ort_triton.InferenceSession(one_node("Staged")).run(None, FEED)
        return [launch.kernel for launch in launches]

    assert run_with([20, 3]) == ["one_product"]
    with pytest.raises(Exception, match=r"one_product needs \d+ bytes of shared memory and NVIDIA"):
        run_with([20])
