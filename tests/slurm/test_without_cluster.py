"""What needs no Slurm to run: reading its answers, the plan, the limit and the tickets."""

import math
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli

from hetsched.commands import batch_file
from hetsched.commands.queue.slurm import client, kinds, sbatch
from hetsched.commands.queue.slurm.files import SlurmFiles
from hetsched.commands.queue.slurm.tickets import Ticket
from hetsched.commands.queue.slurm.timing import guessed_limit
from hetsched.core.programs.plan import Waiting, plan
from hetsched.core.values import Cost, Option, Prediction
from hetsched.errors import DeviceError, UsageError
from hetsched.history.jobs import JobStore
from hetsched.history.requests import Request

PARTITIONS = [
    {"PartitionName": "gpu", "State": "UP", "MaxTime": "1-12:00:00", "PriorityTier": "5"},
    {"PartitionName": "cpu", "State": "UP", "MaxTime": "UNLIMITED"},
    {"PartitionName": "spare", "State": "UP", "MaxTime": "30:00", "PreemptMode": "REQUEUE"},
]
ROWS = """g1|gpu|mixed|4/60/0/64|gpu:a100:4(S:0-1),shard:8|gpu:a100:3(IDX:0,2-3),shard:0|ib
g2|gpu|drained*|0/0/64/64|gpu:a100:4(S:0-1)|gpu:a100:0(IDX:N/A)|ib
g3|gpu|idle~|0/32/0/32|gpu:a100_1g.5gb:7,gpu:v100:1|gpu:0|(null)
g1|spare|mixed|4/60/0/64|gpu:a100:4(S:0-1),shard:8|gpu:a100:3(IDX:0,2-3),shard:0|ib
u1|cpu|allocated|8/0/0/8|gpu:2|gpu:(null):1(IDX:0)|(null)
h1|hidden|idle|0/8/0/8|(null)|gpu:0|(null)""".splitlines()
ROWS += [f"c{n}|cpu|idle|0/8/0/8|(null)|gpu:0|avx,rack{n}" for n in range(6)]
KINDS = kinds.kinds_of(PARTITIONS, [row.split("|") for row in ROWS])


def ways(**fields):
    request = Request(["x"], "/", names_devices="devices" in fields, **fields)
    return {way.kind.id: way for way in kinds.ways_of(KINDS, request)[0]}


def test_kinds_are_read_from_what_sinfo_prints():
    assert {k.id: (k.nodes, k.free_cards, k.cards, k.limit) for k in KINDS} == {
        "cpu": (6, 0, 0, math.inf),
        "cpu/gpu": (1, 0, 2, math.inf),
        "gpu/a100": (2, 1, 4, 36 * 3600),
        "gpu/a100_1g.5gb": (1, 7, 7, 36 * 3600),
        "gpu/v100": (1, 1, 1, 36 * 3600),
        "spare/a100": (1, 1, 4, 1800),
    }
    by_id = {kind.id: kind for kind in KINDS}
    assert by_id["gpu/a100"].device.key == by_id["spare/a100"].device.key


def test_a_request_narrows_the_kinds():
    assert list(ways(gpus=0)) == ["cpu"] and list(ways(gpus=3, memory=8 << 30)) == ["gpu/a100"]
    assert list(ways(devices="a100")) == ["gpu/a100"] and list(ways(devices="spare")) == [
        "spare/a100"
    ]
    assert sbatch.placing(ways(gpus=0)["cpu"], ("-x c1", "--gres=lic:1", "-A lab")) == [
        *("-Alab", "--exclude=u1,c1", "--gres=lic:1", "--partition=cpu")
    ]
    assert "--gres=gpu:2" in sbatch.placing(ways(gpus=2)["cpu/gpu"])
    with pytest.raises(DeviceError, match="too few cores"):
        ways(cpus=65)


@pytest.mark.parametrize(
    ("code", "status"), [("0", 0), ("768", 3), ("9", -9), ("3:0", 3), ("0:15", -15), ("", None)]
)
def test_exit_codes_of_every_version(code, status):
    text = "7_1|RUNNING|1|2|0:01|0||None|x\nof a name\n"
    text += f"8|CANCELLED by 5|Unknown|9|1-0:00:02|{code}|n||a|b"
    assert client.records_of(text) == {"a|b": (8, "CANCELLED", None, 9, 86402, status, "n", "")}


@pytest.mark.parametrize(
    "option", ["-t5", "--time=5", "--arr=1-3", "--gres gpu:1", "--wait", "-p x", "lab", "--", ""]
)
def test_options_that_would_undo_ours_are_refused(option):
    with pytest.raises(UsageError, match="--sbatch"):
        sbatch.checked(option)


def test_a_line_of_a_file_passes_options_on(tmp_path):
    (path := tmp_path / "jobs").write_text("--share --sbatch --qos=a --gpus 1 far --sbatch -b\n")
    (request,) = batch_file.read_batch(path, {"slurm": True, "sbatch": ["-Ax"]}, list)
    assert (request.sbatch, request.argv) == (("-Ax", "--qos=a"), ["far", "--sbatch", "-b"])


def test_without_slurm_the_error_says_so(tmp_path):
    for words in (["submit", "--slurm", "/bin/true"], ["devices", "--slurm"]):
        assert "Use a login node" in cli(*words, env={"PATH": str(tmp_path)}, status=2).stderr
    assert (
        "need `hetsched submit --slurm`" in cli("submit", "--sbatch=-Ax", "true", status=2).stderr
    )
    assert "slurm or local" in cli("submit", "true", env={"HETSCHED_QUEUE": "pbs"}, status=2).stderr


def test_a_folder_whose_locks_are_local_is_refused(tmp_path, monkeypatch):
    mounts = [("/", "rw"), (str(tmp_path), "rw,vers=3,nolock"), (f"{tmp_path}/other", "rw")]
    listed = [SimpleNamespace(mountpoint=at, opts=options) for at, options in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)
    with pytest.raises(UsageError, match="mounted with nolock"):
        SlurmFiles(tmp_path / "home").prepare()
    SlurmFiles(tmp_path / "other").prepare()


def test_no_id_is_in_both_queues(tmp_path):
    near, far, job = JobStore(tmp_path / "a"), JobStore(tmp_path / "b"), [Request(["x"], "/")]
    assert (near.add(job, {}), far.add(job, {}, True), far.add(job, {}, True)) == (
        *([1], [1_000_001], [1_000_002]),
    )
    with near._open() as db:
        db.execute("UPDATE sqlite_sequence SET seq = 999999")
    assert near.add(job * 2, {}) == [1_000_000_001, 1_000_000_002]


def test_a_ticket_is_either_used_once_or_revoked(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        for n in range(30):
            ticket = Ticket(tmp_path / str(n))
            ticket.issue(n, Request(["sh", "-c", f"echo >> ran{n}"], str(tmp_path)))
            words = ["bash", ticket.script, ticket.folder]
            nodes = [pool.submit(subprocess.call, words) for _ in range(2)]
            subprocess.call(["sleep", str(n / 2000)])
            is_revoked = ticket.revoke()
            assert sorted(node.result() for node in nodes) == [125 * is_revoked, 125]
            assert (tmp_path / f"ran{n}").exists() != is_revoked == ticket.revoke()


def test_a_limit_is_guessed_only_from_steady_times():
    def limit(samples, low, high):
        return guessed_limit(Cost(Option("x"), low, Prediction(low, low, high, ""), samples))

    assert (limit(5, 500, 600), limit(4, 500, 600), limit(9, 100, 600)) == (1320, None, None)


def waiting(id, times, way=0, is_committed=False, priority=0):
    row = [(pool, 1, seconds) for pool, seconds in enumerate(times)]
    return Waiting(row, way, is_committed, (-priority, 0), False, id)


def test_a_plan_gives_the_fast_kind_to_those_that_gain_most():
    programs = [waiting(n, (10, 12) if n % 2 else (10, 60)) for n in range(12)]
    found = plan(programs, [[(0, 1)], [(0, 1)]], 4, 150)
    assert max(own.end for own in found) == 70 and all(own.way == 0 for own in found[::2])
    assert [own.start for own in found[::2]] == sorted(own.start for own in found[::2])


def test_a_committed_program_is_moved_only_for_a_clear_gain():
    def way(wait):
        return plan([waiting(0, (100, 120), 0, True)], [[(wait, 1)], [(0, 1)]], 4, 10)[0].way

    assert (way(30), way(300)) == (0, 1)


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(1, 3), st.integers(0, 2)), max_size=12))
def test_a_plan_fits_its_pools_and_keeps_priorities(drawn):
    programs = [
        Waiting([(0, width, seconds)], 0, False, (rank, 0), False, id)
        for id, (seconds, width, rank) in enumerate(drawn)
    ]
    pairs = list(zip(drawn, plan(programs, [[(0, 2), (50, 1)]], 4, 10), strict=True))
    for (_, _, rank), own in pairs:
        held = sum(width for (_, width, _), other in pairs if other.start <= own.start < other.end)
        assert held <= 2 + (own.start >= 50)
        assert all(other.start >= own.start for (_, _, later), other in pairs if later > rank)
