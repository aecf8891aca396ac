"""Which workers there are, and which of them can be used."""

import asyncio
from collections.abc import Callable
from time import perf_counter
from typing import Any

import hetsched
from hetsched.cluster.plugin import make_greeting
from hetsched.cluster.slots import Member, Slot
from hetsched.core.values import Device

GREETING_SECONDS = 120.0


class Members:
    """Dask tells a client nothing of comings and goings, so this asks."""

    def __init__(
        self,
        client: Any,
        changed: Callable[[list[Member], list[Member]], None],
        warn: Callable[[str], None],
    ) -> None:
        self._client, self._changed, self._warn = client, changed, warn
        self.usable: dict[str, Member] = {}
        self.skipped: dict[str, str] = {}
        self.greetings: dict[str, asyncio.Task[None]] = {}
        self.last_had_one = perf_counter()
        self._joined: list[Member] = []

    async def look(self) -> None:
        threads: dict[str, int] = await self._client.scheduler.ncores()
        for address in threads.keys() - {*self.usable, *self.skipped, *self.greetings}:
            self.greetings[address] = asyncio.create_task(self._greet(address, threads[address]))
        self.skipped = {address: why for address, why in self.skipped.items() if address in threads}
        if self.usable or self.greetings:
            self.last_had_one = perf_counter()
        self.settle([self.usable.pop(address) for address in self.usable.keys() - threads.keys()])

    def settle(self, gone: list[Member]) -> None:
        """Changes are told together, since each makes the scheduler plan afresh."""
        joined, self._joined = [m for m in self._joined if m not in gone], []
        if joined or gone:
            self._changed(joined, gone)

    async def _greet(self, address: str, threads: int) -> None:
        try:
            asked = self._client.run(make_greeting(), hetsched.__version__, workers=[address])
            answer = (await asyncio.wait_for(asked, GREETING_SECONDS))[address]
        except Exception as error:
            answer = f"it did not answer ({type(error).__name__}: {error})"
        finally:
            del self.greetings[address]
        if isinstance(answer, str):
            self.skipped[address] = answer
            return self._warn(f"The worker {address} is skipped: {answer}")
        member = self.usable[address] = Member(address, answer)
        for lane in range(min(answer.lanes, threads)):
            id = f"{address}#{lane}" if lane else address
            device = Device(id, answer.hardware, answer.kind, frozenset([id]), answer.hardware)
            member.slots.append(Slot(device, member))
        self._joined.append(member)
