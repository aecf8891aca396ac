import json
import sys
from pathlib import Path

import numpy as np
import pytest
from platform_support import on_platform
from support import cli, device

from hetsched.core.records import Run
from hetsched.core.values import Work
from hetsched.history.journal import Invocation
from hetsched.history.records import Session, Shape
from hetsched.history.store import Store
from hetsched.history.subjects import Subject, batches, find, of_runs
from hetsched.home import host_folder
from hetsched.report.account import Account

CPU, GPU = device("cpu"), device("gpu", "gpu")
SESSION, WORK = Session("s", 0.0, "throughput", (CPU, GPU)), Work("k", "k", 1)
HOSTILE = "</script><b>%{x}"
SCRIPT = Path(__file__).parents[2] / "demos/plain_pyopencl.py"


def run(job, where, arrival, start, end, owner=""):
    times = arrival, start, end, end - start, 0.0, 0.0, 0, 1.0
    return Run(job, WORK, where.key, "", *times, 0, (), (), ("cpu", "gpu"), owner)


def told(runs, **seconds):
    shapes = [Shape(WORK, "", device(id).key, len(own), own, 0) for id, own in seconds.items()]
    account = Account(of_runs(SESSION, runs), shapes)
    return account.verdict.gain, " ".join(account.findings)


def report(*args):
    return json.loads(cli("report", *args, "--json").stdout)


def test_a_gain_needs_measured_times_on_every_device():
    runs = [run(1, GPU, 0, 0, 1), run(2, GPU, 0, 1, 2), run(3, CPU, 0, 0, 2)]
    gain, text = told(runs, cpu=[2.0, 2.0], gpu=[0.9, 1.0, 1.2])
    assert gain == ("gpu", *map(pytest.approx, (3.0, 1.5, 1.35, 1.8)))
    assert "1.50x as fast (1.35x to 1.80x)" in text
    gain, text = told(runs[:2], gpu=[1.0, 1.0])
    assert gain is None and "unknown" in text and "HETSCHED_DEVICES=DEVICE" in text


def test_pauses_count_on_both_sides():
    runs = [run(1, GPU, 0, 0, 1), run(2, GPU, 9, 9, 10)]
    gain, text = told(runs, cpu=[2.0, 2.0], gpu=[1.0, 1.0])
    assert gain.speedup == pytest.approx(1) and "80% of the time the program did other" in text


def test_a_command_is_compared_with_its_own_runs_on_each_device():
    def ran(seconds, *used, **more):
        about = {"work": "w", "offered": used, "used": used, "status": 0} | more
        return Invocation("id", "t", "alone", 0.0, seconds, working_seconds=seconds, **about)

    own = ran(2.0, "cpu", "gpu", per_launch=True)
    others = [own, ran(9.0, "cpu"), ran(4.0, "cpu"), ran(5.0, "gpu"), ran(0.1, "gpu", status=1)]
    subject = Subject(None, [], 0.0, 2.0, own)
    assert "`alone` twice with gpu for" in Account(subject, [], others).verdict.lines[0]
    others += [ran(6.0, "gpu"), ran(0.1, "gpu", work="other")]
    assert Account(subject, [], others).verdict.gain == ("cpu", 4.0, 2.0, 2.0, 4.5)


def test_a_daemons_batches_are_told_apart():
    runs = [run(1, GPU, 0, 0, 5, "a"), run(2, CPU, 1, 1, 2, "b"), run(3, GPU, 6, 6, 7, "c")]
    runs += [run(4, GPU, 20, 20, 21, "c"), run(5, GPU, 2000, 2000, 2001, "c")]
    assert [[r.job for r in batch] for batch in batches(runs)] == [[1, 2], [3, 4], [5]]


@pytest.fixture
def page(open_runtime, tmp_path):
    def failing(queue):
        raise ValueError(HOSTILE)

    failing.__name__ = HOSTILE
    rt = open_runtime(zero_copy=False)
    twice = rt.program("kernel void twice(global float *a) { a[get_global_id(0)] *= 2; }").twice
    for split in (False, True):
        twice((1 << 16,), (64,), np.ones(1 << 16, np.float32), split=split).result()
    rt.submit(failing).exception()
    path = rt.report(tmp_path / "run.html")
    rt.close()
    return path


def test_the_history_gives_the_same_page_and_carries_failures_through_an_export(page, tmp_path):
    cli("history", "export", tmp_path / "all.jsonl")
    elsewhere = {"HETSCHED_HOME": str(tmp_path / "elsewhere")}
    assert "no jobs" in cli("report", env=elsewhere, status=2).stderr
    cli("history", "import", tmp_path / "all.jsonl", env=elsewhere)
    out = cli("report", "--html", tmp_path / "again.html", env=elsewhere).stdout
    assert "3 jobs ran" in out and "1 failed" in out and "1 split" in out
    for text in (page.read_text(), (tmp_path / "again.html").read_text()):
        assert "FAILED: ValueError: &lt;/script&gt;" in text and HOSTILE not in text
    exports = [cli("history", "export", env=env).stdout.splitlines() for env in (None, elsewhere)]
    assert sorted(exports[0]) == sorted(exports[1])
    assert {"run", "shape", "copies", "counts"} <= {
        next(iter(json.loads(line))) for line in exports[0]
    }


def test_the_last_command_is_reported_however_it_ended(daemon, tmp_path):
    (tmp_path / "list").write_text("true old\nfalse\n")
    cli("batch", tmp_path / "list", "--logs", tmp_path, status=1)
    cli("run", "--", "sleep", "0.2")
    cli("run", "--per-launch", "--", "sh", "-c", "exit 7", status=7)
    cli("run", "--", "no-such-program", status=127)
    missing, early, sleep, batch = (report(f"last~{back}") for back in range(4))
    assert missing["exit_status"] == 127 and "no-such-program" in missing["command"]
    assert (early["exit_status"], early["rows"]) == (7, [])
    assert [row["name"] for row in sleep["rows"]] == ["sleep 0.2"] and sleep["seconds"] > 0.2
    assert sleep["gain"] is None and "No job used OpenCL" in str(sleep["findings"])
    remarks = {row["name"]: row["remarks"] for row in batch["rows"]}
    assert remarks == {"line 1: true old": [], "line 2: false": ["failed: it exited with 1"]}
    assert "goes back to last~3" in cli("report", "last~4", status=2).stderr
    assert '"outcome"' in cli("history", "export").stdout


def test_what_ran_beside_a_command_is_left_out(daemon, spawn):
    code = "from hetsched.cli import main; main()"
    earlier = spawn(code, "run", "--cpus", "1", "--", "sh", "-c", "echo; read line; true")
    earlier.stdout.readline()
    cli("run", "--per-launch", "--", sys.executable, SCRIPT, 1)
    earlier.communicate("\n")
    found = report()
    assert str(SCRIPT) in found["command"] and len(found["rows"]) == 2 and found["gain"] is None
    assert "hetsched run --devices DEVICE --" in str(found["findings"])
    runs = [json.loads(line).get("run") for line in cli("history", "export").stdout.splitlines()]
    launches = [
        run
        for run in runs
        if run and "global_size" in str(run) and "sh" not in run.get("title", "")[:12]
    ]
    assert any(run["build_seconds"] for run in launches) and all(run["why"] for run in launches)


@pytest.mark.browser
def test_the_timeline_is_drawn_and_zooms(page, browser):
    width = "document.querySelector('.zooms rect').getBoundingClientRect().width"
    before = browser.open(page)(width)
    browser("document.querySelector('select').value = '10x'")
    assert before > 0 and browser(width) == pytest.approx(10 * before, rel=0.1)
    assert {"twice", "copies", "failed"} <= set(
        browser("document.body.textContent").split()
    ) and HOSTILE in browser.text
    assert browser("document.scripts.length") == 0


TURNS = """
slow = "for (int i = 0; i < %d; i++) y[get_global_id(0)] = y[get_global_id(0)] * 3 + 1;" % rounds
a, b = (kernel("kernel void %s(global volatile uint *y) { %s }" % (name, slow)) for name in "ab")
y = buffer(np.zeros(64, "u4"))
for _ in range(count):
    a(queue, (64,), None, y), b(queue, (64,), None, y)
read(y)
"""


@pytest.mark.parametrize(("rounds", "count"), [(1, 5000), (100_000, 40)])
def test_launches_in_one_queue_fit_into_their_run(daemon, rounds, count):
    on_platform(f"rounds, count = {rounds}, {count}" + TURNS, "--no-split")
    found, runs = report(), find(Store(host_folder()), None).runs
    assert [row["launches"] for row in found["rows"]] == [count, count]
    assert sum(sum(row["devices"].values()) for row in found["rows"]) < found["seconds"]
    assert "side by side" not in str(found["findings"])
    assert 1 <= sum(bool(run.build_seconds) for run in runs) <= 2


def test_a_record_with_gaps_says_so():
    def findings(runs, is_cut=False):
        own = Invocation("i", "hetsched run", "", 0.0, 9.0, 0, per_launch=True, launches=3)
        return " ".join(Account(Subject(SESSION, runs, 0.0, 9.0, own, (), is_cut), []).findings)

    runs = [run(job, GPU, job, job, job + 1) for job in range(3)]
    assert "record" not in findings(runs) and "of the time" in findings(runs)
    assert "has 1 of its 3 launches" in (text := findings(runs[:1])) and "of the time" not in text
    assert "older than the latest" in (text := findings([], True)) and "user's" not in text
