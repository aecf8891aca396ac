"""What the live page shows when things go wrong."""

import os
import re
import signal
import threading
import time

import pytest
from daemon_support import until
from support import cli

from hetsched.errors import DaemonError
from hetsched.report import live
from hetsched.report.server import page_server

pytestmark = pytest.mark.browser


@pytest.fixture
def url(spawn):
    return lambda: (
        spawn("from hetsched.cli import main; main()", "top", "--web").stdout.readline().strip()
    )


def test_it_outlasts_a_failed_poll_and_keeps_selected_text(browser):
    script, troubles = live.SCRIPT.replace("INTERVAL", "30"), ["first"]

    def page():
        if not troubles:
            raise DaemonError("it is stopping")
        return live.page(None, [], str, troubles[0], script)

    server, address = page_server(page, script, 0)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        browser.open(address)
        troubles.clear()
        until(lambda: "out of date" in browser.text)
        assert "first" in browser.text and "null" not in browser.text
        troubles.append("second")
        until(lambda: "second" in browser.text and "out of date" not in browser.text)
        browser("getSelection().selectAllChildren(document.querySelector('.trouble'))")
        troubles[0] = "third"
        until(lambda: "Paused" in browser.text)
        assert browser("getSelection().toString()").strip() == "second"
        browser("getSelection().removeAllRanges()")
        until(lambda: "third" in browser.text)
        server.shutdown()


def test_failed_jobs_stay_and_a_dead_runner_shows(queue, browser, url):
    queue.shell("echo first; echo out of memory; exit 3")
    cli("submit", "--array", "1-12", "--", "true")
    cli("wait", status=1)
    (first,) = queue.shell("exec sleep 600")
    queue.shell("true", after=first)
    until(lambda: queue.entry(first).state == "running")
    browser.open(url())
    until(lambda: "expected to end" in browser.text)
    assert re.search(r"exit status was 3\.\s+out of memory", browser.text)
    os.kill(int((queue.folder / "lock").read_text()), signal.SIGKILL)
    until(lambda: "runner has stopped" in browser.text)
    assert "expected to end" not in browser.text and "~" not in browser.text


def test_a_job_keeps_its_age_under_a_new_daemon_and_has_one_end(queue, daemon, browser, url):
    cli("submit", "--time", "1s", "--", "sleep", "600")
    until(lambda: queue.entry(1).state == "running")
    address = url()
    until(lambda: (job := daemon.running()) and job[0]["elapsed_seconds"] > 3)
    daemon.stop()
    daemon.start()
    until(daemon.running)
    age = time.time() - queue.entry(1).started
    (job,) = [d["job"] for d in daemon.status()["devices"] if d["job"]][:1]
    assert job["elapsed_seconds"] > age - 2 > 0
    browser.open(address)
    until(lambda: len(re.findall(r"~[\d:]{8}", browser.text)) > 1)
    assert len(set(re.findall(r"~[\d:]{8}", browser.text))) == 1


def test_a_shared_daemons_page(idle_queue, browser, url, tmp_path, monkeypatch, idle_daemon):
    monkeypatch.setenv("HETSCHED_SHARED", str(tmp_path / "shared"))
    cli("daemon", "start", "--shared", os.getgid())
    try:
        cli("submit", "--", "sleep", "600")
        browser.open(url())
        until(lambda: re.search(r"(?s)running for.*#1: sleep 600.*Use by user", browser.text))
    finally:
        cli("cancel", "--all")
        cli("daemon", "stop")
