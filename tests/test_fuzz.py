"""Damaged input gives a result or a `HetschedError`, and never another exception."""

import contextlib
import random
import re
from pathlib import Path

import msgspec
import pytest

import hetsched
from hetsched.broker import protocol
from hetsched.commands.batch_file import read_batch
from hetsched.history.exchange import import_history
from hetsched.history.store import Store
from hetsched.kernel.source import load_source
from hetsched.kernel.types import FLOAT
from hetsched.opencl.selectors import parse_selectors
from hetsched.predict import catalogue
from hetsched.replay import replay
from hetsched.variants import formulas
from hetsched.variants.loops.function import CFunction
from hetsched.variants.loops.generator import LoopsGenerator
from hetsched.variants.plans import Target
from hetsched.variants.stencils.formulas import Formulas
from hetsched.variants.stencils.generator import StencilGenerator
from hetsched.variants.stencils.pipeline import Pipeline
from hetsched.variants.streams.actors import Actor, Expression

HERE = Path(__file__).parent
ODD = [
    *["0", "-1", "1e308", "1e-320", "1e999", "nan", "inf", "9" * 30, "9" * 5000, "0x", "²", "٣"],
    *["null", "true", "[]", "{}", '""', "\0", "\ufeff", "\n", "\r", " ", "é", "\\", "'", '"'],
    *"()[]{},;*-+/=@#<>&!?:.%",
]
CPU = Target.of_profile(catalogue.shipped("cpu-pocl"))


def damaged(text, rng):
    tokens = re.findall(r"[\w.]+|\s+|.", text)
    for _ in range(rng.choice([1, 1, 2, 3])):
        at = rng.randrange(len(tokens))
        alike = [token for token in tokens if token[:1].isalnum() == tokens[at][:1].isalnum()]
        tokens[at] = rng.choice(
            ["", tokens[at] * 2, *rng.choices(ODD, k=2), *rng.choices(alike, k=2)]
        )
    return "".join(tokens)


def stencil(text):
    found = Formulas(text)
    pipeline = Pipeline(found, ["zero"] * found.rank, found.arrays()[0], FLOAT, {})
    generator = StencilGenerator(pipeline, (9,) * found.rank, 1)
    choice = generator.choices(CPU)[0]
    assert generator.seconds(choice, CPU) > 0 and hetsched.analyze(generator.plan(choice, CPU).text)


def loops(text):
    function = CFunction(load_source(text), None)
    generator = LoopsGenerator(function, {p: 9 for p in function.params if str(p.type) == "int"})
    if generator.work:
        best = min(generator.choices(CPU), key=lambda choice: generator.seconds(choice, CPU))
        assert hetsched.analyze(generator.plan(best, CPU).text)


def message(text):
    """The daemon answers a `msgspec` error with a refusal."""
    with contextlib.suppress(msgspec.MsgspecError):
        request = protocol.read_from_client(text.encode())
        assert protocol.read_from_client(protocol.line(request)) == request


def from_file(read):
    def run(text, path):
        path.write_text(text)
        read(path)

    return run


TABLE = "kernel,input,size,device,device_kind,seconds\n" + "".join(
    f"k{i % 2},a,{64 << i},{d},{d},0.0{i + len(d)}\n" for i in range(3) for d in ("cpu", "gpu")
)
NEST = """float f(int n, int m, float a[n][m], float *x, float y[n]) { float s = 0; int j;
    for (int i = 0; i < n; i++) { y[i] = 0;
        for (j = 1; j <= m - 1; j += 1) y[i] += a[i][j] * x[j - 1];
        if (i > 0) s += sqrtf(y[i]); } return s; }"""
REQUEST = (
    '{"type":"request","id":1,"work":{"name":"k","items":64},'
    '"options":[{"device":"a"}],"priority":2}'
)
READERS = {
    "table": (TABLE, from_file(lambda path: replay(path, policies="throughput"))),
    "trace": (
        HERE / "formats/trace-1.jsonl",
        from_file(lambda path: replay(path, policies="throughput")),
    ),
    "export": (
        HERE / "formats/history-1.jsonl",
        from_file(lambda path: import_history(Store(path.parent), path)),
    ),
    "profile": (HERE / "formats/profile-1.toml", from_file(catalogue.read_profile)),
    "batch": (
        "# jobs\n--size 3 --priority 1 -- sh -c 'echo {id}'\nsh \"a b\" # c\n",
        from_file(read_batch),
    ),
    "selectors": ("gpu, intel-cpu@0-3,5,pocl@7", lambda text, _: parse_selectors(text)),
    "constraint": (
        "T * W <= 256 and not n % (T // 2)",
        lambda text, _: formulas.evaluate(text, {"T": 4, "W": 2, "n": 8}),
    ),
    "formula": (
        "t[i,j] = where(u[i-1,j] < 2, k**2, -1.5f); u[i,j] = max(t[i,j+2], 0) / 3",
        lambda text, _: stencil(text),
    ),
    "actor": (
        "x[0] > 1.5 ? sqrtf(x[2]) * k : (float)-3",
        lambda text, _: Expression(Actor("window", text, 3), "float").functions("f", 8),
    ),
    "loops": (NEST, lambda text, _: loops(text)),
    "protocol": (REQUEST, lambda text, _: message(text)),
}


@pytest.mark.filterwarnings("ignore::hetsched.HetschedWarning")
@pytest.mark.parametrize("name", READERS)
def test_damaged_input(name, seed, tmp_path):
    (sample, read), rng = READERS[name], random.Random(seed)
    sample = sample.read_text() if isinstance(sample, Path) else sample
    read(sample, tmp_path / "input")
    for _ in range(60):
        text = damaged(sample, rng)
        try:
            with contextlib.suppress(hetsched.HetschedError):
                read(text, tmp_path / "input")
        except Exception as error:
            error.add_note(f"The input was {re.sub('9{40,}', '9...', text)!r}")
            raise
