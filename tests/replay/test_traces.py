import json
import random
from pathlib import Path

import numpy as np
import pytest
from support import KERNELS, cli, python

from hetsched import HetschedError, HetschedWarning
from hetsched.replay import replay
from hetsched.replay.sources import EXAMPLE

DEMOS = Path(__file__).parents[2] / "demos"


def test_a_live_run_replays_from_the_history_and_from_its_trace(open_runtime, tmp_path):
    rt = open_runtime(zero_copy=False)
    prog, chain = rt.program(KERNELS), rt.zeros(4096, np.uint32)
    for _ in range(6):
        prog.bump((4096,), None, chain)
    prog.copy((64,), None, np.zeros(64, np.uint32), np.ones(64, np.uint32), device=rt.devices[0])
    rt.close()
    (run,) = json.loads(cli("history", "runs", "--json").stdout)["runs"]
    assert run["jobs"] == 7
    cli("history", "export", "--run", run["id"][:8], tmp_path / "t.jsonl")
    direct, exported = replay(policies="all"), replay(tmp_path / "t.jsonl", policies="all")
    assert direct.policies == exported.policies
    assert direct.recorded_makespan == pytest.approx(run["seconds"], abs=1e-6)
    for result in direct.policies:
        bumps = [job for job in result.schedule if job.work.name == "bump"]
        assert len(bumps) == 6
        assert all(a.end <= b.start for a, b in zip(bumps, bumps[1:], strict=False))  # noqa: RUF007
        assert [j.device for j in result.schedule if j.work.name == "copy"] == [rt.devices[0].id]


def trace(path, resources, arrays=()):
    """Four independent jobs of a second. The first ran on `b`, with copies at 1 MB/s."""
    lines = [{"format": "hetsched-trace", "version": 1}]
    lines += [
        {"device": {"id": id, "kind": "gpu", "resources": [r]}} for id, r in resources.items()
    ]
    lines.append({"work": {"id": 0, "name": "k", "items": 1}})
    moved = sum(nbytes for _, nbytes, _ in arrays)
    for i in range(4):
        copies = {"moved_bytes": moved, "transfer_seconds": moved / 1e6} if i == 0 else {}
        times = {"arrival": 0, "start": 0, "end": 1 + (i == 0) * moved / 1e6, "kernel_seconds": 1}
        lines.append(
            {"job": {"id": i, "work": 0, "device": "b", "arrays": arrays} | times | copies}
        )
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def test_shared_hardware_runs_one_job_at_a_time(tmp_path):
    apart = replay(trace(tmp_path / "t", {"a": "x", "b": "y"}), oracle=True)
    shared = replay(trace(tmp_path / "t", {"a": "x", "b": "x"}), oracle=True)
    assert apart["throughput"].makespan == pytest.approx(2)
    assert shared["throughput"].makespan == pytest.approx(4)
    assert apart.predicted_share == apart["throughput"].predicted_share == 0.5


def test_an_array_is_copied_once_to_each_device(tmp_path):
    path = trace(tmp_path / "t", {"b": "y"}, [[1, 500_000, False]])
    result = replay(path, devices="b,b", policies="round-robin", oracle=True)
    seconds = sorted(job.seconds for job in result["round-robin"].schedule)
    assert seconds == pytest.approx([1, 1, 1.5, 1.5], rel=1e-3)


def test_a_cut_off_trace_loads_with_a_warning_and_a_damaged_one_does_not(tmp_path):
    text, path = EXAMPLE.read_text(), tmp_path / "t.jsonl"
    path.write_text(text[:-20])
    with pytest.warns(HetschedWarning, match="cut off"):
        assert replay(path).jobs == replay(EXAMPLE).jobs - 1
    path.write_text(text.replace('"kind":"cpu"', '"kind":3'))
    with pytest.raises(HetschedError, match="line 2"):
        replay(path)
    path.write_text(text.replace('"version":1', '"version":99'))
    with pytest.raises(HetschedError, match="Upgrade"):
        replay(path)


def test_replay_works_straight_after_installing_and_without_opencl():
    code = "import sys, hetsched; print(hetsched.replay.replay().jobs, 'pyopencl' in sys.modules)"
    assert python(code).stdout.split() == ["120", "False"]
    assert "example trace" in cli("replay").stderr


def test_a_users_policy_by_module_and_by_entry_point(tmp_path):
    info = tmp_path / "mine-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[hetsched.policies]\nmine = own_policy:LongestFirst\n")
    names = "mine,own_policy:LongestFirst"
    output = cli("replay", "--policy", names, "--json", env={"PYTHONPATH": f"{tmp_path}:{DEMOS}"})
    by_entry_point, by_module = json.loads(output.stdout)["policies"]
    assert by_entry_point["makespan"] == by_module["makespan"]


@pytest.mark.parametrize("seed", range(4))
def test_no_policy_beats_the_bound_and_throughput_learns_to_near_it(tmp_path, seed):
    rng, rows = random.Random(seed), ["kernel,size,device,device_kind,seconds"]
    for kernel in range(12):
        base, gain = 10 ** rng.uniform(-8, -7), 2 ** rng.uniform(-2, 4)
        for size in (10**4, 10**5):
            rows.append(f"k{kernel},{size},host,cpu,{base * size * gain:.9f}")
            rows.append(f"k{kernel},{size},card,gpu,{base * size:.9f}")
    (tmp_path / "t.csv").write_text("\n".join(rows))
    result = replay(tmp_path / "t.csv", policies="all", batch=64, batches=6, seed=seed)
    for policy in result.policies:
        pairs = zip(policy.batch_makespans, result.batch_bounds, strict=True)
        assert all(makespan >= bound * (1 - 1e-9) for makespan, bound in pairs)
    assert result["throughput"].batch_makespans[-1] < 1.1 * result.batch_bounds[-1]


@pytest.mark.browser
def test_the_page_and_the_chrome_trace_show_every_job_and_keep_names_as_text(tmp_path, browser):
    name = "<img src=x onerror=alert(1)></title></svg>[red]\x1b[2J"
    path, page, chrome = tmp_path / "t.jsonl", tmp_path / "r.html", tmp_path / "r.json"
    path.write_text(EXAMPLE.read_text().replace('"matmul"', json.dumps(name)))
    cli("replay", path, "--policy", "throughput,dmda", "--html", page, "--perfetto", chrome)
    seen = browser.open(page)(
        """({images: document.images.length, text: document.body.innerText,
            circles: document.querySelectorAll('circle').length,
            tops: [...document.querySelectorAll('figure .chart')]
                .map(s => s.getBoundingClientRect().top)})"""
    )
    assert (seen["images"], seen["circles"]) == (0, 240)
    assert "throughput wins. It ends" in seen["text"] and "than dmda, since" in seen["text"]
    assert name[:-4] in seen["text"]
    assert seen["tops"][0] == seen["tops"][1] < seen["tops"][2]
    events = [
        event for event in json.loads(chrome.read_text())["traceEvents"] if event["ph"] == "X"
    ]
    assert len(events) == 240
    assert name in {event["name"] for event in events}


def test_deadlines_and_watts_are_replayed():
    options = [
        "--example",
        "--oracle",
        "--batch",
        64,
        "--deadlines",
        1,
        "--watts",
        "cpu=10",
        "--json",
    ]
    result = json.loads(
        cli("replay", *options, "--policy", "throughput,earliest-finish,energy=1").stdout
    )
    heeding, ignoring, frugal = result["policies"]
    assert (
        result["deadlines"] == 64 and 2 * heeding["missed_deadlines"] < ignoring["missed_deadlines"]
    )
    assert frugal["joules"] < heeding["joules"] <= 10 * len(result["devices"]) * heeding["makespan"]
