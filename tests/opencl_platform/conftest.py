import os
import shutil
from unittest import mock

import fake_gpu
import pytest
from daemon_support import Daemon
from support import tool


@pytest.fixture
def with_card(home, machine, drivers):
    """Starts a daemon for simulated cards beside a CPU, and gives the cards' settings."""
    cpu = next(driver.device.id for driver in drivers if driver.device.kind == "cpu")
    daemon, probes = Daemon(home, f"fake,{cpu}"), machine[1] / "card-probes"

    def start(cards=1, **each):
        gpus = fake_gpu.install(home, cards, tool("cc"), **each)
        os.environ["HETSCHED_DEVICES"] = daemon.selection
        is_usual = cards == 1 and not each.keys() & {"clock_rate", "group_limit"}
        if is_usual and probes.exists():
            shutil.copy(probes, home / "probes.json")
        daemon.start()
        if is_usual:
            shutil.copy(home / "probes.json", probes)
        return gpus

    start.daemon = daemon
    with mock.patch.dict(os.environ):
        yield start
        daemon.stop()


@pytest.fixture
def bed(daemon):
    """A daemon with two CPU runtimes that can work at once."""
    if len(daemon.status()["devices"]) < 2:
        tool("a second OpenCL runtime")
    return daemon
