"""The variables by which vendors hide cards: which cards they leave, and setting them."""

import itertools
import os
from collections.abc import Collection, Mapping, Sequence

from hetsched.environment import Changes
from hetsched.opencl.cards import AMD, INTEL, NVIDIA, Card, listed

VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "ZE_AFFINITY_MASK"),
    *("GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
)
ALLOCATION = "SLURM_JOB_ID"
"""Two allocations may have equal variables and different cards."""
_NO_INTEL_CARD = "255"
"""Level Zero takes an empty mask for all cards, and passes over a number that it does not have."""


def settings(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Processes with equal ones see the same cards."""
    return {name: environment[name] for name in (*VARIABLES, ALLOCATION) if name in environment}


def show_allocation() -> None:
    """Inside Slurm's allocation, undo what this process's starter has narrowed.

    Slurm lists the cards by their numbers on the node. Where a cgroup hides the others, they are
    numbered afresh.
    """
    if ids := os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS"):
        are_others_hidden = len(listed()) == len(ids.split(","))
        for name in {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"} & os.environ.keys():
            os.environ[name] = (
                ",".join(map(str, range(len(listed())))) if are_others_hidden else ids
            )


def visible(cards: Sequence[Card], environment: Mapping[str, str]) -> list[Card]:
    """NVIDIA's cards are counted as nvidia-smi does."""
    nvidia, amd, intel = ([c for c in cards if c.vendor == own] for own in (NVIDIA, AMD, INTEL))
    cuda = environment.get("CUDA_VISIBLE_DEVICES")
    amd = _named(sorted(amd, key=lambda card: card.number), environment.get("ROCR_VISIBLE_DEVICES"))
    for words in (
        environment.get("HIP_VISIBLE_DEVICES", cuda),
        environment.get("GPU_DEVICE_ORDINAL") or None,
    ):
        renumbered = [card._replace(number=index) for index, card in enumerate(amd)]
        amd = [amd[card.number] for card in _named(renumbered, words)]
    return [
        *_named(nvidia, cuda),
        *amd,
        *_named(intel, environment.get("ZE_AFFINITY_MASK") or None),
    ]


def _named(cards: list[Card], words: str | None) -> list[Card]:
    """A UUID may be cut short. CUDA ignores all that follows a word such as -1."""
    if words is None:
        return cards

    def matches(word: str, card: Card) -> bool:
        return word.partition(".")[0] == str(card.number) or (
            len(word) > 4 and card.name.lower().startswith(word)
        )

    given = (word.strip() for word in words.lower().split(","))
    valid = itertools.takewhile(lambda w: w[:1].isdecimal() or w[:4] in ("gpu-", "mig-"), given)
    return list(dict.fromkeys(card for word in valid for card in cards if matches(word, card)))


def showing(cards: Sequence[Card], vendors: Collection[str]) -> Changes:
    """Leaves these cards visible, and no other. `vendors` are those of the machine's cards."""
    nvidia, amd, intel = (
        ",".join(card.name for card in cards if card.vendor == own) for own in (NVIDIA, AMD, INTEL)
    )
    changes: Changes = {"CUDA_VISIBLE_DEVICES": nvidia}
    if AMD in vendors or amd:
        # ROCr's variable narrows HIP and OpenCL both. HIP would otherwise read CUDA's, too.
        numbers = ",".join(map(str, range(len(amd.split(","))))) if amd else ""
        changes |= {"ROCR_VISIBLE_DEVICES": amd, "HIP_VISIBLE_DEVICES": numbers}
        changes |= {"GPU_DEVICE_ORDINAL": None}
        if NVIDIA not in vendors and not nvidia:
            changes["CUDA_VISIBLE_DEVICES"] = numbers
    if INTEL in vendors or intel:
        changes["ZE_AFFINITY_MASK"] = intel or _NO_INTEL_CARD
    return changes
