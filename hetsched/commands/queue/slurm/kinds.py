"""The kinds of node that Slurm has, and which of them a job may take."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from hetsched.commands.queue.slurm.client import Slurm, seconds_of
from hetsched.core.values import SLURM_KEY, Device
from hetsched.errors import DeviceError
from hetsched.history.requests import Request

ANY_CARD = "gpu"
"""The type of cards to which the site has given none."""
_MOST_BY_FEATURES = 4
"""Features that split a partition's nodes further tell where they stand, not what they are."""
_UNUSABLE = re.compile(r"down|drain|fail|maint|reserved|future|inval|unknown|.*\*")
_CARDS = re.compile(r"(?:^|,)gpu:(?:([^:,]+):)?(\d+)(?=[(,]|$)")
_GIGABYTES = re.compile(r"(?<![a-z\d])(\d+) ?gi?b\b", re.IGNORECASE)


class Kind(NamedTuple):
    """A partition's nodes with one type of card, or none, and the same features."""

    id: str
    partition: str
    card: str
    features: tuple[str, ...]
    nodes: int
    most_cards: int
    most_cores: int
    """These two are of one node."""
    cards: int
    cores: int
    free_cards: int
    free_cores: int
    """These four count only nodes that take jobs."""
    limit: float
    """The partition's, in seconds."""
    is_preemptible: bool
    rivals: tuple[str, ...]
    """The partition's other nodes that have such cards."""
    others: tuple[str, ...]
    """All of its other nodes."""

    @property
    def device(self) -> Device:
        """Equal nodes share their timings, whatever their partitions."""
        hardware = [self.card] * (self.card not in ("", ANY_CARD)) + list(self.features)
        key = f"{' '.join(hardware) or self.id}{SLURM_KEY}{self.most_cores} cores"
        return Device(self.id, self.id, "gpu" if self.card else "cpu", frozenset([self.id]), key)

    @property
    def card_memory(self) -> int | None:
        """Slurm does not know it, but many sites write it into a type or a feature."""
        words = [self.card, *(own for own in self.features if re.search("(?i)gpu|vram", own))]
        found = _GIGABYTES.search(" ".join(words).replace("_", " "))
        return int(found[1]) << 30 if found else None

    def matches(self, word: str) -> bool:
        names = self.id, self.partition, self.card, *self.features, "all", self.device.kind
        return word.lower() in map(str.lower, names)


class Way(NamedTuple):
    kind: Kind
    cards: int
    cores: int


class _Node(NamedTuple):
    name: str
    features: tuple[str, ...]
    cards: int
    cores: int
    free_cards: int
    free_cores: int
    is_usable: bool


def read(slurm: Slurm) -> list[Kind]:
    return kinds_of(slurm.partitions(), slurm.nodes())


def kinds_of(partitions: Sequence[Mapping[str, str]], rows: Sequence[Sequence[str]]) -> list[Kind]:
    about = {own.get("PartitionName", ""): own for own in partitions}
    groups = defaultdict[tuple[str, str], list[_Node]](list)
    members, top_tier = defaultdict[str, list[str]](list), Counter[str]()
    for name, partition, state, cores, has, used, features in (r for r in rows if len(r) == 7):
        if (own := about.get(partition)) is None:
            continue
        members[partition].append(name)
        top_tier[name] = max(top_tier[name], int(own.get("PriorityTier", 0)))
        _, idle, _, total = map(int, cores.split("/"))
        tags = tuple(sorted(set(features.split(",")) - {"(null)", ""}))
        is_usable = own.get("State") == "UP" and not _UNUSABLE.match(state)
        for card, count in (_cards(has) or {"": 0}).items():
            free = max(count - _cards(used)[card], 0) * bool(idle)
            groups[partition, card].append(_Node(name, tags, count, total, free, idle, is_usable))
    kinds = []
    for (partition, card), group in groups.items():
        own, sets = about[partition], dict.fromkeys(node.features for node in group)
        common = tuple(tag for tag in group[0].features if all(tag in tags for tags in sets))
        alike = [node.name for node in group] if card not in ("", ANY_CARD) else members[partition]
        for tags in sets if (is_split := len(sets) <= _MOST_BY_FEATURES) else [common]:
            nodes = [node for node in group if node.features == tags or not is_split]
            names, usable = {node.name for node in nodes}, [n for n in nodes if n.is_usable]
            id = [partition, card, "+".join(tag for tag in tags if tag not in common)]
            is_outranked = any(top_tier[name] > int(own.get("PriorityTier", 0)) for name in names)
            kinds.append(
                Kind(
                    *("/".join(filter(None, id)), partition, card, tags, len(nodes)),
                    most_cards=max(node.cards for node in nodes),
                    most_cores=max(node.cores for node in nodes),
                    cards=sum(node.cards for node in usable),
                    cores=sum(node.cores for node in usable),
                    free_cards=sum(node.free_cards for node in usable),
                    free_cores=sum(node.free_cores for node in usable),
                    limit=seconds_of(own.get("MaxTime", "")),
                    is_preemptible=is_outranked
                    and bool(re.search("CANCEL|REQUEUE", own.get("PreemptMode", ""))),
                    rivals=tuple(name for name in alike if name not in names),
                    others=tuple(name for name in members[partition] if name not in names),
                )
            )
    return sorted(kinds)


def _cards(gres: str) -> Counter[str]:
    """From such as gpu:a100:4(S:0-1),shard:8, or gpu:(null):1(IDX:0)."""
    found = Counter[str]()
    for card, count in _CARDS.findall(gres):
        found[ANY_CARD if card in ("", "(null)") else card] += int(count)
    return +found


def selected(kinds: Sequence[Kind], selection: str) -> list[Kind]:
    words = selection.replace(",", " ").split()
    if unknown := [word for word in words if not any(kind.matches(word) for kind in kinds)]:
        ids = ", ".join(kind.id for kind in kinds) or "none"
        raise DeviceError(f"No kind of node matches {unknown[0]!r}. Slurm has: {ids}.")
    return [kind for kind in kinds if any(map(kind.matches, words))]


def ways_of(kinds: Sequence[Kind], request: Request) -> tuple[list[Way], dict[str, str]]:
    """Also why each other kind is left out. Raises `DeviceError` if it can never run."""
    left, out = list(kinds), dict[str, str]()
    words = request.devices.replace(",", " ").split() if request.names_devices else []

    def drop(is_out: Callable[[Kind], object], why: str, unless_all: bool = False) -> None:
        if not (unless_all and all(map(is_out, left))):
            out.update({kind.id: why for kind in left if is_out(kind)})
            left[:] = [kind for kind in left if kind.id not in out]

    def is_named(kind: Kind) -> bool:
        return any(kind.matches(word) for word in words if word != "all")

    wanted = selected(kinds, ",".join(words)) if words else kinds
    drop(lambda k: k not in wanted, "--devices does not name it")
    drop(lambda k: k.most_cards < (request.gpus or 0), "its nodes have too few cards")
    drop(lambda k: k.most_cores < (request.cpus or 0), "its nodes have too few cores")
    drop(lambda k: (k.card_memory or request.memory) < request.memory, "its cards are too small")
    if request.gpus == 0:
        drop(lambda k: k.card and not is_named(k), "the job needs no card", unless_all=True)
    else:
        why = "a job gets a card, unless --gpus 0 or --devices says otherwise"
        drop(lambda k: not k.card and not is_named(k), why, unless_all=True)
    why = "its jobs may be preempted, and --devices does not name it"
    drop(lambda k: k.is_preemptible and not {k.id, k.partition} & {*words}, why, unless_all=True)
    if not left:
        reasons = "".join(f" {id} is out, since {why}." for id, why in out.items())
        raise DeviceError(f"No kind of node can run it.{reasons}")
    cards = 1 if request.gpus is None else request.gpus
    return [Way(kind, cards * bool(kind.card), request.cpus or 1) for kind in left], out
