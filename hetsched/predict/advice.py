"""What would make a launch faster, found by changing its counts and pricing it again.

Each piece of advice belongs to one of GPUPerf's four families of benefit: `memlp` (memory),
`serial` (serialisation), `itilp` (work in flight) and `fp` (instructions that do no arithmetic).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from hetsched.kernel.counts import LINE, SECTOR, WARP, Access, Counts, Tally
from hetsched.kernel.footprint import Scope, footprint
from hetsched.predict import models
from hetsched.predict.occupancy import occupancy_of, registers_of
from hetsched.predict.profiles import GpuProfile, Profile

_WORTH_SAYING = 1.03
_ALWAYS_WORTH_SAYING = ("uncoalesced access", "bank conflicts")
_WORTH_STAGING = 3.0
_TILE = 16
_PAID_PER_WARP = (
    *("issue", "float", "fp64", "sfu", "passes", "lines", "waves", "chain", "waiting", "group"),
    *("own_issue", "local_requests", "local_words", "requests", "words"),
)


@dataclass(frozen=True)
class Advice:
    cause: str
    benefit: str
    speedup: float
    """If the cause were gone altogether."""
    saved_seconds: float
    text: str
    tunable: bool = False
    """`tune` tries this change."""

    def __str__(self) -> str:
        by = (
            "`hetsched tune` tries this"
            if self.tunable
            else "`hetsched tune` cannot do this for you"
        )
        return f"{self.text} {by}."


_Where = Callable[[int], str]
_Change = tuple[str, str, Counts, str]


def advise(counts: Counts, profile: Profile, where: _Where) -> list[Advice]:
    """The greatest gain first. `where` names a source line."""
    now = models.seconds(counts, profile)
    found = []
    for cause, benefit, changed, text in _changes(counts, profile, where):
        least = 1.001 if cause in _ALWAYS_WORTH_SAYING else _WORTH_SAYING
        if changed != counts and now / (then := models.seconds(changed, profile)) >= least:
            found.append(Advice(cause, benefit, now / then, now - then, text))
    if (fill := counts.group_size / WARP) < 1:
        asked = models.demands(counts, profile)
        asked |= {name: asked[name] * fill for name in _PAID_PER_WARP if name in asked}
        if now / (then := float(models.seconds_for(asked, profile))) >= _WORTH_SAYING:
            text = (
                f"Work-groups of {counts.group_size} leave most lanes idle. Use groups of 64 or "
                "more, with the global size rounded up and a bounds check."
            )
            found.append(Advice("small work-groups", "itilp", now / then, now - then, text))
    return sorted(found, key=lambda advice: -advice.speedup)


def _changes(counts: Counts, profile: Profile, where: _Where) -> Iterator[_Change]:
    def named(accesses: Sequence[Access]) -> str:
        places = list(dict.fromkeys(f"{a.array} ({where(a.line)})" for a in accesses))
        return ", ".join(places[:3]) + (" and more" if len(places) > 3 else "")

    strided = [a for a in counts.far if a.tally.warps and is_uncoalesced(a)]
    if strided:
        text = (
            f"Uncoalesced access to {named(strided)}: neighbouring work-items are far apart in "
            "memory. Let dimension 0 walk adjacent elements, or transpose through local memory."
        )
        yield "uncoalesced access", "memlp", _with(counts, strided, _coalesced), text
    reuse = _reuse(counts)
    if reread := [a for a in counts.far if a.kind == "read" and reuse[a.array] >= _WORTH_STAGING]:
        text = (
            f"A work-group reads the same elements of {named(reread)} from global memory again and "
            "again. Reuse them: stage a tile in local memory, or do several outputs per work-item."
        )
        # Strided reads are the earlier advice's to cure, so they stay as strided as they are.
        plain = [a for a in reread if a not in strided]
        yield "missed reuse", "memlp", _staged(counts, plain, reuse), text
    conflicting = [a for a in counts.near if a.kind != "atomic" and a.passes > 1.2 * a.ideal_passes]
    if conflicting and isinstance(profile, GpuProfile):
        text = (
            f"Bank conflicts, up to {max(a.passes for a in conflicting):.0f}-way, in "
            f"{named(conflicting)}. Pad each row of the local array by one element."
        )
        yield "bank conflicts", "serial", _with(counts, conflicting, _unconflicted), text
    if atomics := [access for access in counts.accesses if access.kind == "atomic"]:
        text = f"Atomics on {named(atomics)} take turns. Sum within the group, and update once."
        rarer = _with(counts, atomics, lambda a: replace(a, tally=a.tally.times(1 / WARP)))
        yield "atomics", "serial", rarer, text
    text = "Work-items wait at barriers. Do more between them, or use smaller work-groups."
    yield "barriers", "serial", _scaled(counts, barrier=0.5), text
    text = (
        f"Divergence leaves {counts.divergence:.0%} of a warp's work-items idle. Give neighbouring "
        "work-items the same path, or sort the work."
    )
    yield "divergence", "serial", _converged(counts), text
    text = "Math routines are slow. Try native_ functions or -cl-fast-relaxed-math."
    yield "special functions", "serial", _scaled(counts, transcendental=0.25), text
    text = "Division and % are slow. Multiply by a reciprocal, or make the divisor a constant."
    yield "division", "serial", _scaled(counts, divide=0.25), text
    text = "Double precision is slow on this device. Use float where its accuracy will do."
    doubles = counts.operations["double"]
    floats = Tally(*map(sum, zip(counts.operations["float"], doubles, strict=True)))
    yield "double precision", "fp", _operations(counts, double=Tally(), float=floats), text
    text = "Much of the work is indexing and loop control. Unroll, and hoist index arithmetic."
    yield "overhead instructions", "fp", _scaled(counts, integer=0.5, index=0.0, branch=0.5), text
    text = "Instructions wait on one another. Use several accumulators, or issue loads together."
    shorter = {
        n: getattr(counts, n).times(0.5)
        for n in ("chain", "carried", "global_rounds", "local_rounds")
    }
    yield "dependent instructions", "itilp", replace(counts, **shorter), text
    yield from _more_parallel(counts, profile)


def _more_parallel(counts: Counts, profile: Profile) -> Iterator[_Change]:
    if isinstance(profile, GpuProfile):
        occupancy = occupancy_of(counts, profile)
        given, spilled = registers_of(counts, profile)
        if occupancy.limit in ("registers", "local memory") and not spilled:
            text = f"Occupancy is {occupancy.share:.0%}. Use less of the {occupancy.limit}."
            yield (
                "low occupancy",
                "itilp",
                replace(counts, registers=16, local_bytes=0, held_words=0, compiled=None),
                text,
            )
        if spilled:
            text = (
                f"About {spilled} of the {given + spilled} registers that a work-item needs are "
                "spilled to memory. Keep fewer results in each work-item, or unroll less."
            )
            yield (
                "spills",
                "memlp",
                replace(counts, registers=given, held_words=0, compiled=None),
                text,
            )
    units = profile.sms if isinstance(profile, GpuProfile) else profile.cores
    if counts.groups < units:
        text = (
            f"{counts.groups} work-groups cannot fill {units} compute units. Use smaller "
            "groups, or split the work more finely."
        )
        wider = (counts.global_size[0] * (units // counts.groups), *counts.global_size[1:])
        yield "too few work-groups", "itilp", replace(counts, global_size=wider), text


def is_uncoalesced(access: Access) -> bool:
    return access.sectors > 1.5 * access.ideal_sectors + 0.5 and access.item_strides[0] not in (
        0,
        access.width,
    )


def without_serialisation(counts: Counts) -> Counts:
    """With no barriers, divergence or bank conflicts."""
    return _with(free := _converged(_scaled(counts, barrier=0.0)), free.near, _unconflicted)


def _with(counts: Counts, chosen: Sequence[Access], change: Callable[[Access], Access]) -> Counts:
    return replace(counts, accesses=tuple(change(a) if a in chosen else a for a in counts.accesses))


def _operations(counts: Counts, **tallies: Tally) -> Counts:
    return replace(counts, operations=counts.operations | tallies)


def _scaled(counts: Counts, **factors: float) -> Counts:
    return _operations(counts, **{k: counts.operations[k].times(f) for k, f in factors.items()})


def _unconflicted(access: Access) -> Access:
    return replace(access, passes=access.ideal_passes)


def _coalesced(access: Access) -> Access:
    """The same elements, laid out with dimension 0's stride and the smallest one exchanged."""
    old, width = access.item_strides[0], access.width
    lines = max(access.distinct_bytes / LINE, 1.0)
    packed = replace(
        access,
        quad_words=min(access.quad_words, WARP / 4),
        group_sectors=math.inf,
        sectors=access.ideal_sectors,
        lines=min(lines, access.lines),
    )
    if not old:
        return replace(packed, item_strides=(width, *access.item_strides[1:]))
    others = [stride for stride, _ in access.loops] + list(access.item_strides[1:])
    exchange = width in others

    def moved(stride: int | None, walks_dimension_0: bool) -> int | None:
        if stride is None or walks_dimension_0:
            return stride and stride * width // old
        return stride * old // width if exchange and abs(stride) < abs(old) else stride

    return replace(
        packed,
        item_strides=tuple(moved(s, not d) for d, s in enumerate(access.item_strides)),
        group_strides=tuple(moved(s, not d) for d, s in enumerate(access.group_strides)),
        loops=tuple((moved(stride, False), trips) for stride, trips in access.loops),
    )


def _reuse(counts: Counts) -> dict[str, float]:
    """How often a group reads each element of each array that it reads."""
    reuse = {}
    for array in {access.array for access in counts.far}:
        reads = [a for a in counts.far if a.array == array and a.kind == "read"]
        distinct = footprint(reads, Scope(counts.local_size), 4) * counts.groups
        scattered = any(None in access.item_strides for access in reads)
        asked = sum(access.tally.items * access.width for access in reads)
        reuse[array] = asked / distinct if distinct and not scattered else 1.0
    return reuse


def _staged(counts: Counts, chosen: Sequence[Access], reuse: dict[str, float]) -> Counts:
    """Each element is fetched once by its group, and then read from a tile."""
    if not chosen:
        return counts
    accesses = [access for access in counts.accesses if access not in chosen]
    barriers = Tally()
    for a in chosen:
        full = {"sectors": WARP * a.width / SECTOR, "lines": max(a.lines, math.ceil(a.width / 4))}
        fetch = replace(a, tally=a.tally.times(1 / min(reuse[a.array], _TILE * 2)), **full)  # type: ignore[arg-type]
        tiled = tuple((stride, min(trips, _TILE)) for stride, trips in a.loops)
        accesses += [
            fetch,
            replace(fetch, space="local", kind="write"),
            replace(a, space="local", loops=tiled, unrolled=min(len(tiled), 1)),
        ]
        barriers = max(barriers, a.tally.times(2 / _TILE if a.loops else 1.0))
    reads = sum(access.tally.warps for access in counts.far if access.kind == "read")
    moved = sum(a.tally.warps * (1 - 1 / reuse[a.array]) for a in chosen) / reads
    near = Tally(
        *map(sum, zip(counts.local_rounds, counts.global_rounds.times(moved), strict=True))
    )
    unrolled = _scaled(counts, index=1 - moved)
    return replace(
        _operations(unrolled, barrier=max(barriers, counts.operations["barrier"])),
        accesses=tuple(accesses),
        global_rounds=counts.global_rounds.times(1 - moved),
        local_rounds=near,
    )


def _converged(counts: Counts) -> Counts:
    def full(tally: Tally) -> Tally:
        share = tally.items / counts.items
        warps = min(share * counts.warps, tally.warps)
        return Tally(tally.items, tally.vectors * warps / (tally.warps or 1), warps, tally.groups)

    operations = {kind: full(tally) for kind, tally in counts.operations.items()}
    return replace(
        counts, operations=operations, looped=full(counts.looped), carried=full(counts.carried)
    )
