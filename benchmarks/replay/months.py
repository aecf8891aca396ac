"""Generated months of a lab's jobs, as `sacct -P` lists them under first come, first served."""

import heapq
import math
import random
from datetime import datetime, timedelta

DAY = 86400
BEGAN = datetime(2026, 3, 1)


def month(seed, load, cards=8, days=30):
    """Jobs as (arrival, user, name, cards, seconds, limit, worked), which fill `load` of the time.

    Each user has a few programs, whose usual times range from a minute to a day. A run is off its
    program's by a factor of 1.5 or so, and one in ten fails early. One submission in ten is an
    array, and three of four come by day.
    """
    rng = random.Random(seed)
    programs = [
        (
            f"user{user}",
            f"program{n}",
            rng.choices([1, 2, 4], [7, 2, 1])[0],
            60 * 1440 ** rng.random(),
        )
        for user in range(cards + 4)
        for n in range(rng.randint(1, 5))
    ]
    weights, jobs, left = [usual**-0.5 for *_, usual in programs], [], load * cards * days * DAY
    while left > 0:
        user, name, width, usual = rng.choices(programs, weights)[0]
        hour = rng.uniform(9, 19) if rng.random() < 0.75 else rng.uniform(0, 24)
        arrival, limit = rng.randrange(days) * DAY + int(3600 * hour), 3600 * math.ceil(usual / 900)
        for _ in range(rng.randint(4, 20) if rng.random() < 0.1 else 1):
            worked = rng.random() > 0.1
            seconds = usual * rng.lognormvariate(0, 0.4) * (1 if worked else rng.random() ** 3)
            seconds = min(math.ceil(seconds), limit)
            jobs.append((arrival, user, name, width, seconds, limit, worked))
            if (left := left - width * seconds) <= 0:
                break
    return sorted(jobs, key=lambda job: job[0])


def as_sacct(jobs, cards=8):
    def stamp(seconds):
        return (BEGAN + timedelta(seconds=seconds)).isoformat()

    lines, free, start = (
        ["JobID|JobName|User|Submit|Start|End|TimelimitRaw|State|AllocTRES"],
        [0] * cards,
        0,
    )
    for id, (arrival, user, name, width, seconds, limit, worked) in enumerate(jobs, 1):
        start = max(start, arrival, *[heapq.heappop(free) for _ in range(width)])
        for _ in range(width):
            heapq.heappush(free, start + seconds)
        moments = "|".join(map(stamp, (arrival, start, start + seconds)))
        state, tres = "COMPLETED" if worked else "FAILED", f"cpu={4 * width},gres/gpu={width}"
        lines.append(f"{id}|{name}|{user}|{moments}|{limit // 60}|{state}|{tres}")
    return "\n".join(lines) + "\n"
