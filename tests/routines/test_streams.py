import random

import numpy as np
import pytest

import hetsched

ADD = ("a + b", 0)
PIPELINES = {
    "map map reduce": (
        lambda s: s.map("x * x").map("x > 9 ? x - k : x % 3").reduce(*ADD),
        lambda x: np.where(x * x > 9, x * x - 2, x * x % 3).sum(),
    ),
    "matrix vector": (
        lambda s: s.zip("x * y + k").reduce_rows(*ADD),
        lambda x, y: (x * y + 2).sum(1),
    ),
    "transposed": (
        lambda s: s.zip("x * y").transpose().reduce_rows("max(a, b)", -99).map("x * k"),
        lambda x, y: (x * y).max(0) * 2,
    ),
    "pop": (
        lambda s: s.map("x + k").map("x[0] * x[2] - x[1]", pop=3).zip("x - y").reduce(*ADD),
        lambda x, y: ((x[:, ::3] + 2) * (x[:, 2::3] + 2) - x[:, 1::3] - 2 - y).sum(),
    ),
    "windows": (
        lambda s: s.map("-x").window("x[0] + k * x[2]", 3).window("x[1] - x[0]", 2).zip("x + y"),
        lambda x, y: np.diff(-x[:, :-2] - 2 * x[:, 2:]) + y,
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_each_form_equals_numpy(open_runtime, name, seed):
    rt, rng, data = open_runtime(), random.Random(f"{seed} {name}"), np.random.default_rng(seed)
    build, reference = PIPELINES[name]
    stream, device, chosen = build(rt.stream()), rng.choice(rt.devices), None
    dtype = rng.choice([np.int32, np.int64] + [np.float32, np.float64] * ("map map" not in name))
    for rows, columns in ((3, 33_333), (101, 6)):
        args = [data.integers(-5, 6, (rows, columns)).astype(dtype)]
        other = {"matrix vector": (columns,), "windows": (rows, columns - 3)}.get(name, (rows, 1))
        args += [data.integers(-3, 4, other).astype(dtype)] * (reference.__code__.co_argcount - 1)
        if chosen is None:
            rng.shuffle(names := stream.variants(*args, k=2, device=device))
            chosen = {word: n for n in names for word in n.split(", ") if "=" not in word}
        for variant in dict.fromkeys(chosen.values()):
            result = stream(*args, k=2, device=device, variant=variant).result()
            assert result.dtype == dtype and np.array_equal(result, reference(*args)), variant


def test_the_form_follows_the_shape(open_runtime):
    rt = open_runtime()
    sums, x = rt.stream().reduce_rows(*ADD), np.ones(1 << 20, np.float32)
    long, short = (sums.generate(x.reshape(n, -1), device="gtx-980").variant for n in (4, 1 << 18))
    assert "split" in long and "lanes=1" in short.replace("lanes=4", "lanes=1")
    job = sums(x.reshape(4, -1))
    assert list(job.result()) == [1 << 18] * 4 and "fused" in job.reason


def test_managed_arrays_out_and_empty_streams(rt):
    x, norm = np.arange(9, dtype=np.float32), rt.stream().map("x * x").reduce(*ADD).map("sqrtf(x)")
    halves = rt.empty(9, np.float32)
    rt.stream().map("0.5 * abs(x)")(rt.array(-x), out=halves)
    assert norm(halves).result() == pytest.approx(np.linalg.norm(x) / 2)
    assert norm(x[:0]).result() == 0 and rt.stream().window("x[0]", 12)(x).result().shape == (0,)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("x +", "expected expression"),
        ("x; } kernel void k() {", "no place"),
        ("x) + (x", "Cannot use"),
        ("x ** 2", "pow"),
        ("x = 1", "may not assign"),
        ("printf(x)", "cannot be translated"),
        ("x[1]", r"x\[0\] to x\[0\]"),
        ("x + y", "no y"),
        (len, "as text"),
    ],
)
def test_bad_expressions_are_named(open_runtime, text, why):
    with pytest.raises(hetsched.UsageError, match=why):
        open_runtime().stream().map(text)


def test_bad_calls_are_named(open_runtime):
    stream, x = open_runtime().stream(), np.ones((2, 5), np.float32)
    for call, why in [
        (lambda: stream(x), "no actor"),
        (lambda: stream.map("x * k")(x), "'k' has no value"),
        (lambda: stream.map("x[1]", pop=2)(x), "does not divide"),
        (lambda: stream.zip("x + y")(x, x[:, :2]), "needs that shape"),
        (lambda: stream.zip("x + y")(x), "each zip"),
        (lambda: stream.map("x % 2")(x), "on float"),
        (lambda: stream.map("x")(x, out=x), "alias"),
        (lambda: stream.map("x")(x > 0), "not bool"),
    ]:
        with pytest.raises(hetsched.HetschedError, match=why):
            call()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_functions_take_whole_numbers_and_keep_the_sign(open_runtime, dtype):
    x = np.arange(-20, 21).astype(dtype)
    stream = open_runtime().stream().map("max(x, 0) + clamp(x, -1, 1) + (abs(x) - 5 > 0)")
    assert np.array_equal(stream(x).result(), np.maximum(x, 0) + x.clip(-1, 1) + (abs(x) > 5))
