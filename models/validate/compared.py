"""The three versions of a model that `validate` compares: the reference, stock and ours."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import ShapeInferencePass

from ...graph_rewrites import load_model
from ..feeds import Feeds, element_type
from ..sessions import default_device, open_reference, open_session, run_reference
from .head_norms import for_the_cpu
from .pieces import RESULT, cut_at_roundings
from .precisions import save_beside_weights
from .random_nodes import fix_random_nodes, random_nodes


class Outputs(NamedTuple):
    names: list[str]
    ours: list[Any]
    stock: list[Any]
    expected: list[Any]


@dataclass(frozen=True)
class Versions:
    reference: Path
    stock: Path
    ours: Path
    scratch: Path
    """A folder for edited copies."""
    notes: tuple[str, ...] = ()
    """What was done to them."""
    stock_device: str | None = None
    """Where stock ONNX Runtime runs, if not beside ours."""
    rounded: Sequence[str] = ()
    """The outputs that hold what each version's own rounding nodes gave."""

    def with_fixed_draws(self) -> Versions:
        if not (count := len(random_nodes(load_model(self.reference)))):
            return self
        fix_random_nodes(models := self._load())
        return self._edited(
            models, f"its random nodes ({count}) drew the same numbers on all sides"
        )

    def in_pieces(self) -> Versions | None:
        """None if there is nowhere to cut."""
        models = self._load()
        if not (rounded := cut_at_roundings(models[0], models[1:])):
            return None
        note = (
            f"its nodes that round ({len(rounded)}) magnify tiny differences, so it was judged in "
            "pieces: their inputs and results were compared too, and the reference's passed on"
        )
        return replace(self._edited(models, note), rounded=rounded)

    def run(self, feeds: Feeds) -> Outputs:
        reference, stock, ours = self._sessions
        made = (each.name for each in reference.get_outputs())
        expected = dict(zip(made, run_reference(reference, feeds), strict=True))
        names = [each.name for each in stock.get_outputs()]

        def outputs_of(session: ort.InferenceSession) -> list[Any]:
            results = {
                each.name: expected[each.name].astype(element_type(each.type))
                for each in session.get_inputs()
                if each.name not in feeds and each.name.startswith(RESULT)
            }
            return session.run(names, feeds | results)

        return Outputs(names, outputs_of(ours), outputs_of(stock), [expected[n] for n in names])

    @cached_property
    def _sessions(self) -> tuple[ort.InferenceSession, ...]:
        device, stock = default_device(), self.stock
        copies = Path(tempfile.mkdtemp(dir=self.scratch))
        if (stock_device := self.stock_device or device) == "cpu":
            stock = for_the_cpu(stock, copies / "stock.onnx")
        return (
            open_reference(for_the_cpu(self.reference, copies / "reference.onnx")),
            open_session(stock, stock_device),
            open_session(self.ours, device, with_library=True),
        )

    def _load(self) -> list[ir.Model]:
        return [load_with_types(path) for path in (self.reference, self.stock, self.ours)]

    def _edited(self, models: Sequence[ir.Model], note: str) -> Versions:
        reference, stock, ours = (
            save_beside_weights(model, self.scratch / f"edit{len(self.notes)}-{index}.onnx")
            for index, model in enumerate(models)
        )
        return replace(self, reference=reference, stock=stock, ours=ours, notes=(*self.notes, note))


def load_with_types(path: Path) -> ir.Model:
    """Edits need the types of intermediate values, which a file may leave out."""
    infer = ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)
    return infer(load_model(path)).model
