"""Files written by each released format version. They are never changed, and must open whole."""

import json
import sqlite3
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
from support import cli

from hetsched.commands.queue.files import QueueFiles
from hetsched.history import exchange, jobs, schema
from hetsched.history.store import Store
from hetsched.predict import catalogue
from hetsched.replay import replay, trace

FORMATS = Path(__file__).parent / "formats"


def versions(pattern, latest):
    return pytest.mark.parametrize(
        "path", [FORMATS / pattern.format(v + 1) for v in range(latest)], ids=lambda path: path.name
    )


@versions("queue-{}.sql", len(jobs._MIGRATIONS))
def test_a_queue_opens_whole(path, home):
    (files := QueueFiles(home)).prepare()
    with closing(sqlite3.connect(files.store.path)) as db:
        db.executescript(path.read_text())
    done, failed = json.loads(cli("queue", "--json").stdout)["jobs"]
    assert (done["name"], done["state"], done["command"], done["device"]) == (
        "first",
        "done",
        ["sh", "-c", "exit 0"],
        "pocl-cpu",
    )
    assert (failed["after"], failed["exit_status"], failed["variables"]) == ([1], 3, {"N": "3"})
    assert files.store.environment(1) == {"PATH": "/usr/bin"}


def holds(new, old):
    """Whether everything in `old` is still in `new`, which may have gained keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return (
        len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old
    )


def assert_exports_as(path):
    then = list(map(json.loads, path.read_text().splitlines()[1:]))
    now = list(map(json.loads, cli("history", "export").stdout.splitlines()[1:]))
    assert {next(iter(record)) for record in then} == {"session", "run", "shape", "tuning"}
    assert all(any(holds(new, old) for new in now) for old in then)


@versions("history-{}.sql", len(schema.MIGRATIONS))
def test_a_history(path, home):
    with closing(sqlite3.connect(Store(home).path)) as db:
        db.executescript(path.read_text())
    assert_exports_as(path.with_suffix(".jsonl"))
    assert replay().jobs


@versions("history-{}.jsonl", exchange.VERSION)
def test_an_export(path):
    cli("history", "import", path)
    assert_exports_as(path)


@versions("trace-{}.jsonl", trace.VERSION)
def test_a_trace(path):
    jobs = [line["job"] for line in map(json.loads, path.read_text().splitlines()) if "job" in line]
    result = replay(path, oracle=True)
    assert (
        result.jobs == len(jobs)
        and result.recorded_makespan >= sum(j["kernel_seconds"] for j in jobs) / 2
    )


@versions("profile-{}.toml", catalogue.VERSION)
def test_a_profile(path):
    profile, stored = catalogue.read_profile(path), tomllib.loads(path.read_text())
    figures = {
        key: (value, origin)
        for origin in catalogue.ORIGINS
        for key, value in stored.get(origin, {}).items()
    }
    assert figures and figures == {
        key: (getattr(profile, key), profile.origins[key]) for key in figures
    }
