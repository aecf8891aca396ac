"""Whether programs gain by sharing a card. A time beside another is a variant of its own."""

import math
from collections.abc import Sequence

from hetsched.core.bookings import Booking
from hetsched.core.values import Device, Option, Pricer, Work

_LEAST_GAIN = 1.1
"""In work done by the card. Less is within the noise of a few runs, and delays every tenant."""
_LEAST_OVERLAP = 0.1
"""A run that shared its card for less of its time counts as a run alone."""

_Tenant = tuple[Work, Device, Option]


def beside(variant: str, kernel: str) -> str:
    return f"{variant or 'a job'} beside {kernel}"


def slowdown(pricer: Pricer, newcomer: _Tenant, tenants: Sequence[Booking]) -> float:
    """How many times longer the newcomer would take on their card. Infinite if it must stay off."""
    _, device, option = newcomer
    needs = [booking.needs for booking in tenants]
    if not (option.needs and option.needs.shares and all(own.shares for own in needs)):
        return math.inf
    if option.needs.memory + sum(own.memory for own in needs) > device.global_mem_size:
        return math.inf
    present = [(booking.job.work, booking.device, booking.cost.option) for booking in tenants]
    before, after = _slowdowns(pricer, present), _slowdowns(pricer, [*present, newcomer])
    pays = sum(1 / own for own in after) > sum(1 / own for own in before) + _LEAST_GAIN - 1
    return after[-1] if pays else math.inf


def _slowdowns(pricer: Pricer, tenants: Sequence[_Tenant]) -> list[float]:
    return [
        1 + sum(_pair(pricer, own, other[0].kernel) - 1 for other in tenants if other is not own)
        for own in tenants
    ]


def _pair(pricer: Pricer, tenant: _Tenant, kernel: str) -> float:
    """A pair is tried once. Then each must run alone once, so that there is a time to compare."""
    work, device, option = tenant
    together = pricer.price(work, device, option._replace(variant=beside(option.variant, kernel)))
    if not together.kernel_samples:
        return 1.0
    alone = pricer.price(work, device, option)
    if not alone.kernel_samples:
        return math.inf
    return max(together.prediction.seconds / alone.prediction.seconds, 1.0)


def as_filed(booking: Booking, variant: str, seconds: float, now: float) -> tuple[str, float]:
    """The variant of a run that has just ended, and its time had it been so throughout."""
    share = min(booking.shared_seconds / max(now - booking.start, 1e-9), 1.0)
    if share < _LEAST_OVERLAP:
        return variant, seconds
    if seconds and booking.cost.kernel_samples:
        alone, shared = booking.cost.prediction.seconds, share * seconds
        done_shared = max(alone - (seconds - shared), _LEAST_OVERLAP * shared)
        neighbours = sum(booking.beside.values()) / booking.shared_seconds
        seconds = alone * (1 + max(shared / done_shared - 1, 0.0) / neighbours)
    return beside(variant, max(booking.beside, key=booking.beside.__getitem__)), seconds
