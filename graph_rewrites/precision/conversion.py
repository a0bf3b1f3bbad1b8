"""The passes that convert one model to fp16, and what they tell each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import onnx_ir as ir

from ..graph.bodies import body_of
from ..graph.scopes import Flow, scopes_in, whole_model
from ..graph.values import FLOATS, HALVES, given_inputs, is_op, nested_nodes, unique_name
from ..report import Report, name_of
from ..shapes.inference import schema_of
from ..standard.names import make_node_names_unique
from .magnitudes import Misfit, is_fused
from .narrowing import narrow
from .op_kinds import FOR_ITS_CACHE, is_grouped_attention, is_product
from .overflow import Guards, add_alarm
from .peaks import Feeds, add_probes, measure, misfits_among
from .region import Region
from .users_ops import region_with_users_ops

_CONVERTED = "converted"
_RECURRENT = ("GRU", "LSTM", "RNN")


class PrecisionError(ValueError):
    """The caller's names or samples do not suit the model."""


@dataclass
class Fp16Conversion:
    """It may convert the same model again, after it has learnt more about its values."""

    keep_fp32: Sequence[str] = ()
    """Names of nodes, or patterns with wildcards."""
    samples: Sequence[Feeds] = ()
    wants_alarm: bool = False
    """Whether to add a last output that is finite unless a value has overflowed."""
    alarm: str | None = field(default=None, init=False)
    """That output's name. A model of which nothing is converted needs none."""
    _named: set[str] = field(default_factory=set, init=False)
    _misfits: dict[str, Misfit] = field(default_factory=dict, init=False)
    _narrowed: set[str | None] = field(default_factory=set, init=False)
    _probed: list[str] = field(default_factory=list, init=False)

    def findings(self) -> dict[str, Any]:
        """What the passes have left here, for JSON."""
        return {
            "alarm": self.alarm,
            "named": list(self._named),
            "misfits": {name: kind.value for name, kind in self._misfits.items()},
            "narrowed": list(self._narrowed),
        }

    def restore(self, findings: dict[str, Any]) -> None:
        """Be as if the passes that gave these findings had run."""
        self.samples, self.alarm = (), findings["alarm"]
        self._named, self._narrowed = set(findings["named"]), set(findings["narrowed"])
        self._misfits = {name: Misfit(kind) for name, kind in findings["misfits"].items()}

    def find_named_nodes(self, model: ir.Model, report: Report) -> None:
        """Early, while the nodes are those that the user knows. One includes its subgraphs."""
        nodes, named = defaultdict(list), []
        for node in model.graph.all_nodes():
            nodes[name_of(node)].append(node)  # Branches often use the same names.
        for pattern in self.keep_fp32:
            names = [pattern] if pattern in nodes else [n for n in nodes if fnmatchcase(n, pattern)]
            if not names:
                raise PrecisionError(f"keep_fp32 has {pattern!r}, which is the name of no node")
            named += [each for n in names for it in nodes[n] for each in (it, *nested_nodes(it))]
        for node in named:
            node.name = name_of(node)  # Its result may be renamed.
        make_node_names_unique(model.graph)
        self._named.update(map(name_of, named))

    @whole_model
    def run_samples(self, model: ir.Model, report: Report) -> None:
        samples, self.samples = self.samples, ()
        try:
            self._misfits |= measure(model, samples) if samples else {}
        except Exception as error:  # ONNX Runtime's errors share no base class.
            message = f"ONNX Runtime's CPU provider cannot run the model on sample_inputs: {error}"
            raise PrecisionError(message) from None

    @whole_model
    def add_probes(self, model: ir.Model, report: Report) -> None:
        """In place of converting again: the alarm's output gets the peaks of what was narrowed."""
        assert self.alarm is not None
        self._probed = add_probes(model, self._narrowed, self.alarm)

    def learn(self, peaks: Iterable[float]) -> bool:
        """From what the probes measured. Returns whether a conversion would now differ."""
        found = misfits_among(self._probed, peaks)
        too_large = {name: kind for name, kind in found.items() if kind is Misfit.LARGE}
        is_news = not too_large.keys() <= self._misfits.keys()
        self._misfits |= too_large
        return is_news

    @whole_model
    def convert(self, model: ir.Model, report: Report) -> None:
        graph = model.graph
        find = partial(Region, graph, self._named, self._misfits)
        region = region_with_users_ops(model, self._named, find)
        products = sum(map(is_product, region.nodes))
        kept = {**region.kept, **dict(_out_of_reach(graph))}
        for node, reason in kept.items():
            report.keep_in_fp32(node, reason)

        halves = {k: v for scope in scopes_in(graph) for k, v in narrow(scope, region).items()}
        self._narrowed = {wide.name for wide in halves}
        graph.meta[_CONVERTED] = set(halves.values()), region.activations
        if region.nodes:
            report.simplified["node converted to fp16"] += len(region.nodes)
        report.notes.append(
            f"In fp16: {products} of {products + sum(map(is_product, kept))} products, "
            f"and {_share_of_halves(model):.0%} of the weights."
        )

    def add_alarm(self, model: ir.Model, guards_in: Guards) -> None:
        """After `convert`."""
        halves, activations = model.graph.meta.pop(_CONVERTED)
        if halves or self.alarm:
            self.alarm = self.alarm or unique_name(model.graph, "overflow_alarm")
            add_alarm(model.graph, halves, activations, guards_in, self.alarm)


def _out_of_reach(graph: ir.Graph) -> Iterator[tuple[ir.Node, str]]:
    """The nodes that may do much work in fp32, and that the conversion does not look at."""

    def may_be_fp32(node: ir.Node) -> bool:
        return any(value.dtype in (ir.DataType.FLOAT, None) for value in given_inputs(node))

    for node in Flow(graph).nodes:
        for each in filter(may_be_fp32, (node, *nested_nodes(node))):
            if each is not node and (is_product(each) or is_op(each, *_RECURRENT) or each.domain):
                yield each, f"it is inside a subgraph of {node.op_type}"
            elif is_fused(each):
                yield each, "it is already fused"
            elif is_op(each, *_RECURRENT):
                yield each, "the errors of a recurrence add up"
            elif is_grouped_attention(each):
                yield each, FOR_ITS_CACHE
            elif each.domain and schema_of(each) is None and not body_of(each):
                yield each, f"nothing is known of ops from {each.domain}"


def _share_of_halves(model: ir.Model) -> float:
    tensors = [v.const_value for graph in model.graphs() for v in graph.initializers.values()]
    sizes = [(it.size, it.dtype in HALVES) for it in tensors if it and it.dtype in FLOATS]
    return sum(size for size, is_half in sizes if is_half) / max(sum(s for s, _ in sizes), 1)
