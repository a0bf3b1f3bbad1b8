"""The results in the files that `bench --from` names."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..results import Results

SERVING = "bench-serving"


def load_stored(
    paths: Sequence[Path], models: Sequence[str], precisions: Sequence[str] | None, serving: bool
) -> list[Results]:
    """One for each command and card, since no mean may span two. To name none is to name all."""
    merged: dict[tuple[str, str], Results] = {}
    for path in paths:
        results = _load(path, serving)
        key = results.command, results.card
        merged[key] = merged[key].updated(results) if key in merged else results
    # The calls' files are all fp32, whichever precision ran.
    runs = [
        run if run.command == SERVING else run.select([], precisions) for run in merged.values()
    ]
    known = list(dict.fromkeys(model for run in runs for model in _models_in(run)))
    if missing := [model for model in models if model not in known]:
        raise ValueError(f"there are no such results for {missing[0]!r}, only for {known}")
    if not models:
        return runs
    named = ([model for model in models if model in _models_in(run)] for run in runs)
    return [run.select(names, None) for run, names in zip(runs, named, strict=True) if names]


def _load(path: Path, serving: bool) -> Results:
    if serving:
        with suppress(ValueError):
            return Results.load(path, SERVING)
    return Results.load(path)


def _models_in(results: Results) -> list[str]:
    return [case.model for case in results.by_case()]
