import contextlib
import dataclasses
import faulthandler
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from browser import Browser
from daemon_support import Daemon, Raw
from hypothesis import settings
from support import KERNELS, PATIENCE, c_program, cli, python_command, validated

import hetsched
from hetsched.history.summary import device_label
from hetsched.home import host_folder

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    """The usable devices as `hetsched devices` lists them, and the folder that it filled."""
    os.environ.pop("HETSCHED_DEVICES", None)
    # A daemon that this machine's users share must not serve the tests.
    os.environ.setdefault("HETSCHED_SHARED", str(tmp_path_factory.mktemp("none") / "shared"))
    home = tmp_path_factory.mktemp("shared-home")
    listing = json.loads(cli("devices", "--json", env={"HETSCHED_HOME": str(home)}).stdout)
    usable = [device for device in listing["devices"] if device["usable"]]
    assert usable, "The tests need an OpenCL runtime: run `make test`."
    wanted = os.environ.get("TEST_DEVICE")
    assert not wanted or wanted in [device["vendor"] for device in usable], f"{wanted} is unusable"
    (host_folder(home) / "builds").mkdir()
    return usable, host_folder(home)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, machine):
    """An empty history for each test. Smoke tests and binaries are shared, to save time."""
    folder = host_folder(tmp_path / "home")
    folder.mkdir(parents=True)
    shutil.copy(machine[1] / "probes.json", folder)
    (folder / "builds").symlink_to(machine[1] / "builds")
    monkeypatch.setenv("HETSCHED_HOME", str(folder.parent))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)  # Dask sets it, and `nproc` obeys it
    # Training at `close` would add seconds to each long test.
    monkeypatch.setattr("hetsched.profiling.learning.WORTH_WAITING_AFTER", math.inf)
    return folder


@pytest.fixture(scope="session")
def drivers(machine):
    """Two devices that can run side by side: two runtimes, or else two contexts on one."""
    from hetsched.opencl import discovery
    from hetsched.opencl.driver import Driver

    usable, folder = machine
    cpus = [device["id"] for device in usable if device["kind"] == "cpu"]
    others = [device["id"] for device in usable if device["kind"] != "cpu"]
    cores = sorted(os.sched_getaffinity(0))
    if others:
        selection = ",".join([*others[:1], *cpus, *others[1:]][:2])
    elif len(cpus) > 1 and len(cores) > 1:
        selection = f"{cpus[0]}@{cores[0]},{cpus[1]}@{cores[1]}"
    else:
        selection = cpus[0]
    found = discovery.open_drivers(selection, folder)
    if len(found) == 1:
        one = found[0]
        names = {"id": "second", "key": "second", "vendor": "second"}
        twin = dataclasses.replace(one.device, resources=frozenset(["second"]), **names)
        found.append(Driver(twin, one.facts, one.context.devices[0], (), one._opening))
        found[1].open()
    return found


@pytest.fixture
def open_runtime(drivers, monkeypatch):
    """Makes runtimes on the two devices, and closes them afterwards."""
    from hetsched.opencl import discovery

    monkeypatch.setattr(discovery, "open_drivers", lambda *_: drivers)
    with validated(), contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(hetsched.Runtime(**options))


@pytest.fixture(params=["shared memory", "separate buffers"])
def rt(request, open_runtime):
    return open_runtime(zero_copy=request.param == "shared memory")


@pytest.fixture
def prog(rt):
    return rt.program(KERNELS)


@pytest.fixture
def limit(drivers, monkeypatch):
    """Makes the first device report less than it has."""

    def change(**facts):
        monkeypatch.setattr(drivers[0], "facts", dataclasses.replace(drivers[0].facts, **facts))

    return change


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
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        processes.append(subprocess.Popen(python_command(code, *args), env=env, text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        with process:
            process.stdin.close()


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    with contextlib.closing(Browser(tmp_path_factory.mktemp("browser"))) as own:
        yield own


@pytest.fixture(scope="session")
def wants_gpu(tmp_path_factory):
    source = Path(__file__).parents[1] / "benchmarks/programs/wants_gpu.c"
    return c_program(source, tmp_path_factory.mktemp("c"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown():
    """A failure stops both of the test's timers, and may leave things that never close."""
    faulthandler.dump_traceback_later(3 * PATIENCE, exit=True, file=sys.__stderr__)


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=1, help="rounds of the tests that take a seed")


def pytest_generate_tests(metafunc):
    marked = any("seed" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "seed" in metafunc.fixturenames and not marked:
        metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))
