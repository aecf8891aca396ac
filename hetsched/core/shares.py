"""Sharing device time fairly between users. Whoever has had least is served first."""

from collections.abc import Callable, Collection, Iterable

from hetsched.core.splitting import HELPING

MEMORY_SECONDS = 1.0
"""A user who comes back is at most so far behind or ahead: absence earns no credit, and time
served alone is no debt."""
_SPAN = 1 << 65
"""Wider than the range of one user's priorities."""


def shared_priority(account: int, priority: int) -> int:
    """Different users never have equal ones, so no policy weighs one's job against another's."""
    return account * _SPAN + priority


def ranking(order: Iterable[int], urgent: int) -> Callable[[int], int]:
    """For `Scheduler.rank_priorities`, from accounts in the order in which they are to be served.

    A job of `urgent` priority is running already. It stays above all users' jobs, as helpers stay
    below them.
    """
    places = {account: -place for place, account in enumerate(order)}
    beyond = (len(places) + 1) * _SPAN

    def rank(shared: int) -> int:
        account = (shared + _SPAN // 2) // _SPAN
        own = shared - account * _SPAN
        return shared_priority(places[account], own) + beyond * ((own == urgent) - (own == HELPING))

    return rank


def on_return(own: float | None, others: Collection[float]) -> float:
    """The seconds that count as served for a user who begins to compete; None for a newcomer."""
    if not others:
        return own or 0.0
    if own is None:
        return min(others)
    return min(max(own, min(others) - MEMORY_SECONDS), max(others) + MEMORY_SECONDS)
