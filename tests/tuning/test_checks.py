"""A tuned form is used only where it has given the original's results."""

import numpy as np
import pytest

SOURCE = """#ifndef U
#define U 1
#endif
kernel void k(global float *o, global const float *a, int n, int shift) {
    float s[U] = {0}, total = 0;
    for (int k = 0; k + U <= n - 1; k += U)
        for (int u = 0; u < U; u++) s[u] += fabs(a[k + u + 1] - a[k + u]);
    for (int u = 0; u < U; u++) total += s[u];
    if (U == 1) // so that the other form wins on any runtime
        for (int k = 0; k < 8 * n; k++) total = fmax(total, sqrt(total) * a[k % n] * 0);
    o[get_global_id(0)] = total + shift / U * U;
}"""
OFFERED = """
kernel void slow(global float *o, global const float *a, float scale) {
    float s = 0;
    for (int k = 0; k < 4000; k++) s += scale * a[k];
    o[get_global_id(0)] = s;
}
kernel void lazy(global float *o, global const float *a, float scale) { o[get_global_id(0)] = 0; }
"""


def test_a_form_is_checked_at_each_new_set_of_integers(open_runtime):
    rt, o = open_runtime(), np.zeros(256, "f4")
    kernel, device, rng = rt.program(SOURCE).k, rt.devices[1], np.random.default_rng(0)
    space = {"params": {"U": [1, 8]}, "search": (), "budget_seconds": 3, "device": device}
    assert kernel.tune(o.shape, None, o, rng.random(1025, "f4"), 1025, 0, **space).best.variant
    for n, shift, is_right in ((1025, 0, True), (1025, 3, False), (40, 0, False), (513, 8, True)):
        for a in (np.zeros(n, "f4"), rng.random(n, "f4")):
            (job := kernel(o.shape, None, o, a, n, shift, device=device)).result()
            assert o[1] == pytest.approx(np.abs(np.diff(a)).sum() + shift, 1e-4)
            assert ("U=8" in job.reason) == is_right


@pytest.mark.parametrize(("value", "scale"), [(0, 2), (1, 0)])
def test_a_wrong_form_does_not_win_on_zeros(open_runtime, value, scale):
    rt, o, a = open_runtime(), np.zeros(1024, "f4"), np.full(4000, value, "f4")
    program = rt.program(OFFERED)
    program.slow.add_alternative(program.lazy)
    space = {"search": (), "budget_seconds": 1, "device": rt.devices[0]}
    best = program.slow.tune(o.shape, None, o, a, scale, **space).best
    assert not best.variant and "on random data" in best.trials[1]["note"]
