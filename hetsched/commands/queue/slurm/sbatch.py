"""What sbatch is told of a job, and which of its options a user may add."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from hetsched.commands.queue.slurm.kinds import ANY_CARD, Way
from hetsched.errors import UsageError
from hetsched.history.requests import Request

_OURS = {
    "Use --devices": ("--partition", "-p"),
    "Use --timeout": ("--time", "-t"),
    "Use --gpus": ("--gpus", "-G", "--gpus-per-node", "--gpus-per-socket", "--gpus-per-task"),
    "Use --cpus": ("--cpus-per-task", "-c"),
    "Use --name": ("--job-name", "-J"),
    "Use hetsched's own --array": ("--array", "-a"),
    "Use hetsched's own --hold": ("--hold", "-H"),
    "`hetsched log` prints the output": ("--output", "-o", "--error", "-e", "--open-mode"),
    "Submit it from that folder": ("--chdir", "-D"),
    "Submit it from that cluster": ("--clusters", "-M"),
    "`hetsched retry` runs a job again": ("--requeue",),
    "Leave it out": (
        *("--wait", "-W", "--wrap", "--test-only", "--time-min"),
        *("--help", "-h", "--usage", "--version", "-V"),
    ),
}
"""By what to do in their place."""
_NOT_PASSED = re.compile(
    r"SBATCH_(WAIT|ARRAY_INX|ERROR|REQUEUE|CLUSTERS|GRES|GPUS(_PER_\w+)?)|SLURM_CLUSTERS"
)
_OF_AN_ALLOCATION = re.compile(r"(SLURM|SRUN)_(?!CONF|JWT).*|(CUDA|ROCR)_VISIBLE_DEVICES")


def checked(option: str) -> str:
    """As one word, though its value was typed after a space."""
    if not (match := re.fullmatch(r"(?s)(--[a-z][\w-]*)(?:(?:=|\s+)(.*))?|(-\w)\s*(.*)", option)):
        raise UsageError(
            f"--sbatch takes one option of sbatch, as in --sbatch --account=lab, not {option!r}."
        )
    name, value = match[1] or match[3], match[2] or match[4] or ""
    for advice, names in _OURS.items():
        is_ours = any(own.startswith(name) for own in names)  # sbatch takes abbreviations
        if is_ours or (name == "--gres" and "gpu" in value and "--gpus" in names):
            raise UsageError(f"--sbatch cannot pass on {option}. {advice}.")
    return name + "=" * (match[2] is not None) + value


def check(request: Request) -> None:
    if request.per_launch or request.pretend or request.fill:
        raise UsageError(
            "--per-launch, --pretend and --fill need hetsched on the node. If it is there, "
            "submit `hetsched run` with that option as the job's command."
        )
    for option in request.sbatch:
        checked(option)


def placing(way: Way, passed: tuple[str, ...] = ()) -> list[str]:
    """The options that ask for that kind of node, joined with the user's."""
    kind, words = way.kind, []
    lists: dict[str, list[str]] = {
        "--exclude": list(kind.rivals if way.cards else kind.others),
        "--gres": [f"gpu:{kind.card}:{way.cards}".replace(f":{ANY_CARD}:", ":")] * bool(way.cards),
    }
    for word in map(checked, passed):
        name, _, value = re.sub(r"^-x", "--exclude=", word).partition("=")
        if name in lists:
            lists[name].append(value)
        else:
            words.append(word)
    words += [f"{name}={','.join(values)}" for name, values in lists.items() if values]
    return [*words, f"--partition={kind.partition}"]


def words(request: Request, way: Way, name: str, limit: float, log: Path) -> list[str]:
    # Slurm fills in a pattern's per cent signs, unless it holds a backslash.
    pattern = str(log).replace(*(("\\", "\\\\") if "\\" in str(log) else ("%", "%%")))
    return [
        *placing(way, request.sbatch),
        *("--parsable", "--no-requeue", f"--job-name={name}"),
        *(f"--output={pattern}", "--open-mode=append"),
        f"--time={0 if limit == math.inf else math.ceil(limit / 60)}",
        *[f"--cpus-per-task={request.cpus}"] * bool(request.cpus),
    ]


def variables(submitters: Mapping[str, str]) -> dict[str, str]:
    """Without those that would act as the options above, or describe the submitter's own job."""
    is_inside = "SLURM_JOB_ID" in submitters
    return {
        name: value
        for name, value in submitters.items()
        if not _NOT_PASSED.fullmatch(name) and not (is_inside and _OF_AN_ALLOCATION.fullmatch(name))
    }
