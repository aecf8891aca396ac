"""Fails each call and each command of a simulated card in turn: fault_sweep.py STEPS

It runs on the platform. A result must be right or an error, and the card's memory must come back.
"""

import collections
import contextlib
import gc
import itertools
import sys
import warnings

import fake_gpu
import pyopencl as cl
import random_commands
from daemon_support import until

warnings.simplefilter("ignore", cl.CompilerWarning)
gpus, steps = fake_gpu.attach(), int(sys.argv[1])
gpus.cards[0].used = 0  # the process that tried the card was killed, and never gave its memory back
engine, outcomes = random_commands.Platform(), collections.Counter()
random_commands.run(engine, 0, steps)
gc.freeze()
for counter, chosen in (("calls", "fail_call"), ("commands", "fail_command")):
    for nth in itertools.count(1):
        setattr(gpus, chosen, failing := getattr(gpus, counter) + nth)
        try:
            random_commands.run(engine, 0, steps)
            outcomes[f"{counter} right"] += 1
        except cl.Error:
            outcomes[f"{counter} reported"] += 1
        setattr(gpus, chosen, 0)
        with contextlib.suppress(cl.Error):
            engine.close()
        engine.pending.clear()
        gc.collect()
        until(lambda: not gpus.cards[0].used)
        if getattr(gpus, counter) < failing:
            break
print(dict(outcomes))
