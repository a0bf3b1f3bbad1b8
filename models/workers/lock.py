"""The lock on the machine: which workers may go on, and which must wait.

Nobody is interrupted, so measuring happens in rounds. Workers prepare side by side until all of
them wait to measure. Then each has the machine in turn, and after the last the next ones start.
It lives in the parent, since a `multiprocessing.Lock` would stay locked if its holder crashed.
"""

from __future__ import annotations

import asyncio
import enum
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


class Need(enum.IntEnum):
    CPU = 0
    SHARED_GPU = 1
    WHOLE_GPU = 2
    """To choose among kernels by timing them."""
    WHOLE_MACHINE = 3
    """To measure."""


_TOLERATES = {
    Need.CPU: Need.WHOLE_GPU,
    Need.SHARED_GPU: Need.SHARED_GPU,
    Need.WHOLE_GPU: Need.CPU,
}
"""The most that others may hold meanwhile."""


@dataclass(eq=False)
class Ticket:
    rank: tuple[int, ...]
    is_solitary: bool
    need: Need = Need.CPU
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    has_started: bool = False


class Lock:
    """Up to `limit` workers compute at a time, and half as many again may exist."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.tickets: list[Ticket] = []
        self.in_round = False

    @contextmanager
    def ticket(self, rank: tuple[int, ...], is_solitary: bool) -> Iterator[Ticket]:
        self.tickets.append(ticket := Ticket(rank, is_solitary))
        try:
            yield ticket
        finally:
            self.tickets.remove(ticket)
            self._arbitrate_soon()

    async def wait_for(self, ticket: Ticket, need: Need) -> None:
        ticket.need = need
        ticket.granted.clear()
        self._arbitrate_soon()
        await ticket.granted.wait()

    def _arbitrate_soon(self) -> None:
        """First the tasks that are ready take their tickets, so that ranks decide among them."""
        asyncio.get_running_loop().call_later(0, self._arbitrate)

    def _arbitrate(self) -> None:
        held = [ticket.need for ticket in self.tickets if ticket.granted.is_set()]
        waiting = [ticket for ticket in self.tickets if not ticket.granted.is_set()]
        waiting.sort(key=lambda ticket: (-ticket.need, ticket.rank))
        measurers = [ticket for ticket in waiting if ticket.need is Need.WHOLE_MACHINE]
        started = {ticket for ticket in self.tickets if ticket.has_started}

        def may_start(ticket: Ticket) -> bool:
            if any(each.is_solitary for each in (ticket, *started)):
                return not started
            return len(held) < self.limit and len(started) < self.limit + self.limit // 2

        self.in_round &= bool(measurers) or Need.WHOLE_MACHINE in held
        for ticket in [] if self.in_round else waiting[len(measurers) :]:
            has_place = ticket.has_started or may_start(ticket)
            if has_place and max(held, default=Need.CPU) <= _TOLERATES[ticket.need]:
                started.add(ticket)
                ticket.has_started = True
                ticket.granted.set()
                held.append(ticket.need)
        if measurers and not held:
            self.in_round = True
            measurers[0].granted.set()
