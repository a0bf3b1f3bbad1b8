"""The record of any benchmark. One file is one run on one card."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ..table import escape
from ..workers.process import NOT_REACHED

Figures = dict[str, Any]


@dataclass(frozen=True)
class CaseName:
    model: str
    weights: str | None = None
    precision: str | None = None
    batch: int | None = None
    exporter: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        parts = self.model, self.precision, self.batch and f"batch {self.batch}"
        return " ".join(str(part) for part in parts if part)


@dataclass(frozen=True)
class Row:
    case: CaseName
    contender: str
    """Who was timed, or what else was measured."""
    figures: Figures = field(default_factory=dict)
    failure: str | None = None

    @property
    def problem(self) -> str | None:
        if self.failure == NOT_REACHED:
            return f"{self.case}: the run ended before all its contenders were timed"
        return self.failure and f"{self.case}, {self.contender}: {self.failure}"

    def to_json(self) -> dict[str, Any]:
        case = {key: value for key, value in asdict(self.case).items() if value is not None}
        return {"case": case, "contender": self.contender, **self.figures, "failure": self.failure}

    @classmethod
    def from_json(cls, case: Any, contender: str, failure: str | None, **figures: Any) -> Row:
        return cls(CaseName(**case), contender, figures, failure)


@dataclass
class Results:
    card: str
    date: str
    versions: dict[str, str]
    settings: dict[str, Any]
    timings: list[Row] = field(default_factory=list)
    command: str = "bench"

    def by_case(self) -> dict[CaseName, dict[str, Row]]:
        cases: dict[CaseName, dict[str, Row]] = {}
        for row in self.timings:
            cases.setdefault(row.case, {})[row.contender] = row
        return cases

    def problems(self) -> list[str]:
        return list(dict.fromkeys(row.problem for row in self.timings if row.problem))

    def report(self, sections: Iterable[str], markdown: bool = False) -> str:
        """The sections, between the machine and what failed."""
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        heading = escape(f"{self.card}, {self.date}. {versions}.", markdown)
        mark = "- " if markdown else "FAILED "
        failures = "\n".join(mark + escape(problem, markdown) for problem in self.problems())
        return "\n\n".join(filter(None, [heading, *sections, failures]))

    def select(self, models: Sequence[str], precisions: Sequence[str] | None) -> Results:
        """The cases of these models, in their order. To name none is to name all."""
        rows = [row for row in self.timings if not precisions or row.case.precision in precisions]
        known = list(dict.fromkeys(row.case.model for row in rows))
        for model in models:
            if model not in known:
                raise ValueError(f"there are no such results for {model!r}, only for {known}")
        order = list(models or known)
        rows = [row for row in rows if row.case.model in order]
        rows.sort(key=lambda row: (order.index(row.case.model), row.case.batch or 0))
        return replace(self, timings=rows)

    def updated(self, later: Results) -> Results:
        """A case comes whole from one run, the later unless that was cut short, so ratios hold."""
        if later.card != self.card:
            raise ValueError(f"results from {self.card} and {later.card} cannot share a table")
        unfinished = {row.case for row in later.timings if row.failure == NOT_REACHED}
        taken = later.by_case().keys() - (unfinished & self.by_case().keys())
        return replace(
            later,
            date=_either(self.date, later.date),
            versions=self.versions
            | {k: _either(self.versions.get(k, v), v) for k, v in later.versions.items()},
            timings=[row for row in self.timings if row.case not in taken]
            + [row for row in later.timings if row.case in taken],
        )

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"timings": [row.to_json() for row in self.timings]}

    @classmethod
    def load(cls, path: Path, command: str = "bench") -> Results:
        content, refusal = path.read_bytes(), f"{path} was not written by `{command} --json`"
        try:
            stored = json.loads(content)
            header = [stored[key] for key in ("card", "date", "versions", "settings")]
            rows = [Row.from_json(**row) for row in stored["timings"]]
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{refusal}: {error!r}") from None
        if stored.get("command", cls.command) != command:
            raise ValueError(refusal)
        return replace(cls(*header), timings=rows, command=command)


def _either(earlier: str, later: str) -> str:
    return " and ".join(dict.fromkeys([*earlier.split(" and "), later]))
