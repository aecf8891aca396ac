"""Fit the register estimate to ptxas's counts: registers.py REGISTERS.csv RODINIA_FOLDER

This project's kernels are also compiled for sm_90, which needs the extra `nvidia`. Each file in
turn is left out of the fit.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import hetsched
from benchmarks import ROOT
from benchmarks.common import report
from benchmarks.kernels.corpus import options_for
from hetsched.kernel.analysis import read_valid_program
from hetsched.kernel.registers import features, least_registers


def fitted(x, y):
    start = np.linalg.lstsq(x, np.log(y))[0]
    return least_squares(lambda w: np.exp(x @ w) - y, start, loss="soft_l1").x


rows = []
with Path(sys.argv[1]).open() as file:
    for row in csv.DictReader(file):
        path = Path(sys.argv[2], row["file"]).absolute()
        program = read_valid_program(path, options_for(path, Path(sys.argv[2]).absolute()))
        rows.append(
            ("Rodinia", row["file"].split("/")[1], program, row["kernel"], int(row["registers"]))
        )
for path in (
    ROOT / "benchmarks/kernels/gpu_kernels.cl",
    ROOT / "hetsched/profiling/probes.cl",
    ROOT / "benchmarks/library/mixed.cl",
):
    for name in (program := read_valid_program(path, "")).kernels:
        info = program.kernels[name]
        args = {p.name: 256 for p in info.params if not p.is_memory}
        compiled = hetsched.explain(path, name, (256, 16), (16, 16), args, "h100").counts.compiled
        rows += [("our own", path.name, program, name, compiled.registers)] if compiled else []
sets, files, y = (np.array([row[i] for row in rows]) for i in (0, 1, 4))
x = np.array([features(p.module, p.module.kernels[name]) for _, _, p, name, _ in rows])
held_out = np.zeros(len(y))
for name in set(files):
    held_out[files == name] = np.exp(x[files == name] @ fitted(x[files != name], y[files != name]))
held_out = np.maximum(
    held_out, [least_registers(r[2].module, r[2].module.kernels[r[3]]) for r in rows]
)
shipped = np.array([program.kernels[name].registers for _, _, program, name, _ in rows])
print("WEIGHTS =", tuple(fitted(x, y).round(3).tolist()))
for name in dict.fromkeys(sets):
    own = y[sets == name]
    constant = np.abs(own - np.median(own)).mean()
    error = np.abs(held_out[sets == name] - own).mean()
    report(f"{name}, {len(own)} kernels: the best constant's mean error", constant, unit="")
    report("  the estimate's, as shipped", np.abs(shipped[sets == name] - own).mean(), unit="")
    report("  cross-validated", error, unit="")
