"""Record one warm mixed batch on the bed, and write it as a trace: record_trace.py OUT.jsonl

This is how the example trace that ships with the package is made.
"""

import sys
from pathlib import Path

from common import BED, scratch_home
from mixed import make_cases, shuffled_batch
from mixed_batch import compile_everywhere, run_batch

import hetsched
from hetsched.replay.sources import history_trace
from hetsched.replay.trace import write_trace

cases = make_cases()
with scratch_home() as home:
    with hetsched.Runtime(BED, home=home) as rt:
        for _ in range(3):
            compile_everywhere(rt, cases)
    with hetsched.Runtime(BED, home=home) as rt:
        run_batch(rt, shuffled_batch(cases, 120))
    with Path(sys.argv[1]).open("wb") as out:
        write_trace(history_trace("last", home), out)
