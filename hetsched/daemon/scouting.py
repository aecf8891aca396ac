"""Getting other devices ready for a platform's client, off its path: builds, probes and times."""

from collections.abc import Sequence

from hetsched.broker import protocol, records
from hetsched.core import holding
from hetsched.core.policy import View
from hetsched.core.values import Option
from hetsched.daemon.attachments import Attachment, Shape
from hetsched.daemon.programs import Program, tuned_key
from hetsched.predict.predictor import MAX_SHAPES

_WORTH_A_DETOUR_SECONDS = 0.05
"""A program is first built elsewhere than the last one only if the history gained so much there."""


def first_device(attachment: Attachment, need: protocol.Need, view: View) -> int:
    """Where a program is built first. It waits for that, so hopes count for nothing here.

    Cards come first in the client's list.
    """
    able = attachment.among(need.devices)
    if not able:
        return (need.devices & -need.devices).bit_length() - 1
    if latest := attachment.among(
        need.devices & (1 << need.latest if 0 <= need.latest < 64 else 0)
    ):
        usual = latest[0]
    else:
        alike = (
            id for id in able if attachment.devices[id].kind == attachment.devices[able[0]].kind
        )
        usual = min(alike, key=view.wait)
    program = attachment.program(need.program)
    gains = {id: _earlier_gain(attachment, program, usual, id, in_turn=True) for id in able}
    best = max(gains, key=gains.__getitem__)
    losses = _earlier_gain(attachment, program, best, usual, in_turn=True)
    return attachment.ids.index(best if gains[best] - losses > _WORTH_A_DETOUR_SECONDS else usual)


def prepare_early(attachment: Attachment, program: Program, here: str) -> None:
    """Builds it where earlier runs gained, before its first launch."""
    for position, id in enumerate(attachment.ids):
        if id not in ("", here) and _earlier_gain(attachment, program, here, id) > max(
            holding.PATIENCE * program.build_seconds, _WORTH_A_DETOUR_SECONDS
        ):
            attachment.client.send(records.Prepare(program.id, position))


def consider_builds(
    attachment: Attachment, all: Sequence[protocol.Launched], ahead: float, waited: float
) -> None:
    """Their queue has `ahead` seconds of work, and waits for a device for `waited`."""
    for launched in all:
        program, built = attachment.program(launched.program), attachment.among(launched.built)
        for id in attachment.among(launched.untried) if built else ():
            work = program.work(launched)
            here = min(
                (attachment.price(work, Option(own)) for own in built), key=lambda c: c.seconds
            )
            apart = attachment.are_apart(id, here.option.device)
            if holding.is_worth_building(
                program.build_seconds,
                program.busy_seconds + ahead,
                (program.waited_seconds + waited) * apart,
                here,
                attachment.price(work, Option(id)),
                apart and attachment.splits(launched),
            ):
                attachment.client.send(records.Prepare(program.id, attachment.ids.index(id)))
                launched.untried &= ~(1 << attachment.ids.index(id))


def advise(attachment: Attachment, launched: protocol.Launched, free: Sequence[str]) -> None:
    """Tells the client what is known of this shape, and has it timed on a device that is free."""
    program, built = attachment.program(launched.program), attachment.among(launched.built)
    if program.kernels is None or len(built) < 2:
        return
    work, shape = program.work(launched), attachment.shapes.setdefault(launched.shape, Shape())
    costs = {id: attachment.price(work, Option(id)) for id in built}
    known = {id: cost.prediction.seconds for id, cost in costs.items() if holding.is_known(cost)}
    if not known.keys() <= shape.told:
        times = [round(known.get(id, 0.0) * 1e9) for id in attachment.ids]
        attachment.client.send(records.Times(launched.shape, times))
        shape.told = frozenset(known)
    if not known:
        return
    best = min(known, key=known.__getitem__)
    for id in (id for id in free if id in built and attachment.are_apart(id, best)):
        splits = attachment.splits(launched)
        stake = shape.busy_seconds - shape.probed_at
        how = holding.probe(
            known[best], known.get(id), splits, work.nbytes, stake, attachment.busy_seconds
        )
        if how:
            attachment.client.send(records.Probe(launched.shape, attachment.ids.index(id), *how))
            shape.probed_at = shape.busy_seconds * (id in known)


def _earlier_gain(
    attachment: Attachment, program: Program, here: str, there: str, in_turn: bool = False
) -> float:
    """What the second device would have saved of the program's runs in the history, beside the
    first or `in_turn`. Beside it, a build that was never made there is taken off.
    """
    if not program.kernels:
        return 0.0
    splits = {
        k: own.splits and attachment.may_split
        for own in program.kernels.values()
        for k in (own.key, tuned_key(own.key))
    }
    if program.earlier is None:
        program.earlier = {}
        for s in attachment.user.broker.recorder.shapes(list(splits), MAX_SHAPES):
            if s.recent:
                runs, least = program.earlier.setdefault(s.work, {}).get(
                    s.device, (0, min(s.recent))
                )
                program.earlier[s.work][s.device] = runs + s.runs, min(least, *s.recent)
    gain, is_built, keys = (
        0.0,
        in_turn,
        (attachment.devices[here].key, attachment.devices[there].key),
    )
    for work, times in program.earlier.items():
        (runs, own), (other_runs, other) = (times.get(key, (0, None)) for key in keys)
        shares = not in_turn and splits[work.kernel] and attachment.are_apart(here, there)
        if own and (other or not in_turn):
            gain += (runs + other_runs) * holding.gain(own, other, shares)
        is_built |= other is not None
    return gain if is_built else gain - holding.FIRST_BUILD_SECONDS
