"""How a benchmark is described, and how it is run: as steps, each of which may lead to more."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..workers.gpu_memory import Gauge
from ..workers.process import NOT_REACHED, Job
from ..workers.run import Run, Settings, usable_cores
from .host import describe_host
from .results import CaseName, Figures, Results, Row


@dataclass(frozen=True)
class Step:
    """A job in a process of its own. By default it returns the figures of one row.

    A "failure" among them fails the row, which keeps the others.
    """

    case: CaseName
    label: str
    job: Job
    then: Callable[[Any], Iterable[Step | Row]] | None = None
    """Makes further steps, or rows, from what the job returned."""
    contenders: Sequence[str] = ()
    """Those whose rows fail if this does. Without any, it has a row under its label."""
    regardless: Sequence[Step] = ()
    """Steps that wait for this one, but do not need it."""
    facts: Figures = field(default_factory=dict)
    """Figures that are known beforehand."""

    def failed(self, cause: str) -> list[Row]:
        return [Row(self.case, name, self.facts, cause) for name in self.contenders or [self.label]]


class Benchmark(Run):
    """Keeps `results` and the JSON file current. Rows come in the order of their steps."""

    def __init__(
        self, command: str, device: str, settings: Settings, gauge: Gauge | None = None
    ) -> None:
        super().__init__(settings, gauge)
        facts = {"cores": len(usable_cores()), "jobs": settings.jobs}
        self.results = Results(*describe_host(device), settings=facts, command=command)
        self._rows: dict[tuple[int, ...], list[Row]] = {}
        self._stages = 0

    def take(self, steps: Iterable[Step], imports: Sequence[str] = (), jobs: int = 0) -> None:
        """Run these steps side by side, and all that they lead to."""
        self._stages += 1
        self.complete(self._enter((self._stages,), steps), imports, jobs)

    def _enter(self, place: tuple[int, ...], entries: Iterable[Step | Row]) -> list[Awaitable]:
        """The entries take the place of the step that led to them."""
        self._rows.pop(place, None)
        tasks: list[Awaitable] = []
        for index, entry in enumerate(entries):
            if isinstance(entry, Row):
                self._rows[*place, index] = [entry]
            else:
                waiting = (each.failed(NOT_REACHED) for each in (entry, *entry.regardless))
                self._rows[*place, index] = [row for rows in waiting for row in rows]
                tasks.append(self._follow((*place, index), entry))
        self.results.timings = [row for key in sorted(self._rows) for row in self._rows[key]]
        if len(place) > 1:  # A run that has measured nothing leaves an older file alone.
            self.save(self.results.to_json())
        return tasks

    async def _follow(self, place: tuple[int, ...], step: Step) -> None:
        outcome = await self.do(f"{step.case}, {step.label}", step.job, _verdict)
        sequel: Iterable[Step | Row]
        if outcome.failure:
            sequel = step.failed(outcome.failure)
        elif step.then:
            sequel = step.then(outcome.value)
        else:
            memory = {"peak_bytes": outcome.peak_bytes} if outcome.peak_bytes else {}
            figures = outcome.value | memory | step.facts
            sequel = [Row(step.case, step.label, figures, figures.pop("failure", None))]
        await asyncio.gather(*self._enter(place, [*sequel, *step.regardless]))


def _verdict(value: Any) -> str:
    is_timing = isinstance(value, dict) and "median_ms" in value
    return f"{value['median_ms']:.3f} ms, error {value['error']:.1e}" if is_timing else "done"
