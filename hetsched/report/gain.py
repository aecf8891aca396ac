"""What a real run gained over the best single device. Only measured times count."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hetsched.core.records import PROBED, Run
from hetsched.core.values import PIECES, PLAIN, SLURM_KEY, Work, format_seconds
from hetsched.history.journal import Invocation
from hetsched.history.records import Session, Shape
from hetsched.history.subjects import Subject
from hetsched.replay.compare import BASELINE, compare
from hetsched.replay.from_trace import workload_of
from hetsched.replay.trace import build_trace

_LEAST_RUNS, _LATEST_RUNS = 2, 5
"""On each device. A first run also builds its kernels and reads its files from the disk."""
_TOLERANCE = 0.1
"""Of a run's time: what its own replay may be off by, and what builds may take."""
_NO_DIFFERENCE = 0.05
_WIDEST_RANGE = 1.35
"""The top of a replayed gain's range over its bottom. This is about 15% either way."""
_MOST_REPLAYED = 20_000
"""Jobs. More would keep the user waiting."""


class Gain(NamedTuple):
    """How many times as fast the run was as the best single device."""

    device: str
    seconds: float
    """On that device."""
    speedup: float
    low: float
    high: float


class Verdict(NamedTuple):
    lines: list[str]
    gain: Gain | None = None


def verdict(
    subject: Subject,
    shapes: Sequence[Shape],
    others: Sequence[Invocation] = (),
    text_of: Callable[[str], str] = str,
) -> Verdict:
    """`shapes` are the history's for its kernels, and `others` are the journal's entries."""
    runs, own = [run for run in subject.runs if run.why != PROBED], subject.invocation
    if own and own.status != 0:
        return Verdict([])
    if subject.session and SLURM_KEY in subject.session.devices[0].key:
        return Verdict(["The gain is unknown, since another choice would have met other waits."])
    if runs and all(run.variant.startswith(PLAIN) for run in runs):
        return Verdict(["No job used OpenCL or a card, so no device could have sped it up."])
    same = [other for other in others if own and other.work == own.work and other.status == 0]
    offered = {id for other in same for id in other.offered} or _offered(subject)
    if len(offered) < 2:
        return Verdict(["There was one device, so there was nothing to choose."] * bool(runs))
    alone = {id: _times_alone(same, id) for id in sorted(offered)}
    missing = [id for id, times in alone.items() if len(times) < _LEAST_RUNS]
    if own and not missing:
        return _from_whole_runs(own, alone)
    doubt = "it has not been timed on each device alone"
    if subject.session and len(runs) > 1 and not any(r.title and r.work.global_size for r in runs):
        replayed = _from_replay(subject, subject.session, runs, shapes)
        if isinstance(replayed, Verdict):
            return replayed
        doubt = replayed
    each = f"with {' and '.join(missing)} for DEVICE"
    if own:
        how = f"run `{text_of(own.alone)}` twice {each}, and then `hetsched report {own.id}`"
    elif subject.entries:
        how = f"submit the same jobs with `--devices DEVICE`, {each}, and compare the times"
    else:
        how = f"time the program with `HETSCHED_DEVICES=DEVICE`, {each}"
    return Verdict([f"The gain is unknown, since {doubt}. To measure it, {how}."])


def _offered(subject: Subject) -> set[str]:
    devices = subject.session.devices if subject.session else ()
    allowed = {id for run in subject.runs for id in run.allowed}
    used = {run.device for run in subject.runs}
    return {device.id for device in devices if device.id in allowed or device.key in used}


def _times_alone(same: Sequence[Invocation], id: str) -> list[float]:
    """The platform's own cost is part of what is judged, so its runs are no baseline."""
    alone = (other for other in same if other.used == (id,) and not other.per_launch)
    return [other.working_seconds for other in alone][-_LATEST_RUNS:]


def _from_whole_runs(own: Invocation, alone: dict[str, list[float]]) -> Verdict:
    """Each device is taken at its best, so that a slow first run flatters nobody."""
    best = min(alone, key=lambda id: min(alone[id]))
    least, most, seconds = min(alone[best]), max(alone[best]), own.working_seconds
    gain = Gain(best, least, least / seconds, least / seconds, most / seconds)
    took = f"took {format_seconds(least)} at best in {len(alone[best])} runs of the same command"
    return _worded(gain, f"{took}, and this one's programs took {format_seconds(seconds)}")


def _from_replay(
    subject: Subject, session: Session, runs: Sequence[Run], shapes: Sequence[Shape]
) -> Verdict | str:
    """Or else why a replay cannot be trusted."""
    if subject.is_cut or sum(run.repeats for run in runs) > _MOST_REPLAYED:
        return "it has too many jobs to replay"
    if any(run.error for run in runs) or any(not entry.ended for entry in subject.entries):
        return "not all of its jobs have succeeded"
    samples: dict[tuple[Work, str], list[float]] = {}
    ids = {device.key: device.id for device in session.devices}
    for shape in (s for s in shapes if s.variant != PIECES and s.recent):
        for id in ids.values() if shape.variant.startswith(PLAIN) else [ids.get(shape.device, "")]:
            samples.setdefault((shape.work, id), []).extend(shape.recent)
    offered = _offered(subject)
    if any(len(samples.get((r.work, id), ())) < _LEAST_RUNS for r in runs for id in offered):
        return "not every job has run twice on each device"
    span = max(run.end for run in runs) - min(run.arrival for run in runs)
    if sum(run.build_seconds for run in runs) > _TOLERANCE * span:
        return "much of its time went into builds"
    workload = workload_of(build_trace([(session, runs)], shapes), "the run")
    again, single = compare(workload, ["throughput", BASELINE], sorted(offered), True).policies
    error, used = abs(again.makespan / span - 1), {job.device for job in single.schedule}
    if error > _TOLERANCE or len(used) > 1:
        return "a replay does not come close to what happened"
    counts, (best,) = Counter(job.work for job in single.schedule), used
    busy = sum(job.seconds for job in single.schedule)
    least, most = (
        sum(n * pick(samples[work, best]) for work, n in counts.items()) / busy
        for pick in (min, max)
    )
    speedup = single.makespan / span
    low, high = speedup * min(least, 1 - error), speedup * max(most, 1 + error)
    if high > _WIDEST_RANGE * low:
        return "its jobs' times vary too much"
    took = f"takes {format_seconds(single.makespan)} in a replay of measured times ({BASELINE})"
    gain = Gain(best, single.makespan, speedup, low, high)
    return _worded(gain, f"{took}, and these jobs took {format_seconds(span)}")


def _worded(gain: Gain, basis: str) -> Verdict:
    if gain.speedup > 1 + _NO_DIFFERENCE:
        outcome = f"It was {gain.speedup:.2f}x as fast ({gain.low:.2f}x to {gain.high:.2f}x)"
    else:
        is_loss = gain.speedup < 1 - _NO_DIFFERENCE
        outcome = "It was slower" if is_loss else "It was about as fast"
        outcome += f": {gain.speedup:.2f}x the speed ({gain.low:.2f}x to {gain.high:.2f}x)"
    return Verdict([f"The best single device, {gain.device}, {basis}. {outcome}."], gain)
