"""One launch's work-groups, handed out in pieces so that the devices end together.

Each device has a segment. Neighbours work towards each other, and one that has emptied its own
goes on into another's. Pieces shrink as the end comes near, which corrects a wrong prediction.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

PROBE_SHARE = 1 / 128
"""The first piece of a device that has never run the kernel."""
_FIRST_SHARE, _LARGEST_SHARE = 1 / 16, 1 / 8
"""Of the launch. Larger pieces cost less, and one may hold far more than its share of the work."""
_GROWTH = 4
_PART_OF_SHARE = 1 / 3
"""Of what a device should still do, it takes this much at once. Of a familiar segment, half."""
_LEAST_OVERHEADS = 6
"""A piece takes so many times what it costs to start one."""
LONGEST_SECONDS = 0.05
"""A helper can make way for another job only between pieces."""
_LAGGING = 1 / 2
"""Where data stays put, a segment is entered only while this much of it has not been begun."""
_MISJUDGED = 2.0
"""An untried device gives up once it proves so many times slower than another should be."""


class Terms(NamedTuple):
    """How a job can be split."""

    groups: int
    """Along the dimension in which it is cut."""
    least: Mapping[str, int]
    """The devices that can take pieces, each with the fewest groups that keep it busy."""
    start_seconds: Mapping[str, float]
    """The copies and the merging that each needs however little it does."""
    repeats: int = 1
    """Launches that are likely to find its managed arrays where it leaves them."""
    keeps_data: bool = False
    """Each part of an output stays on its device, so moving the cut means copying."""


class Division:
    def __init__(
        self,
        terms: Terms,
        shares: Mapping[str, int],
        seconds: Mapping[str, float],
        piece_seconds: float,
    ) -> None:
        """`shares` are the segments' lengths, in order. `seconds` are for the whole launch."""
        self.terms, self.shares, self._piece_seconds = terms, shares, piece_seconds
        self.untried: set[str] = set()
        self.is_familiar = False
        """The segments are what the devices did of an earlier launch of this size."""
        self.reserved: dict[str, range] = {}
        """Pieces that wait for their devices."""
        self.holders: set[str] = set()
        """Devices that are granted to it."""
        self.taking: dict[str, float] = {}
        """Devices that will ask for more, each with the predicted end of its piece."""
        self.work_done: dict[str, tuple[int, float]] = {}
        """By device: groups and seconds."""
        self._pace = {id: max(whole, 1e-9) / terms.groups for id, whole in seconds.items()}
        self._last: dict[str, int] = {}
        self._returned: list[range] = []
        self.segments: dict[str, range] = {}
        start = 0
        for id, share in shares.items():
            self.segments[id], start = range(start, start + share), start + share
        self.first_segments = dict(self.segments)
        self._upwards = {id: not i % 2 for i, id in enumerate(shares)}

    @property
    def left(self) -> int:
        """Groups that any device may take."""
        return sum(map(len, self.segments.values())) + sum(map(len, self._returned))

    @property
    def is_settled(self) -> bool:
        """Each segment's data is on its device."""
        return self.is_familiar and self.terms.keeps_data

    @property
    def is_busy(self) -> bool:
        return bool(self.holders or self.reserved)

    def reserve(self) -> None:
        """Make sure that each device gets a piece."""
        for id, segment in self.segments.items():
            self.reserved[id] = self._cut(id, math.ceil(len(segment) * _FIRST_SHARE), True)

    def take(self, device: str, now: float) -> range | None:
        """The device's next piece; None if it is to stop."""
        self.taking.pop(device, None)
        piece = self.reserved.pop(device, None) or self._next(device, now)
        if piece:
            self.taking[device] = now + len(piece) * self._pace[device]
            self._last[device] = len(piece)
        return piece or None

    def done(self, device: str, piece: range, seconds: float) -> None:
        groups, total = self.work_done.get(device, (0, 0.0))
        self.work_done[device] = groups + len(piece), total + seconds
        self._pace[device] = max(seconds, 1e-9) / len(piece)

    def give_up(self, device: str, piece: range | None = None) -> None:
        """The device does no more, and has not touched `piece`."""
        self.taking.pop(device, None)
        self._returned += filter(None, (piece, self.reserved.pop(device, None)))

    def may_pause(self, device: str) -> bool:
        """Whether another device would go on. If so, this one is no longer counted on."""
        if others := bool(self.taking.keys() - {device}):
            self.taking.pop(device, None)
        return others

    def abandon(self) -> None:
        self.segments, self._returned, self.reserved = {}, [], {}

    def _next(self, device: str, now: float) -> range | None:
        own = self.segments.get(device)
        if not self.left or self._is_misjudged(device):
            return None
        if self.is_settled and own:
            return self._cut(device, math.ceil(LONGEST_SECONDS / self._pace[device]), True)
        if not (size := self._size(device, now)):
            return None
        if self._returned:
            piece = self._returned.pop()
            self._returned += filter(None, [piece[size:]])
            return piece[:size]
        if own:
            return self._cut(device, size, True)
        others = [id for id in self.segments if self.segments[id] and not self._keeps_up(id)]
        if not others:
            return None
        return self._cut(
            max(others, key=lambda id: len(self.segments[id]) * self._pace[id]), size, False
        )

    def _keeps_up(self, device: str) -> bool:
        """Whether helping it would cost more in copies than it saves."""
        is_near_its_end = len(self.segments[device]) < _LAGGING * self.shares[device]
        return self.is_settled and is_near_its_end and device in self.taking

    def _is_misjudged(self, device: str) -> bool:
        """Alone and slow. The rest is better planned afresh, with what has been learned."""
        groups, _ = self.work_done.get(device, (0, 0.0))
        # The first piece of all pays for cold caches.
        if self.taking or device not in self.untried or groups <= self._last.get(device, 0):
            return False
        self.untried.discard(device)
        pace = self._pace[device]
        return pace > _MISJUDGED * min(self._pace.values()) and pace * self.left > LONGEST_SECONDS

    def _size(self, device: str, now: float) -> int:
        """0 if the others would end sooner without it."""
        groups, pace, least = self.terms.groups, self._pace[device], self.terms.least[device]
        if device not in self._last and device in self.untried:
            return max(least, int(groups * PROBE_SHARE))
        # One that is overdue is taken to need half as long again.
        waits = {id: max(end - now, (now - end) / 2) for id, end in self.taking.items()}
        share = common_end(self.left, self._pace, waits | {device: 0.0}) / pace
        if waits and share < least / 2:
            return 0
        if self.is_familiar and (own := len(self.segments.get(device, ()))):
            most, size = groups, min(own, share) / 2
        else:
            most = (
                _GROWTH * self._last[device] if device in self._last else int(groups * _FIRST_SHARE)
            )
            size = min(share * _PART_OF_SHARE, most, groups * _LARGEST_SHARE)
        worthwhile = _LEAST_OVERHEADS * self._piece_seconds / pace
        if share < 1.5 * worthwhile:  # or a crumb would be left
            worthwhile = share
        return max(least, round(min(size, LONGEST_SECONDS / pace)), round(min(worthwhile, most)))

    def _cut(self, owner: str, size: int, at_its_front: bool) -> range:
        segment = self.segments[owner]
        if self._upwards[owner] == at_its_front:
            piece, self.segments[owner] = segment[:size], segment[size:]
        else:
            piece, self.segments[owner] = segment[-size:], segment[:-size]
        return piece


def common_end(amount: float, pace: Mapping[str, float], waits: Mapping[str, float]) -> float:
    """When devices that can begin after their `waits` have done `amount` together."""
    end, rate = math.inf, 0.0
    for id in sorted(waits, key=waits.__getitem__):
        if waits[id] >= end:
            break
        amount, rate = amount + waits[id] / pace[id], rate + 1 / pace[id]
        end = amount / rate
    return end
