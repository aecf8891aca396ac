import math
import random
from pathlib import Path

import msgspec
import pytest
import support
from support import device

import hetsched
from hetsched.opencl.hardware import registers_in
from hetsched.predict import catalogue, correction, models
from hetsched.predict.models import gpuperf, hong_kim
from hetsched.predict.occupancy import occupancy
from hetsched.profiling.calibration import SOURCE, fitted_profile, probes
from hetsched.profiling.profiles import gpu_profile

KERNELS = Path(__file__).parents[2] / "benchmarks/kernels/gpu_kernels.cl"
PAPER = hong_kim.Machine(1.0, 80, 16, 420, 10, 4)
C2050 = gpuperf.Machine(1.15, 144, 14, 32, 4, 440, 20, 18, 64)


def test_hong_and_kims_worked_example():
    result = hong_kim.hong_kim(PAPER, hong_kim.Launch(80, 128, 5, 27, 0, 6, barriers=6))
    assert result == (50728.1875, 2.28125, 20, 2)
    assert result.cycles == pytest.approx(50738, rel=1e-3)


@pytest.mark.parametrize(
    ("launch", "cycles", "case"),
    [
        ((16, 64, 1, 27, 6, 0), 2674, 1),
        ((80, 128, 5, 100, 6, 0), 8900, 3),
        ((80, 128, 5, 1000, 1, 0), 62199, 2),
        ((80, 128, 5, 100, 0, 0), 8000, 3),
    ],
)
def test_hong_and_kims_other_cases(launch, cycles, case):
    result = hong_kim.hong_kim(PAPER, hong_kim.Launch(*launch))
    assert (round(result.cycles), result.case) == (cycles, case)


def test_gpuperfs_vectors():
    launch = gpuperf.Launch(1400, 16, 100, 10, miss_ratio=0.5, hit_latency=18)
    result = gpuperf.gpuperf(C2050, launch)
    assert result[:7] == pytest.approx((16569.79, 11250, 0, 15866.67, 10546.875, 16, 16), abs=0.01)
    assert round(gpuperf.gpuperf(C2050, launch._replace(barriers=1)).cycles) == 292850
    scattered = launch._replace(transactions=32, miss_ratio=1, hit_latency=0)
    assert round(gpuperf.gpuperf(C2050, scattered).cycles) == 71370


@pytest.mark.parametrize(
    ("launch", "groups"),
    [
        ((256, 32, 0), 8),
        ((256, 33, 0), 6),
        ((96, 40, 0), 16),
        ((128, 32, 16384), 13),
        ((1024, 65, 0), 0),
    ],
)
def test_occupancy_on_hopper(launch, groups):
    assert occupancy(catalogue.shipped("h100"), *launch).groups == groups


@pytest.mark.parametrize("name", catalogue.shipped_names())
def test_each_profile_says_where_its_figures_come_from_and_survives_a_file(name, tmp_path):
    profile = catalogue.shipped(name)
    figures = [f for f in profile.__struct_fields__ if isinstance(getattr(profile, f), int | float)]
    defaults = {field.name: field.default for field in msgspec.structs.fields(profile)}
    assert (
        {f for f in figures if getattr(profile, f) != defaults[f]}
        <= set(profile.origins)
        <= {*figures}
    )
    (tmp_path / "p.toml").write_text(catalogue.profile_text(profile), "utf-8-sig")
    launch = (KERNELS, "tiled_rows", (512, 512), (16, 16), {"n": 512})
    shipped, copied = (hetsched.explain(*launch, where) for where in (name, tmp_path / "p.toml"))
    assert copied.seconds == pytest.approx(shipped.seconds, rel=1e-3)
    assert shipped.flops / shipped.seconds < shipped.peak_flops_per_second
    split = shipped.split
    assert sum(split.values()) - 2 * split["overlap"] == pytest.approx(shipped.seconds)


def test_a_gpu_is_matched_by_name_or_else_described_by_its_properties():
    figures = {"architecture": "hopper", "sms": 66, "clock_mhz": 1500.0, "local_per_group": 49152}
    known = gpu_profile(device("NVIDIA H100 PCIe", "gpu"), figures | {"sms": 114})
    assert (known.bandwidth_gbs, known.origins["bandwidth_gbs"]) == (2000, "published")
    unknown = gpu_profile(device("NVIDIA Z9", "gpu"), figures)
    assert (unknown.sms, unknown.clock_mhz, unknown.origins["bandwidth_gbs"]) == (
        66,
        1500,
        "assumed",
    )
    assert catalogue.matching("GeForce GTX 1080 Ti") is None


def test_registers_are_read_from_a_build_log():
    log = """ptxas info    : Compiling entry function 'a' for 'sm_90'
        ptxas info    : Function properties for a
        ptxas info    : Used 12 registers, used 0 barriers
        ptxas info    : Compiling entry function 'b_2' for 'sm_90'
        ptxas info    : Used 40 registers, 16 bytes smem"""
    assert registers_in(log) == {"a": 12, "b_2": 40}


def test_calibration_recovers_a_simulated_gpu():
    truth = catalogue.revised(
        catalogue.shipped("a100"), "measured", bandwidth_gbs=600.0, issue_cost=2.0
    )
    gpu = hetsched.Device("g", "g", "gpu", frozenset(), "g", max_work_group_size=1024)
    counted = [
        hetsched.explain(SOURCE, name, size, local or None, {"n": n}, "a100").counts
        for name, size, local, n in probes(gpu)
    ]
    guess = catalogue.revised(catalogue.shipped("a100"), "assumed", bandwidth_gbs=1555.0)
    profile = fitted_profile(guess, [(counts, models.seconds(counts, truth)) for counts in counted])
    for kernel in ("add_rows", "tiled_rows"):
        counts = hetsched.explain(
            KERNELS, kernel, (4096, 4096), (16, 16), {"n": 4096}, "a100"
        ).counts
        assert models.seconds(counts, profile) == pytest.approx(
            models.seconds(counts, truth), rel=0.2
        )


def test_the_correction_follows_similar_kernels_and_doubts_strange_ones():
    rng = random.Random(0)

    def example(i, share):
        estimate = correction.Estimate(1.0, (share + rng.gauss(0, 0.03), 1 - share, 0.0))
        return correction.Example(
            f"k{i}", estimate, (4.0 if share else 0.5) * rng.uniform(0.9, 1.1)
        )

    learned = correction.train([example(i, i % 2) for i in range(12)])
    (slow, sure), (quick, _), (_, unsure) = map(learned, [(1, 0, 0), (0, 1, 0), (0, 0, 3)])
    assert (math.exp(slow), math.exp(quick)) == pytest.approx((4, 0.5), rel=0.15)
    assert unsure > 2 * sure


ACCUMULATORS = """kernel void k(global float *y, global const float *x) {
    float sum[R] = {0};
    for (int k = 0; k < 512; k++)
        for (int r = 0; r < R; r++) sum[r] = sum[r] * x[k] + r;
    for (int r = 0; r < R; r++) y[r * get_global_size(0) + get_global_id(0)] = sum[r];
}"""


def accumulating(count, device, group=128):
    launch = (ACCUMULATORS, None, group << 13, group, {}, device, f"-DR={count}")
    return hetsched.explain(*launch, compiler=False)


def test_private_arrays_take_registers_until_they_spill():
    few, many, spilled = (accumulating(count, "rtx-3090") for count in (8, 128, 400))
    assert many.registers - few.registers == 120 and many.occupancy < few.occupancy
    assert spilled.seconds / 400 > 2 * many.seconds / 128
    assert "spill" in spilled.advice[0].text


def test_a_group_of_32_wastes_half_of_a_wavefront_of_64():
    def issue(device, group):
        return accumulating(8, device, group).limits["instruction issue"] / group

    assert issue("mi250x", 32) / issue("mi250x", 64) > 1.8
    assert issue("a100", 32) / issue("a100", 64) < 1.1


def test_an_assumed_profile_has_a_wider_interval_than_a_fitted_one():
    fitted, assumed = (accumulating(8, name) for name in ("a100-pcie", "h100"))
    assert assumed.high / assumed.seconds > 1.2 * fitted.high / fitted.seconds


@pytest.mark.parametrize(
    "name", ["a100", "rtx-3090", "h100", "mi250x", "w6600", "w7800", "gtx-980"]
)
def test_a_plain_copy_gets_most_of_the_bandwidth(name):
    result = hetsched.explain(support.KERNELS, "copy", 1 << 27, 256, device=name)
    assert 0.5 < (8 << 27) / result.seconds / result.peak_bytes_per_second < 1
