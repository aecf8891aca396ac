"""A shared daemon with real Unix users. These need root: `make test-users`."""

import json
import os
import select
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from daemon_support import Raw, until
from support import PATIENCE
from users import as_user, hetsched_as

from hetsched.broker.address import Address

pytestmark = pytest.mark.root
GROUP, OWNER, MEMBER, STRANGER = 61_000, 61_001, 61_002, 61_003


class Lab:
    def __init__(self, folder):
        self.folder = folder

    def run(self, uid, *args, status=0):
        home = self.folder / str(uid)
        env = os.environ | {
            "HETSCHED_HOME": f"{home}/data",
            "HOME": str(home),
            "SECRET": "of the environment",
        }
        command = hetsched_as(uid, [GROUP] * (uid != STRANGER), *args)
        result = subprocess.run(
            command, env=env, cwd=home, capture_output=True, text=True, timeout=2 * PATIENCE
        )
        assert result.returncode == status, result.stderr
        return result

    def connect(self, uid, hello=True):
        """The daemon goes by the credentials at the moment of connecting."""
        groups = os.getgroups()
        os.setgroups([GROUP] * (uid != STRANGER))
        os.setegid(uid)
        os.seteuid(uid)
        try:
            return Raw(Address(self.folder, shared=True), hello)
        finally:
            os.seteuid(0)
            os.setegid(0)
            os.setgroups(groups)


@pytest.fixture(scope="module")
def lab(machine):
    assert os.getuid() == 0, "These tests change users, so they need root."
    folder = Path(tempfile.mkdtemp(prefix="hetsched-users-"))
    folder.chmod(0o1777)
    for uid in (OWNER, MEMBER, STRANGER):
        (folder / str(uid)).mkdir(0o755)
        os.chown(folder / str(uid), uid, uid)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HETSCHED_SHARED", str(folder / "shared"))
        (lab := Lab(folder)).run(OWNER, "daemon", "start", "--shared", GROUP)
        yield lab
        for uid in (OWNER, MEMBER):
            lab.run(uid, "cancel", "--all")
        lab.run(OWNER, "daemon", "stop")
    shutil.rmtree(folder, ignore_errors=True)  # at which the runners end


def status(client):
    client.send("status", timeline=True)
    return client.read()["status"]


def test_only_members_get_in_and_only_its_owner_stops_it(lab):
    with pytest.raises(PermissionError):
        lab.connect(STRANGER)
    (lab.folder / "shared").chmod(0o755)
    try:
        assert "members of its group" in lab.connect(STRANGER, hello=False).read()["message"]
    finally:
        (lab.folder / "shared").chmod(0o750)
    lab.run(STRANGER, "daemon", "status", status=3)
    assert "only the user who started it" in lab.run(MEMBER, "daemon", "stop", status=2).stderr


def test_nobody_can_cancel_or_read_anothers_job(lab):
    lab.run(
        MEMBER, "submit", "--", "sh", "-c", "echo of the log; exec sleep 600", "of-the-arguments"
    )
    owner, member = lab.connect(OWNER), lab.connect(MEMBER)
    until(lambda: "#1: sh" in json.dumps(status(member)["devices"]))
    assert "of-the-arguments" in lab.run(MEMBER, "daemon", "status", "--json").stdout
    assert "#1: sh" not in json.dumps(status(owner)) and "another user's" in json.dumps(
        status(owner)
    )
    for command in ("cancel", "log"):
        assert "no job 1" in lab.run(OWNER, command, 1, status=2).stderr
    owner.send("release", id=1)
    assert any(device["job"] for device in status(owner)["devices"])
    lab.run(MEMBER, "cancel", 1)
    time.sleep(1.5)  # for the daemon to write its history
    search = as_user(
        OWNER, [GROUP], ["grep", "-rslE", "of.the.(log|arguments|environment)", str(lab.folder)]
    )
    assert subprocess.run(search, capture_output=True, text=True).stdout == ""
    assert "of the log" in lab.run(MEMBER, "log", 1).stdout


def test_nobody_can_spoil_anothers_predictions(lab):
    def run(client, id, seconds, **work):
        client.send(
            "request",
            id=id,
            work={"name": "same", "kernel": "same"} | work,
            options=[{"device": client.devices[0]}],
        )
        predicted = client.read()["predictions"][client.devices[0]][0]
        client.send("release", id=id, runs=[{"seconds": seconds}])
        return predicted

    owner, member = lab.connect(OWNER), lab.connect(MEMBER)
    for id in range(9):
        run(member, id, 500.0)
        assert run(owner, id, 0.25) < 0.3
    assert run(member, 9, 500.0) > 400


def test_time_is_shared_whatever_the_priorities_and_the_order_of_coming(lab):
    clients = {lab.connect(OWNER): 9, lab.connect(MEMBER): -9}
    device = next(iter(clients)).devices[0]
    for client, priority in clients.items():
        for id in range(100):
            client.ask(id, device, priority=priority + (id == 50))
    watcher = lab.connect(OWNER)
    granted = {client: [] for client in clients}
    before = {user["uid"]: user["device_seconds"] for user in status(watcher)["users"]}
    for _ in range(60):
        (ready, *_), _, _ = select.select([client.socket for client in clients], [], [], PATIENCE)
        client = next(client for client in clients if client.socket is ready)
        granted[client].append(id := client.read()["id"])
        time.sleep(0.12 if clients[client] > 0 else 0.06)
        client.send("release", id=id)
    owner, member = (
        user["device_seconds"] - before[user["uid"]] for user in status(watcher)["users"]
    )
    for client in clients:
        client.socket.shutdown(socket.SHUT_RDWR)
    assert 0.33 < owner / (owner + member) < 0.67 and all(50 in ids[:2] for ids in granted.values())
