"""A benchmark's results as data. One file is one run on one card."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ....graph_rewrites.report import printable
from ..host import Host

NOT_REACHED = "the run ended before its turn"


@dataclass(frozen=True)
class CaseName:
    model: str
    weights: str
    precision: str
    batch: int
    exporter: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return printable(f"{self.model} {self.precision} batch {self.batch}")


@dataclass(frozen=True)
class Timing:
    case: CaseName
    contender: str
    median_ms: float | None = None
    p10_ms: float | None = None
    p90_ms: float | None = None
    error: float | None = None
    first_run_seconds: float | None = None
    tuning_seconds: float | None = None
    peak_bytes: int | None = None
    failure: str | None = None
    runs: int | None = None
    cosine: float | None = None

    @property
    def peak_mib(self) -> float | None:
        return self.peak_bytes and self.peak_bytes / 2**20


@dataclass(frozen=True)
class Profile:
    case: CaseName
    tuned: bool = False
    bytes_per_second: float = 0.0
    flops_per_second: float = 0.0
    nodes: list[dict[str, Any]] = field(default_factory=list)
    failure: str | None = None


@dataclass
class Results(Host):
    settings: dict[str, Any]
    timings: list[Timing] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)

    def cases(self) -> list[CaseName]:
        return list(dict.fromkeys(timing.case for timing in self.timings))

    def fastest(self, case: CaseName, contenders: Collection[str]) -> Timing | None:
        """The fastest of these contenders that gave the right answer, once all have had a turn."""
        entered = [row for row in self.timings if row.case == case and row.contender in contenders]
        if any(timing.failure == NOT_REACHED for timing in entered):
            return None
        timings = [timing for timing in entered if not timing.failure]
        return min(timings, key=lambda timing: timing.median_ms or 0.0, default=None)

    def select(self, models: Sequence[str], precisions: Sequence[str] | None) -> Results:
        """The cases of these models, in their order. To name none is to name all."""
        cases = [case for case in self.cases() if not precisions or case.precision in precisions]
        known = list(dict.fromkeys(case.model for case in cases))
        for model in models:
            if model not in known:
                raise ValueError(f"there are no such results for {model!r}, only for {known}")
        order = list(models or known)
        chosen = {case for case in cases if case.model in order}
        timings = [timing for timing in self.timings if timing.case in chosen]
        timings.sort(key=lambda timing: (order.index(timing.case.model), timing.case.batch))
        profiles = [profile for profile in self.profiles if profile.case in chosen]
        return replace(self, timings=timings, profiles=profiles)

    def updated(self, later: Results) -> Results:
        """A case comes whole from one run, the later unless that was cut short, so ratios hold."""
        if later.card != self.card:
            raise ValueError(f"results from {self.card} and {later.card} cannot share a table")
        unfinished = {timing.case for timing in later.timings if timing.failure == NOT_REACHED}
        taken = set(later.cases()) - (unfinished & set(self.cases()))
        return replace(
            later,
            date=_either(self.date, later.date),
            versions=self.versions
            | {k: _either(self.versions.get(k, v), v) for k, v in later.versions.items()},
            timings=[row for row in self.timings if row.case not in taken]
            + [row for row in later.timings if row.case in taken],
            profiles=[row for row in self.profiles if row.case not in taken]
            + [row for row in later.profiles if row.case in taken],
        )

    @classmethod
    def load(cls, path: Path) -> Results:
        content = path.read_bytes()
        try:
            fields = json.loads(content)
            for key, kind in (("timings", Timing), ("profiles", Profile)):
                fields[key] = [
                    kind(**row | {"case": CaseName(**row["case"])}) for row in fields[key]
                ]
            return cls(**fields)
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{path} was not written by `bench --json`: {error!r}") from None


def _either(earlier: str, later: str) -> str:
    return " and ".join(dict.fromkeys([*earlier.split(" and "), later]))
