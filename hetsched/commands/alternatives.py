"""The ways in which a command may run: from what its owner has declared, and else from what its
earlier runs have shown. Hiding the cards from a program that wants one is the costly mistake.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence

from hetsched.commands.job import Alternatives
from hetsched.commands.knowledge import Knowledge
from hetsched.commands.machine import Machine
from hetsched.commands.per_launch import platform_devices
from hetsched.commands.watch import CUDA, HIP, OPENCL
from hetsched.core.values import PLAIN, Device, Needs, Option
from hetsched.errors import DeviceError
from hetsched.history.requests import Request
from hetsched.opencl.cards import AMD, INTEL, NVIDIA
from hetsched.opencl.selectors import parse_selectors

_MEMORY_MARGIN = 1.1
"""On a learned peak, which was only sampled."""
_VENDORS = {CUDA: NVIDIA, HIP: AMD, NVIDIA: NVIDIA, AMD: AMD, INTEL: INTEL}
"""By interface, the most telling first."""


def variant(request: Request, is_plain: bool) -> str:
    """What its times are filed under, beside its device."""
    parts = [f"{request.gpus} cards"] * (not is_plain and (request.gpus or 1) > 1)
    parts += [f"{request.cpus} core{'s' * (request.cpus != 1)}"] * bool(request.cpus)
    name = PLAIN if is_plain else "a job" * bool(parts)
    return f"{name} on {' and '.join(parts)}" if parts else name


class _Choice:
    def __init__(self, devices: Sequence[Device]) -> None:
        self.devices, self.left_out = list(devices), dict[str, str]()

    @property
    def cards(self) -> list[Device]:
        return [device for device in self.devices if device.kind != "cpu"]

    def drop(self, is_out: Callable[[Device], object], why: str) -> None:
        self.left_out |= {device.id: why for device in self.devices if is_out(device)}
        self.devices = [device for device in self.devices if device.id not in self.left_out]

    def avoid(self, is_out: Callable[[Device], object], why: str, cards: int) -> None:
        """Unless that would leave too little."""
        rest = [device for device in self.devices if not is_out(device)]
        if rest and _most_cards(rest) >= cards:
            self.drop(is_out, why)


def alternatives(
    machine: Machine,
    request: Request,
    environment: Mapping[str, str],
    cores: Collection[int],
    known: Knowledge,
    mentions: Collection[str] = (),
) -> Alternatives:
    """Raises `DeviceError` if the request can never be met.

    `cores` are its submitter's, and `mentions` the interfaces that are named in its program.
    """
    selectors = parse_selectors(request.devices) if request.names_devices else []
    names_cpu = any(
        s.word != "all" and s.matches(d)
        for s in selectors
        for d in machine.devices
        if d.kind == "cpu"
    )
    choice = _Choice(machine.devices)
    among = _possible(choice, machine, request, environment, cores, names_cpu)
    interfaces = known.interfaces or frozenset(mentions)
    is_new = known.latest is None and not known.has_launched
    is_told = request.pretend or [s for s in selectors if s.word not in ("all", "cpu", "gpu")]
    is_opencl = known.has_launched or (is_new and bool(OPENCL in interfaces or is_told))
    _suitable(choice, machine, request, known, interfaces, names_cpu)
    for id, why in known.avoided:
        choice.avoid(lambda device, id=id: device.id == id, why, request.gpus or 0)  # type: ignore[misc]
    seen = known.same or known.latest
    learned = seen.cores if seen else 0
    memory = request.memory or math.ceil(known.card_memory * _MEMORY_MARGIN)

    def option(device: Device) -> Option:
        if device.kind != "cpu":
            # From the last core down, since the first are a CPU device's.
            own = tuple(sorted(among, reverse=True))
            needs = Needs(request.gpus or 1, request.cpus or 0, own, 0 if request.cpus else learned)
            if request.share and memory:
                needs = needs._replace(shares=True, memory=memory)
            is_plain = bool(seen and seen.is_plain)
        else:
            own = tuple(c for c in (*device.cores, *machine.spare_cores) if c in among)
            if (request.cpus or 0) > len(own):
                own = tuple(dict.fromkeys([*own, *among]))
            count = request.cpus or (0 if is_opencl else min(max(learned, 1), len(own)))
            needs, is_plain = Needs(1, count, own), not is_opencl
        needs = needs._replace(estimate=request.time or 0.0)
        return Option(device.id, variant=variant(request, is_plain), needs=needs)

    is_pinned = bool(request.cpus or known.same)
    return Alternatives(tuple(map(option, choice.devices)), choice.left_out, is_pinned)


def check(
    machine: Machine, request: Request, variables: Mapping[str, str], cores: Collection[int]
) -> None:
    """Raises if the request can never be met."""
    environment = ChainMap(request.variables, variables)  # type: ignore[arg-type]
    if request.per_launch:
        platform_devices(machine, request.devices or "all", environment, request.memory)
    else:
        alternatives(machine, request, environment, cores, Knowledge())


def _possible(
    choice: _Choice,
    machine: Machine,
    request: Request,
    environment: Mapping[str, str],
    cores: Collection[int],
    names_cpu: bool,
) -> list[int]:
    """Leaves what the request allows, and gives the cores that it may have."""
    selected, hidden = machine.select(request.devices or "all"), machine.hidden_by(environment)
    # A card's job needs cores too, whichever devices are selected.
    hosts = [d for d in selected if d.kind == "cpu"] or machine.devices
    every = dict.fromkeys([*(c for d in hosts for c in d.cores), *machine.spare_cores])
    among = [core for core in every or sorted(cores) if core in cores]
    choice.drop(lambda d: d not in selected, f"it is not among the devices '{request.devices}'")
    choice.drop(lambda d: d.id in hidden, "the job's variables hide it")
    choice.drop(
        lambda d: d.cores and set(d.cores).isdisjoint(cores), "its submitter lacks its cores"
    )
    if request.gpus is not None:
        wants_cards = request.gpus > 0
        choice.drop(
            lambda d: (d.kind != "cpu") != wants_cards, f"the job has --gpus {request.gpus}"
        )
    if request.memory and choice.cards and not names_cpu:
        largest = max(card.global_mem_size for card in choice.cards)
        if request.memory > largest:
            raise DeviceError(
                f"No card has {request.memory:,} bytes of memory. The largest has {largest:,}."
            )
    had_any = bool(choice.devices)
    choice.drop(lambda d: request.memory > d.global_mem_size, "it has too little memory")
    if had_any and not choice.devices:
        raise DeviceError(f"No device has {request.memory:,} bytes of memory.")
    reasons = "".join(f" {id} is out, since {why}." for id, why in choice.left_out.items())
    if (most := _most_cards(choice.devices)) < (request.gpus or 0):
        raise DeviceError(f"It asks for --gpus {request.gpus}, and can have {most}.{reasons}")
    if (request.cpus or 0) > len(among):
        raise DeviceError(f"It asks for --cpus {request.cpus}, and can have {len(among)}.")
    if not choice.devices:
        raise DeviceError(f"No device can run it.{reasons}")
    return among


def _suitable(
    choice: _Choice,
    machine: Machine,
    request: Request,
    known: Knowledge,
    interfaces: Collection[str],
    names_cpu: bool,
) -> None:
    """Leaves what suits the program, as far as the request lets it."""

    def avoid(is_out: Callable[[Device], object], why: str) -> None:
        choice.avoid(is_out, why, request.gpus or 0)

    def vendor(device: Device) -> str:
        return card.vendor if (card := machine.access[device.id].card) else ""

    if known.same and known.same.is_plain and not (request.memory or request.share):
        return avoid(lambda d: d.kind != "cpu", "this command has never touched a card")
    needs_runtime = CUDA in interfaces or HIP in interfaces
    if not needs_runtime and (known.has_launched or OPENCL in interfaces):
        avoid(lambda d: not machine.access[d.id].platform, "it has no OpenCL driver")
    else:
        # A built-in GPU beside a real card must not be a new program's first.
        present = set(map(vendor, choice.cards))
        wanted = [own for name, own in _VENDORS.items() if name in interfaces and own in present]
        if best := next((own for own in (*wanted, NVIDIA, AMD) if own in present), None):
            avoid(lambda d: d.kind != "cpu" and vendor(d) != best, f"the job is for {best}'s cards")
    if known.card_memory and not request.memory:
        avoid(
            lambda d: d.kind != "cpu" and d.global_mem_size < known.card_memory,
            "the program has used more memory than it has",
        )
    if known.has_launched and not needs_runtime:
        return None
    if known.latest is None or (known.latest.is_plain and not known.same):
        return avoid(lambda d: d.kind == "cpu", "a command that has never run gets a card")
    if not names_cpu:
        avoid(lambda d: d.kind == "cpu", "the program uses a card, and not through OpenCL")
    return None


def _most_cards(devices: Sequence[Device]) -> int:
    """That one job can have."""
    cards = {(device.vendor, device.resources) for device in devices if device.kind != "cpu"}
    return max((sum(own == vendor for own, _ in cards) for vendor, _ in cards), default=0)
