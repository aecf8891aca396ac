"""Whether to split a job that has been given a device, and between which others."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from cachetools import LRUCache

from hetsched.core.division import Division, Terms, common_end
from hetsched.core.jobs import Job, Split
from hetsched.core.values import Cost, Demand, Device

HELPING = -(2**62)
"""The priority of a helper: it gets only a device that no whole job wants."""
LONG_SECONDS = 0.1
"""A job that may take this long is not given whole to an untried device. For a shorter one, the
compiling that some drivers do for a piece would cost more than the probe can save."""
_PIECES = 8
"""About so many follow one another on each device."""
_WORTHWHILE = 0.95
"""A split must take at most this share of the whole launch's time. Less is lost in the noise."""
_MOST_CREDIT, _MOST_DEBT, _WORST_LOSS = 3.0, 0.5, 0.2
"""In whole launches: how much of what splits have saved is remembered, how much they may lose, and
the most that one counts for. So a spell of noise does not end them, and three bad ones do."""
_FIRST_REST = 64
"""Whole launches after splits that have not paid. It doubles each time."""
_MEMORY, _DRIFT = 0.25, 1.08
"""Where data stays put: the weight of the last launch in a device's speed, and by how much the old
cut must be slower than the best one before it moves."""
_REMEMBERED = 1024


@dataclass(slots=True)
class _Past:
    """Of the splits of one kernel at one size."""

    shares: dict[str, int] = field(default_factory=dict)
    pace: dict[str, float] = field(default_factory=dict)
    credit: float = 0.0
    """The time that they have saved. The first is left out, since it compiles."""
    forgone: float = 0.0
    """What splits would have saved while spreading the data seemed too dear."""
    splits: int = 0
    rest: int = 0
    next_rest: int = _FIRST_REST


def can_be_split(job: Job, cost: Cost) -> bool:
    """Whether it is surely long enough to pay for its pieces."""
    return cost.prediction.low > 3 * _PIECES * job.piece_seconds


class Splitter:
    def __init__(
        self, devices: Mapping[str, Device], prices: Callable[[Demand], dict[str, Cost]]
    ) -> None:
        self._devices, self._prices = devices, prices
        self._past: LRUCache[Hashable, _Past] = LRUCache(_REMEMBERED)

    @staticmethod
    def is_long_enough(job: Job, cost: Cost) -> bool:
        is_begun = job.split is not None and not job.is_helper
        return job.must_split or is_begun or cost.prediction.high > 3 * _PIECES * job.piece_seconds

    def plan(
        self, job: Job, lead: str, starts_in: float, idle_in: Callable[[str], float]
    ) -> Split | None:
        """`idle_in` gives the seconds until another device will have nothing to do."""
        costs = self._prices(Demand(job.work, job.piece_options()))
        if (split := job.split) is not None:  # what an earlier attempt has left over
            able = {id: cost for id, cost in costs.items() if id in split.division.terms.least}
            split.wanted, split.whole_seconds = self._beside(lead, able)[1:], 0.0
            return split
        if lead not in costs or len(team := self._beside(lead, costs)) < 2:
            return None
        here = costs[lead]
        if job.must_split or (not here.kernel_samples and here.prediction.high > LONG_SECONDS):
            terms = job.terms(list(costs), math.inf if job.must_split else here.prediction.high)
            rates = {id: 1 / _kernel_seconds(costs[id]) for id in team}
            return terms and self._split(job, lead, costs, terms, rates)
        waits = {id: max(idle_in(id) - starts_in, 0.0) for id in team[1:]}
        return self._if_it_pays(job, lead, costs, waits)

    def _if_it_pays(
        self, job: Job, lead: str, costs: dict[str, Cost], waits: dict[str, float]
    ) -> Split | None:
        # A probe costs little, so an untried helper is given the benefit of the doubt.
        seconds = {id: _kernel_seconds(cost, hopeful=id != lead) for id, cost in costs.items()}
        whole, overhead, waits = seconds[lead], _PIECES * job.piece_seconds, {lead: 0.0} | waits
        if (end := common_end(1.0, seconds, waits) + overhead) > _WORTHWHILE * whole:
            return None
        past = self._past.setdefault(job.work, _Past())
        if past.rest:
            past.rest -= 1
            return None
        if (terms := job.terms(list(costs), whole - end)) is None or lead not in terms.least:
            return None
        is_fair = all(wait < end / 4 for wait in waits.values())
        waits = {id: waits[id] + terms.start_seconds[id] for id in waits if id in terms.least}
        copies = {id: costs[id].transfer_seconds for id in waits}
        if not terms.keeps_data:
            whole += copies[lead]
            seconds = {
                id: seconds[id] + max(copies[id] - terms.start_seconds[id], 0) for id in waits
            }
        end = common_end(1.0, seconds, waits)
        rates = {id: (end - wait) / seconds[id] for id, wait in waits.items() if wait < end}
        if end + overhead > _WORTHWHILE * whole:
            return None
        is_spread = past.shares and costs[lead].option.move_bytes
        if terms.keeps_data and not is_spread:
            # Spreading the data is paid once: from the launches to come, or from those gone by.
            spreading = sum(share * copies[id] for id, share in rates.items()) - copies[lead]
            past.forgone += whole - end - overhead
            if spreading > max(terms.repeats * (whole - end - overhead), past.forgone):
                return None
            past.forgone = 0.0
        split = self._split(job, lead, costs, terms, rates)
        # While data is still on its way to the devices, a launch says little about later ones.
        if split and is_fair and (split.division.shares == past.shares or not terms.keeps_data):
            split.whole_seconds = whole
        return split

    def _split(
        self, job: Job, lead: str, costs: dict[str, Cost], terms: Terms, rates: dict[str, float]
    ) -> Split | None:
        team = [id for id in rates if id in terms.least][: terms.groups]
        if len(team) < 2 or lead not in team:
            return None
        kept = _kept_shares(self._past.get(job.work) or _Past(), team, terms)
        shares = kept or _in_proportion(terms.groups, {id: rates[id] for id in team})
        seconds = {id: _kernel_seconds(costs[id]) for id in terms.least}
        division = Division(terms, shares, seconds, job.piece_seconds)
        division.is_familiar = kept is not None
        division.untried = {id for id in terms.least if not costs[id].kernel_samples}
        if job.must_split:
            division.reserve()
        return Split(division, costs, [id for id in team if id != lead])

    def learn(self, job: Job, split: Split, now: float) -> None:
        """The job has ended."""
        past, done = self._past.setdefault(job.work, _Past()), split.division.work_done
        past.shares = dict(split.division.shares) if split.division.is_settled else {}
        for id, (groups, seconds) in done.items():
            pace = max(seconds, 1e-9) / groups
            past.pace[id] = past.pace.get(id, pace) * (1 - _MEMORY) + pace * _MEMORY
        is_typical = split.whole_seconds or split.division.terms.keeps_data
        if not past.shares and is_typical and done.keys() == split.division.shares.keys():
            past.shares = {id: done[id][0] for id in split.division.shares}
        past.splits += 1
        if split.whole_seconds and past.splits > 1:
            saved = max(1 - (now - split.began) / split.whole_seconds, -_WORST_LOSS)
            past.credit = min(past.credit + saved, _MOST_CREDIT)
            if past.credit < -_MOST_DEBT:
                past.credit = 0.0
                past.rest, past.next_rest = past.next_rest, 2 * past.next_rest

    def _beside(self, lead: str, costs: Mapping[str, Cost]) -> list[str]:
        """The lead, and the quickest devices that share hardware neither with it nor each other."""
        team, taken = [], set[str]()
        for id in sorted(costs, key=lambda id: (id != lead, costs[id].seconds)):
            if not taken & self._devices[id].resources:
                team.append(id)
                taken |= self._devices[id].resources
        return team


def _kernel_seconds(cost: Cost, hopeful: bool = False) -> float:
    seconds, low, *_ = cost.prediction
    hope = low / seconds if hopeful and not cost.kernel_samples else 1.0
    return max(hope * (seconds - cost.transfer_seconds), 1e-9)


def _kept_shares(past: _Past, team: list[str], terms: Terms) -> dict[str, int] | None:
    """The last cut, or a better one if the devices' speeds have drifted far from it."""
    if past.shares.keys() != set(team) or sum(past.shares.values()) != terms.groups:
        return None
    if not terms.keeps_data:
        return past.shares
    best = _in_proportion(terms.groups, {id: 1 / past.pace[id] for id in team})
    old, new = (max(s[id] * past.pace[id] for id in team) for s in (past.shares, best))
    return best if old > _DRIFT * new else past.shares


def _in_proportion(groups: int, rates: Mapping[str, float]) -> dict[str, int]:
    """At least one each, in an order that does not depend on which device leads."""
    spare, total = groups - len(rates), sum(rates.values())
    shares = {id: 1 + int(spare * rates[id] / total) for id in sorted(rates)}
    shares[max(rates, key=rates.__getitem__)] += groups - sum(shares.values())
    return shares
