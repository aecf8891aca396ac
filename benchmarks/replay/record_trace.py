"""Record one warm mixed batch, and write it as a trace: record_trace.py OUT.jsonl

This is how the example trace that ships with the package is made.
"""

import sys
from pathlib import Path

import hetsched
from benchmarks.common import PAIR, scratch_home
from benchmarks.library.mixed import make_cases, shuffled_batch
from benchmarks.library.mixed_batch import compile_everywhere, run_batch
from hetsched.replay.sources import history_trace
from hetsched.replay.trace import write_trace

cases = make_cases()
with scratch_home() as home:
    with hetsched.Runtime(PAIR, home=home) as rt:
        for _ in range(3):
            compile_everywhere(rt, cases)
    with hetsched.Runtime(PAIR, home=home) as rt:
        run_batch(rt, shuffled_batch(cases, 120))
    with Path(sys.argv[1]).open("wb") as out:
        write_trace(history_trace("last", home), out)
