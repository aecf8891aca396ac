"""The users whom a daemon serves, and the order in which their work goes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from hetsched.broker.local import LocalBroker
from hetsched.core import shares
from hetsched.core.values import Cost, Device, Option, Work
from hetsched.daemon.clients import RUNNING_PRIORITY, Ticket, User


class Users:
    """As a pricer, it prices each option from its own user's timings."""

    def __init__(self, devices: Sequence[Device], policy: str, folder: Path) -> None:
        self._policy, self._folder = policy, folder
        self.all = [User(os.getuid(), 0, LocalBroker(devices, policy, folder, []))]
        self.scheduler = self.all[0].broker.scheduler
        self.scheduler.pricer = self
        self._competing: set[User] = set()

    @property
    def revision(self) -> int:
        return sum(user.broker.predictor.revision for user in self.all)

    def price(self, work: Work, device: Device, option: Option) -> Cost:
        return self.all[option.account].broker.price(work, device, option)

    def of(self, uid: int) -> User:
        for user in self.all:
            if user.uid == uid:
                return user
        devices, folder = (
            list(self.scheduler.view.devices.values()),
            self._folder / "daemon" / f"user-{uid}",
        )
        self.all.append(User(uid, len(self.all), LocalBroker(devices, self._policy, folder, [])))
        self.all[-1].broker.epoch = self.all[0].broker.epoch
        self._rank(dict.fromkeys(self.all, 0.0))
        return self.all[-1]

    def take_turns(self, waiting: Iterable[User], running: Sequence[Ticket], now: float) -> User:
        """Order the scheduler's priorities, and return the waiting user who is first."""
        wanting = set(waiting)
        used = {user: user.device_seconds for user in self.all}
        booked = dict.fromkeys(self.all, 0.0)
        for ticket in running:
            user, elapsed = ticket.client.user, now - ticket.started
            used[user] += ticket.weight * elapsed
            booked[user] += ticket.weight * max(ticket.expected_seconds - elapsed, 0.0)
        competing = wanting | {ticket.client.user for ticket in running}
        others = [used[user] + (user.credit or 0.0) for user in competing & self._competing]
        for user in competing - self._competing:
            own = None if user.credit is None else used[user] + user.credit
            user.credit = shares.on_return(own, others) - used[user]
        self._competing = competing
        served = {user: used[user] + booked[user] + (user.credit or 0.0) for user in self.all}
        self._rank(served)
        return min(wanting or self.all, key=served.__getitem__)

    def _rank(self, served: Mapping[User, float]) -> None:
        order = (user.account for user in sorted(served, key=served.__getitem__))
        self.scheduler.rank_priorities(shares.ranking(order, RUNNING_PRIORITY))
