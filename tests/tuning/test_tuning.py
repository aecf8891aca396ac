import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest
from support import cli

import hetsched
from hetsched.core.values import Work
from hetsched.history.tunings import Trial
from hetsched.tuning.orders import Measurement
from hetsched.tuning.search import Search
from hetsched.tuning.selection import Selector
from hetsched.tuning.tuner import Tuner
from hetsched.variants.forms import Form, Shape

# MODE 0 wastes time, and 1 is right. The rest answer wrongly, crash, never end, and do not build.
MODES = """kernel void k(global uint *out, global const uint *in, int n) {
    uint i = get_global_id(0), h = in[i];
    for (int j = 0; j < (MODE ? 0 : 20000); j++) h = (h ^ h >> 15) * 2246822519u;
    if (MODE == 0 && h == n * 0x9e3779b9u + 12345) out[0] = 0;
    if (MODE == 3) out[(ulong)n << 40] = 1;
    if (MODE == 4) while (*(volatile global const uint *)in != 77777);
#if MODE == 5
    not OpenCL
#endif
    if (MODE != 2) out[i] = in[i] + 1;
}"""


def launch(n):
    return (n,), None, np.arange(1, n + 1, dtype=np.uint32), np.arange(n, dtype=np.uint32), n


def test_bad_variants_are_recorded_and_the_winner_serves_later_processes(open_runtime, tmp_path):
    rt, call = open_runtime(), launch(512)
    device, before = rt.devices[0], call[2].copy()
    options = {
        "params": {"MODE": range(6)},
        "constraints": "n < 2000",
        "search": (),
        "device": device,
    }
    result = rt.program(MODES, "-DMODE=0").k.tune(*call, budget_seconds=60, **options)
    statuses = {trial["variant"]: trial["status"] for trial in result.best.trials}
    assert [statuses[f"MODE={m}"] for m in range(1, 6)] == [
        "ok",
        "wrong",
        "crashed",
        "timed out",
        "failed",
    ]
    assert any("abandoned" in trial["note"] for trial in result.best.trials)
    assert result.best.variant == "MODE=1" and np.array_equal(call[2], before)
    rt.close()
    cli("history", "export", tmp_path / "all.jsonl")
    cli("history", "prune", "--kernel", "k")
    cli("history", "import", tmp_path / "all.jsonl")
    kernel = open_runtime().program(MODES, "-DMODE=0").k
    for n, tuned in ((512, True), (1000, True), (2048, False)):
        sizes, (out, *rest) = launch(n)[:2], launch(n)[2:]
        out[:] = 0
        job = kernel(*sizes, out, *rest, device=device)
        job.result()
        assert ("as MODE=1" in job.reason, out[-1]) == (tuned, n)
    # Nothing is left to try, so the slow failures are not run again.
    assert len(kernel.tune(*call, budget_seconds=0.01, **options).best.trials) == 7


def test_an_alternative_is_used_only_where_it_is_legal(open_runtime):
    rt = open_runtime()
    kernel, device = rt.program(MODES, "-DMODE=0").k, rt.devices[0]
    fours = rt.program("""kernel void fours(global uint *out, global const uint *in, int n) {
        vstore4(vload4(get_global_id(0), in) + 1, get_global_id(0), out); }""").fours
    kernel.add_alternative(fours, lambda size, _: None if size[0] % 4 else ((size[0] // 4,), None))
    ranges = kernel.tune_range(launch, 256, 512, budget_seconds=1, device=device, search=())
    assert ranges == {device.id: [(256, "fours")]}
    for n in (400, 401):
        call = launch(n)
        call[2][:] = 0
        job = rt.submit(
            lambda _, out, call=call: kernel(*call[:2], out, *call[3:]), call[2], device=device
        ).result()
        assert call[2][-1] == n and job.exception() is None
        job = kernel(*call, device=device)
        assert job.result() is None and ("as fours" in job.reason) == (n == 400)
    with pytest.raises(hetsched.ArgumentError, match="must take the arguments"):
        kernel.add_alternative(rt.program("kernel void other(global float *a) {}").other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": {"MODE": []}}, "list of values"),
        ({"params": {"MODE": [1]}, "constraints": ["MODE > 4"]}, "MODE > 4"),
        ({"params": {"MODE": [1]}, "constraints": ["__import__('os')"]}, "The names are: n, MODE"),
        ({"budget_seconds": 0}, "above zero"),
        ({"search": ["speed"]}, "Choose from local"),
    ],
)
def test_an_impossible_request_is_named(open_runtime, options, message):
    with pytest.raises(hetsched.UsageError, match=message):
        open_runtime().program(MODES, "-DMODE=0").k.tune(*launch(8), **options)


def test_the_command_makes_up_arrays_and_emits_a_file_that_runs(open_runtime, drivers, tmp_path):
    source, emitted = tmp_path / "k.cl", tmp_path / "best.cl"
    source.write_text("""kernel void k(global float *c, global const float *a, int n) {
        float s = 0;
        for (int j = 0; j < n; j++) s += a[get_global_id(1) * n + j] * a[j * n + get_global_id(0)];
        c[get_global_id(1) * n + get_global_id(0)] = s; }""")
    options = [
        "--arg",
        "n=128",
        "--budget",
        3,
        "--devices",
        drivers[0].device.id,
        "--emit",
        emitted,
        "--json",
    ]
    (result,) = json.loads(cli("tune", source, "--global", "128x128", *options).stdout)["devices"]
    assert len(result["trials"]) >= 3 and {t["status"] for t in result["trials"]} <= {
        "ok",
        "timed out",
    }
    assert f"global size {tuple(result['global_size'])}" in emitted.read_text()
    a, c = np.random.default_rng(0).random((2, 128, 128), np.float32)
    open_runtime().program(emitted).k(
        result["global_size"], result["local_size"], c, a, 128
    ).result()
    assert np.allclose(c, a @ a, rtol=1e-4)


def test_selection_interpolates_between_shapes_and_respects_divisibility():
    def work(n):
        return Work("k", "k", n, global_size=(n,))

    small, large = Form(local=(16,)), Form(factors=(8,))
    times = {1024: {Form(): 2, small: 1, large: 3}, 65536: {Form(): 4, small: 3, large: 1}}
    selector = Selector(
        Trial(work(n), "d", f, "ok", t, "", ()) for n, own in times.items() for f, t in own.items()
    )

    def chosen(n):
        return selector.choose(
            work(n), {}, lambda form: form.shape(Shape((n,), ()), False) is not None
        )

    assert [chosen(n) for n in (512, 4096, 16384, 2**20, 16385, 2**30)] == [
        small,
        small,
        large,
        large,
        Form(),
        Form(),
    ]


def test_a_slow_start_does_not_hand_the_win_to_a_slower_variant():
    forms, calls = [Form(), Form(local=(16,)), Form(local=(64,))], itertools.count()
    space = SimpleNamespace(
        forms=forms,
        coordinates=lambda form: [forms.index(form)],
        candidate=forms.index,
        predicted_seconds=lambda _: None,
    )

    def measure(which, *_):
        return Measurement("ok", [1e-3, 1.3e-3, 1.4e-3][which] * (3 if next(calls) < 2 else 1))

    tuner = Tuner(space, measure, {}, lambda *_: None, lambda *_: Measurement("ok"))
    tuner.run(10)
    assert tuner.best == Form()


def test_the_search_finds_the_bottom_of_a_bowl_early():
    points = [(x, y) for x in range(15) for y in range(15)]
    search, tried = Search(points, [None] * len(points)), []
    while (11, 3) not in tried:
        tried.append(points[point := search.next()])
        x, y = tried[-1]
        search.tell(point, None if x == 0 else 1 + ((x - 11) ** 2 + (y - 3) ** 2) / 20)
    assert len(tried) < 30


def test_the_search_begins_with_the_models_favourite():
    priors = [1 + abs(x - 17) / 100 for x in range(40)]
    search = Search([(x,) for x in range(40)], priors)
    search.tell(0, 1.0)
    assert search.next() == 17
