"""Job logs: what is read from them, and what is said of them."""

import csv
import io
import json

import pytest
from support import cli

from benchmarks.replay.months import as_sacct, month
from hetsched import HetschedError
from hetsched.replay import replay
from hetsched.replay.sources import load_file

SACCT = """\
JobID|JobName|User|Submit|Start|End|Elapsed|Timelimit|State|AllocTRES
7|train|ana|2026-03-01T10:00:00|2026-03-01T10:00:00|2026-03-02T12:00:00|1-02:00:00|2-00:00:00|COMPLETED|cpu=8,gres/gpu:a100=2,gres/gpu=2,gres/gpumem=80G
7.batch|batch||2026-03-01T10:00:00|2026-03-01T10:00:00|2026-03-02T12:00:00|1-02:00:00||COMPLETED|cpu=8,gres/gpu=2
7.0|python||2026-03-01T10:00:01|2026-03-01T10:00:01|2026-03-02T12:00:00|1-01:59:59||COMPLETED|cpu=8,gres/gpu=2
8_1|"a|b|bo|2026-03-01T11:00:00|2026-03-02T12:00:00|2026-03-02T12:05:30|05:30|UNLIMITED|CANCELLED by 1001|cpu=1,gres/gpu:a100=1,gres/gpu=1
8_[2-9%2]|a|bo|2026-03-01T11:00:00|Unknown|Unknown|00:00:00|Partition_Limit|PENDING|
9|a|bo|2026-03-01T11:00:00|None|2026-03-01T11:30:00|00:00:00|01:00:00|CANCELLED by 0|
10|sort|bo|2026-03-01T12:00:00|2026-03-01T12:00:00|2026-03-01T13:00:00|01:00:00|01:00:00|TIMEOUT|cpu=16,mem=4G
11|late|bo|2026-03-02T12:00:00|2026-03-02T12:00:00|Unknown|02:00:00|04:00:00|RUNNING|cpu=1
"""  # noqa: E501
ROWS = [("2026-03-13 10:00:00", "3600"), ("2026-04-01 10:30:00", "90")]
CLEAN = "name,submit,duration\n" + "".join(f"a,{when},{seconds}\n" for when, seconds in ROWS)
APART = 19 * 86400 + 1800


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "log").write_text(text)
        return tmp_path / "log"

    return save


@pytest.mark.parametrize("end", ["", "|"])
def test_sacct(saved, end):
    log = load_file(saved(SACCT.replace("\n", f"{end}\n")))
    assert [(j.id, j.name, j.user, j.seconds, j.limit, j.worked, j.needs) for j in log.jobs] == [
        ("7", "train", "ana", 26 * 3600, 48 * 3600, True, [("a100", 2), ("cpu", 8)]),
        ("8_1", '"a|b', "bo", 330, 0, False, [("a100", 1), ("cpu", 1)]),
        ("10", "sort", "bo", 3600, 3600, False, [("cpu", 16)]),
    ]
    assert log.skipped == {"are steps of other jobs": 2, "never started": 2, "had not ended": 1}
    result = replay(log)
    assert result.devices == {"a100": 2, "cpu": 24}
    assert result["recorded"].longest_wait == result["easy"].longest_wait == 25 * 3600
    assert result["fifo"].mean_wait == pytest.approx((25 + 24) * 3600 / 3)
    assert replay(log, devices="a100*3")["fifo"].mean_wait == 0
    assert replay(log, devices="a100@2x*2")["easy"].longest_wait == 12 * 3600
    assert replay(log, devices="a100,a100@2x", oracle=True)["easy"].longest_wait == 25 * 3600


@pytest.mark.parametrize(
    ("gres", "needs"),
    [
        *(("gpu:2", ("gpu", 2)), ("gpu:V100:4", ("v100", 4)), ("gpu", ("gpu", 1))),
        *(("gpu:a40:2(IDX:0-1)", ("a40", 2)), ("gres/gpu:1g.10gb=1,gres/gpu=1", ("1g.10gb", 1))),
        *(("gres/gpumem=8G,gres/gpuutil=99", ("cpu", 1)), ("cpu=1K", ("cpu", 1024))),
    ],
)
def test_forms_of_gres(saved, gres, needs):
    (job,) = load_file(saved(f"JobID|ElapsedRaw|AllocGRES\n1|5|{gres}\n")).jobs
    assert job.needs == [needs]


def test_the_standard_workload_format(saved):
    rest = "-1 -1 -1 -1 -1 -1"
    lines = ["; MaxProcs: 6", f"1 0 0 100 4 -1 -1 4 200 -1 1 3 {rest}"]
    lines += [f"2 10 90 50 -1 -1 -1 4 60 -1 0 4 {rest}", f"3 20 -1 -1 2 -1 -1 2 9 -1 5 4 {rest}"]
    lines += [f"4 30 70 20 2 -1 -1 2 20 -1 1 4 {rest}"]
    result = replay(saved("\n".join(lines)))
    assert (result.jobs, result.users, result.devices) == (3, 2, {"cpu": 6})
    assert result["fifo"].mean_wait == result["recorded"].mean_wait == pytest.approx(160 / 3)
    assert result["easy"].mean_wait == 30 and "1 that never started" in result.notes[0]
    with pytest.raises(HetschedError, match=r"line 6: a job .* has 18 numbers"):
        replay(saved("\n".join([*lines, "5 40 0"])))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "Report\n\nJob name;Submitted at;Run time (h)\na;13.03.2026 10:00;1,0\n"
        ";;\na;01.04.2026 10:30;0,025",
        "name,submit,elapsed\na,3/13/2026 10:00 AM,1:00:00\na,4/1/2026 10:30 AM,0:01:30",
        "name,submit,elapsed\na,13/03/26 10:00,1h\na,01/04/26 10:30,1m 30s",
        'name,arrival,duration\na,"Mar 13, 2026 10:00",PT1H\na,1 April 2026 10:30,0 days 00:01:30',
        "name,submit,duration\na,2026-03-13T11:00+01:00,3600\na,2026-04-01T12:30+02:00,90",
        f"name,submit_time,duration_ms\na,1773396000000,3600000\na,{1773396000 + APART}000,90000",
        f"name,submit (days),minutes\na,46094,60\na,{46094 + APART / 86400},1.5",
        f"name,submit,start,end\na,0,5,3605\na,{APART},{APART},{APART + 90}",
        f"kernel,size,device,device_kind,seconds,arrival\na,1,gpu0,gpu,3600,0\na,1,gpu1,gpu,90,{APART}",
    ],
)
def test_a_csv_as_people_save_it(saved, text):
    first, second = load_file(saved(text)).jobs
    assert (first.seconds, second.seconds) == pytest.approx((3600, 90))
    assert second.arrival - first.arrival == pytest.approx(APART)
    assert first.name == "a" and first.needs == second.needs == [("gpu", 1)]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("submit,duration\n01/02/2026 10:00,5\n02/02/2026 10:00,5", {}, "the day or the month"),
        ("submit,duration\n13/02/2026 10:00,5\n02/14/2026 10:00,5", {}, "unlike line 3"),
        ("submit,duration\n46094.5,5\n46095.25,5", {}, "a spreadsheet's days"),
        ("submit,duration\n10:00:00,5", {}, "line 2: '10:00:00' is not a date with a year"),
        ("submit,duration\n0,1:30", {}, "hours or minutes"),
        ("submit,duration\n0,soon", {}, "not a duration"),
        ("submit,duration\n2026-03-01T10:00Z,5\n2026-03-01T10:00,5", {}, "time zone"),
        ("submit,name\n0,a", {}, "Add a column duration"),
        ("JobID|JobName|State\n1|a|COMPLETED", {}, "Export it with: sacct"),
        ("", {}, "A job log has a header"),
        ("submit,duration\n", {}, "no job that ran"),
        (SACCT, {"devices": "a100"}, "Job 7 .* needs 2 of a100"),
        (SACCT, {"devices": "h100"}, r"Its machine is 'a100\*2,cpu\*24'"),
        (SACCT, {"devices": "a100@0x"}, "speed"),
        (CLEAN, {"rate": 2}, "leave out --rate"),
    ],
)
def test_what_cannot_be_read_in_one_way_is_refused(saved, text, options, message):
    with pytest.raises(HetschedError, match=message):
        replay(saved(text), **options)


def test_fifo_gives_a_first_come_log_again_and_the_default_shortens_its_waits(saved, seed):
    result = replay(saved(as_sacct(month(seed, 0.9, days=5))))
    starts = [{r.job.id: r.start for r in result[own].schedule} for own in ("fifo", "recorded")]
    assert starts[0] == starts[1]
    assert result["throughput"].mean_turnaround < 0.85 * result["fifo"].mean_turnaround
    assert all(own.ratio_to_bound >= 1 for own in result.policies)


def test_the_command_prints_days_and_writes_users_text_as_text(saved, tmp_path):
    log = saved(SACCT.replace("train", "=<b>").replace("a100", "<i>"))
    files = {name: tmp_path / name for name in ("--html", "--schedule", "--perfetto")}
    out = cli("replay", log, *(word for pair in files.items() for word in pair)).stdout
    assert "26.1 h" in out and "recorded" in out and "2 that never started" in out
    assert "<i>" not in files["--html"].read_text().replace("<i style", "")
    rows = list(csv.DictReader(io.StringIO(files["--schedule"].read_text())))
    assert len(rows) == 12 and (rows[0]["name"], rows[0]["cards"]) == ("'=<b>", "2")
    assert len(json.loads(files["--perfetto"].read_text())["traceEvents"]) == 20
    assert json.loads(cli("replay", log, "--json").stdout)["recorded"]["makespan"] == 93930
