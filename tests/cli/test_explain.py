import json
from pathlib import Path

import numpy as np
import pytest
from support import cli, python

import hetsched

KERNELS = Path(__file__).parents[2] / "benchmarks/kernels/gpu_kernels.cl"
TRANSPOSE = """// r\xe9sum\xe9
kernel void turn(global float *out, global const float *in, int n) {
    local float tile[32][32 + PAD];
    int x = get_local_id(0), y = get_local_id(1);
    tile[y][x] = in[get_global_id(1) * n + get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    out[(get_group_id(0) * 32 + y) * n + get_group_id(1) * 32 + x] = tile[x][y];
}"""
LAUNCH = ["--global", "2048x2048", "--local", "32,32", "--arg", "n=2048", "--device", "gtx-980"]


@pytest.fixture
def transpose(tmp_path):
    (tmp_path / "<b>.cl").write_bytes(TRANSPOSE.replace("\n", "\r\n").encode("latin-1"))
    return tmp_path / "<b>.cl"


@pytest.mark.parametrize("gpu", ["gtx-980", "tesla-k40", "h100", "mi250x"])
def test_the_top_advice_names_the_real_cause(gpu):
    def explained(source, kernel, edge=16, options=""):
        return hetsched.explain(
            source, kernel, (2048, 2048), (edge, edge), {"n": 2048}, gpu, options
        )

    for bad, good, cause in (
        (explained(KERNELS, "matmul_rows"), explained(KERNELS, "tiled_rows"), "missed reuse"),
        (explained(KERNELS, "add_columns"), explained(KERNELS, "add_rows"), "uncoalesced access"),
        (*(explained(TRANSPOSE, "turn", 32, f"-DPAD={pad}") for pad in (0, 1)), "bank conflicts"),
    ):
        assert bad.advice[0].cause == cause
        assert cause not in [advice.cause for advice in good.advice]
        assert bad.advice[0].speedup == pytest.approx(bad.seconds / good.seconds, rel=0.35)


@pytest.mark.browser
def test_choices_are_ranked_and_accesses_given_by_line(browser, transpose, tmp_path):
    page = tmp_path / "page.html"
    result = json.loads(
        cli("explain", transpose, *LAUNCH, "-D", "PAD=0,1,9999", "--json", "--html", page).stdout
    )
    assert [choice["choice"] for choice in result["choices"]] == ["-D PAD=1", "-D PAD=0"]
    assert "local memory" in result["left_out"][0]["error"]
    worst = max(result["choices"][1]["accesses"], key=lambda access: access["bank_ways"] or 0)
    assert (worst["where"], worst["bank_ways"]) == ("<b>.cl:7", 32)
    seen = browser.open(page)(
        "[document.querySelectorAll('.chart').length, document.body.innerText]"
    )
    assert seen[0] == 2 and "<b>.cl:7" in seen[1]


def test_the_published_models_can_be_chosen_and_no_driver_is_loaded():
    code = """
        import sys, pathlib, hetsched
        launch = (pathlib.Path(sys.argv[1]), "add_rows", (512, 512), (16, 16), {"n": 512})
        models = ("default", "hong-kim", "gpuperf")
        times = {hetsched.explain(*launch, "gtx-280", model=m).seconds for m in models}
        print(len(times), max(times) < 5 * min(times), "pyopencl" in sys.modules)"""
    assert python(code, KERNELS).stdout.split() == ["3", "True", "False"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--kernel", "nope"], "It has: turn"),
        (["--device", "nope"], "gtx-980"),
        (["--arg", "m=1"], "It has: out, in, n"),
        (["--arg", "in=3"], "needs an array"),
        (["--model", "nope"], "hong-kim"),
        (["--global", "2047,2048"], "does not divide"),
        (["--global", "many"], "Cannot read the sizes"),
    ],
)
def test_mistakes(transpose, change, message):
    assert message in cli("explain", transpose, *LAUNCH, "-DPAD=1", *change, status=2).stderr


def test_a_missing_scalar_is_asked_for_and_an_array_can_come_from_a_file(tmp_path):
    source, data = tmp_path / "k.cl", tmp_path / "d.npy"
    source.write_text(
        "kernel void k(global int *d, float f) { for (int j = d[0]; j; j--) d[j] *= f; }"
    )
    np.save(data, np.full(8, 5, np.int32))
    launch = ["explain", source, "--global", 64, "--device", "h100"]
    assert "'float f'" in cli(*launch, status=2).stderr
    assert "Guessed" in cli(*launch, "--arg", "f=0.5").stdout
    assert "Guessed" not in cli(*launch, "--arg", "f=0.5", "--arg", f"d={data}").stdout


def test_calibrate_writes_the_profile_that_explain_then_uses(machine):
    id = machine[0][0]["id"]
    launch = ["explain", KERNELS, "--kernel", "vector_add", "--global", 2**20, "--arg", "n=1048576"]
    (entry,) = json.loads(cli("calibrate", "--devices", id, "--json").stdout)["devices"]
    by_id, by_file = (cli(*launch, "--device", d, "--json").stdout for d in (id, entry["path"]))
    assert by_id == by_file
    assert json.loads(cli("history", "list", "--json").stdout)["kernels"] == []


def test_a_hand_written_profile_under_an_ascii_locale(tmp_path):
    (profile := tmp_path / "p.toml").write_text(
        'format = "hetsched-profile"\nversion = 1\nname = "Carte d\'\xe9t\xe9"\n'
        'architecture = "Ada"\n'
        "[published]\nsms = 20\nclock_mhz = 2000\nbandwidth_gbs = 300\nl2_mb = 16\n",
        "utf-8",
    )
    (kernel := tmp_path / "k.cl").write_text(
        "kernel void k(global int *a) { a[get_global_id(0)] = 1; }"
    )
    env = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert (
        "Carte d'" in cli("explain", kernel, "--global", 64, "--devices", profile, env=env).stdout
    )
