import contextlib
import os
import pty
import re
import stat
import subprocess
import sys
import time
import urllib.error
import urllib.request
from datetime import datetime
from pathlib import Path

import pytest
from daemon_support import until
from queue_support import listed
from support import PATIENCE, cli

from hetsched import HetschedError
from hetsched.commands import quantities
from hetsched.commands.queue import jobs

RUN = "from hetsched.cli import main; main()"


def test_a_day_with_the_queue(queue, tmp_path):
    script = 'echo "$GREETING|$1|$PWD|$HETSCHED_GRANT" | cut -d"|" -f1-3; test -e ready'
    hostile = "a'; DROP TABLE jobs; \x1b[31m"
    first = cli(
        "submit", "--name", hostile, "--", "sh", "-c", script, "sh", hostile, env={"GREETING": "hi"}
    )
    assert first.stdout == "1\n"
    (tmp_path / "more").write_text(
        "X='1 2' sh -c 'echo $X'\n--priority 2 echo \udcff\n", errors="surrogateescape"
    )
    assert cli("submit", "--after", 1, "--file", "more").stdout == "2\n3\n"
    assert "#1" in cli("wait", 1, 2, 3, status=1).stderr
    found = listed()
    assert [(job["state"], job["exit_status"]) for job in found.values()] == [
        ("failed", 1),
        *[("failed", None)] * 2,
    ]
    assert (
        found[1]["command"][-1] == hostile and found[1]["device"] and "Job 1" in found[2]["reason"]
    )
    assert found[1]["submitted"] <= found[1]["started"] <= found[1]["ended"]
    assert "\x1b" not in (table := cli("queue").stdout) and "3 failed" in table
    (tmp_path / "ready").touch()
    assert "3 jobs" in cli("retry", "--failed").stdout
    cli("wait")
    assert cli("log", 1).stdout == f"hi|{hostile}|{tmp_path}\n"
    assert (
        result := cli("log", 2, "--follow")
    ).stdout == "1 2\n" and "#2 line 1: X='1 2' sh" in result.stderr
    assert {stat.S_IMODE(path.stat().st_mode) for path in (queue.folder, queue.store.path)} == {
        0o700,
        0o600,
    }
    assert jobs.clean(queue, 3600, True) == [] and "3 jobs" in cli("clean").stdout
    assert not list(queue.logs.iterdir()) and b"GREETING" not in queue.store.path.read_bytes()
    assert queue.shell("true") == [4]


def test_bad_requests_queue_nothing(home, tmp_path):
    (tmp_path / "jobs").write_text("true\nno-such-program\n")
    for *args, status, words in [
        ("--file", tmp_path / "jobs", 2, "line 2: Cannot find"),
        ("no-such-program", 127, "Cannot find"),
        ("--after", 7, "true", 2, "no job 7"),
        ("--deadline", "soon", "true", 2, "takes 18:00"),
        ("--memory", "lots", "true", 2, "such as 500M"),
        ("--array", "5-1", "true", 2, "rising ranges"),
        ("--array", "1-999999999999", "true", 2, "100,000 indices"),
        ("--share", "--gpus", 2, "true", 2, "one card"),
    ]:
        assert words in cli("submit", *args, status=status).stderr
    assert listed() == {}


def test_moments_durations_sizes_and_ranges_are_read_as_people_type_them(monkeypatch):
    now = datetime(2031, 5, 4, 12).timestamp()
    for text, day, hour in [
        ("18:00", 4, 18),
        ("9:00", 5, 9),
        ("2h", 4, 14),
        ("+1d 60m", 5, 13),
        ("2031-05-06 07:00", 6, 7),
    ]:
        assert quantities.moment(text, now, "") == datetime(2031, 5, day, hour).timestamp()
    assert [quantities.duration(text, "") for text in ("90", "1.5m", "1M30s")] == [90] * 3
    for text in ("", "25:00", "-5m", "nan", "9" * 400):
        with pytest.raises(HetschedError, match="--at takes"):
            quantities.moment(text, now, "--at")
    assert {quantities.size(text, "") for text in ("1.5G", "1536 MiB", "1610612736")} == {3 << 29}
    assert quantities.ranges(["1-3,7\n8", "0-20:10"], "") == [
        range(1, 4),
        range(7, 8),
        range(8, 9),
        range(0, 21, 10),
    ]


def test_a_duration_is_elapsed_time_also_when_the_clocks_change(queue):
    change = time.gmtime(time.time() + 3600)
    zone = (
        f"A0B,{change.tm_yday - 1}/{change.tm_hour}:{change.tm_min},{(change.tm_yday + 99) % 365}"
    )
    cli("submit", "--hold", "--deadline", "3h", "true", env={"TZ": zone.replace("A0B", "AAA0BBB")})
    assert (job := listed()[1])["deadline"] - job["submitted"] == pytest.approx(3 * 3600, abs=60)


def test_an_array_is_one_line_and_is_told_of_once(queue):
    notify = "echo $HETSCHED_STATE $HETSCHED_JOB $HETSCHED_DONE $HETSCHED_FAILED $KEY >> told"
    script = "echo $HETSCHED_JOB $HETSCHED_INDEX; test $HETSCHED_INDEX != 20"
    ids = cli(
        "submit", "--array", "10-30:10", "--notify", notify, "KEY=k", "sh", "-c", script
    ).stdout
    assert queue.outputs(queue.shell("echo [$HETSCHED_INDEX]", after_any=ids)) == ["[]"]
    assert cli("log", ids).stdout == "1 10\n2 20\n3 30\n"
    until(lambda: Path("told").exists() and Path("told").read_text())
    table = cli("queue").stdout.splitlines()
    assert table[1].startswith("1-3  failed") and "2 done, 1 failed" in table[1] and not table[3]
    cli("retry", 2), cli("wait", "1-9", status=1)
    until(lambda: Path("told").read_text() == "failed 2 2 1 k\n" * 2)
    assert "empty" in cli("wait", "", status=2).stderr


def test_waiting_jobs_can_be_held_edited_and_put_off(queue, daemon, tmp_path):
    device = daemon.status()["devices"][0]["id"]
    lines = [f"--hold --devices {device} --name n{n} sh -c 'echo {n} >> order'\n" for n in (1, 2)]
    (tmp_path / "jobs").write_text("".join(lines) + "--at 1h --time 2h --cpus 1 true\n")
    cli("submit", "--file", "jobs")
    assert "2 held, 1 waiting" in cli("queue").stdout and "It is held" in cli("why", 1).stdout
    late = until(lambda: (job := listed()[3])["expected_end"] and job)
    assert late["expected_start"] == pytest.approx(late["at"], abs=5)
    assert late["expected_end"] - late["expected_start"] == pytest.approx(7200, rel=0.01)
    assert "can have" in cli("edit", 3, "--cpus", 4000, status=2).stderr
    cli("edit", 2, "--priority", 5), cli("release", "1-2"), cli("edit", 3, "--at", "1s")
    cli("wait")
    assert Path("order").read_text() == "2\n1\n"
    assert queue.entry(3).started >= queue.entry(3).request.at
    assert "has started or ended" in cli("hold", 1, status=2).stderr


def test_wait_shows_progress_on_a_terminal(queue, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    queue.shell("until [ -e go ]; do sleep 0.05; done")
    reader, terminal = pty.openpty()
    with os.fdopen(reader, "rb", 0) as screen, os.fdopen(terminal, "wb") as errors:
        waiting = subprocess.Popen([sys.executable, "-c", RUN, "wait"], stderr=errors)
        shown = b""
        while b"0 of 1 ended" not in shown:
            shown += screen.read(1 << 16)
        Path("go").touch()
        assert waiting.wait(PATIENCE) == 0


def test_deadlines_go_first_and_a_hopeless_one_is_warned_of(queue, daemon, connect, tmp_path):
    (holder := connect()).ask(1, device := holder.devices[0])
    holder.read()
    queue.shell("echo a >> order", "echo b >> order", devices=device)
    queue.shell("echo c >> order", devices=device, deadline="1h")
    assert (
        "unlikely to meet" in cli("submit", "--devices", device, "--deadline", "1s", "true").stderr
    )
    assert all(job["expected_end"] > job["expected_start"] for job in listed().values())
    until(lambda: daemon.status()["waiting_jobs"] == 4)
    holder.send("release", id=1)
    jobs.wait(queue, [])
    assert (tmp_path / "order").read_text().split() == ["c", "a", "b"]


def test_a_job_can_be_placed_launch_by_launch(queue, wants_gpu):
    (ended,) = jobs.wait(queue, queue.shell(f"{wants_gpu} hash 9", per_launch=True))
    (later,) = queue.shell(f"{wants_gpu} hash 9", per_launch=True, at="1h")
    job = until(lambda: (job := listed()[later])["expected_end"] and job)
    assert job["expected_end"] - job["expected_start"] == pytest.approx(
        listed()[1]["seconds"], 0.01
    )
    assert (ended.state, ended.launches) == ("done", 1) and "hetsched (" in queue.log(
        ended.id, 1
    ).read_text()


@pytest.mark.browser
def test_the_page_is_live_and_behind_its_token_and_the_metrics_agree(queue, daemon, spawn, browser):
    hostile = "<img src=x onerror=alert(1)>"
    (first,) = queue.shell("exec sleep 600", name=hostile)
    queue.shell("true", after=first)
    until(lambda: daemon.running() and queue.entry(first).state == "running")
    url = spawn(RUN, "top", "--web").stdout.readline().strip()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for wrong, data, code in (
        (url[:-1], None, 403),
        (url.partition("?")[0], None, 403),
        (url, b"x", 501),
    ):
        with pytest.raises(urllib.error.HTTPError, match=str(code)):
            direct.open(wrong, data, PATIENCE)
    metrics = dict(
        line.rsplit(" ", 1)
        for line in cli("daemon", "status", "--prometheus").stdout.splitlines()
        if line[0] != "#"
    )
    assert (
        sum(
            float(value)
            for name, value in metrics.items()
            if name.startswith("hetsched_device_busy{")
        )
        == 1
    )
    browser.open(url)
    until(lambda: "1 running, 1 waiting" in browser.text)
    until(lambda: browser("document.body.dataset.updated"))
    assert browser("[document.images.length, notice.textContent]") == [0, ""]
    assert hostile in browser.text and "Use by user" in browser.text
    assert browser("document.querySelectorAll('rect').length")


def test_a_bare_wait_tells_once_of_a_job_that_had_failed_before_it(queue):
    cli("submit", "--", "false")
    until(lambda: '"failed"' in cli("queue", "--json").stdout)
    assert "#1" in cli("wait", status=1).stderr
    cli("wait")
    cli("retry", 1)
    cli("wait", status=1)


def test_a_commands_text_stays_in_private_files_until_clean(queue, daemon, home):
    cli("submit", "--", "KEY=s3cr3t", "sh", "-c", "true", "--token=s3cr3t", "--pin", "8675309")
    cli("run", "--per-launch", "--", "sh", "-c", "true", "s3cr3t")
    cli("wait")

    def holders():
        """The modes of the files that have it."""
        modes = []
        for path in filter(Path.is_file, home.rglob("*")):
            with contextlib.suppress(FileNotFoundError):  # the runner is still tidying up
                if re.search(rb"s3cr3t|8675309", path.read_bytes()):
                    modes.append(path.stat().st_mode)
        return modes

    assert holders() and not any(mode & 0o077 for mode in holders())
    daemon.stop()
    assert not re.search("s3cr3t|8675309", cli("history", "export").stdout)
    cli("clean")
    assert not holders()


def test_a_job_that_is_cleaned_away_unseen_is_no_success(queue):
    (id,) = queue.shell("until [ -e go ]; do sleep 0.05; done; exit 3")

    def end_and_clean(*_):
        Path("go").touch()
        until(lambda: jobs.clean(queue, 0, True))

    (entry,) = jobs.wait(queue, [id], end_and_clean)
    assert entry.state == "failed" and "hetsched clean" in entry.reason
