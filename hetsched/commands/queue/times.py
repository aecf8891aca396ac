"""Durations and moments as people type them."""

import contextlib
import re
from datetime import datetime, time, timedelta

from hetsched.errors import UsageError

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = r"([0-9]{1,9}(?:\.[0-9]*)?)\s*(s|min|m|h|d|$)\s*"


def duration(text: str, option: str) -> float:
    """Such as 90, 45s, 1.5h or 1h30m."""
    if not re.fullmatch(rf"\+?(?:{_PART})+", plain := text.strip().lower()):
        raise UsageError(f"{option} takes a duration such as 90s, 15m or 1h30m, not {text!r}.")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, plain))


def moment(text: str, now: datetime) -> datetime:
    """A time of day is its next occurrence, and a duration counts from now."""
    with contextlib.suppress(UsageError, OverflowError):
        if not text.strip().isdecimal():  # 1800 could be meant as a time of day
            return now + timedelta(seconds=duration(text, ""))
    with contextlib.suppress(ValueError):
        if re.match(r"[0-9]{1,2}:", text := text.strip()):
            today = datetime.combine(
                now, time.fromisoformat(text if text[2] == ":" else f"0{text}")
            )
            return today + timedelta(days=today.timestamp() <= now.timestamp())
        if (when := datetime.fromisoformat(text)).timestamp() > 0:
            return when
    raise UsageError(
        f"--deadline takes 18:00, '2031-05-04 18:00' or a duration such as 2h, not {text!r}."
    )
