"""Durations, moments, sizes and ranges as people type them."""

import contextlib
import re
from collections.abc import Iterable
from datetime import datetime, time, timedelta

from hetsched.errors import UsageError

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = r"([0-9]{1,9}(?:\.[0-9]*)?)\s*(s|min|m|h|d|$)\s*"
_SIZE = re.compile(r"([0-9]{1,19}(?:\.[0-9]*)?)\s*(?:([kmgt])i?)?b?")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18})(?::([1-9][0-9]{0,8}))?)?")


def duration(text: str, option: str) -> float:
    """Such as 90, 45s, 1.5h or 1h30m."""
    if not re.fullmatch(rf"\+?(?:{_PART})+", plain := text.strip().lower()):
        raise UsageError(f"{option} takes a duration such as 90s, 15m or 1h30m, not {text!r}.")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, plain))


def moment(text: str, now: float, option: str) -> float:
    """Since the epoch. A time of day is its next occurrence, and a duration counts from now."""
    with contextlib.suppress(UsageError):
        if not text.strip().isdecimal():  # 1800 could be meant as a time of day
            return now + duration(text, "")
    with contextlib.suppress(ValueError, OverflowError):
        if re.match(r"[0-9]{1,2}:", text := text.strip()):
            clock = time.fromisoformat(text if text[2:3] == ":" else f"0{text}")
            today = datetime.combine(datetime.fromtimestamp(now), clock)
            return (today + timedelta(days=today.timestamp() <= now)).timestamp()
        if (when := datetime.fromisoformat(text).timestamp()) > 0:
            return when
    raise UsageError(
        f"{option} takes 18:00, '2031-05-04 18:00' or a duration such as 2h, not {text!r}."
    )


def size(text: str, option: str) -> int:
    """Bytes. Units are powers of 1,024, as on a card's box."""
    if match := _SIZE.fullmatch(text.strip().lower()):
        found = round(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
        if found <= 2**62:
            return int(found)
    raise UsageError(f"{option} takes a size such as 500M or 8G, not {text!r}.")


def ranges(texts: Iterable[str], what: str) -> list[range]:
    """Such as 7, 1-30 or 0-90:10, with commas or white space between."""
    found = []
    for word in filter(None, re.split(r"[\s,]+", " ".join(texts))):
        if match := _RANGE.fullmatch(word):
            found.append(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
        if not match or not found[-1]:
            raise UsageError(
                f"{what} are numbers or rising ranges such as 1-30, not {word[:40]!r}."
            )
    return found
