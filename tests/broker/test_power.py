import ctypes
import dataclasses
import subprocess

import pytest
from support import device, tool

from hetsched.broker.power import Power
from hetsched.opencl import meters

FAKE_NVML = """
#include <string.h>
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, void **card) {
    return strcmp(id, "0000:01:00.0");
}
int nvmlDeviceGetTotalEnergyConsumption(void *card, unsigned long long *millijoules) {
    static unsigned long long total;
    *millijoules = total += 123000;
    return 0;
}"""


def watts(of, spells, before_each=lambda now: None):
    (power := Power()).add_device(of)
    for now, busy in spells:
        before_each(now)
        power.worked(of.id, busy, now)
    return power.watts[of.id], power.sources[of.id]


def test_a_simulated_card_is_measured_while_it_is_busy_and_else_estimated(tmp_path, monkeypatch):
    subprocess.run(
        [
            tool("cc"),
            "-shared",
            "-fPIC",
            "-Wl,-soname,libnvidia-ml.so.1",
            "-xc",
            "-",
            "-o",
            tmp_path / "nvml.so",
        ],
        input=FAKE_NVML,
        text=True,
        check=True,
    )
    ctypes.CDLL(tmp_path / "nvml.so")
    card = dataclasses.replace(
        device("a", "gpu"), name="GeForce GTX 1080", vendor="nvidia", chip="0000:01:00"
    )
    assert watts(card, [(10, 1), (11, 1)]) == (pytest.approx(123), "NVML")
    assert watts(card, [(10, 1), (11, 0.2)]) == (180, "estimate")
    assert watts(dataclasses.replace(card, chip="0000:02:00"), [(10, 1), (11, 1)]) == (
        180,
        "estimate",
    )


def test_a_simulated_package_is_measured_and_its_counter_may_wrap(tmp_path, monkeypatch):
    monkeypatch.setattr(meters, "POWERCAP", tmp_path)
    assert watts(device("a"), [(10, 1), (11, 1)])[1] == "estimate"
    (zone := tmp_path / "intel-rapl:0").mkdir()
    (zone / "name").write_text("package-0\n")

    def count(now):
        (zone / "energy_uj").write_text(f"{(1 + 40 * now % 450) * 10**6}\n")

    count(0)
    assert watts(device("a"), [(10, 1), (11, 1), (12, 1), (13, 1)], count) == (
        pytest.approx(40),
        "powercap",
    )
