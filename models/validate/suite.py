"""Rewrite models, run them, and compare them with the originals."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from ... import ep
from ...graph_rewrites import load_model, rewrite_model
from ...graph_rewrites.report import printable
from ...ops.spec.node_format import DOMAIN
from ..feeds import MASK, Feeds, describe_shapes
from ..sessions import what_ran
from ..table import format_table, number
from ..workers.process import Job
from ..workers.run import Run, Settings
from ..zoo.catalog import ZooModel, name_and_weights, slow_imports
from .accuracy import ROUNDOFF, compare, cosine_problem, embedding_cosine, top1_agreement
from .compared import Outputs, Versions, load_with_types
from .node_by_node import NodeByNode
from .precisions import ModelFiles
from .requests import Request
from .yardstick import Yardstick


@dataclass(frozen=True)
class Row:
    model: str
    weights: str
    precision: str
    inputs: str = "-"
    nodes_before: int | None = None
    nodes_after: int | None = None
    error: float | None = None
    stock_error: float | None = None
    limit: float | None = None
    top1_agreement: float | None = None
    cosine: float | None = None
    launches: int = 0
    ran: str = "-"
    problem: str | None = None
    notes: Sequence[str] = ()
    """How the comparison departed from running the files as they are."""


def validate_all(
    requests: Sequence[Request], settings: Settings, environment: Mapping[str, str] | None = None
) -> list[Row]:
    """Validate each model in a process of its own."""
    found: list[list[Row]] = [[] for _ in requests]

    async def check(index: int, request: Request) -> None:
        name, weights = name_and_weights(request.model)
        job = Job(partial(validate, request), environment or {})
        outcome = await run.do(f"{name} {request.precision}", job, _verdict)
        failed = Row(name, weights, request.precision, problem=outcome.failure)
        found[index] = outcome.value or [failed]
        run.save([asdict(row) for rows in found for row in rows])

    models = [request.model for request in requests]
    with Run(settings) as run:
        imports = slow_imports(models) if len(models) > settings.jobs else []
        run.complete([check(*each) for each in enumerate(requests)], imports)
    return [row for rows in found for row in rows]


def _verdict(rows: Sequence[Row]) -> str:
    return "FAILED" if any(row.problem for row in rows) else "ok"


def validate(request: Request) -> list[Row]:
    """One row for each set of input shapes, all run through one session."""
    with tempfile.TemporaryDirectory() as scratch:
        files = request.files(Path(scratch), batch := request.fixed_batch)
        in_fp32 = replace(request, precision="fp32")
        reference = files.reference or in_fp32.files(Path(scratch), batch).stock
        feed_sets = _feed_sets(request, files)
        rewritten = request.rewritten or Path(scratch, "rewritten.onnx")
        if request.rewritten is None:
            rewrite_model(files.original, rewritten, precision=files.conversion)
        domains = [node.domain for node in load_model(rewritten).graph]
        nodes_before = len(load_model(files.original).graph)

        base = Row(
            *name_and_weights(request.model),
            precision=files.precision,
            nodes_before=nodes_before,
            nodes_after=len(domains),
        )
        given = Versions(reference, files.stock, rewritten, Path(scratch))
        if files.is_quantized:
            rows = _judge_quantized(given, feed_sets, base)
        else:
            rows = _judge_floats(given, feed_sets, base, files, request)
        if DOMAIN in domains and ep.execution_mode() is not ep.Mode.BODIES:
            idle = "it has fused nodes, yet no kernel of ours ran"
            rows = [row if row.launches else replace(row, problem=idle) for row in rows]
        return rows


def _judge_floats(
    given: Versions, feed_sets: Sequence[Feeds], base: Row, files: ModelFiles, request: Request
) -> list[Row]:
    whole, floor = given.with_fixed_draws(), _floor(files, base.nodes_before or 0, request)
    rows = [_judge(whole, feeds, floor, base) for feeds in feed_sets]
    if any(row.problem for row in rows) and (pieces := _in_pieces(given, files, request)):
        return [
            _judge(pieces, feeds, floor, base) if row.problem else row
            for row, feeds in zip(rows, feed_sets, strict=True)
        ]
    return rows


def _judge_quantized(given: Versions, feed_sets: Sequence[Feeds], base: Row) -> list[Row]:
    """Node by node, which is strict, and as a whole, which is how memory is reused in earnest."""
    versions = replace(given, stock_device="cpu").with_fixed_draws()
    roundoff, scratch = _roundoff(base.precision), versions.scratch
    whole = Yardstick(load_with_types(versions.reference), roundoff, scratch / "whole")
    nodes = NodeByNode(versions.reference, versions.ours, roundoff, scratch / "nodes")
    note = f"it is quantised, so it was also judged node by node, at {len(nodes.names)} values"
    rows = []
    for feeds in feed_sets:
        row, outputs = _measure(versions, feeds, 0.0, base)
        results = dict(zip(outputs.names, outputs.ours, strict=True))
        faults = whole.faults(feeds, results) if row.problem else {}  # Else it is as near as stock.
        problems = (f"output {name!r} {fault}" for name, fault in faults.items())
        problem = nodes.problem(feeds) or _wrong_type(outputs) or next(problems, None)
        rows.append(replace(row, limit=None, problem=problem, notes=(*row.notes, note)))
    return rows


def _wrong_type(outputs: Outputs) -> str | None:
    """Stock ONNX Runtime's results have the model's own types, and the reference's may be wider."""
    return compare(outputs.names, outputs.ours, outputs.stock, outputs.ours, 0.0).problem


def _in_pieces(given: Versions, files: ModelFiles, request: Request) -> Versions | None:
    """A fused node cannot be cut, so a model that we rewrite ourselves is cut first."""
    (folder := given.scratch / "pieces").mkdir()
    uncut = replace(given, ours=request.rewritten or files.original, scratch=folder)
    pieces = uncut.with_fixed_draws().in_pieces()
    if pieces and not request.rewritten:
        rewrite_model(pieces.ours, pieces.ours, precision=files.conversion)
    return pieces


def _judge(versions: Versions, feeds: Feeds, floor: float, base: Row) -> Row:
    row, (names, _, _, expected) = _measure(versions, feeds, floor, base)
    problem = row.problem or cosine_problem(row.cosine, base.precision)
    if problem and compare(names, versions.run(feeds).expected, expected, expected, floor).problem:
        problem = "it cannot be judged, since the original gives other results in every run"
    return replace(row, problem=problem)


def _measure(versions: Versions, feeds: Feeds, floor: float, base: Row) -> tuple[Row, Outputs]:
    launches = ep.launch_count()
    names, results, stock, expected = outputs = versions.run(feeds)
    launches = ep.launch_count() - launches
    comparison = compare(names, results, stock, expected, floor, versions.rounded)
    row = replace(
        base,
        inputs=describe_shapes(feeds),
        error=_finite(comparison.error),
        stock_error=_finite(comparison.stock_error),
        limit=comparison.limit,
        top1_agreement=top1_agreement(results[0], expected[0]),
        cosine=embedding_cosine(results[0], expected[0], feeds.get(MASK)),
        launches=launches,
        ran=what_ran(launches),
        problem=comparison.problem,
        notes=versions.notes,
    )
    return row, outputs


def format_rows(rows: Sequence[Row]) -> str:
    table = format_table(
        {
            "model": row.model,
            "weights": row.weights,
            "precision": row.precision,
            "inputs": row.inputs,
            ">nodes": number(row.nodes_before, "d", f" -> {row.nodes_after}"),
            ">error": number(row.error, ".1e"),
            ">ORT's": number(row.stock_error, ".1e"),
            ">top-1": number(row.top1_agreement, ".0%"),
            ">cosine": number(row.cosine, ".7f"),
            "what ran": row.ran,
            "result": "FAILED" if row.problem else "ok",
        }
        for row in rows
    )
    remarks = [
        f"{row.model} {row.precision}: {remark}"
        for row in rows
        for remark in (*row.notes, row.problem)
        if remark
    ]
    return "\n".join([table, *map(printable, dict.fromkeys(remarks))])


def _feed_sets(request: Request, files: ModelFiles) -> list[Feeds]:
    if request.inputs:
        return [request.feeds(files, path) for path in request.inputs]
    made_up = (request.feeds(files, batch, usual=i == 0) for i, batch in enumerate(request.batches))
    return list({describe_shapes(feeds): feeds for feeds in made_up}.values())


def _floor(files: ModelFiles, nodes: int, request: Request) -> float:
    """The error that is accepted however small stock ONNX Runtime's is.

    Where stock rounds as often as we do, that is one rounding. But the CPU provider computes in
    fp32 whatever the model's type, so its error can show no more than how its weights differ from
    the reference's. Where that is not our whole error, allow an independent rounding per node.
    """
    mode = ep.execution_mode()
    weights_were_rounded = files.precision == "fp16" and (
        isinstance(request.model, ZooModel) or files.conversion is not None
    )
    stock_is_a_guide = mode is ep.Mode.CUDA or (mode is ep.Mode.BODIES and weights_were_rounded)
    roundings = 1 if stock_is_a_guide else nodes
    return _roundoff(files.precision) * math.sqrt(roundings)


def _roundoff(precision: str) -> float:
    uses_tf32 = precision == "fp32" and ep.execution_mode() is not ep.Mode.BODIES
    return ROUNDOFF["tf32" if uses_tf32 else precision]


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
