"""The manual's tables, made from figures.json. A page asks for one by a comment with its name."""

import json
import re

from benchmarks import ROOT
from hetsched.home import write_atomically

DATA = ROOT / "benchmarks/figures.json"
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")
TABLE = re.compile(r"(?ms)^<!-- figures: ([\w-]+) -->\n.*?^<!-- end -->$")
_MEAN, _WORST = "Geometric mean", "The worst"
HEADLINES = [
    # What the row says; then the part, and the row and column of its result and of its worst case.
    ("Eight third-party programs on two devices, first run: time over the better device's",
     "real-programs", (_MEAN, "First run"), (_WORST, "First run")),
    ("The same, second run", "real-programs", (_MEAN, "Second run"), (_WORST, "Second run")),
    ("Four of them with one CPU and default settings, second run: time over running directly",
     "one-cpu", (_MEAN, "Second run"), (_WORST, "Second run")),
    ("Four programs of ours with one long kernel each, second run: time over the better device's",
     "one-queue", (_MEAN, "Second run"), (_WORST, "Second run")),
    ("PolyBench's C loops, tuned: speed over gcc, with OpenMP where its pragmas work",
     "polybench", (_MEAN, "OpenMP"), (_WORST, "OpenMP")),
    ("A queue on two simulated cards and the CPU: time over task-spooler's",
     "queue-mixed", ("Later rounds", "Over task-spooler"), ("First round", "Over task-spooler")),
    ("Jobs that sleep in a real Slurm, second round: time over `sbatch` to all partitions",
     "slurm", ("Second round over `sbatch` to all partitions", "Result"),
     ("Second round over `sbatch` to all partitions", _WORST)),
]  # fmt: skip


def load():
    return json.loads(DATA.read_text()) if DATA.exists() else {"machine": [], "parts": {}}


def save(data):
    write_atomically(DATA, json.dumps(data, indent=1).encode() + b"\n")
    DATA.chmod(0o644)


def shown(figure):
    value, unit = figure["value"], figure["unit"]
    if isinstance(value, str):
        return value
    if abs(value) >= 100 or (value == round(value) and unit != "x"):
        return f"{value:,.0f}{unit}"
    return f"{value:.{1 if abs(value) >= 10 or unit == '%' else 2}f}{unit}"


def cells(data, name):
    figures = data["parts"].get(name, {}).get("figures", ())
    return {(own["what"], own["column"] or "Result"): shown(own) for own in figures}


def rows(data, name):
    if name == "machine":
        return [["", "The machine"], *data["machine"]]
    if name == "headlines":
        found = (
            [text, *(cells(data, part).get(key, "") for key in keys)]
            for text, part, *keys in HEADLINES
        )
        return [["", "Result", "Worst case"], *found]
    own = cells(data, name)
    whats, columns = (list(dict.fromkeys(key[at] for key in own)) for at in (0, 1))
    return [["", *columns], *([what, *(own.get((what, c), "") for c in columns)] for what in whats)]


def filled(text, data):
    def table(match):
        heading, *body = rows(data, match[1])
        lines = (f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *body))
        return "\n".join([f"<!-- figures: {match[1]} -->", "", *lines, "", "<!-- end -->"])

    return TABLE.sub(table, text)


def write():
    for page in PAGES:
        page.write_text(filled(page.read_text(), load()))


if __name__ == "__main__":
    write()
