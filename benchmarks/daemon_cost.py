"""What the daemon adds to a grant and to a tiny launch, and whether it survives 200 clients."""

import contextlib
import json
import os
import random
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from common import BED, daemon, interleaved, report, scratch_home, timed

import hetsched
from hetsched.broker import protocol
from hetsched.broker.address import Address
from hetsched.broker.connection import Connection
from hetsched.home import host_folder

ROUNDS = 3000
ECHO = """
import json, socket, sys
peer = socket.socket(fileno=int(sys.argv[1]))
for line in peer.makefile("rb"):
    peer.sendall(json.dumps(json.loads(line)).encode() + b"\\n")
"""


def echoes(peer, lines):
    for i in range(ROUNDS):
        peer.sendall(
            json.dumps({"type": "request", "id": i, "work": {"name": "x"}}).encode() + b"\n"
        )
        json.loads(lines.readline())


def grants(connection):
    for i in range(ROUNDS):
        connection.send(protocol.Request(i, protocol.WorkSpec("x")))
        assert isinstance(connection.receive(), protocol.Grant)
        connection.send(protocol.Release(i, [protocol.Report(1e-3)]))


def leases():
    for _ in range(ROUNDS):
        with hetsched.lease("x"):
            pass


def stream(rt, a):
    kernel = rt.program("kernel void add(global float *a) { a[get_global_id(0)] += 1; }").add
    for _ in range(20_000):
        kernel((64,), None, a)
    rt.wait()


def costs(home):
    ours, theirs = socket.socketpair()
    echo = subprocess.Popen(
        [sys.executable, "-c", ECHO, str(theirs.fileno())], pass_fds=[theirs.fileno()]
    )
    with daemon(home), ours, ours.makefile("rb") as lines, contextlib.ExitStack() as stack:
        connection = stack.enter_context(
            contextlib.closing(Connection(Address(host_folder(home)), "", 5))
        )
        alone, joined = (
            stack.enter_context(hetsched.Runtime(BED, home=home, daemon=d)) for d in (False, True)
        )
        forms = {
            "echo": partial(echoes, ours, lines),
            "grant": partial(grants, connection),
            "lease": leases,
        }
        forms |= {rt: partial(stream, rt, rt.zeros(64, np.float32)) for rt in (alone, joined)}
        times = interleaved({name: partial(timed, form) for name, form in forms.items()})
    echo.wait()
    detail = f"{times['grant'] / ROUNDS * 1e6:.0f} us / {times['echo'] / ROUNDS * 1e6:.0f} us"
    report(f"a grant and its release / a JSON echo ({detail})", times["grant"] / times["echo"], 5)
    report("an empty lease() block / a JSON echo", times["lease"] / times["echo"])
    report(
        "a stream of tiny launches: with the daemon / without", times[joined] / times[alone], 1.5
    )


def crowd(home):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import chaos
    from daemon_support import Daemon

    os.environ["HETSCHED_HOME"] = home
    server, rng, resident = Daemon(host_folder(home), BED), random.Random(0), []
    print("200 clients, three restarts:", chaos.run(server, 200, 20, 3, rng))
    for _ in range(3):
        assert chaos.run(server, 200, 20, 0, rng)[2:] == (0, 0, 0, "ok")
        resident.append(int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]))
    server.stop()
    report(
        "the daemon's memory after 600 more clients / after 200", resident[-1] / resident[0], 1.05
    )


if __name__ == "__main__":
    with scratch_home() as home:
        (crowd if "--crowd" in sys.argv else costs)(home)
