"""What programs may rely on. Add to `surface.txt`; a line that goes would break them."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import msgspec
import typer.main
from support import cli, python

import hetsched
from hetsched.broker import protocol
from hetsched.cli import app
from hetsched.cluster.programs import ClusterProgram
from hetsched.routines.loops import Loops
from hetsched.routines.routine import Generated
from hetsched.routines.stencil import Stencil
from hetsched.routines.stream import Stream
from hetsched.routines.tuning import DeviceTuning, Tuning

ROOT = Path(__file__).parents[1]
RETURNED = [Loops, Stream, Stencil, Generated, Tuning, DeviceTuning, ClusterProgram]


def signature(function):
    parts = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parts))


def members(name, value):
    if not inspect.isclass(value):
        yield name + signature(value)
        return
    yield name
    ours = [kind for kind in value.__mro__ if kind.__module__.startswith("hetsched")]
    own = {key: member for kind in reversed(ours) for key, member in vars(kind).items()}
    own |= (
        {field.name: None for field in dataclasses.fields(value)}
        if dataclasses.is_dataclass(value)
        else {}
    )
    made_by_users = name.endswith(("Runtime", "Executor", "Sampler", "Policy"))
    for key, member in own.items():
        if not key.startswith("_") or key == "__call__" or (key == "__init__" and made_by_users):
            yield f"{name}.{key}{signature(member) if inspect.isfunction(member) else ''}"


def commands(command, path="hetsched"):
    yield path, command
    for name, below in getattr(command, "commands", {}).items():
        yield from commands(below, f"{path} {name}")


def surface():
    for module in (hetsched, hetsched.replay, hetsched.cluster):
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    for kind in RETURNED:
        yield from members(kind.__name__, kind)
    for path, command in commands(typer.main.get_command(app)):
        yield from (path, *(f"{path} {flag}" for param in command.params for flag in param.opts))
    for name, kind in vars(protocol).items():
        if inspect.isclass(kind) and issubclass(kind, msgspec.Struct):
            yield from (f"protocol {name}.{field}" for field in kind.__struct_fields__)


def test_the_surface_is_as_pinned():
    assert sorted(surface()) == (ROOT / "tests/surface.txt").read_text().splitlines()


def test_every_command_has_help_and_is_in_the_docs():
    docs = " ".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    for path, command in commands(typer.main.get_command(app)):
        assert command.help and re.search(
            r"\b[\w/]*".join(path.rsplit(" ", 1)).replace(r"\b", " "), docs
        ), path


def test_importing_and_asking_for_help_load_nothing_heavy():
    loaded = python("import sys, hetsched, hetsched.cli; print(*sys.modules)").stdout.split()
    assert not {"pyopencl", "numpy", "scipy", "sklearn", "clang", "distributed"} & set(loaded)


def key_paths(value, path):
    """Keys that are data, such as device ids and argument names, are left out."""
    for item in value if isinstance(value, list) else ():
        yield from key_paths(item, f"{path}[]")
    for key, item in value.items() if isinstance(value, dict) else ():
        if re.fullmatch(r"[a-z_0-9]+", key):
            yield f"{path}.{key}"
            yield from key_paths(item, f"{path}.{key}")


def json_keys(folder):
    (kernel := folder / "k.cl").write_text(
        "kernel void k(global float *a) { a[9 * get_global_id(0)] += 1; }"
    )
    (loop := folder / "f.c").write_text(
        "void f(float a[64]) { for (int i = 0; i < 64; i++) a[i] = i; }"
    )
    (batch := folder / "batch").write_text("true\n")
    for name, *args in [
        ("devices",),
        ("history import", ROOT / "tests/formats/history-1.jsonl"),
        ("history list",),
        ("history show", "scale"),
        ("history runs",),
        ("history prune", "--keep", 1),
        ("replay", "--example", "--policy", "throughput"),
        ("explain", kernel, "--global", 4096, "--devices", "h100,gtx-980"),
        ("tune", kernel, "--global", 64, "--arg", "a=576", "--budget", 1),
        ("loops", loop),
        ("stencil", "u[i] = u[i-1] + u[i+1]", "--shape", 64),
        ("demo", "--jobs", 1),
        ("batch", batch, "--logs", folder),
        ("daemon status",),
    ]:
        yield from key_paths(json.loads(cli(*name.split(), *args, "--json").stdout), name + " ")


def test_no_json_key_has_gone(tmp_path):
    try:
        assert not set((ROOT / "tests/json_keys.txt").read_text().splitlines()) - set(
            json_keys(tmp_path)
        )
    finally:
        python("from hetsched.cli import main; main()", "daemon", "stop", check=False)
