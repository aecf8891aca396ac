import os
import subprocess
from pathlib import Path

import pytest
from daemon_support import Daemon, Raw
from support import python_command

from hetsched.history.summary import device_label


@pytest.fixture
def idle_daemon(home, drivers):
    """Not started yet."""
    real = [driver.device for driver in drivers if driver.device.id != "second"]
    daemon = Daemon(home, ",".join(device_label(device.key) for device in real))
    yield daemon
    daemon.stop()


@pytest.fixture
def daemon(idle_daemon):
    return idle_daemon.start()


@pytest.fixture
def connect(idle_daemon):
    clients = []
    yield lambda **options: clients.append(Raw(idle_daemon.address, **options)) or clients[-1]
    for client in clients:
        client.close()


@pytest.fixture
def spawn():
    """Starts scripts with pipes, and ends them afterwards."""
    processes = []

    def start(code, *args):
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        processes.append(subprocess.Popen(python_command(code, *args), env=env, text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        with process:
            process.stdin.close()
