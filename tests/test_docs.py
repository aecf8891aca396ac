"""The manual's examples, run in order as a reader would, in a folder that has `demos/`."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import PATIENCE, cli, python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:`([^`\n]+)`:\n\n)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# This suite is itself what `make` starts, so those lines are only checked against the Makefile.
PRELUDE = f'make() {{ command make -n -C {shlex.quote(str(ROOT))} "$@"; }}\n'


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if re.search(r"```(?!text)\w", page.read_text()) and page.name != "slurm.md"  # tests/slurm
    ],
    ids=lambda path: path.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    (folder := tmp_path / "reader").mkdir()
    (folder / "demos").symlink_to(ROOT / "demos")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("HETSCHED_SHARED", str(tmp_path / "shared"))
    try:
        for name, language, code in BLOCK.findall(page.read_text()):
            if language == "ini":
                command = re.search(r"ExecStart=\S+ (.*)", code)[1]
                assert cli(*command.split(), "--help").stdout
            elif language in ("toml", "csv") or name.endswith(".py"):
                (folder / name).write_text(code)  # a later command uses it
            elif language == "python":
                (folder / "example.py").write_text(code)
                assert succeeds(sys.executable, "example.py")
            elif language != "text":
                assert language == "sh" and succeeds("bash", "-ec", PRELUDE + code)
    finally:
        python("from hetsched.cli import main; main()", "daemon", "stop", check=False)


def succeeds(*command):
    """The output goes to a file, since a daemon that was started would keep a pipe open."""
    with Path("output").open("w") as output:
        status = subprocess.run(
            command, stdout=output, stderr=output, timeout=3 * PATIENCE
        ).returncode
    assert status == 0, Path("output").read_text()[-3000:]
    return True
