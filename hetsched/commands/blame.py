"""Telling a device's faults from a program's own."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the history takes long to import, and `run --per-launch` needs none
    from hetsched.history.outcomes import Outcome

BAN_SECONDS = 24 * 3600.0
"""A ban that is no longer deserved costs a day of one device; renewing one costs a failed run."""


def blamed(outcomes: Mapping[str, "Outcome"]) -> dict[str, str]:
    """The devices where a command failed that succeeded on another, each with the reason."""
    return {
        id: f"a command of this program failed there and succeeded on {other}"
        for id, outcome in outcomes.items()
        for command in _recent_failures(outcome)
        for other, theirs in outcomes.items()
        if other != id and command in theirs.succeeded
    }


def avoided(outcomes: Mapping[str, "Outcome"], command: str) -> dict[str, str]:
    """Those, and the devices where this very command failed: running it elsewhere tells why."""
    suspects = (id for id, outcome in outcomes.items() if command in _recent_failures(outcome))
    return dict.fromkeys(suspects, "this very command failed there") | blamed(outcomes)


def _recent_failures(outcome: "Outcome") -> list[str]:
    return [command for command, when in outcome.failed if time.time() - when < BAN_SECONDS]
