import json
import signal
import sqlite3
import subprocess
import time
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from support import KERNELS, cli, device, python, python_command

from hetsched import HetschedWarning
from hetsched.core.records import Run, Use
from hetsched.core.values import Work
from hetsched.history import exchange, recorder, schema, store
from hetsched.history.records import Batch, Session
from hetsched.history.store import Store
from hetsched.history.summary import open_history

NAME = "k'); DROP TABLE runs; -- [bold]\x1b[2J"


def batch(uuid="s", jobs=range(3), name="k"):
    work = Work(f"digest-of-{name}", name, 64.0, 256, (3.0,), (), (64,), (8,), "label")
    return Batch(
        Session(uuid, time.time(), "throughput", (device("cpu"),)),
        [
            Run(
                j,
                work,
                "cpu",
                "",
                0.0,
                1.0,
                2.0,
                0.5,
                0.1,
                0.0,
                256,
                0.4,
                0,
                (1,),
                (Use(1, 256, True),),
                ("cpu",),
            )
            for j in jobs
        ],
    )


WRITER = """
    import sys, pathlib, time, uuid
    from hetsched.core.records import Run
    from hetsched.core.values import Work
    from hetsched.history.recorder import Recorder
    from hetsched.history.records import Batch, Session
    from hetsched.history.store import Store
    folder, session = pathlib.Path(sys.argv[1]), Session(uuid.uuid4().hex, 0.0, "", ())
    def run(job):
        return Run(job, Work("k", "k", 1), "cpu", "", 0, 0, 1, 1.0, 0, 0, 0, 1, 0, (), (), ())
    print(flush=True)
"""


def count_runs(history):
    return sum(len(list(history.runs(session))) for session in history.sessions())


def launch(open_runtime):
    with open_runtime() as rt:
        y = np.zeros(4, np.uint32)
        job = rt.program(KERNELS).bump((4,), None, y, device=rt.devices[0])
    assert y.tolist() == [1] * 4
    return job


def test_runs_come_back_as_they_went_in(home):
    given = batch(name=NAME)
    history = Store(home)
    assert history.add([given]) == 3 and history.add([given]) == 0
    assert history.sessions() == [given.session]
    assert list(history.runs(given.session, page=2)) == given.runs
    assert [(shape.runs, shape.recent) for shape in history.shapes()] == [(3, [0.5] * 3)]


def test_a_later_runtime_predicts_from_an_earlier_ones_runs(open_runtime):
    first, second = launch(open_runtime), launch(open_runtime)
    assert "(the analytic model)" in first.reason and "(history)" in second.reason
    assert first.build_seconds > 0


def test_size_is_bounded_and_predictions_outlive_the_runs(home, monkeypatch):
    monkeypatch.setattr(store, "MAX_RUNS", 10)
    monkeypatch.setattr(store, "MAX_SHAPES", 8)
    history = Store(home)
    for i in range(12):
        history.add([batch(f"s{i}", range(5), f"k{i}")])
    assert count_runs(history) == 10 and len(history.sessions()) == 2
    assert 2 < len(history.shapes()) <= 8 and history.shapes()[-1].work.name == "k11"


def test_an_older_file_is_migrated_whole(home, monkeypatch):
    Store(home).add([batch()])
    steps = [*schema.MIGRATIONS, lambda db: db.table("runs").add_column("joules", float)]
    monkeypatch.setattr(schema, "MIGRATIONS", steps)
    assert count_runs(Store(home)) == 3
    with closing(sqlite3.connect(Store(home).path)) as db:
        assert db.execute("SELECT count(*) FROM runs WHERE joules IS NULL").fetchone() == (3,)


@pytest.mark.parametrize("attempt", range(2))
def test_sixteen_processes_open_a_new_history_at_once(home, attempt):
    script = (
        WRITER
        + """
    sys.stdin.readline()
    recorder = Recorder(folder, session)
    for job in range(50):
        recorder.record(run(job))
    recorder.close()
    """
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    children = [subprocess.Popen(python_command(script, home), **pipes) for _ in range(16)]
    for child in children:
        child.stdout.readline()
    for child in children:
        child.stdin.write(b"\n")
        child.stdin.flush()
    for child in children:
        _, errors = child.communicate()
        assert child.returncode == 0, errors
    assert count_runs(open_history()) == 800
    assert open_history().shapes()[0].runs == 800


def test_a_kill_in_mid_write_leaves_it_sound(home):
    script = (
        WRITER
        + """
    for start in range(0, 10**6, 5000):
        Store(folder).add([Batch(session, [run(job) for job in range(start, start + 5000)])])
        print(flush=True)
    """
    )
    journal = home / "history.sqlite-journal"
    for _ in range(3):
        with subprocess.Popen(python_command(script, home), stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            child.stdout.readline()
            while not journal.exists():
                assert child.poll() is None
            child.send_signal(signal.SIGKILL)
        runs = count_runs(Store(home))
        assert runs and runs % 5000 == 0 and Store(home).shapes()[0].runs == runs
    with closing(sqlite3.connect(Store(home).path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchone() == ("ok",)


def warnings_of_a_launch(open_runtime, match):
    with pytest.warns(HetschedWarning, match=match) as caught:
        launch(open_runtime)
    return len([warning for warning in caught if warning.category is HetschedWarning])


def test_a_corrupt_file_is_set_aside(home, open_runtime):
    Store(home).path.write_bytes(b"not a database" * 100)
    assert warnings_of_a_launch(open_runtime, "corrupt") == 1
    (aside,) = home.glob("history.sqlite.corrupt-*")
    assert aside.read_bytes() == b"not a database" * 100
    assert count_runs(Store(home)) == 1


def test_a_newer_file_is_left_untouched(home, open_runtime):
    with closing(sqlite3.connect(Store(home).path)) as db:
        db.execute("PRAGMA user_version = 999")
    before = Store(home).path.read_bytes()
    assert warnings_of_a_launch(open_runtime, "Upgrade hetsched") == 1
    assert "Upgrade hetsched" in cli("history", "prune", "--keep", 0, status=2).stderr
    assert Store(home).path.read_bytes() == before


def test_a_locked_file_loses_no_run(home, open_runtime, monkeypatch):
    monkeypatch.setattr(recorder, "WRITE_TIMEOUT", 0.05)
    monkeypatch.setattr(recorder, "READ_TIMEOUT", 0.05)
    Store(home).add([batch()])
    with closing(sqlite3.connect(Store(home).path)) as db:
        db.execute("BEGIN EXCLUSIVE")
        assert warnings_of_a_launch(open_runtime, "locked") == 1
    assert count_runs(open_history()) == 4


@pytest.mark.parametrize(
    ("pragma", "match"), [("query_only = 1", "readonly"), ("max_page_count = 1", "full")]
)
def test_a_read_only_or_full_file_warns_once(open_runtime, monkeypatch, pragma, match):
    connect = sqlite3.connect

    def hobbled(target, **options):
        connection = connect(target, **options)
        if target != ":memory:":
            connection.execute(f"PRAGMA {pragma}")
        return connection

    monkeypatch.setattr(sqlite3, "connect", hobbled)
    assert warnings_of_a_launch(open_runtime, match) == 1


def test_a_home_that_cannot_be_made_still_launches():
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "HETSCHED_HOME"], "/proc/nowhere")
    result = python(
        """
        import numpy as np, hetsched, support
        with hetsched.Runtime() as rt:
            y = np.zeros(4, np.uint32)
            for device in rt.devices:
                rt.program(support.KERNELS).bump((4,), None, y, device=device)
        assert y[0] == len(rt.devices)
        """,
        env=nowhere,
    )
    assert result.stderr.count("Cannot use the history") == 1


def test_list_show_export_import_prune(home, tmp_path):
    assert "Nothing has been recorded" in cli("history", "list").stdout
    Store(home).add([batch(name=NAME), batch("t", range(4))])
    listing = cli("history", "list").stdout
    assert "DROP TABLE runs; -- [bold]" in listing and "\x1b" not in listing
    (size,) = json.loads(cli("history", "show", "k", "--json").stdout)["sizes"]
    assert (size["runs"], size["seconds"], size["key"]) == (4, 0.5, "label")
    assert "It has: k" in cli("history", "show", "absent", status=2).stderr
    assert "Removed 5 jobs" in cli("history", "prune", "--keep", 2).stdout

    file, elsewhere = tmp_path / "export.jsonl", {"HETSCHED_HOME": str(tmp_path / "other")}
    cli("history", "export", file)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert "2 new" in cli("history", "import", file, env=elsewhere).stdout
    assert "0 new" in cli("history", "import", file, env=elsewhere).stdout
    assert cli("history", "export", env=elsewhere).stdout == cli("history", "export").stdout

    cli("history", "prune", "--kernel", "k")
    assert [shape.work.name for shape in Store(home).shapes()] == [NAME]
    cli("history", "prune", "--older-than", 1)
    assert Store(home).shapes()


def test_a_bad_import_names_the_line_and_adds_nothing(home, tmp_path):
    Store(home).add([batch()])
    lines = cli("history", "export").stdout.splitlines()
    lines[3] = lines[3].replace('"kernel_seconds":0.5', '"kernel_seconds":-1')
    (tmp_path / "bad.jsonl").write_text("\n".join(lines))
    elsewhere = {"HETSCHED_HOME": str(tmp_path / "other")}
    assert (
        "line 4" in cli("history", "import", tmp_path / "bad.jsonl", env=elsewhere, status=2).stderr
    )
    assert "Nothing has been" in cli("history", "list", env=elsewhere).stdout


@pytest.mark.parametrize(
    "damage", ["UPDATE shapes SET recent = NULL", "UPDATE shapes SET runs = 'x'", "DROP TABLE runs"]
)
def test_damaged_rows_count_as_corruption(home, open_runtime, damage):
    launch(open_runtime)
    with closing(sqlite3.connect(Store(home).path)) as db, db:
        db.execute(damage)
    assert warnings_of_a_launch(open_runtime, "corrupt") == 1
    assert list(home.glob("history.sqlite.corrupt-*"))


def test_importing_pruned_runs_does_not_count_them_twice(home, tmp_path):
    Store(home).add([batch()])
    cli("history", "export", tmp_path / "all.jsonl")
    Store(home).prune(0, None, [])
    cli("history", "import", tmp_path / "all.jsonl")
    assert count_runs(Store(home)) == Store(home).shapes()[0].runs == 3


def test_an_old_sqlites_limit_on_variables_is_kept(home, monkeypatch):
    connect = sqlite3.connect

    def old(*args, **options):
        connection = connect(*args, **options)
        connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        return connection

    monkeypatch.setattr(sqlite3, "connect", old)
    assert Store(home).add([batch("s", range(2000))]) == 2000


def test_an_import_does_not_hold_its_file_in_memory(home, tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "_RUNS_AT_ONCE", 100, raising=False)
    given = batch("s", range(25_000))
    with (path := tmp_path / "export").open("wb") as out:
        exchange.write_batches(out, [given])
    tracemalloc.start()
    try:
        assert exchange.import_history(Store(home), path) == len(given.runs)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size
    finally:
        tracemalloc.stop()
