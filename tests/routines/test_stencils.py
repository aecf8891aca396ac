import json
import random

import numpy as np
import pytest
from support import cli

import hetsched
from hetsched.variants.stencils.models import GhostZones, redundancy
from hetsched.variants.stencils.pipeline import BOUNDARIES

HEAT = "u[i,j] = 0.25*(u[i-1,j] + u[i+1,j] + u[i,j-1] + u[i,j+1])"


def reference(formulas, boundary, arrays, steps, alpha=1.0):
    """Each formula is a target and its terms: a weight, an array and offsets."""
    arrays = {name: array.astype(float) for name, array in arrays.items()}
    shape = next(iter(arrays.values())).shape
    mode = {"periodic": "wrap", "clamp": "edge"}.get(boundary, "constant")
    for _ in range(steps):
        now = {target: np.zeros(shape) for target, _ in formulas} | arrays
        for target, terms in formulas:
            total, inside = np.zeros(shape), np.ones(shape, bool)
            for weight, name, offsets in terms:
                window = tuple(slice(5 + d, 5 + d + n) for d, n in zip(offsets, shape, strict=True))
                total += weight * np.pad(now[name], 5, mode)[window]
                inside &= np.pad(np.ones(shape, bool), 5)[window]
            now[target] = np.where(inside | (boundary != "fixed"), alpha * total, now[target])
        arrays = {name: now[name] for name in arrays}
    return arrays


def heat(u, steps, boundary="fixed"):
    terms = [(0.25, "u", d) for d in ((-1, 0), (1, 0), (0, -1), (0, 1))]
    return reference([("u", terms)], boundary, {"u": u}, steps)["u"]


def random_formulas(rng, rank):
    formulas, readable = [], ["u", "c"]
    for target in rng.choice(["u", "u", "tu", "vu", "uu", "ttu"]):
        readable += [target] * (target == "v")
        reach = rng.choice([1, 1, 2, 4] if rank < 3 else [1, 1, 2])
        names = ["u", readable[-1], *rng.choices(readable, k=rng.randint(1, 3))]
        offsets = [
            [rng.choice([0, rng.randint(-reach, reach)]) for _ in range(rank)] for _ in names
        ]
        terms = zip(names, offsets, strict=True)
        formulas.append((target, [(rng.randint(1, 8) / 16, n, d) for n, d in terms]))
        readable.append(target)
    return formulas


def written(formulas, rank):
    def term(weight, name, offsets):
        return f"{weight} * {name}[{','.join(map('{}{:+}'.format, 'ijk', offsets))}]"

    at = ",".join("ijk"[:rank])
    return [f"{t}[{at}] = alpha * ({' + '.join(term(*x) for x in terms)})" for t, terms in formulas]


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_every_form_of_random_stencils_equals_numpy(open_runtime, rank, boundary, seed):
    rt, rng = open_runtime(), random.Random(f"{seed} {rank} {boundary}")
    device, dtype = rng.choice(rt.devices), rng.choice([np.float32, np.float64])
    formulas = random_formulas(rng, rank)
    stencil = rt.stencil(written(formulas, rank), boundary=boundary)
    large = [(40_003,), (139, 1061), (35, 67, 141)][rank - 1]
    small = [tuple(rng.choice([1, 2, 3, 19, 45]) for _ in large) for _ in range(2)]
    tried, builds = set(), {}
    for shape, steps in zip(
        [large, *small], [rng.choice([7, 9]), 1, rng.choice([2, 17])], strict=True
    ):
        data = np.random.default_rng(seed)
        start = {name: data.random(shape).astype(dtype) for name in stencil.arrays}
        expected = reference(formulas, boundary, start, steps, 0.75)
        names = stencil.variants(**start, alpha=0.75, steps=steps, device=device)
        rng.shuffle(names)
        for form, name in {name.partition(",")[0]: name for name in names}.items():
            # Builds are slow, so the small grids keep to those of the large one.
            if form in ("plain", "march", "ghost"):
                name = builds.setdefault(form, name)
            else:
                width = builds.setdefault("vector", name.partition("vector=")[2])
                name = name.partition("vector=")[0] + f"vector={width}"
            if name in names:
                arrays = {key: array.copy() for key, array in start.items()}
                stencil(**arrays, alpha=0.75, steps=steps, device=device, variant=name).result()
                tried.add(form)
                for key, array in arrays.items():
                    np.testing.assert_allclose(array, expected[key], 1e-4, 1e-9, err_msg=name)
    assert {"plain", "tiles", "overlapped"} <= tried


def test_a_call_leaves_its_result_in_any_kind_of_array(rt):
    start, stencil = np.random.default_rng(0).random((50, 70)), rt.stencil(HEAT)
    managed, strided = rt.array(start), np.repeat(start, 2, axis=1).copy(order="F")[:, ::2]
    stencil(managed, steps=2)
    job = stencil(managed, steps=3)
    stencil(strided, steps=5).result()
    assert np.allclose(managed.get(), heat(start, 5)) and np.allclose(strided, heat(start, 5))
    assert "x=" in job.reason and job.seconds > 0
    stencil(unchanged := start.copy(), steps=0).result()
    stencil(np.zeros((0, 4)), steps=3).result()
    assert np.array_equal(unchanged, start)


def test_functions_and_the_ways_that_people_write(open_runtime):
    text = (
        "\ufeffout[x][y] = where(a[x][y] > .5f, sqrt(a[1+x][y]), -a[x][y]**2)  # a comment\r\n"
        "   + max(float, a[x][y]) ** -1 / 2;\r\n"
    )
    a, out = np.random.default_rng(0).random((2, 9, 40), np.float32)
    open_runtime().stencil(text, "periodic")(out, a, 0.3).result()
    below = np.roll(a, -1, 0)
    assert np.allclose(out, np.where(a > 0.5, below**0.5, -(a**2)) + 0.5 / np.maximum(0.3, a))


@pytest.mark.parametrize(
    ("marked", "why"),
    [
        ("u[i] = u[i-1] + !* 2", "expected a number"),
        ("u[i] = (u[i-1] + 2!", r"expected '\)'"),
        ("u[i] = u[i+!n]", "'n' is not a constant offset"),
        ("u[i] = u[!2*i]", "constant whole number"),
        ("u[i,j] = u[!j,i]", "must be i plus"),
        ("u[i,j] = !u[i]", "fewer indices"),
        ("u[i] = !__import__('os')", "unknown function '__import__'"),
        ("u[i] = u[i] !^ 2", r"written \*\*"),
        ("u[!i+1] = u[i]", "plain, distinct"),
        ("u[i] = u[i] * !u", "both as an array and"),
        ("u[i] = u[i] * !steps", "another name"),
        ("u[t+1,i] = u[!t+1,i-1]", "not been written yet"),
        ("u[t+1,i] = !u[i-1]", "time index in one place"),
        ("u[t+1,i] = u[t,i] + src[!t-1]", "starts at the step 0"),
        ("!", "must start"),
    ],
)
def test_a_fault_is_marked(open_runtime, marked, why):
    with pytest.raises(hetsched.UsageError, match=why) as caught:
        open_runtime().stencil(marked.replace("!", ""))
    assert str(caught.value).splitlines()[-1].index("^") == 4 + marked.index("!")


def test_bad_calls_are_named_and_change_nothing(open_runtime):
    rt, u = open_runtime(), np.ones(8, np.float32)
    stencil, c = rt.stencil("u[i] = k * u[i-1] + c[i]"), u.copy()
    for args, named, why in [
        ((u, c), {}, "'k' has no value"),
        ((u, c, 1), {"q": 2}, "'q' is an unknown name"),
        ((u.reshape(2, 4), c, 1), {}, "rank 2"),
        ((u.astype(int), c, 1), {}, "int64"),
        ((u, c.astype(float), 1), {}, "float64"),
        ((u, c[1:], 1), {}, "shape"),
        ((u, u, 1), {}, "alias"),
        ((u, c, c), {}, "real number"),
        ((u, c, 1), {"steps": -1}, "steps"),
        ((u, c, 1), {"steps": 10**12}, "limit"),
        ((u, c, 1), {"variant": "best"}, "No variant"),
    ]:
        with pytest.raises(hetsched.HetschedError, match=why):
            stencil(*args, **named)
    with pytest.raises(hetsched.UsageError, match="periodic"):
        rt.stencil(HEAT, boundary="wrap")
    assert (u == 1).all()


def test_the_winner_of_tuning_serves_a_later_runtime(open_runtime):
    rt, start = open_runtime(), np.random.default_rng(0).random((200, 300), np.float32)
    u, device = start.copy(), rt.devices[0]
    best = rt.stencil(HEAT).tune(u, steps=8, budget_seconds=1, device=device).best
    assert np.array_equal(u, start) and {trial["status"] for trial in best.trials} == {"ok"}
    rt.close()
    job = open_runtime().stencil(HEAT)(u, steps=8, device=device)
    job.result()
    assert best.variant in job.reason and np.allclose(u, heat(start, 8), atol=1e-5)


@pytest.mark.parametrize(
    ("model", "grid", "tile", "depth", "gain"),
    [
        (GhostZones(1.08, 1.20, 1, 1), [10**6], 256, 12, 1.91),
        (GhostZones(3.14, 3.94, 2), [500] * 2, 20, 2, 1.33),
        (GhostZones(3.02, 2.71), [500] * 2, 20, 3, 1.37),
        (GhostZones(16.66, 18.41, cycles_per_instruction=4), [60] * 3, 8, 1, 1.0),
    ],
)
def test_the_ghost_zone_model_on_meng_and_skadrons_applications(model, grid, tile, depth, gain):
    rank = len(grid)
    cycles = {h: model.cycles_per_step(grid, [tile] * rank, [1] * rank, h) for h in range(1, 40)}
    assert min(cycles, key=cycles.get) == depth
    assert cycles[1] / cycles[depth] == pytest.approx(gain, abs=0.01)


def test_redundancy():
    assert redundancy((32, 32), (1, 1), 16) == pytest.approx(2.24, abs=0.01)


def test_the_command(tmp_path, machine):
    np.save(tmp_path / "u.npy", start := np.random.default_rng(0).random((20, 30)))
    files = [
        "--arg",
        f"u={tmp_path / 'u.npy'}",
        "--out",
        tmp_path / "v.npy",
        "--emit",
        tmp_path / "k.cl",
    ]
    only = ["--devices", machine[0][0]["id"]]
    report = json.loads(cli("stencil", HEAT, *files, *only, "--steps", 4, "--json").stdout)
    assert report["devices"][0]["redundancy"] >= 1 and report["devices"][0]["bandwidth_share"] > 0
    assert np.allclose(np.load(tmp_path / "v.npy"), heat(start, 4))
    assert hetsched.analyze(tmp_path / "k.cl")
    assert "^" in cli("stencil", "u[i] = +", "--shape", 8, status=2).stderr


def every_form(rt, stencil, start, expected, seed, **named):
    rng = random.Random(seed)
    for device in rt.devices:
        names = stencil.variants(**start, **named, device=device)
        rng.shuffle(names)
        forms = list({name.partition(",")[0]: name for name in names}.values())
        for name in sorted(forms)[rt.devices.index(device) :: len(rt.devices)]:
            arrays = {key: array.copy() for key, array in start.items()}
            stencil(**arrays, **named, device=device, variant=name).result()
            for key, values in expected.items():
                np.testing.assert_allclose(
                    arrays[key], values, 1e-9, 1e-12, err_msg=f"{key}: {name}"
                )


def around(u):
    return sum(np.roll(u, d, axis) for d in (1, -1) for axis in range(u.ndim))


@pytest.mark.parametrize(
    ("shape", "slots", "steps"),
    [((301,), 3, 7), ((40, 75), 2, 9), ((12, 9, 37), 2, 5), ((9, 20), 4, 2)],
)
def test_a_wave_with_a_source_damping_and_receivers(open_runtime, shape, slots, steps, seed):
    rt, rng, at = open_runtime(), np.random.default_rng(seed), "ijk"[: len(shape)]
    here, rest = ",".join(at), "".join(f",{index}" for index in at[1:])
    near = " + ".join(f"u[t,{here.replace(i, i + d)}]" for i in at for d in ("+1", "-1"))
    cell = ",".join(["where", *["-2"] * (len(shape) - 1)])
    stencil = rt.stencil(
        f"""u[t+1,{here}] = d[{at[-1]}] * (u[t,{here}] - u[t-1,{here}] + 0.1 * ({near}))
            + 0.001 * i * t
        u[t+1,{cell}] += src[t] * 2
        line[t{rest}] = u[t+1,0{rest}] - u[t,0{rest}]""",
        "periodic",
    )
    start = {
        "u": rng.random((slots, *shape)),
        "d": rng.random(shape[-1]),
        "src": rng.random(steps + 1),
    }
    start["line"] = np.zeros((steps, *shape[1:]))
    levels, line = list(start["u"]), []
    for t in range(steps):
        new = (
            start["d"] * (levels[-1] - levels[-2] + 0.1 * around(levels[-1]))
            + 0.001 * np.indices(shape)[0] * t
        )
        new[(3, *[-2] * (len(shape) - 1))] += 2 * start["src"][t]
        line.append(new[0] - levels[-1][0])
        levels.append(new)
    every_form(rt, stencil, start, {"u": levels[-slots:], "line": line}, seed, where=3, steps=steps)


def test_coupled_fields_see_each_others_old_values_and_each_axis_has_its_boundary(
    open_runtime, seed
):
    rt, (u, v) = open_runtime(), np.random.default_rng(seed).random((2, 33, 70))
    start = {"u": u, "v": v[None]}
    stencil = rt.stencil(
        """u[t+1,i,j] = 0.2 * (u[t,i-1,j] + u[t,i+1,j] + u[t,i,j-1] + u[t,i,j+1])
            - u[t,i,j] * v[t,i,j]
        v[t+1,i,j] = 0.2 * (v[t,i-1,j] + v[t,i+1,j] + v[t,i,j-1] + v[t,i,j+1]) + u[t,i,j] * 0.1""",
        ("fixed", "periodic"),
    )
    for _ in range(8):
        new = 0.2 * around(u) - u * v, 0.2 * around(v) + u * 0.1
        new[0][[0, -1]], new[1][[0, -1]] = u[[0, -1]], v[[0, -1]]
        u, v = new
    every_form(rt, stencil, start, {"u": u, "v": v[None]}, seed, steps=8)


def test_fdtd_in_place_with_a_driven_row_a_mirrored_edge_and_a_probe(open_runtime, seed):
    rt, rng = open_runtime(), np.random.default_rng(seed)
    start = dict(zip(("ex", "ey", "hz"), rng.random((3, 30, 50)), strict=True))
    ex, ey, hz = (array.copy() for array in start.values())
    start |= {"src": rng.random(8), "probe": np.zeros(8)}
    stencil = rt.stencil("""ey[0,j] = src[t]
        ey[i,j] -= 0.5 * (hz[i,j] - hz[i-1,j])
        ex[i,j] -= 0.5 * (hz[i,j] - hz[i,j-1])
        hz[i,j] -= 0.7 * (ex[i,j+1] - ex[i,j] + ey[i+1,j] - ey[i,j])
        hz[i,-1] = hz[i,-2]
        probe[t] = ex[20,30] * hz[20,30]""")
    probe = []
    for value in start["src"]:
        ey[0] = value
        ey[1:] -= 0.5 * np.diff(hz, axis=0)
        ex[:, 1:] -= 0.5 * np.diff(hz, axis=1)
        hz[:-1, :-1] -= 0.7 * (np.diff(ex, axis=1)[:-1] + np.diff(ey, axis=0)[:, :-1])
        hz[:, -1] = hz[:, -2]
        probe.append(ex[20, 30] * hz[20, 30])
    every_form(rt, stencil, start, {"ex": ex, "ey": ey, "hz": hz, "probe": probe}, seed, steps=8)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_the_game_of_life(open_runtime, dtype, seed):
    rt, start = open_runtime(), np.random.default_rng(seed).integers(0, 2, (37, 90)).astype(dtype)
    moves = [(a, b) for a in (-1, 0, 1) for b in (-1, 0, 1) if a or b]
    count = " + ".join(f"u[i{a:+},j{b:+}]" for a, b in moves)
    rule = "n[i,j] % 9 == 3 or (u[i,j] and not 2 > n[i,j] and 0 < abs(n[i,j]) < 3)"
    u = start
    for _ in range(6):
        n = sum(np.roll(u, move, (0, 1)) for move in moves)
        u = ((n == 3) | (u == 1) & (n == 2)).astype(dtype)
    stencil = rt.stencil([f"n[i,j] = {count}", f"u[i,j] = {rule}"], "periodic")
    every_form(rt, stencil, {"u": start}, {"u": u}, seed, steps=6)


def test_levels_rotated_through_a_temporary_keep_their_fixed_edges(open_runtime):
    rt, levels = open_runtime(), np.random.default_rng(0).random((2, 50))
    old, u = levels.copy()
    rt.stencil("new[i] = u[i-1] + u[i+1] - old[i]; old[i] = u[i]; u[i] = new[i]")(
        u, old, steps=5
    ).result()
    ends = levels[1, [0, -1]]
    rt.stencil("u[t+1,i] = u[t,i-1] + u[t,i+1] - u[t-1,i]")(levels, steps=5).result()
    assert np.allclose([old, u], levels) and np.array_equal(u[[0, -1]], ends)


def test_levels_series_and_positions_that_do_not_fit_are_named(open_runtime):
    stencil = open_runtime().stencil("u[t+1,i] = u[t,i-1] - u[t-1,i]; u[t+1,p] += src[t]")
    u, src = np.zeros((2, 9)), np.zeros(4)
    for args, why in [
        ((u[1], src, 0), "each time level"),
        ((u, src[:3], 0), "each step"),
        ((u, src, 9), "outside"),
        ((u, src, 1.5), "integer"),
    ]:
        with pytest.raises(hetsched.ArgumentError, match=why):
            stencil(*args, steps=4)
