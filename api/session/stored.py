"""A prepared model in the cache: a small record, and a blob each for its graph and its weights.

The record names the graph, and the graph names the weights, by their checksums. So parts that
different processes wrote can never be mixed.
"""

from __future__ import annotations

import json
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ..ep.compile import cache
from ..graph_rewrites import Report
from ..graph_rewrites.files.loading import ModelSource
from ..graph_rewrites.files.splitting import SplitModel
from ..graph_rewrites.patterns.trials import Trial, still_holds
from .preparation import Prepared, as_it_is

Findings = dict[str, Any] | None
"""Those of the conversion to fp16."""

_NOT_FACTS = {"source", "is_original", "report", "data_files", "folder", "blobs"}


def store(key: str, prepared: Prepared, findings: Findings, trials: list[Trial]) -> None:
    record = {
        "blobs": [] if prepared.is_original else _write_blobs(prepared.source),
        "facts": {name: value for name, value in vars(prepared).items() if name not in _NOT_FACTS},
        "report": prepared.report and prepared.report.to_data(),
        "findings": findings,
        "trials": trials,
    }
    cache.write(cache.MODELS, key, json.dumps(record, default=list).encode())


def fetch(key: str, original: ModelSource) -> tuple[Prepared, Findings] | None:
    """None unless every part is there and whole, and users' planners answer as they did."""
    if (data := cache.read(cache.MODELS, key)) is None:
        return None
    record, blobs = json.loads(data), {}
    if not all(map(still_holds, record["trials"])):
        return None
    for name in record["blobs"]:
        if (content := cache.read_blob(cache.MODELS, name)) is None:
            return None
        blobs[(cache.folder() / cache.MODELS / name).absolute()] = content
    graph = next(iter(blobs), None)
    prepared = Prepared(str(graph), blobs=blobs) if graph else as_it_is(original, None)
    facts = record["facts"]
    for each in fields(Prepared):
        if isinstance(each.default, frozenset | tuple) and each.name in facts:
            facts[each.name] = type(each.default)(facts[each.name])  # JSON has only lists.
    report = record["report"] and Report.from_data(record["report"])
    return replace(prepared, report=report, **facts), record["findings"]


def _write_blobs(source: str | bytes) -> list[str]:
    split = SplitModel(source if isinstance(source, bytes) else Path(source))
    if (size := sum(map(len, split.weights))) > cache.capacity(cache.MODELS):
        raise ValueError(f"its {size} bytes of weights exceed ORT_TRITON_CACHE_MODELS_MB")
    weights = cache.write_blob(cache.MODELS, split.weights)
    return [cache.write_blob(cache.MODELS, [split.graph(weights)]), weights]
