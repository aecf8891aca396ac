import ctypes
import dataclasses

import fake_nvml
import pytest
from support import device, tool

from hetsched.broker.power import Power
from hetsched.opencl import cards, meters


def watts(of, spells, before_each=lambda now: None):
    (power := Power()).add_device(of)
    for now, busy in spells:
        before_each(now)
        power.worked(of.id, busy, now)
    return power.watts[of.id], power.sources[of.id]


def test_a_simulated_card_is_measured_while_it_is_busy_and_else_estimated(tmp_path, monkeypatch):
    fake_nvml.build(tmp_path, tool("cc"))
    variables = fake_nvml.install(tmp_path, tmp_path, [(fake_nvml.uuid_of(0), 1, "A card", -1)])
    monkeypatch.setenv("FAKE_NVML", variables["FAKE_NVML"])
    monkeypatch.setattr("pynvml.nvmlLib", ctypes.CDLL(tmp_path / "libnvidia-ml.so.1"))
    for cached in ("listed", "_started_nvml"):
        monkeypatch.setattr(cards, cached, getattr(cards, cached).__wrapped__)
    card = dataclasses.replace(
        device("a", "gpu"), name="GeForce GTX 1080", vendor="nvidia", chip="0000:10:00"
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
