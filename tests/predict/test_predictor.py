import itertools
import math
import random
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import device

from hetsched.core.values import Option, Work
from hetsched.predict.link import Link
from hetsched.predict.predictor import Predictor

CPU, GPU = device("cpu"), device("gpu", "gpu")


def work(items, *trips, kernel="k"):
    return Work(kernel, kernel, items, 4 * items, trips)


def taught(*runs, devices=(CPU, GPU)):
    predictor = Predictor(devices)
    for what, where, seconds in runs:
        predictor.observe(what, where.key, "", seconds)
    return predictor


def predict(predictor, what, where=CPU, move_bytes=0):
    return predictor.price(what, where, Option(where.id, move_bytes)).prediction


def after(*times):
    return predict(taught(*((work(9), CPU, t) for t in times)), work(9))


def test_a_seen_size_ignores_spikes():
    assert after(0.4, 0.010).seconds == 0.010
    assert after(0.010, 0.011, 0.5, 0.010, 0.011, 0.9).seconds == 0.011
    assert after(0.010).basis == "history"


def test_drift_is_followed_both_ways():
    assert after(*[0.01] * 20, *[0.05] * 3).seconds == 0.05
    assert after(*[0.4] * 3, 0.001).seconds == 0.001


def test_time_that_depends_on_the_data_gets_a_wide_interval():
    steady, varied = after(*[0.01] * 9), after(0.01, 0.04, 0.02, 0.08, 0.03, 0.02)
    assert steady.high / steady.low < 1.1
    assert varied.low < 0.01 and varied.high > 0.08


@pytest.mark.parametrize("seconds", [0.0, -1e9, math.nan, math.inf])
def test_impossible_times_are_counted_and_left_out(seconds):
    predictor = taught((work(9), CPU, 0.01), (work(9), CPU, seconds))
    assert predictor.rejected == 1
    assert predict(predictor, work(9)).seconds == 0.01


@pytest.mark.parametrize(
    ("shape", "law"),
    [
        (lambda n: work(n), lambda n: 1e-3 + 1e-6 * n),
        (lambda n: work(n * n, n), lambda n: 1e-12 * n**3),
        (lambda n: work(n), lambda n: 1e-9 * n**2),
        (lambda n: work(256, n), lambda n: 1e-6 * n),
        (lambda n: work(n, n), lambda n: 1e-6 * n),
        (lambda n: work(n), lambda n: 1e-6 * n if n <= 4000 else 4e-3 + 5e-6 * (n - 4000)),
    ],
    ids=["affine", "cubic", "quadratic", "trip count", "grid-stride", "cache cliff"],
)
def test_new_sizes(shape, law):
    rng = random.Random(0)
    sizes = (500, 1000, 2000, 4000, 8000, 16000)
    predictor = taught(*((shape(n), CPU, law(n) * rng.uniform(0.98, 1.02)) for n in sizes))
    for n in (1500, 6000, 30000):
        prediction = predict(predictor, shape(n))
        assert prediction.seconds == pytest.approx(law(n), rel=0.15)
        assert prediction.low < law(n) < prediction.high and "fit" in prediction.basis


def test_a_trip_count_that_never_varied_is_taken_as_proportional():
    predictor = taught(*((work(n, 100), CPU, 1e-6 * n) for n in (1000, 2000, 4000)))
    assert predict(predictor, work(2000, 400)).seconds == pytest.approx(8e-3, rel=0.05)


def test_a_new_device_takes_the_ratio_at_another_size_else_that_of_other_kernels():
    predictor = taught((work(10**3), CPU, 0.01), (work(10**3), GPU, 0.001), (work(10**5), CPU, 9.0))
    by_ratio = predict(predictor, work(10**5), GPU)
    assert by_ratio.seconds == pytest.approx(0.9, rel=0.1) and "another size" in by_ratio.basis
    others = [(work(9, kernel=k), d, t) for k in "abcdefgh" for d, t in ((CPU, 1.0), (GPU, 0.1))]
    guess = predict(taught(*others, (work(9), CPU, 5.0)), work(9), GPU)
    assert guess.low < 0.5 < guess.seconds < 0.8 and guess.basis == "other kernels"


def test_a_twin_outweighs_a_few_absurd_samples():
    twins = device("a", model="h100"), device("b", model="h100")
    runs = [(work(9), twins[0], 190e-6)] * 3 + [(work(9), twins[1], 400 * 190e-6)] * 3
    assert predict(taught(*runs, devices=twins), work(9), twins[1]).seconds == 190e-6


def test_a_device_that_slows_down_is_repriced_for_all_kernels():
    before = [(work(9, kernel=k), CPU, 0.01) for k in "abcdef" * 5]
    predictor = taught(*before, *((work(9, kernel=k), CPU, 0.05) for k in "abcd"))
    assert predict(predictor, work(9, kernel="f")).seconds == pytest.approx(0.05)


def test_work_that_has_run_since_a_slowdown_is_not_slowed_twice():
    before = [(work(9, kernel=k), CPU, 0.01) for k in "abcdef" * 5]
    predictor = taught(*before, *((work(9, kernel=k), CPU, 0.05) for k in "ffffabcd"))
    assert [predict(predictor, work(9, kernel=k)).seconds for k in "aef"] == pytest.approx(
        [0.05] * 3
    )


def test_one_usual_timing_ends_a_slowdown_for_all_kernels():
    before = [(work(9, kernel=k), CPU, 0.01) for k in "abcdef" * 5]
    predictor = taught(*before, *((work(9, kernel=k), CPU, 4.0) for k in "abcdabcdg"))
    assert predictor.slowdown(CPU.key) == pytest.approx(400)
    predictor.observe(work(9, kernel="a"), CPU.key, "", 0.01)
    assert predictor.slowdown(CPU.key) == 1
    assert [predict(predictor, work(9, kernel=k)).seconds for k in "abfg"] == pytest.approx(
        [0.01] * 4
    )


def test_transfers_fit_latency_and_bandwidth_despite_a_spike():
    copies = [(n, 30e-6 + n / 12e9) for n in (10**3, 10**5, 10**7, 10**8) * 3]
    predictor = taught((work(9), CPU, 0.01))
    predictor.links["cpu"] = link = Link([*copies, (10**5, 1.0)])
    assert (link.latency, 1 / link.seconds_per_byte) == pytest.approx((30e-6, 12e9), rel=0.01)
    assert predict(predictor, work(9), CPU, 12 * 10**8).seconds == pytest.approx(0.11, rel=0.01)


sizes = st.builds(work, st.integers(0, 2**40), st.integers(-(2**31), 2**31))


@given(
    st.lists(st.tuples(sizes, st.sampled_from([CPU, GPU]), st.floats(1e-9, 1e4)), max_size=12),
    sizes,
)
def test_any_history_gives_a_positive_finite_ordered_prediction(runs, query):
    prediction = predict(taught(*runs), query)
    assert 0 < prediction.low <= prediction.seconds <= prediction.high < math.inf


def test_when_first_runs_prove_to_be_spikes_the_other_lone_timings_are_doubted():
    sizes = [work(100, kernel=name) for name in "abcde"]
    predictor = taught(*((size, GPU, 0.4) for size in sizes), *((s, GPU, 0.001) for s in sizes[:3]))
    assert predict(predictor, sizes[4], GPU).seconds == pytest.approx(0.001)
    assert predict(predictor, sizes[0], GPU).seconds == pytest.approx(0.001)


@pytest.mark.parametrize("seed", range(20))
def test_wild_sizes_and_times_still_give_a_finite_prediction(seed):
    rng, predictor = random.Random(seed), Predictor([CPU, GPU])
    wild = [0.0, 1e-300, 1.0, 7.0, 2.0**31, 2.0**63, 1e300]
    for _ in range(30):
        size = work(rng.choice(wild[:-1]))._replace(trips=tuple(rng.choices(wild, k=2)))
        for where in (CPU, GPU):
            assert all(0 < x < math.inf for x in predict(predictor, size, where)[:3])
        predictor.observe(size, rng.choice([CPU, GPU]).key, "", 10 ** rng.uniform(-12, 9))


@pytest.mark.parametrize("recorded", [False, True])
def test_on_a_noisy_device_the_interval_still_holds_nine_runs_in_ten(recorded):
    rng, predictor, inside = random.Random(0), Predictor([CPU]), []

    def timing():
        return 0.01 * rng.lognormvariate(0, 0.25)

    for kernel in range(600):
        what, times = work(9, kernel=str(kernel)), [timing() for _ in range(3)]
        if recorded:
            predictor.restore(what, CPU.key, "", [*times, timing()][: 3 + (kernel < 100)], 3)
        for seconds in () if recorded else times:
            predictor.observe(what, CPU.key, "", seconds)
        prediction, seconds = predict(predictor, what), timing()
        inside.append(prediction.low <= seconds <= prediction.high)
        if not recorded:
            predictor.observe(what, CPU.key, "", seconds)
    assert 0.85 < sum(inside[100:]) / 500 < 0.96


def test_ctrl_c_at_any_point_of_learning_leaves_prices_that_can_be_used():
    def learn(predictor):
        predictor.restore(work(5), CPU.key, "", [0.01] * 20, 20)
        predictor.observe(work(5), CPU.key, "", 0.01)
        for where in (CPU, GPU, GPU):
            predictor.observe(work(9), where.key, "", 0.01)
            predictor.observe_costs(where.key, 4096, 1e-4, 1e-5)

    for at in itertools.count():
        predictor, points = taught(), itertools.count()

        def interrupt(frame, event, arg, at=at, points=points):
            # The interpreter takes a signal on entering a function, and after a built-in one.
            is_ours = frame.f_globals.get("__package__") == "hetsched.predict"
            if is_ours and event in ("call", "c_return") and next(points) == at:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            learn(predictor)
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            pass
        for where, items in itertools.product((CPU, GPU), (5, 9, 20)):
            predictor.observe_costs(where.key, 1 << 20, 1e-3, 1e-5)
            assert 0 < predict(predictor, work(items), where, 4096).seconds < 1
        learn(predictor)
        assert predict(predictor, work(9), GPU).seconds == 0.01
    assert at > 50
