import contextlib
import json
import select
import signal
import stat
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from daemon_support import until
from support import PATIENCE, cli, python

from hetsched.broker import protocol
from hetsched.daemon import control


def test_start_status_stop_under_a_long_home(home, idle_daemon):
    long = home.parent / ("x" * 120)
    long.symlink_to(home.parent)
    env = {"HETSCHED_HOME": str(long), "HETSCHED_DEVICES": idle_daemon.selection}
    assert json.loads(cli("daemon", "status", "--json", env=env, status=3).stdout) == {
        "running": False
    }
    try:
        with ThreadPoolExecutor() as pool:
            outputs = sorted(pool.map(lambda _: cli("daemon", "start", env=env).stdout, range(2)))
        assert outputs[0].startswith("Already running") and outputs[1].startswith("Started")
        assert "(free)" in cli("top", env=env).stdout
        assert (
            "Stop it first" in cli("daemon", "start", "--policy", "dmda", env=env, status=2).stderr
        )
        assert stat.S_IMODE((home / "daemon").stat().st_mode) == 0o700
    finally:
        assert cli("daemon", "stop", env=env).stdout == "Stopped.\n"
    assert not (home / "daemon/socket").exists()
    assert "stopped after" in (home / "daemon/log").read_text()
    assert "Unknown policy" in cli("daemon", "start", "--policy", "x", env=env, status=2).stderr


def test_it_starts_again_after_a_hard_kill_and_a_paused_one_is_not_replaced(daemon, home):
    daemon.stop(signal.SIGKILL)
    assert daemon.address.socket.exists() and daemon.status() is None
    daemon.start()
    with daemon.paused():
        assert "already running" in cli("daemon", "start", "--foreground", status=2).stderr
    assert daemon.status()["pid"] == daemon.process.pid
    assert daemon.stop() == 0


def test_a_daemon_on_its_way_out_counts_as_none(daemon):
    daemon.process.terminate()
    while daemon.status():  # which is never an error
        pass
    daemon.stop()
    daemon.start()
    with ThreadPoolExecutor() as pool:
        try:
            with daemon.paused():
                daemon.address.socket.unlink()  # as it does itself, well before it ends
                started = pool.submit(control.start, daemon.address, [])
                assert not wait([started], 0.3).done
            assert started.result() and daemon.status()["pid"] != daemon.process.pid
        finally:
            wait([started])
            control.stop(daemon.address)


def test_a_device_has_one_holder_and_priority_goes_first(daemon, connect):
    a, b, c = connect(), connect(), connect()
    device = a.devices[0]
    a.ask(1, device)
    assert a.read()["device"] == device
    b.ask(1, device, name="[b]\x1b[2J")
    c.ask(1, device, priority=5)
    assert b.quiet() and c.quiet()
    assert [job["priority"] for job in daemon.status()["waiting"]] == [5, 0]
    assert "[b]\\x1b[2J" in cli("daemon", "status").stdout
    a.send("release", id=1, runs=[{"seconds": 0.25}])
    assert c.read()["predictions"][device][::3] == [0.25, "history"]
    assert b.quiet()
    c.close()
    assert b.read()["type"] == "grant"


def test_clients_devices_that_overlap_exclude_each_other(daemon, connect):
    clients = [connect() for _ in range(3)]
    for client, cores in zip(clients, ("pq", "qr", "s"), strict=True):
        device = {"id": "mine", "name": "", "kind": "cpu", "resources": list(cores), "key": cores}
        client.send("devices", devices=[device])
        client.ask(1, "mine")
        assert client.quiet() if cores == "qr" else client.read()["device"] == "mine"
    clients[0].send("release", id=1)
    assert clients[1].read()["device"] == "mine"


def test_memory_is_booked_with_a_grant_and_freed_when_its_client_dies(daemon, connect):
    clients = [connect() for _ in range(20)]
    half = min(device["global_mem_size"] for device in welcome(daemon, connect)) // 2 + 1
    clients[0].ask(9, memory=2**62)
    assert clients[0].read()["type"] == "refused"
    for client in clients:
        client.ask(1, memory=half)
    until(lambda: daemon.status()["waiting_jobs"] + len(daemon.running()) == 20)
    assert max(device["booked_bytes"] for device in daemon.status()["devices"]) == half
    for client in clients:
        client.close()
    until(lambda: not any(device["booked_bytes"] for device in daemon.status()["devices"]))


def welcome(daemon, connect):
    client = connect(hello=False)
    client.send("hello", version=1)
    return client.read()["devices"]


def test_a_client_with_many_jobs_does_not_shut_out_one_with_few(daemon, connect):
    greedy, modest = connect(), connect()
    device = greedy.devices[0]
    for id in range(60):
        greedy.ask(id, device)
    grant = greedy.read()
    modest.ask(0, device)
    for _ in range(12):
        time.sleep(0.3)
        greedy.send("release", id=grant["id"], runs=[{"seconds": 0.3}])
        if modest.socket in select.select([greedy.socket, modest.socket], [], [], PATIENCE)[0]:
            break
        grant = greedy.read()
    assert "less than its share" in daemon.running()[0]["reason"]


HOLDER = """
    import os, sys, time, pathlib
    from daemon_support import Address, Raw
    client = Raw(Address(pathlib.Path(sys.argv[1])))
    client.ask(1, client.devices[0])
    client.read()
    if not os.fork():
        sys.stdin.read()
        os._exit(0)
    print(flush=True)
    print(client.read()["type"], flush=True)
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_stopped_client_frees_its_grant(daemon, connect, home, number, spawn):
    holder = spawn(HOLDER, home)
    holder.stdout.readline()
    waiter = connect()
    waiter.ask(1, waiter.devices[0])
    assert waiter.quiet()
    holder.send_signal(number)
    assert waiter.read()["type"] == "grant"
    if number == signal.SIGSTOP:
        holder.send_signal(signal.SIGCONT)
        assert holder.stdout.readline() == "expired\n"


def test_a_far_overdue_grant_expires_only_when_someone_waits(idle_daemon, connect):
    idle_daemon.start("--overdue", 0.1)
    slow, other = connect(), connect()
    slow.ask(1, slow.devices[0])
    slow.read()
    time.sleep(1.5)
    assert slow.quiet()
    other.ask(1, other.devices[0])
    assert (other.read()["type"], slow.read()["type"]) == ("grant", "expired")
    slow.send("release", id=1, runs=[{"seconds": 2}])
    assert slow.quiet() and len(idle_daemon.running()) == 1


def test_bad_clients_are_refused_while_others_are_served(daemon, connect):
    good = connect()
    hello, request = (
        b'{"type":"hello","version":1}\n',
        b'{"type":"request","id":%d,"work":{"name":"x"%s}}\n',
    )
    silent = connect(hello=False)
    silent.socket.sendall(b'{"type":"hel')
    for data, message in (
        (b'{"type":"hello","version":99}\n', "protocol version 1"),
        (b'{"type":"ping"}\n', "must be a hello"),
        (hello + b"\xff\x00\n", "malformed"),
        (hello + b"x" * (2 << 20), "limit of 1 MiB"),
        (hello + request % (1, b',"items":-1'), "items"),
        (
            hello + request % (1, b',"kernel":"k"') + request % (2, b',"kernel":"k","trips":[1]'),
            "trips",
        ),
        (
            hello + b"".join(request % (i, b"") for i in range(5000)),
            f"{protocol.MAX_OPEN_REQUESTS} open",
        ),
        (hello + b'{"type":"release","id":1}\n' * 400_000, "messages a second"),
    ):
        bad = connect(hello=False)
        with contextlib.suppress(ConnectionError):
            bad.socket.sendall(data)
        while (answer := bad.read())["type"] != "error":
            pass
        assert message in answer["message"]
        assert good.quiet()
    deaf = connect()
    with pytest.raises(ConnectionError):
        while True:
            deaf.socket.sendall(b'{"type":"status"}\n' * 100)
            assert good.quiet()
    assert "not finished" in silent.read()["message"]
    good.ask(1)
    assert good.read()["type"] == "grant"


def test_without_unix_sockets_the_library_works_and_the_daemon_says_why():
    code = """
        import socket, psutil  # on Linux, psutil counts on them
        del socket.AF_UNIX
        import hetsched
        with hetsched.lease("x"):
            print("leased")
        from hetsched.cli import main
        main()"""
    result = python(code, "daemon", "start", check=False)
    assert (result.stdout, result.returncode) == ("leased\n", 2)
    assert "needs Unix sockets" in result.stderr
