import json

import numpy as np
import pytest
from support import cli, device, in_browser, python

from hetsched.core.records import Run
from hetsched.core.values import Option, Work
from hetsched.history.batches import batches
from hetsched.predict.predictor import Predictor
from hetsched.report.findings import findings

CPU, GPU = device("cpu"), device("gpu", "gpu")
HOSTILE = "</script><b>%{x}"


def run(job, where, arrival, start, end, owner=""):
    times = arrival, start, end, end - start, 0.0, 0.0, 0, 1.0
    return Run(job, Work("k", "k", 1), where.key, "", *times, 0, (), (), ("cpu", "gpu"), owner)


def told(*runs):
    predictor = Predictor([CPU, GPU])
    for where, seconds in ((CPU, 2.0), (GPU, 1.0)):
        predictor.observe(runs[0].work, where.key, "", seconds)
    return " ".join(findings(runs, [CPU, GPU], lambda w, d: predictor.price(w, d, Option(d.id))))


def test_the_findings_give_the_gain_and_the_limit():
    full = told(run(1, GPU, 0, 0, 1), run(2, GPU, 0, 1, 2), run(3, CPU, 0, 0, 2))
    assert (
        "gpu, would have taken about 3" in full
        and "1.50x as fast" in full
        and "only their speed" in full
    )
    pauses = told(run(1, GPU, 0, 0, 1), run(2, GPU, 9, 9, 10))
    assert "nothing was gained" in pauses and "80% of the time nothing was submitted" in pauses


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
    assert "3 jobs took" in out and "1 failed" in out
    for text in (page.read_text(), (tmp_path / "again.html").read_text()):
        assert "FAILED: ValueError: &lt;/script&gt;" in text and HOSTILE not in text
    exports = [cli("history", "export", env=env).stdout.splitlines() for env in (None, elsewhere)]
    assert sorted(exports[0]) == sorted(exports[1])
    assert {"run", "shape", "copies", "counts"} <= {
        next(iter(json.loads(line))) for line in exports[0]
    }


def test_the_latest_batch_of_a_daemon_is_reported_with_its_commands(daemon, tmp_path):
    for name, lines in (("old", "true old\n"), ("new", "true new\nfalse\n")):
        (tmp_path / name).write_text(lines)
        python(
            "from hetsched.cli import main; main()",
            "batch",
            tmp_path / name,
            "--logs",
            tmp_path,
            check=False,
        )
    new, old = (cli("report", *which, "--html", "-").stdout for which in ([], ["last~1"]))
    assert (
        "true new" in new and "exited with 1" in new and "true old" not in new and "true old" in old
    )
    assert '"outcome"' in cli("history", "export").stdout


@pytest.mark.browser
def test_the_timeline_is_drawn_and_zooms(page):
    script = """(() => {
        const plot = document.getElementById('timeline');
        const width = () => plot.querySelector('.barlayer .point path').getBBox().width;
        const before = width(), first = plot.data[0];
        Plotly.relayout(plot, {'xaxis.range': [first.base[0], first.base[0] + first.x[0]]});
        const [from, to] = plot._fullLayout.xaxis.range;
        return [before, to - from, first.x[0],
                [...plot.querySelectorAll('.legendtext')].map(text => text.textContent)];
    })()"""
    before, shown, first, legend = in_browser(page, script)
    assert (
        before > 0 and shown == pytest.approx(first) and {"twice", "copies", "failed"} <= {*legend}
    )


@pytest.mark.browser
def test_a_wide_timeline_is_not_cut_off(page):
    script = """(() => {
        const plot = document.getElementById('timeline');
        plot.style.width = '1100px';
        Plotly.relayout(plot, {width: 1100});
        return [plot.querySelector('.main-svg').getBoundingClientRect().width];
    })()"""
    assert in_browser(page, script) == [1100]
