"""Compiles a model into a bundle: a folder that any ONNX Runtime host runs without Python."""

from __future__ import annotations

import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import triton

from .. import __version__
from ..ep import Mode
from ..ep.bridge.callback import asking, get_library_path
from ..ep.bundle import plans_file
from ..ep.bundle.dry_run import DryRun, mapping_large_tensors
from ..ep.cuda.runtime import CPU_PROVIDER
from ..ep.cuda.targets import target
from ..graph_rewrites import load_model, rewrite_model
from ..graph_rewrites.files.loading import ModelSource
from ..graph_rewrites.files.saving import save_model
from ..graph_rewrites.precision.peaks import Feeds
from ..graph_rewrites.report import printable
from ..graph_rewrites.runtime.regions import form_regions
from ..graph_rewrites.runtime.widening import widen
from ..models.feeds import element_type
from ..ops.planning.plan import Device
from ..session.custom_nodes import check_custom_nodes, has_kernel
from ..warming.coverage import MAX_SHAPES, Coverage
from ..warming.input_shapes import Axes, Shapes
from .branches import leave_to_bodies, unforeseeable
from .folder import replacing_bundle, save_again, write_manifest
from .genai import GenaiFolder, GenerationAxes

MODEL_FILE = "model.onnx"

_SAMPLES, _MOST_ROUNDS = 1000, 8


def compile_model(
    model: ModelSource,
    folder: str | os.PathLike[str],
    *,
    batches: Sequence[int] | None = None,
    dims: Mapping[str, Sequence[int]] | None = None,
    shapes: Mapping[str, Sequence[Sequence[int]]] | None = None,
    feeds: Sequence[Mapping[str, np.ndarray]] = (),
    gpu: str | None = None,
    precision: str | None = None,
    initializers_as_constants: bool = False,
    sample_inputs: Feeds | Sequence[Feeds] = (),
    keep_fp32: str | Sequence[str] = (),
) -> dict[str, Any]:
    """Write the rewritten model, the library and its plans to `folder`, and return the manifest.

    Args:
        model: A path, the bytes of a file, or a ModelProto. It may be rewritten already. A
            model folder of onnxruntime-genai gives a bundle that is such a folder too.
        folder: A new or empty folder, or an older bundle, which is replaced atomically.
        batches: Sizes for an open leading axis. The default is 1.
        dims: Sizes for named axes. Every combination with `batches` is served.
        shapes: Whole shapes for inputs. The first of each go together, then the second.
        feeds: Real inputs, for a model whose shapes or branches depend on their values.
        gpu: The GPU to compile for, such as "h100". The default is this machine's first.
        precision: As for `rewrite_model`.
        initializers_as_constants: As for `rewrite_model`.
        sample_inputs: As for `rewrite_model`.
        keep_fp32: As for `rewrite_model`.
    """
    device = target(gpu)
    axes, name = Axes.of(batches, dims, shapes, feeds), MODEL_FILE
    if genai := GenaiFolder.at(model):
        name, axes = genai.decoder.name, genai.axes(axes, batches is not None)

    with replacing_bundle(Path(folder)) as draft:
        with tempfile.TemporaryDirectory(dir=draft) as scratch:
            rewrite_model(
                genai.with_whole_caches(Path(scratch)) if genai else model,
                draft / name,
                precision=precision,
                initializers_as_constants=initializers_as_constants,
                sample_inputs=sample_inputs,
                keep_fp32=keep_fp32,
            )
        inline = partial(leave_to_bodies, draft / name)
        inline(unforeseeable(draft / name, has_made_up_inputs=axes is not None))
        drafts, coverage = dry_run(draft / name, device, axes, feeds, mend=inline)
        if form_regions(joined := load_model(draft / name), has_kernel, with_bodies=True):
            save_again(joined, draft / name)
        summary = str(axes) if genai else coverage.summary()
        coverage.warn_of_refusals()
        if batches is not None and not coverage.selected:
            _warn_of_unused_batches(batches, coverage.runs)
        plans = plans_file.encode(drafts, device, summary)
        (draft / plans_file.FILE_NAME).write_bytes(plans.content)
        shutil.copy(get_library_path(), draft)
        if genai:
            genai.complete(draft)
        facts = {
            "version": plans_file.VERSION,
            "made_with": {
                "ort-triton": __version__,
                "triton": triton.__version__,
            },
            "gpu": {
                "name": device.name,
                "capability": device.capability,
                "shared_memory": device.shared_memory,
            },
            "shapes": summary,
            "plans": plans.plan_count,
            "kernels": plans.kernel_count,
        }
        return write_manifest(draft, facts)


def draft_plans(
    path: Path, device: Device, shapes: Mapping[str, Sequence[Sequence[int]]]
) -> plans_file.Drafts:
    """Those of a bundle for these shapes, with nothing compiled."""
    return dry_run(path, device, Axes.of(None, None, shapes, ()), (), fit=lambda drafts: False)[0]


@mapping_large_tensors()
def dry_run(
    path: Path,
    device: Device,
    axes: Axes | None,
    feeds: Sequence[Mapping[str, np.ndarray]],
    fit: Callable[[plans_file.Drafts], bool] = plans_file.fit,
    mend: Callable[[list[str]], list[str]] = list,
) -> tuple[plans_file.Drafts, Coverage]:
    """The plans that the model's nodes need for these inputs, and the runs that showed it.

    `mend` is given the nodes that never ran, and returns those that still need a plan.
    """
    model = load_model(path)
    check_custom_nodes(model, Mode.CUDA)
    recorder = DryRun(device, widen(model))
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch, asking(recorder.answer):
        save_model(model, Path(scratch, path.name))
        # A plan that takes the place of one that does not fit may serve fewer sizes.
        while True:
            session = _unoptimised_session(Path(scratch, path.name))
            if isinstance(axes, GenerationAxes):
                Coverage(session, axes.steps).cover(())
            coverage = Coverage(session, axes)
            coverage.cover([_widened(feed, session) for feed in feeds])
            _close_gaps(coverage, recorder)
            if not fit(recorder.drafts):
                break
    if idle := mend(recorder.never_ran()):
        warnings.warn(
            f"{len(idle)} node(s), such as {idle[0]!r}, ran for none of these inputs and have no "
            "plans: give compile_model feeds that reach them",
            stacklevel=4,
        )
    return recorder.drafts, coverage


def _close_gaps(coverage: Coverage, recorder: DryRun) -> None:
    """Try random shapes until a whole round of them needs no new plan."""
    for _ in range(_MOST_ROUNDS):
        recorder.planned.clear()
        coverage.sample(_SAMPLES)
        if not recorder.planned:
            return
        [(name, count)] = recorder.planned.most_common(1)
        if count > _SAMPLES // 2:
            break
    raise ValueError(
        f"the plans of {name} serve too few sizes each to cover these ranges: compile for at most "
        f"{MAX_SHAPES:,} shapes, which are then planned one by one"
    )


def _warn_of_unused_batches(batches: Sequence[int], runs: Sequence[Shapes]) -> None:
    leading = {size for run in runs for shape in run.values() for size in shape[:1]}
    if unused := sorted({*batches} - leading):
        warnings.warn(
            f"the bundle does not serve batch {unused[0]}: no input has an open leading axis "
            "for it to size",
            stacklevel=3,
        )


def _unoptimised_session(path: Path) -> ort.InferenceSession:
    """Plans may rely only on what holds at every level of optimisation that a host can choose."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False  # It keeps one for each shape.
    options.enable_cpu_mem_arena = False  # It would keep a block for each largest shape yet.
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.register_custom_ops_library(get_library_path())
    try:
        return ort.InferenceSession(str(path), options, [CPU_PROVIDER], enable_fallback=0)
    except Exception as error:
        cause = str(error).rpartition(f"{path} failed:")[2]
        advice = " (import your own ops first)" * ("not a registered function/op" in cause)
        raise ValueError(
            printable(f"the model does not load on the CPU: {cause}{advice}")
        ) from None


def _widened(
    feed: Mapping[str, np.ndarray], session: ort.InferenceSession
) -> dict[str, np.ndarray]:
    inputs = (*session.get_inputs(), *session.get_overridable_initializers())
    types = {each.name: element_type(each.type) for each in inputs}
    return {name: np.asarray(array, types.get(name)) for name, array in feed.items()}
