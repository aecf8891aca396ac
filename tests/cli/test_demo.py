import json
import sys
from pathlib import Path

import pytest
from support import cli, python

ROOT = Path(__file__).parents[2]


def test_demo_checks_its_results_and_leaves_the_history_alone(home):
    out = cli("demo", "--jobs", 3).stdout
    assert "matches NumPy" in out and "throughput, warm" in out and "=cfd" in out
    assert out.count("Left to hetsched") == 2 * ("stand in" in out)
    assert not (home / "history.sqlite").exists()


def test_demo_json_on_one_device(machine):
    only = machine[0][0]["id"]
    report = json.loads(cli("demo", "--jobs", 1, "--devices", only, "--json").stdout)
    assert report["correct"] and not report["stand_in"]
    assert [run["jobs_by_device"] for run in report["policies"]] == [{only: 1}] * 3
    assert all(run["ratio_to_bound"] >= 1 for run in report["policies"])


@pytest.mark.parametrize(
    "script", sorted((ROOT / "demos").glob("*.py")), ids=lambda path: path.name
)
def test_demo_scripts_run(script, request, tmp_path, monkeypatch):
    """Each checks its own result."""
    monkeypatch.chdir(tmp_path)
    if "import hetsched" not in (text := script.read_text()) and "from hetsched" not in text:
        request.getfixturevalue("daemon")
        assert "on hetsched" in cli("run", "--per-launch", sys.executable, script).stdout
    else:
        code = "import runpy, sys; runpy.run_path(sys.argv.pop(), run_name='__main__')"
        assert python(code, script).stdout
