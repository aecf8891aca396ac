"""`explain`, `tune` and `run --verify` for a whole command."""

import json

from platform_support import on_platform, script
from support import cli

MULTIPLY = """
multiply = kernel('''kernel void multiply(global float *c, global const float *a, int n) {
    int x = get_global_id(0), y = get_global_id(1);
    float sum = 0;
    for (int k = 0; k < n; k++) sum += a[y * n + k] * a[k * n + x];
    c[y * n + x] = sum;
}''')
clear = kernel("kernel void clear(global float *c) { c[get_global_id(0)] = 0; }")
def product(n):
    a = np.random.default_rng(0).random((n, n), "f")
    clear(queue, (16,), None, c := buffer(a))
    multiply(queue, (n, n), None, c, own := buffer(a), np.int32(n))
    assert np.allclose(read(c, "f").reshape(n, n), a @ a, 1e-4)
for _ in range(3): product(256)
print("its own output")
"""


def test_explain_lists_the_kernels_and_explains_the_costliest(daemon, tmp_path):
    options = "--device", "a100", "--json", "--html", (page := tmp_path / "page.html")
    result = cli("explain", *options, "--", *script(MULTIPLY), env={"TMPDIR": str(tmp_path)})
    found = json.loads(result.stdout)
    assert [(k["kernel"], k["global_size"], k["launches"]) for k in found["kernels"]] == [
        ("multiply", [256, 256], 3),
        ("clear", [16], 3),
    ]
    assert found["kernel"] == "multiply" and found["flops"] == 2 * 256**3
    assert "its own output" in result.stderr and "clear" in page.read_text()
    assert not list(tmp_path.glob("hetsched-captures-*"))


def test_a_command_that_fails_or_launches_nothing_is_not_examined(daemon):
    assert "status 1" in cli("explain", "--", "false", status=1).stderr
    assert "launched no OpenCL kernel" in cli("tune", "--", "true", status=2).stderr
    assert "single file" in cli("tune", "--global", "4", "--", "sleep", "1", status=2).stderr


def test_later_runs_use_what_tune_has_found_and_check_it_at_a_new_size(daemon, home, tmp_path):
    only = "--devices", daemon.status()["devices"][-1]["id"]
    found = json.loads(cli("tune", *only, "--budget", 6, "--json", "--", *script(MULTIPLY)).stdout)
    assert found["kernels"][0]["kernel"] == "multiply" and found["kernels"][0]["variant"]
    code = """
for n in (256, 512):
    start = os.path.getsize(log := os.environ["HETSCHED_PLATFORM_LOG"])
    next(None for _ in ever() if product(n) or "multiply runs tuned" in open(log).read()[start:])"""
    on_platform(MULTIPLY + code, *only, HETSCHED_PLATFORM_LOG=str(tmp_path / "log"))
    assert not list(home.glob("platform/*/captures/*"))


def test_verify_names_a_kernel_whose_results_differ(with_card):
    with_card()
    result = on_platform(MULTIPLY, "--verify", mode="1")
    assert "verified 2 launches of 2 kernels; none differed" in result.stderr
    code = """
import fake_gpu
card, k = fake_gpu.attach().cards[0], kernel("kernel void lost(global uint *y) { y[0] = 7; }")
card.wrong = 1
k(queue, (1,), None, y := buffer(np.zeros(1, "u4"))).wait()
card.wrong = 0"""
    result = on_platform(code, "--verify", "--devices", "fake", status=1)
    assert "lost gave other results" in result.stderr
