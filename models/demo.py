"""The main job from end to end: ResNet-18 names a photograph, before and after rewriting."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from .. import ep
from ..graph_rewrites import rewrite_model
from .feeds import element_type
from .sessions import default_device, open_session, what_ran
from .synthetic import synthetic_model
from .table import format_table
from .validate.requests import Request
from .validate.suite import format_rows, validate_all
from .workers.run import Settings
from .zoo.catalog import ZooModel, require_extra
from .zoo.export import INPUT, exported

_PHOTOGRAPH = "Chelsea the cat, by Stefan van der Walt (CC0, from scikit-image)"
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def run_demo(model: ZooModel, precision: str) -> bool:
    """Whether the rewritten models agreed with the originals."""
    require_extra("skimage", "timm")
    agreed = _classify(model, precision)
    if ep.execution_mode() is ep.Mode.BODIES:
        print(
            "\nThere is no GPU here, so each fused node above ran as its standard ONNX body."
            "\nThis small model runs through the real Triton kernels, in Triton's interpreter:\n",
            flush=True,
        )
        agreed &= _interpret_small_model(precision)
    return agreed


def _classify(model: ZooModel, precision: str) -> bool:
    print(f"Exporting {model.name} ({model.weights} weights, {precision})...", flush=True)
    original, device = exported(model, precision, batch=1), default_device()
    stock = open_session(original, device)
    feeds = {INPUT: _photograph().astype(element_type(stock.get_inputs()[0].type))}
    (before,) = stock.run(None, feeds)

    with tempfile.TemporaryDirectory() as scratch:
        rewritten = Path(scratch, "rewritten.onnx")
        print(f"\n{rewrite_model(original, rewritten).report}\n", flush=True)
        launches = ep.launch_count()
        (after,) = open_session(rewritten, device, with_library=True).run(None, feeds)
        launches = ep.launch_count() - launches

    print(f"{_PHOTOGRAPH}:\n")
    if model.weights_file is None:
        print("The weights are seeded, not trained, so these labels mean nothing.\n")
    pairs = list(zip(_top_five(before[0]), _top_five(after[0]), strict=True))
    lines = (
        {"original": old, ">before": f"{was:.2%}", "rewritten": new, ">after": f"{now:.2%}"}
        for (old, was), (new, now) in pairs
    )
    print(format_table(lines))
    same = bool(np.isfinite(after).all()) and all(old == new for (old, _), (new, _) in pairs)
    print(f"\nThe top five {'are the same' if same else 'DIFFER'}.", end=" ")
    print(f"The rewritten model ran as {what_ran(launches)}.")
    return same and (launches > 0 or ep.execution_mode() is ep.Mode.BODIES)


def _photograph() -> np.ndarray:
    from skimage import data, transform

    picture = data.chelsea()
    height, width, _ = picture.shape
    square = picture[:, (width - height) // 2 :][:, :height]
    pixels = (transform.resize(square, (224, 224)) - _MEAN) / _DEVIATION
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])


def _top_five(scores: np.ndarray) -> list[tuple[str, float]]:
    from timm.data import ImageNetInfo

    shares = np.exp(scores.astype(np.float64) - scores.max())
    shares /= shares.sum()
    describe = ImageNetInfo().index_to_description
    return [(describe(int(index)), shares[index]) for index in np.argsort(-shares)[:5]]


def _interpret_small_model(precision: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "small.onnx")
        onnx.save(small_resnet(), path)
        # Triton chooses its mode when it is imported, so the interpreter needs a new process.
        rows = validate_all([Request(path, precision)], Settings(), {"TRITON_INTERPRET": "1"})
    print(format_rows([replace(row, model="small", weights="seeded") for row in rows]))
    return all(row.launches and not row.problem for row in rows)


def small_resnet() -> onnx.ModelProto:
    """A stem, one residual block and a classifier: small enough for the interpreter."""
    graph = """
        (float[batch, 3, 16, 16] image) => (float[batch, 10] scores) {
            stem = Conv <pads = [1, 1, 1, 1]> (image, stem_weight, stem_bias)
            active = Relu (stem)
            skip = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
            branch = Conv <pads = [1, 1, 1, 1]> (skip, block_weight, block_bias)
            sum = Add (branch, skip)
            block = Relu (sum)
            pooled = GlobalAveragePool (block)
            features = Flatten (pooled)
            scores = Gemm <transB = 1> (features, head_weight, head_bias)
        }"""
    layers = {"stem": (16, 3, 3, 3), "block": (16, 16, 3, 3), "head": (10, 16)}
    weights = {f"{name}_weight": shape for name, shape in layers.items()}
    return synthetic_model(graph, weights | {f"{name}_bias": layers[name][:1] for name in layers})
