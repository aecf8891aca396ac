import csv
import io
import json

import pytest
from support import cli

from hetsched import HetschedError
from hetsched.replay import replay

HEADER = "kernel,size,device,device_kind,seconds\n"
# Sorting by speed ratio gives 8; arrival order gives 10, and the GPU alone 13.
TIMES = [(4.0, 3.0), (4.0, 3.0), (20.0, 2.0), (20.0, 2.0), (9.0, 3.0)]
CLEAN = HEADER + "".join(
    f"k{i},1000,host,cpu,{c / 8}\nk{i},1000,card,gpu,{g / 8}\n" for i, (c, g) in enumerate(TIMES)
)


@pytest.fixture
def table(tmp_path):
    def write(text=CLEAN, encoding="utf-8"):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        return tmp_path / "t.csv"

    return write


def test_the_textbook_example(table):
    result = replay(table(), policies="all", oracle=True)
    expected = {"gpu-only": 13, "earliest-finish": 10, "sufferage": 8, "heteroprio": 8}
    for policy, makespan in (expected | {"throughput": 8, "cpu-only": 57}).items():
        assert result[policy].makespan * 8 == pytest.approx(makespan)
    assert result.bound * 8 == pytest.approx(52 / 7)
    assert result["throughput"].saving_vs_gpu_only == pytest.approx(5 / 13)
    assert result["gpu-only"].utilisation == {"host": 0, "card": 1}
    assert result["gpu-only"].mean_turnaround * 8 == pytest.approx((3 + 6 + 8 + 10 + 13) / 5)


def in_unit(name, factor):
    rows = [line.rsplit(",", 1) for line in CLEAN.splitlines()[1:]]
    return HEADER.replace("seconds", name) + "".join(f"{a},{float(b) * factor}\n" for a, b in rows)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace(",", ";").replace(".", ","), "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (CLEAN.replace(HEADER, " Kernel, SIZE ,Device,Device Kind,Seconds\n"), "utf-8"),
        ("Mesures d'\xe9t\xe9,,,,\n\n" + CLEAN.replace("\nk2", "\n,,,,\n\nk2"), "cp1252"),
        (CLEAN.replace("\n", ",extra\n"), "utf-8"),
        (CLEAN.replace(",1000,", ',"1,000",'), "utf-8"),
        (in_unit("ms", 1e3), "utf-8"),
        (in_unit("Time (\xb5s)", 1e6), "utf-8"),
    ],
)
def test_tables_as_people_save_them(table, text, encoding):
    clean = replay(table(), oracle=True)
    assert replay(table(text, encoding), oracle=True) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "k,1,host,cpu,-1\n", "line 12: the time -1 is negative"),
        (CLEAN + "k,1,host,cpu,nan\n", "line 12: the time 'nan' is not a number"),
        (CLEAN + "k,1,host,cpu\n", "line 12: no value for seconds"),
        (CLEAN + "k,1,host,gpu,1\n", "line 12: host is a gpu here"),
        (CLEAN.replace("device_kind", "sort"), "line 1: no column device_kind"),
        (HEADER, "no rows"),
        (HEADER + 'k,1,host,cpu,"1,250"\n', "decimal or a thousands"),
        (HEADER + "\n" * 1_100_000, "over the limit"),
    ],
    ids=range(8),
)
def test_a_bad_table_is_refused_with_its_line(table, text, message):
    with pytest.raises(HetschedError, match=message):
        replay(table(text))


def test_a_job_runs_only_where_it_has_a_row(table):
    path = table(CLEAN + "lonely,7,host,cpu,1\n")
    for result in replay(path, policies="all").policies:
        assert [job.device for job in result.schedule if job.work.name == "lonely"] == ["host"]
    with pytest.raises(HetschedError, match=r"lonely \(size 7\)"):
        replay(path, devices="card")


def test_a_repeated_device_is_another_one(table):
    result = replay(table(), devices="card,card", policies="throughput", oracle=True)
    assert result.devices == ["card", "card#2"]
    assert result["throughput"].makespan * 8 == pytest.approx(7)


@pytest.mark.parametrize(
    "options",
    [
        {"batch": 0},
        {"batch": 10**9},
        {"rate": 0},
        {"noise": -1},
        {"devices": "tpu"},
        {"policies": "x"},
    ],
)
def test_bad_options_are_refused(table, options):
    with pytest.raises(HetschedError):
        replay(table(), **options)


def test_equal_seeds_give_equal_output_in_any_process(table):
    def output(seed, hash_seed):
        options = ["--batch", 40, "--batches", 2, "--rate", 3, "--noise", 0.3, "--policy", "all"]
        env = {"PYTHONHASHSEED": hash_seed}
        return json.loads(
            cli("replay", table(), *options, "--seed", seed, "--json", env=env).stdout
        )

    assert output(1, "1") == output(1, "2")
    assert output(1, "1")["policies"] != output(2, "1")["policies"]


def test_the_schedule_has_each_job_once_and_no_formula(table, tmp_path):
    out = tmp_path / "out.csv"
    path = table(CLEAN.replace("k0", "=1+1"))
    cli("replay", path, "--policy", "throughput", "--oracle", "--schedule", out)
    rows = list(csv.DictReader(io.StringIO(out.read_text())))
    assert list(rows[0]) == ["kernel", "input", "size", "device", "start", "end"]
    assert sorted(row["kernel"] for row in rows) == ["'=1+1", "k1", "k2", "k3", "k4"]
    assert max(float(row["end"]) for row in rows) == 1.0
    assert "also an input" in cli("replay", path, "--schedule", path, status=2).stderr


def test_inputs_of_one_size_are_each_tried_where_the_others_were_slow(table):
    rows = [
        f"f,1,a,cpu,0.02,in{i}\nf,1,b,cpu,{slow},in{i}\n"
        for i, slow in enumerate([0.2, 0.2, 0.2, 0.2, 0.02, 0.02, 0.02, 0.02])
    ]
    path = table(HEADER.replace("\n", ",input\n") + "".join(rows))
    for seed in range(4):
        result = replay(path, policies="throughput", batch=100, batches=10, seed=seed)
        assert result["throughput"].ratio_to_bound < 1.2


def test_a_device_may_be_given_a_speed(table):
    result = replay(table(), devices="card@2x", policies="throughput", oracle=True)
    assert result.devices == ["card@2x"] and result["throughput"].makespan * 8 == pytest.approx(6.5)
    assert len(replay(table(), devices="gpu,gpu@0.5x*2").devices) == 3


def test_short_jobs_go_first_where_that_ends_all_as_soon(table):
    result = replay(table(), devices="card", policies="throughput,turnaround,fifo", oracle=True)
    assert result["throughput"].mean_turnaround == result["turnaround"].mean_turnaround
    assert result["throughput"].mean_turnaround < result["fifo"].mean_turnaround
