"""What earlier runs say of a command: what it uses, and which devices fail it."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hetsched.history.outcomes import Outcome, Seen

PLATFORM = "platform"
"""In place of a device, for runs with --per-launch."""
BAN_SECONDS = 24 * 3600.0
"""A ban that is no longer deserved costs a day of one device; renewing one costs a failed run."""
_PLAIN_MEMBERS = 3
"""So many indices vouch for the rest of their array. The first may be a baseline on the CPU."""
_RECENT = 16
"""Runs whose card memory counts for words that have not run yet."""


class Habit(NamedTuple):
    cores: int
    is_plain: bool
    """It used no card, though it could have."""


class Knowledge(NamedTuple):
    """It holds no times, so it seldom changes from run to run."""

    same: Habit | None = None
    """Of the last run of the very same command, if that worked."""
    latest: Habit | None = None
    """Of the program's last run that worked."""
    interfaces: frozenset[str] = frozenset()
    """Of all its runs."""
    has_launched: bool = False
    card_memory: int = 0
    avoided: tuple[tuple[str, str], ...] = ()
    """Devices, with the reasons."""


class Program:
    """Of one program and its words, numbers and files apart. `outcomes` are by device."""

    def __init__(self, outcomes: Mapping[str, Outcome], on_platform: bool = False) -> None:
        self.outputs = {at for outcome in outcomes.values() for at in outcome.outputs}
        """The positions of the arguments that name files which it writes."""
        self._outcomes = {id: o for id, o in outcomes.items() if (id == PLATFORM) == on_platform}
        runs = sorted((s for o in self._outcomes.values() for s in o.seen), key=lambda s: s.when)
        self._last = {seen.command: seen for seen in runs}
        worked = [seen for seen in runs if seen.worked]
        self._members: dict[str, list[bool]] = {}
        """By array: whether each index that has worked was plain."""
        for seen in (seen for seen in self._last.values() if seen.worked and " " in seen.command):
            self._members.setdefault(seen.command.split()[0], []).append(seen.is_plain)
        self.blamed = self._blamed()
        self._latest_seconds = worked[-1].usage.seconds if worked else None
        self._shared = Knowledge(
            latest=_habit(worked[-1]) if worked else None,
            interfaces=frozenset(name for seen in runs for name in seen.usage.interfaces),
            has_launched=any(seen.launched for seen in worked)
            or any(outcome.succeeded for outcome in self._outcomes.values()),
            card_memory=max((seen.usage.card_memory for seen in worked[-_RECENT:]), default=0),
        )

    def of(self, commands: Sequence[str]) -> Knowledge:
        """`commands` are as `CommandJob.exactly` gives them.

        After a failure it tries another device, which tells whose fault that was.
        """
        avoided, own = dict(self.blamed), self._last.get(commands[-1])
        for id, outcome in self._outcomes.items() if own is None or not own.worked else ():
            if _failures(outcome, commands[-1]):
                avoided.setdefault(id, "this very command failed there")
        last = own or self._last.get(commands[0])
        is_guess = last and last.is_plain and not own
        if not (last and last.worked) or (is_guess and not self._is_plain_array(commands[0])):
            return self._shared._replace(avoided=tuple(avoided.items()))
        memory = last.usage.card_memory
        return self._shared._replace(
            same=_habit(last), card_memory=memory, avoided=tuple(avoided.items())
        )

    def _is_plain_array(self, command: str) -> bool:
        members = self._members.get(command, [])
        return len(members) >= _PLAIN_MEMBERS and all(members)

    def seconds(self, command: str) -> float | None:
        """Of its last run, or else the program's. For jobs on the platform."""
        last = self._last.get(command)
        return last.usage.seconds if last and last.worked else self._latest_seconds

    def _blamed(self) -> dict[str, str]:
        """One failure proves nothing: an input may have been missing, and be there by now."""
        return {
            id: f"a command of this program failed there before and after it succeeded on {other}"
            for id, outcome in self._outcomes.items()
            if outcome.failed
            for other, theirs in self._outcomes.items()
            if other != id
            for seen in theirs.seen
            if seen.worked and (times := _failures(outcome, seen.command))
            if min(times) < seen.when < max(times)
        }


def _habit(seen: Seen) -> Habit:
    return Habit(seen.usage.cores, seen.is_plain)


def _failures(outcome: Outcome, command: str) -> list[float]:
    oldest = time.time() - BAN_SECONDS
    return [when for own, when in outcome.failed if own == command and when > oldest]
