"""Which of the queue's jobs are ready to run. No change costs more in a longer queue."""

import heapq
import math
from collections.abc import Iterable

from hetsched.history.jobs import DAMAGED, DONE, UNFINISHED, WAITING, Entry


class Backlog:
    def __init__(self) -> None:
        self.unfinished: dict[int, Entry] = {}
        self.followers: dict[int, set[int]] = {}
        """By unfinished job: those that come after it."""
        self.timed: list[tuple[float, int]] = []
        """A heap of the moments of --at. Those of jobs that have changed since linger."""
        self._awaited: dict[int, set[int]] = {}
        self._failed: set[int] = set()
        self._due: set[int] = set()

    def update(self, entries: Iterable[Entry]) -> None:
        entries = list(entries)
        for entry in entries:
            self._failed.discard(entry.id)
            if entry.state in UNFINISHED:
                self.unfinished[entry.id] = entry
            else:
                self._failed |= set() if entry.state == DONE else {entry.id}
                self.forget(entry.id)
        for entry in entries:
            if entry.state == WAITING:
                self._due.add(entry.id)

    def forget(self, id: int) -> None:
        """It has ended, or was removed."""
        self.unfinished.pop(id, None)
        self._awaited.pop(id, None)
        for follower in self.followers.pop(id, ()):
            (awaited := self._awaited.get(follower, set())).discard(id)
            entry = self.unfinished.get(follower)
            if not awaited or (id in self._failed and entry and id in entry.request.after):
                self._due.add(follower)

    def take(self, now: float) -> tuple[list[Entry], list[tuple[Entry, str]]]:
        """Those that have become ready, and those that never will, with the reasons."""
        while self.timed and self.timed[0][0] <= now:
            self._due.add(heapq.heappop(self.timed)[1])
        due, self._due = sorted(self._due), set()
        ready, hopeless = [], []
        for entry in (e for id in due if (e := self.unfinished.get(id)) and e.state == WAITING):
            request = entry.request
            if request is DAMAGED:
                hopeless.append((entry, "It is damaged in the queue's file. Submit it again."))
            elif failed := self._failed.intersection(request.after):
                hopeless.append(
                    (entry, f"Job {min(failed)}, which it comes after, did not succeed.")
                )
            elif awaited := {id for id in request.awaited if id in self.unfinished}:
                self._awaited[entry.id] = awaited
                for id in awaited:
                    self.followers.setdefault(id, set()).add(entry.id)
            elif (request.at or 0.0) > now:
                heapq.heappush(self.timed, (request.at or 0.0, entry.id))
            elif not request.held:
                ready.append(entry)
        return ready, hopeless

    @property
    def next_moment(self) -> float:
        return self.timed[0][0] if self.timed else math.inf
