import gc
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import KERNELS, PATIENCE, blocked

import hetsched
from hetsched.core.spans import Marks, SpanIndex
from hetsched.opencl.driver import Driver


def test_set_fill_get_and_slices(rt, prog):
    a = rt.zeros((4, 8), np.uint32)
    a[1].set(np.arange(8, dtype=np.uint32))
    a[2:] = 5
    prog.bump((16,), None, a[1:3])
    a[3, 7] = 9
    expected = np.uint32([[0] * 8, range(1, 9), [6] * 8, [5] * 7 + [9]])
    out = np.zeros((8, 4), np.uint32).T
    assert a.get(out=out) is out and np.array_equal(out, expected)
    assert np.array_equal(np.asarray(a.reshape(-1).view(np.int32)), expected.ravel())
    assert a[3, 7] and not a[0, 0] and len(a) == 4
    assert a[3, 7] == int(a[3, 7]) == 9 and not a[0, 0] != 0  # noqa: SIM202


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda a: a[::2].set([1, 2]), r"shape \(4,\)"),
        (lambda a: a[[0, 1]], "slices as indices"),
        (lambda a: a.set(np.zeros(8)), "needs a int32 array"),
        (lambda a: a.set([1, 2]), r"shape \(8,\)"),
        (lambda a: a.fill(1.5), "does not fit"),
        (lambda a: a.fill(2**40), "does not fit"),
        (lambda a: a.get(out=np.frombuffer(bytes(32), np.int32)), "read-only"),
        (lambda a: a.reshape(3), "reshape"),
    ],
)
def test_misuse_is_named(open_runtime, misuse, message):
    with pytest.raises(hetsched.ArgumentError, match=message):
        misuse(open_runtime().zeros(8, np.int32))


def test_get_waits_only_for_its_own_array_or_slice(rt, prog):
    a, flag = rt.zeros(64, np.uint32), rt.zeros(1, np.uint32)
    prog.bump((1,), None, flag, device=rt.devices[0]).result()
    with blocked(rt, a[:32]):
        assert flag.get()[0] == 1 and not a[32:].get().any()


def test_contents_that_were_never_set_are_never_uploaded(open_runtime, monkeypatch):
    rt, sizes, upload = open_runtime(zero_copy=False), [], Driver.start_upload
    monkeypatch.setattr(
        Driver,
        "start_upload",
        lambda s, m, host, *r: (sizes.append(host.nbytes), upload(s, m, host, *r))[1],
    )
    out = rt.empty(1000, np.uint32)
    for half in (out[:500], out[500:]):
        rt.program(KERNELS).copy((500,), None, half, np.ones(501, np.uint32))
    assert out.get().all() and sizes == [2004, 2004]


def test_devices_that_share_host_memory_copy_nothing(open_runtime, drivers):
    rt = open_runtime()
    a = rt.zeros(4096, np.uint32)
    for driver in drivers:
        job = rt.program(KERNELS).bump((4096,), None, a, device=driver.device)
        a.get()
        assert (job.transfer_seconds == 0) == (driver.in_place or not driver.timer_scale)
    assert (a.get() == 2).all()


def test_memory_is_released_when_dropped_even_if_the_future_is_kept(open_runtime):
    rt = open_runtime(zero_copy=False)
    a, y = rt.zeros(1000, np.uint32), np.zeros(1000, np.uint32)
    job = rt.program(KERNELS).mix_in((1000,), None, y, a, 1)
    rt.wait()
    rt.submit(lambda queue: None, device=job.device).result()
    target, alive = rt._engine.devices[job.device.id], weakref.ref(y)
    assert target.used == 4000
    gc.disable()
    try:
        del a, y
        assert target.used == 0 and alive() is None
    finally:
        gc.enable()


def test_a_working_set_of_three_times_the_memory(open_runtime):
    size, count = 1 << 14, 12
    rt = open_runtime(device_memory=4 * size * count // 3)
    model = [np.full(size, i, np.uint32) for i in range(count)]
    arrays, rng = [rt.array(x) for x in model], np.random.default_rng(0)
    for step in range(150):
        i, j = rng.integers(count, size=2)
        device = rt.devices[0] if step < 100 else None
        rt.program(KERNELS).mix_in((size,), None, arrays[i], arrays[j], step, device=device)
        model[i] = model[i] * 3 + model[j] + step
    assert all(np.array_equal(a.get(), x) for a, x in zip(arrays, model, strict=True))
    assert all(0 <= s.used <= s.capacity for s in rt._engine.devices.values())


def test_an_input_may_be_refilled_at_once_and_after_its_writer_ends(rt, prog):
    x, outs = np.zeros(8, np.uint32), np.zeros((3, 8), np.uint32)
    first, second = rt.devices
    with blocked(rt, devices=[second]):
        x[:] = 1
        prog.copy((8,), None, outs[0], x, device=second)
        x[:] = 2
        writer = prog.bump((4,), None, x[::2], device=first)
        prog.copy((8,), None, outs[1], x, device=second)
        writer.result()
        x[:] = 9
    rt.wait()
    assert outs.tolist() == [[1] * 8, [3, 2] * 4, [0] * 8]


def test_submitting_blocks_while_snapshots_are_over_the_limit(open_runtime):
    rt = open_runtime(snapshot_bytes=1000)
    copy, x, outs = rt.program(KERNELS).copy, np.ones(200, np.uint32), np.zeros((2, 200), np.uint32)
    with blocked(rt):
        copy((200,), None, outs[0], x)
        second = threading.Thread(target=copy, args=((200,), None, outs[1], x))
        second.start()
        second.join(0.2)
        assert second.is_alive()
    second.join(PATIENCE)
    rt.wait()
    assert outs.all()


spans = st.tuples(st.integers(0, 60), st.integers(1, 40)).map(lambda s: (s[0], s[0] + s[1]))


@given(st.lists(st.tuples(spans, st.sampled_from([None, "a", "b"]))), spans)
def test_span_structures_agree_with_brute_force(puts, query):
    marks, index, cells = Marks(), SpanIndex(), [None] * 100
    for i, ((lo, hi), value) in enumerate(puts):
        marks.put(lo, hi, value)
        index.add(lo, hi, i)
        cells[lo:hi] = [value] * (hi - lo)
    assert marks.find(*query) == next(filter(None, cells[slice(*query)]), None)
    overlapping = [i for i, ((lo, hi), _) in enumerate(puts) if lo < query[1] and query[0] < hi]
    assert sorted(index.overlapping(*query)) == overlapping


def test_converting_a_pending_output_is_ordered_and_lists_must_fit(rt, prog):
    y = np.zeros(4, np.uint32)
    with blocked(rt):
        prog.bump((4,), None, y)
        converted = rt.array(y, np.float32)
    assert converted.get().tolist() == [1.0] * 4
    for values, dtype in (([300, -1], np.uint8), ([[1], [1, 2]], None), ([1], "no such dtype")):
        with pytest.raises(hetsched.ArgumentError):
            rt.array(values, dtype)


def test_an_input_that_overlaps_an_output_is_copied_after_its_writer_has_ended(rt, prog):
    a, device = rt.zeros(64, np.uint32), rt.devices[1]
    rounds = rt.array(np.uint32([3_000_000]))
    for step in range(1, 12):
        prog.spin((1,), None, a, rounds, device=device)
        prog.copy((8,), None, a[2:10], a[1:9], device=device)
        assert a.get()[2] == step


def test_slices_make_room_for_their_whole_array(open_runtime):
    rt, n = open_runtime(device_memory=640 << 10), 1 << 16
    program, a, b = rt.program(KERNELS), rt.zeros(n, np.uint32), rt.zeros(n, np.uint32)
    with rt.pinned(rt.devices[1]):
        slices = [a[i : i + n // 4] for i in range(0, n, n // 4)]
        for part in slices:
            program.bump(part.shape, None, part)
        program.mix_in((n,), None, a, b, 0)
    assert (a.get() == 3).all()


def test_copies_and_strided_slices_take_their_place_among_the_launches(rt, prog):
    model = np.arange(48, dtype=np.uint32).reshape(6, 8)
    a = rt.array(model)
    with blocked(rt):
        prog.bump((48,), None, a)
        before = a.copy()
        a[1::2, 2:5].set(np.full((3, 3), 100, np.uint32))
        a[:, -1] = 7
        prog.bump((48,), None, a)
    assert np.array_equal(before.get(), model + 1)
    model += 1
    model[1::2, 2:5], model[:, -1] = 100, 7
    assert np.array_equal(a.get(), model + 1) and np.array_equal(
        a[::-2, 3].get(), model[::-2, 3] + 1
    )
    with pytest.raises(hetsched.ArgumentError, match="contiguous"):
        prog.bump((3,), None, a[::2])
