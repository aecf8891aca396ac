"""The platform on simulated cards, which have their own memory, limits and faults."""

import ast
import json
import sys

import pytest
from platform_support import TESTS, launches, on_platform, sharers
from support import cli, python, tool

CARD = "fake-simulated-gpu"
BUMP = """
import fake_gpu
card = fake_gpu.attach().cards[0]
bump = kernel("kernel void bump(global uint *y) { y[get_global_id(0)] += 1; }")
"""


def test_random_commands_agree_with_numpy_in_both_engines(with_card, seed):
    gpus, seeds = with_card(jitter_seconds=2e-4), (4 * seed, 4)
    command = [sys.executable, TESTS / "random_commands.py", "platform", *seeds]
    # With room for four of five buffers, the card may be found full and be spared the rest.
    for memory in (4 * 4 * 2048, 1 << 20):
        gpus.cards[0].memory = memory
        moved, split = (on_platform(command, mode=mode) for mode in ("1", "pieces"))
        assert moved.stdout == split.stdout == "4 seeds right\n" and gpus.cards[0].uploaded
    assert len(launches(moved)) == len(sharers(split)) == 2
    gpus.cards[0].launches = 0
    code = "import runpy; runpy.run_module('random_commands', run_name='__main__')"
    assert python(code, "library", *seeds).stdout == "4 seeds right\n"
    assert gpus.cards[0].launches > 20


def test_the_host_interface(with_card):
    with_card()
    result = on_platform([sys.executable, TESTS / "opencl_platform/host_api.py"], mode="pieces")
    assert result.stdout.endswith("all passed\n") and CARD in sharers(result)


@pytest.mark.parametrize("mode", ["0", "pieces"])
def test_each_driver_call_may_fail(with_card, mode):
    with_card()
    result = on_platform([sys.executable, TESTS / "opencl_platform/fault_sweep.py", 6], mode=mode)
    outcomes = ast.literal_eval(result.stdout)
    assert outcomes["calls right"] > 10 and outcomes["commands reported"] > 1


def test_only_the_bytes_that_are_stale_move_and_large_ones_are_pinned(with_card):
    with_card()
    code = """
card.uploaded = card.downloaded = card.pinned = 0
y = buffer(np.zeros(1 << 22, "u4"))
bump(queue, (1 << 22,), None, y).wait()
assert card.uploaded == card.pinned == 16 << 20
cl.enqueue_copy(queue, part := np.empty(100, "u4"), y, src_offset=4000)
mapped, _ = cl.enqueue_map_buffer(queue, y, cl.map_flags.WRITE, 0, (10,), "u4")
mapped[:] = 5
mapped.base.release(queue)
bump(queue, (1 << 22,), None, y).wait()
assert (card.uploaded - (16 << 20), card.downloaded) == (40, 440)
assert read(y)[9:11].tolist() == [6, 2] and (part == 1).all()"""
    assert launches(on_platform(BUMP + code, "--devices", "fake")) == {CARD: 2}


def test_a_large_copy_overlaps_a_kernel(with_card):
    with_card(launch_seconds=0.05, byte_seconds=1e-9)
    code = """
y, z, values = buffer(np.zeros(64, "u4")), buffer(np.zeros(1 << 20, "u4")), np.ones(1 << 20, "u4")
bump(queue, (64,), None, z).wait()
card.overlapped = 0
for _ in ever():
    bump(queue, (64,), None, y)
    cl.enqueue_copy(queue, z, values, is_blocking=False).wait()
    if card.overlapped: break
assert (read(z) == 1).all()"""
    on_platform(BUMP + code, "--devices", "fake")


def test_a_download_for_one_queue_does_not_bury_the_write_of_another(with_card, drivers):
    if not {"intel", "pocl"} <= {driver.device.vendor for driver in drivers}:
        tool("PoCL for the card, and Intel's runtime for the CPU")
    with_card()
    code = r"""
import threading
ONLY = "#%s POCL_DEVICE_ADDRESS_BITS\n#error\n#endif\nkernel void k(global uint *y) { %s }"
on_card, on_cpu = kernel(ONLY % ("ifndef", "y[1] = 1;")), kernel(ONLY % ("ifdef", "y[0]++;"))
n, other = 1 << 24, cl.CommandQueue(context)
y, half = buffer(np.zeros(n, "u4")), np.empty(n // 2, "u4")
on_cpu(other, (1,), None, y).wait()  # so that this queue's writes go to the host
for turn in range(1, 13):
    on_card(queue, (1,), None, y).wait()
    half[:] = turn
    writer = threading.Thread(target=lambda: cl.enqueue_copy(other, y, half, dst_offset=2 * n))
    writer.start()
    time.sleep(0.001)
    on_cpu(queue, (1,), None, y).wait()
    writer.join()
    assert (read(y)[n // 2 :] == turn).all()"""
    assert launches(on_platform(code)) == {CARD: 12, "intel-cpu": 13}


def test_sub_buffers_come_and_go_beside_commands_on_their_parent(with_card):
    gpus = with_card()
    code = """
y, expected = buffer(np.zeros(1 << 17, "u4")), np.zeros(1 << 17, "u4")
for step, start in enumerate([*range(0, 400 * 256, 256), *[0, 256] * 50]):
    bump(queue, (512,), None, y.get_sub_region(4 * start, 2048))
    bump(queue, (64,), None, y)
    expected[start : start + 512] += 1
    expected[:64] += 1
    if step % 100 == 99:
        assert (read(y) == expected).all()"""
    on_platform(BUMP + code, "--devices", "fake")
    assert gpus.cards[0].launches >= 1000


@pytest.mark.parametrize("free_seconds", [0, 0.02], ids=["freed at once", "freed late"])
def test_idle_copies_make_room(with_card, free_seconds):
    with_card(memory=1 << 20).cards[0].free_seconds = free_seconds
    code = """
all = [buffer(np.full(1 << 16, i, "u4")) for i in range(12)]
for y in all * 3: bump(queue, (1 << 16,), None, y)
assert [read(y).tolist() for y in all] == [[i + 3] * (1 << 16) for i in range(12)]"""
    assert launches(on_platform(BUMP + code, "--devices", "fake")) == {CARD: 36}


@pytest.mark.parametrize("fault", [("exclusive", 1), ("taken", 1 << 28), ("taken", (1 << 28) - 99)])
def test_a_card_that_is_full_or_held_is_left_out(with_card, fault):
    setattr(with_card().cards[0], *fault)
    code = """
y = buffer(np.zeros(1 << 19, "u4"))
cl.enqueue_copy(queue, y, np.ones(1 << 19, "u4"))
for _ in range(5): bump(queue, (1 << 19,), None, y)
assert (read(y) == 6).all()"""
    result = on_platform(BUMP + code)
    assert CARD not in launches(result) and f"{CARD} was left out" in result.stderr


def test_a_card_that_was_not_granted_is_not_opened(with_card):
    gpus = with_card(cards=2)
    before = [card.contexts for card in gpus.cards[:2]]
    on_platform(BUMP + "bump(queue, (64,), None, y := buffer(np.zeros(64, 'u4'))); read(y)")
    assert sorted(card.contexts - n for card, n in zip(gpus.cards, before, strict=False)) == [0, 1]


@pytest.mark.parametrize("rate", [0, 1 / 40])
def test_a_broken_timer_is_corrected(with_card, rate):
    with_card(clock_rate=rate).cards[0].launch_seconds = 0.02
    code = """
y = buffer(np.zeros(64, "u4"))
for _ in range(5): (event := bump(queue, (64,), None, y)).wait()
assert event.profile.end - event.profile.start > 0.01e9"""
    on_platform(BUMP + code, "--devices", "fake")
    with_card.daemon.stop()
    records = map(json.loads, cli("history", "export").stdout.splitlines())
    (shape,) = (record["shape"] for record in records if "shape" in record)
    assert min(shape["recent"]) > 0.01


def test_a_required_group_may_be_over_the_devices_limit(with_card):
    with_card(group_limit=256)
    source = """__attribute__((reqd_work_group_size(1024, 1, 1)))
        kernel void wide(global uint *y) { y[get_global_id(0)] = get_local_size(0); }"""
    code = f"""
assert context.devices[0].max_work_group_size == 256
kernel({source!r})(queue, (2048,), (1024,), y := buffer(np.zeros(2048, "u4")))
assert (read(y) == 1024).all()"""
    assert launches(on_platform(code, "--devices", "fake")) == {CARD: 1}
    python(f"""
        import hetsched, numpy as np
        with hetsched.Runtime("fake") as rt:
            for local in ((1024,), None):
                rt.program({source!r}).wide((2048,), local, y := np.zeros(2048, "u4")).result()
                assert (y == 1024).all()""")


def test_a_drivers_words_reach_the_contexts_callback(with_card):
    with_card()
    code = """
import ctypes
loader, heard = ctypes.CDLL(cl._cl.__file__), []
callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_void_p] * 3)
hear, device = callback(lambda text, *_: heard.append(text)), context.devices[0].int_ptr
loader.clCreateContext(None, 1, ctypes.byref(ctypes.c_void_p(device)), hear, None, None)
card.rejected = b"bump"
bump(queue, (64,), None, y := buffer(np.zeros(64, "u4")))
assert (read(y) == 1).all()
next(None for _ in ever() if heard)
print(heard[0].decode())"""
    assert on_platform(BUMP + code).stdout == "the simulated card has refused a command\n"


def test_a_wait_that_fails_does_not_spin(with_card):
    with_card()
    code = """
bump(queue, (64,), None, y := buffer(np.zeros(64, "u4"))).wait()
card.deaf, card.launch_seconds, card.waits = 1, 0.3, 0
bump(queue, (64,), None, y).wait()
card.deaf = 0
assert card.waits < 5 and (read(y) == 2).all()"""
    on_platform(BUMP + code, "--devices", "fake")


def test_a_comment_on_half_precision_does_not_bar_a_card(with_card):
    with_card()
    code = """
k = kernel("// cl_khr_fp16\\nkernel void k(global uint *y) { y[get_global_id(0)] += 1; }")
y = buffer(np.zeros(64, "u4"))
for _ in range(4): k(queue, (64,), None, y).wait()"""
    assert launches(on_platform(code, mode="1"))[CARD] == 2


def test_an_iterated_stencil_moves_only_its_halos(with_card):
    with_card(2, item_seconds=4e-8)  # two cards, whose times do not depend on the machine's load
    code = """
import fake_gpu
card, n = fake_gpu.attach().cards[0], 1024
step = kernel('''kernel void relax(global uint *to, global const uint *from, int n, uint turn) {
    int x = get_global_id(0), y = get_global_id(1);
    uint h = from[max(y - 1, 0) * n + x] + 3 * from[min(y + 1, n - 1) * n + x] + turn;
    h = (h ^ h >> 15) * 2246822519u;
    to[y * n + x] = h;
}''')
model = np.random.default_rng(0).integers(0, 99, (n, n), "u4")
a, b, turns = buffer(model), buffer(model), 0
for _ in ever():
    split, moved = shared(), card.uploaded + card.downloaded
    for _ in range(10):
        step(queue, (n, n), None, b, a, np.int32(n), np.uint32(turns))
        a, b, turns = b, a, turns + 1
    queue.finish()
    if shared() == split + 10 and card.uploaded + card.downloaded - moved <= 10 * 2 * 4 * n:
        break
rows = np.arange(n)
for turn in range(turns):
    model = model[np.maximum(rows - 1, 0), :8] + 3 * model[np.minimum(rows + 1, n - 1), :8] + turn
    model = (model ^ model >> 15) * np.uint32(2246822519)
assert (read(a).reshape(n, n)[:, :8] == model).all()"""
    assert len(sharers(on_platform(code, "--devices", "fake"))) == 2
