"""The files that contenders run: ours, and the best that ONNX Runtime's own tools can make."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ....graph_rewrites import load_model, rewrite_model
from ....graph_rewrites.nodes.movements import MOVING
from ...validate.precisions import save_beside_weights
from ...zoo.catalog import PLAIN, require_extra
from ...zoo.export import exported
from ..results import Figures
from .cases import Case
from .contenders import ORT_CPU, REWRITTEN, USUAL, Contender

_CORE_OPS = {*MOVING, "ScatterElements", "ScatterND", "Softmax", "LogSoftmax", "MatMul", "Gemm"}
_CONVOLUTIONS = {"Conv", "ConvTranspose", "FusedConv"}
_NORMS_AND_GELUS = {"Erf", "Gelu", "LayerNormalization", "RMSNormalization"}


def applies(contender: Contender, case: Case) -> bool:
    """False if it cannot run this case, or could only repeat another contender."""
    module = case.module
    has_attention = {"MatMul", "Softmax"} <= case.op_types or "Attention" in case.op_types
    if contender.is_for_convolutions and not case.op_types & _CONVOLUTIONS:
        return False
    if case.files.is_quantized:  # ONNX Runtime's tools for transformers expect floats.
        return contender.runtime != "torch" and contender.form in (USUAL, REWRITTEN)
    if contender.name == ORT_CPU:
        return False
    if contender.runtime == "torch":
        return module is not None and (not contender.is_lean or module.architecture.is_transformer)
    return {
        "optimized": has_attention or bool(case.op_types & _NORMS_AND_GELUS),
        "plain": module is not None and module.architecture.is_transformer,
        # It recognises only the attention of older exporters.
        "transformers": has_attention and module is None,
    }.get(contender.form, True)


def make_form(form: str, case: Case, path: Path) -> tuple[Path, Figures]:
    """The file, and what is known of it before it runs."""
    return path, _FORMS[form](case, path) or {}


def _rewritten(case: Case, path: Path) -> Figures:
    report = rewrite_model(case.files.original, path, precision=case.files.conversion).report
    left = Counter(node.op_type for node in report.left_alone)
    return {"left": dict(left.most_common()), "core_left": sum(left[op] for op in _CORE_OPS)}


def _optimized(case: Case, path: Path) -> None:
    _optimize_for_ort(case.files.stock, path)


def _plain(case: Case, path: Path) -> None:
    """The usual export's mask has a GatherND, which faults in a CUDA graph. This one's has none."""
    assert case.module
    export = exported(replace(case.module, attention=PLAIN), case.files.precision, case.batch)
    _optimize_for_ort(export, path)


def _transformers(case: Case, path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimized = optimize_model(str(case.files.original), "bert", opt_level=0, use_gpu=True)
    if case.files.conversion:
        optimized.convert_float_to_float16(keep_io_types=True)
    save_beside_weights(load_model(optimized.model), path)


def _optimize_for_ort(source: Path, path: Path) -> None:
    require_extra("onnxscript")
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    model = load_model(source)
    model.graph.sort()  # ONNX Runtime's float16 converter leaves it unsorted.
    save_beside_weights(optimize_for_ort(model)[0], path)


_FORMS: dict[str, Callable[[Case, Path], Figures | None]] = {
    REWRITTEN: _rewritten,
    "optimized": _optimized,
    "plain": _plain,
    "transformers": _transformers,
}
"""Each writes a case's model to the path."""
