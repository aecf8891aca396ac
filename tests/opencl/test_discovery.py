import dataclasses
import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, python

from hetsched import UsageError
from hetsched.opencl import discovery, icd
from hetsched.opencl.identity import name_devices
from hetsched.opencl.selectors import Selector, format_cores, parse_selectors

CORES = sorted(os.sched_getaffinity(0))


def cpu_of(machine):
    """PoCL if it is there, since it can be told to show twins and limits."""
    cpus = [device for device in machine[0] if device["kind"] == "cpu"]
    return max(cpus, key=lambda device: device["vendor"] == "pocl")


def test_selectors():
    assert parse_selectors(" GPU , cpu@0-2,5,pocl @ 7,") == [
        Selector("gpu"),
        Selector("cpu", (0, 1, 2, 5)),
        Selector("pocl", (7,)),
    ]


@pytest.mark.parametrize("text", ["cpu@", "cpu@3-1", "cpu@x", "@1", "cpu@0-99999999", "a b", 3])
def test_bad_selectors(text):
    with pytest.raises(UsageError, match="cpu@0-5"):
        parse_selectors(text)


@given(st.sets(st.integers(0, 40), min_size=1))
def test_cores_survive_formatting(cores):
    assert parse_selectors(f"cpu@{format_cores(cores)}")[0].cores == tuple(sorted(cores))


def test_ids_survive_reordering_and_versions_and_one_chip_counts_once(drivers):
    def gpu(platform, name, address):
        return dataclasses.replace(
            drivers[0].facts, kind="gpu", platform=platform, name=name, address=address, uuid=""
        )

    def named(version, step):
        facts = [
            gpu("AMD APP", "Radeon Pro", "0000:0b:00"),
            gpu("AMD APP", "Radeon Pro", "0000:03:00"),
            gpu("rusticl", f"Radeon Pro (radeonsi, LLVM {version}, DRM 3.5)", ""),
        ]
        return {d.id: d.resources for d in name_devices(facts[::step])}

    devices = named("15.0.6", 1)
    assert devices == named("17.0.1", -1)
    assert devices["amd-radeon-pro"] == devices["rusticl-radeon-pro"] != devices["amd-radeon-pro-2"]


def test_libraries_in_the_environment_or_without_an_icd_file_are_found(tmp_path, monkeypatch):
    (tmp_path / "etc/OpenCL/vendors").mkdir(parents=True)
    (tmp_path / "etc/OpenCL/vendors/x.icd").write_text("/placeholder/lib/libvendor.so\n")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libvendor.so").touch()
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path))
    monkeypatch.delenv("OCL_ICD_VENDORS", raising=False)
    monkeypatch.setattr(icd, "UNREGISTERED_LIBRARIES", ("libm.so.6", "libabsent.so.1"))
    assert icd.driver_libraries()[1][-2:] == [str(tmp_path / "lib/libvendor.so"), "libm.so.6"]


def test_the_cpu_leaves_a_core_beside_a_gpu():
    assert discovery._default_cores((0, 1, 2), [], gpu=True) == (0, 1)
    assert discovery._default_cores((0, 1, 2), [], gpu=False) == (0, 1, 2)
    assert discovery._default_cores((0, 1, 2), [Selector("cpu")], gpu=True) == (0, 1, 2)


def test_import_touches_no_driver_and_starts_no_thread():
    python("""
        import sys, threading, hetsched
        assert threading.active_count() == 1
        assert not {"pyopencl", "clang", "scipy", "sklearn", "sqlite3"} & set(sys.modules)
    """)


@pytest.mark.parametrize("command", ["devices", "demo"])
def test_no_driver_gives_one_line_that_says_what_to_install(tmp_path, command):
    errors = cli(command, env={"OCL_ICD_VENDORS": str(tmp_path)}, status=2).stderr.splitlines()
    assert errors[-1].startswith("error: No usable OpenCL device") and "Install" in errors[-1]


def test_a_failed_smoke_test_is_cached_and_shown_until_rechecked(home):
    path = home / "probes.json"
    verdicts = json.loads(path.read_text())
    path.write_text(
        json.dumps({k: v | {"problem": "unknown target CPU"} for k, v in verdicts.items()})
    )
    assert "is unusable: unknown target CPU" in cli("devices").stdout
    assert "unknown target CPU" in python("import hetsched; hetsched.Runtime()", check=False).stderr
    assert "ready" in cli("devices", "--recheck").stdout


def test_unpinned_cpu_runtimes_are_one_resource(machine):
    cpus = {device["id"] for device in machine[0] if device["kind"] == "cpu"}
    for device in machine[0]:
        if device["id"] in cpus:
            assert {device["id"], *device["shares_hardware_with"]} >= cpus


def test_pinning_confines_the_kernel_and_is_fixed_for_the_process(machine):
    for cpu in (device for device in machine[0] if device["kind"] == "cpu"):
        python(
            """
            import os, sys, pathlib, threading, numpy as np, pytest, hetsched, support
            id, core, other = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
            def ticks():
                tasks = pathlib.Path("/proc/self/task").iterdir()
                stats = {int(t.name): (t / "stat").read_text() for t in tasks}
                return {t: int(stat.rpartition(")")[2].split()[11]) for t, stat in stats.items()}
            with hetsched.Runtime(f"{id}@{core}") as rt:
                spin = rt.program(support.KERNELS).spin
                y = np.zeros(2, np.uint32)
                spin((64,), (1,), y, np.uint32([1])).result()
                before = ticks()
                spin((64,), (1,), y, np.uint32([3_000_000])).result(support.PATIENCE)
                busy = [t for t, n in ticks().items() if n - before.get(t, 0) > 5]
                # The completion thread is confined only while it waits in the driver.
                lent = [t.native_id for t in threading.enumerate() if "completions" in t.name]
                assert busy and all(os.sched_getaffinity(t) == {core} or t in lent for t in busy)
            if other != core:
                with pytest.raises(hetsched.UsageError, match="first discovery"):
                    hetsched.Runtime(f"{id}@{other}")
            """,
            *(cpu["id"], CORES[-1], CORES[0]),
        )


def test_timings_for_other_cores_or_threads_are_filed_apart(machine):
    cpu = cpu_of(machine)
    script = "import hetsched, sys; print(hetsched.Runtime(sys.argv[1]).devices[0].key)"
    one_thread = {"POCL_CPU_MAX_CU_COUNT": "1", "DPCPP_CPU_NUM_CUS": "1"}
    keys = {
        python(script, cpu["id"]).stdout,
        python(script, cpu["id"], env=one_thread).stdout,
        python(script, f"{cpu['id']}@{CORES[0]}").stdout,
    }
    assert len(keys) == (3 if len(CORES) > 1 else 1)


def test_twins_get_their_own_ids_and_builds(machine):
    cpu = cpu_of(machine)
    driver = "pthread" if "pthread" in cpu["name"] else "cpu"
    result = python(
        """
        import sys, numpy as np, hetsched, support
        with hetsched.Runtime(sys.argv[1]) as rt:
            y = np.zeros(4, np.uint32)
            for device in rt.devices:
                job = rt.program(support.KERNELS).bump((4,), None, y, device=device.id)
                job.result()
                print(job.device.id, y[0])
        """,
        cpu["vendor"],
        env={"POCL_DEVICES": f"{driver} {driver}"},
    )
    twins = ["pocl-cpu 1", "pocl-cpu-2 2"] if cpu["vendor"] == "pocl" else [f"{cpu['id']} 1"]
    assert result.stdout.splitlines() == twins


def test_a_driver_that_came_too_late_is_warned_of():
    result = python(
        """
        import contextlib, pyopencl, hetsched
        with contextlib.suppress(pyopencl.Error):
            pyopencl.get_platforms()
        with contextlib.suppress(hetsched.DeviceError):
            hetsched.Runtime()
        """
    )
    in_environment = any(lib.startswith(sys.prefix) for lib in icd.driver_libraries()[1])
    assert ("create the Runtime first" in result.stderr) or not in_environment


def test_unknown_devices_and_cores_are_named():
    assert "This machine has" in cli("devices", "--devices", "fpga", status=2).stderr
    assert "may use only cores" in cli("devices", "--devices", "cpu@8000", status=2).stderr


def test_a_runtime_installed_under_another_prefix_is_found(machine, tmp_path):
    venv.create(tmp_path / "env")
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "other.pth").write_text(
        f"{sysconfig.get_path('purelib')}\n{Path(__file__).parents[2]}"
    )
    command = [tmp_path / "env/bin/python", "-m", "hetsched", "devices", "--json"]
    listing = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert {d["id"] for d in listing["devices"]} >= {d["id"] for d in machine[0]}
