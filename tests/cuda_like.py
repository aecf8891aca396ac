"""Stands for a CUDA program on the cards of fake_nvml.py: cuda_like.py SECONDS [MEGABYTES [GATE]].

It prints its cards, and fails without one. A card whose name has "slow" in it takes 2.5 times as
long, and so does each further process on a card if CLASH is set. With a GATE it ends once that
file exists. If it finds company on a card it says so.
"""

import ctypes
import os
import sys
import time

ctypes.CDLL("libcuda.so.1")
folder, (seconds, megabytes, gate) = os.environ["FAKE_NVML"], [*sys.argv[1:], "100", ""][:3]
with open(f"{folder}/cards") as file:  # noqa: PTH123 (pathlib would double its start)
    lines = [line.split(maxsplit=4) for line in file]
words = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
cards = [line for word in words for n, line in enumerate(lines) if word in (str(n), line[0])]
if not cards:
    sys.exit("no CUDA-capable device is detected")
print(*(card[0] for card in cards), flush=True)
for card in cards:
    with open(f"{folder}/{card[0]}/{os.getpid()}", "w") as file:  # noqa: PTH123
        file.write(str(int(megabytes) << 20))


def others():
    pids = {pid for card in cards for pid in os.listdir(f"{folder}/{card[0]}")}  # noqa: PTH208
    return sum(os.access(f"/proc/{pid}/exe", os.F_OK) for pid in pids) - 1


left, last, most = float(seconds) * (2.5 if "slow" in cards[0][4] else 1), time.monotonic(), 0
while left > 0 or (gate and sys.argv[3:] and not os.access(gate, os.F_OK)):
    most = max(most, company := others())
    time.sleep(min(max(left, 0.005), 0.05))
    left -= (time.monotonic() - last) / 2.5 ** (company * ("CLASH" in os.environ))
    last = time.monotonic()
if most:
    print("it had company")
for card in cards:
    os.remove(f"{folder}/{card[0]}/{os.getpid()}")  # noqa: PTH107
