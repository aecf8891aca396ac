"""What the manual shows is the interface, so the manual must show all that is offered."""

import re
from pathlib import Path

import typer.main
from support import python

import hetsched
from hetsched.cli import app

ROOT = Path(__file__).parents[1]
MANUAL = " ".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])


def commands(command, path="hetsched"):
    yield path, command
    for name, below in getattr(command, "commands", {}).items():
        yield from commands(below, f"{path} {name}")


def test_every_command_has_help_and_is_in_the_manual():
    for path, command in commands(typer.main.get_command(app)):
        assert command.help and re.search(r" [\w/]*".join(path.rsplit(" ", 1)), MANUAL), path


def test_every_option_in_the_manual_exists():
    every = commands(typer.main.get_command(app))
    offered = {flag for _, own in every for p in own.params for flag in p.opts + p.secondary_opts}
    for line in re.findall(r"^(?:hetsched [a-z]|\| `--).*", MANUAL, re.MULTILINE):
        own = re.sub(r"--sbatch \S+", "", re.split(r" -- |(?<=.) \|", line)[0])
        assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", own)) <= offered, line


def test_every_name_in_the_manual_exists():
    for name in set(re.findall(r"(?<![\w./-])hetsched\.(\w+)[(`]", MANUAL)) - {
        "service",
        "policies",
    }:
        assert hasattr(hetsched, name), name
    for name in set(re.findall(r"\brt\.(\w+)", MANUAL)):
        assert hasattr(hetsched.Runtime, name), name


def test_importing_and_asking_for_help_load_nothing_heavy():
    loaded = python("import sys, hetsched, hetsched.cli; print(*sys.modules)").stdout.split()
    assert not {"pyopencl", "numpy", "scipy", "sklearn", "clang", "distributed"} & set(loaded)
