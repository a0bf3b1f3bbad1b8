"""A benchmark's results as data. One file is one run on one card."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..graph_rewrites.report import printable
from .files import write_json


@dataclass(frozen=True)
class CaseName:
    model: str
    weights: str
    precision: str
    batch: int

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


@dataclass(frozen=True)
class Profile:
    case: CaseName
    tuned: bool = False
    bytes_per_second: float = 0.0
    flops_per_second: float = 0.0
    nodes: list[dict[str, Any]] = field(default_factory=list)
    failure: str | None = None


@dataclass
class Results:
    card: str
    date: str
    versions: dict[str, str]
    settings: dict[str, Any]
    timings: list[Timing] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)

    def cases(self) -> list[CaseName]:
        return list(dict.fromkeys(timing.case for timing in self.timings))

    def fastest(self, case: CaseName, contenders: Iterable[str]) -> Timing | None:
        """The fastest of these contenders that gave the right answer."""
        timings = [
            timing
            for timing in self.timings
            if timing.case == case and timing.contender in contenders and not timing.failure
        ]
        return min(timings, key=lambda timing: timing.median_ms or 0.0, default=None)

    def milliseconds(self, case: CaseName, contenders: Iterable[str]) -> float | None:
        timing = self.fastest(case, contenders)
        return timing.median_ms if timing else None

    def save(self, path: Path) -> None:
        write_json(path, asdict(self))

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
