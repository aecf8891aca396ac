import json

import pytest

from hetsched.replay import replay


def placed(tmp_path, chain):
    """Where a chain on one array runs, when a copy to or from the GPU takes a second.

    The last link is recorded on the GPU, to give the copy's time.
    """
    lines = [{"format": "hetsched-trace", "version": 1}]
    lines += [
        {"device": {"id": kind, "kind": kind, "in_place": kind == "cpu"}} for kind in ("cpu", "gpu")
    ]
    for i, (cpu, gpu) in enumerate(chain):
        lines.append(
            {"work": {"id": i, "name": f"k{i}", "items": 1, "seconds": {"cpu": cpu, "gpu": gpu}}}
        )
        last = i == len(chain) - 1
        seconds = gpu if last else cpu
        job = {"id": i, "work": i, "device": "gpu" if last else "cpu", "after": [i - 1] * bool(i)}
        job |= {
            "arrival": 0,
            "start": 10 * i,
            "end": 10 * i + seconds + last,
            "kernel_seconds": seconds,
        }
        copies = {"moved_bytes": 10**6, "transfer_seconds": 1} if last else {}
        lines.append({"job": job | copies | {"arrays": [[1, 10**6, True]]}})
    (tmp_path / "t").write_text("\n".join(map(json.dumps, lines)))
    schedule = replay(tmp_path / "t", policies="throughput", oracle=True)["throughput"].schedule
    return "".join(job.device[0] for job in schedule)


@pytest.mark.parametrize(
    ("chain", "expected"),
    [
        # The third would gain more than one copy, but less than there and back.
        ([(1, 9), (1, 9), (2.6, 1), (1, 9), (1, 9)], "ccccc"),
        ([(1, 9), (1, 9), (5, 1), (1, 9), (1, 9)], "ccgcc"),
        # No one launch repays the copy, but the chain does.
        ([(1, 9), *[(1.4, 1)] * 8], "cgggggggg"),
    ],
)
def test_a_chain_moves_only_when_the_whole_of_it_gains(tmp_path, chain, expected):
    assert placed(tmp_path, chain) == expected
