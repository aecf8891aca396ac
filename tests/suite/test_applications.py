import json
import os
import subprocess
from pathlib import Path

import pytest
from support import cli, python_command, tool

from hetsched.replay import replay
from hetsched.suite.cases import NAMES, Case

BENCHMARKS = Path(__file__).parents[2] / "benchmarks/library"


@pytest.mark.parametrize("name", NAMES)
def test_each_matches_its_reference_on_each_device_and_across_them(open_runtime, name):
    case, rt = Case(name, "small"), open_runtime(zero_copy=False, policy="round-robin")
    for device in rt.devices:
        assert case.matches(case.submit(rt, device.id).result())
    assert case.matches(result := case.run(rt))
    assert not case.matches(result * 0 + result.flat[0])


@pytest.mark.system
def test_all_are_clean_under_oclgrind_which_does_find_a_race():
    code = """
        import pyopencl as cl
        from benchmarks.library.plain import Plain
        from hetsched.suite.cases import make_cases
        plain = Plain(cl.create_some_context(False))
        print(sum(c.matches(c.run(plain)) for c in make_cases(sizes=["small"])), flush=True)
        source = "kernel void racy(global int *a) { a[0] = get_global_id(0); }"
        racy = cl.Program(plain.queue.context, source).build().racy
        racy(plain.queue, (2,), (2,), plain.empty(1, "i").data)
        plain.queue.finish()"""
    library = next(Path(tool("oclgrind")).parents[1].glob("lib/**/liboclgrind-rt-icd.so"))
    env = {
        "OCL_ICD_VENDORS": str(library),
        "OCLGRIND_DATA_RACES": "1",
        "OCLGRIND_UNIFORM_WRITES": "1",
    }
    env |= {"PYTHONPATH": str(BENCHMARKS), "PYOPENCL_NO_CACHE": "1"}
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    output = subprocess.run(python_command(code), env=os.environ | env, text=True, **merged).stdout
    assert output.startswith(f"{len(NAMES)}\n"), output[:2000]
    assert "data race" in output


@pytest.mark.parametrize("processes", [0, 2])
@pytest.mark.browser
def test_suite_run_writes_a_page_and_a_table_that_replays(tmp_path, home, processes, browser):
    page, table = tmp_path / "s.html", tmp_path / "s.csv"
    options = ["--app", "hotspot,spmv", "--size", "small", "--jobs", 6, "--policy", "throughput"]
    files = ["--html", page, "--table", table, "--processes", processes, "--json"]
    report = json.loads(cli("suite", "run", *options, *files).stdout)
    assert report["correct"] and [run["history"] for run in report["policies"]] == ["cold", "warm"]
    assert all(sum(run["jobs_by_device"].values()) == 6 for run in report["policies"])
    assert replay(table).jobs == 2
    assert browser.open(page)("document.querySelectorAll('figure rect').length") == 12
    assert not (home / "history.sqlite").exists()


@pytest.mark.browser
def test_characterize_names_the_application_nearest_to_a_recorded_kernel(
    open_runtime, tmp_path, browser
):
    with open_runtime() as rt:
        Case("spmv", "small", seed=1).run(rt)
    apps = ["--app", "hotspot,nw,spmv,similarity", "--size", "small", "--clusters", 2]
    result = json.loads(
        cli("suite", "characterize", *apps, "--html", tmp_path / "c.html", "--json").stdout
    )
    assert [(p["name"], p["nearest"]) for p in result["own_kernels"]] == [("multiply", "spmv")]
    assert len(result["representatives"]) == 2 and sum(result["variance"]) >= 0.9
    assert browser.open(tmp_path / "c.html")("document.querySelectorAll('.chart').length") == 4
    assert "Choose from backprop" in cli("suite", "run", "--app", "x", status=2).stderr
