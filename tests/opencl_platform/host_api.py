"""Plain PyOpenCL code that exercises OpenCL 1.2's host interface. It knows nothing of hetsched.

test_platform.py runs it on the platform. It prints each check's name as that passes.
"""

import random
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest

warnings.simplefilter("ignore", cl.CompilerWarning)
SOURCE = """
kernel void advance(global uint *y, global const uint *x, uint a) {
    y[get_global_id(0)] = y[get_global_id(0)] * 3 + x[get_global_id(0)] + a;
}
typedef struct { ulong wide; uint narrow[9]; } Bundle;
kernel void mixed(global ulong *y, local ulong *part, Bundle b, global int *absent) {
    part[get_local_id(0)] = b.wide + b.narrow[8] + get_global_id(0);
    barrier(CLK_LOCAL_MEM_FENCE);
    y[get_global_id(0)] = part[3 - get_local_id(0)] + (absent ? 100 : 0);
}
kernel void brighten(read_only image2d_t from, write_only image2d_t to, sampler_t s) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    write_imagef(to, at, read_imagef(from, s, at) + 1);
}
"""
N, PART = 1024, 256
flags, COMPLETE = cl.mem_flags, cl.command_execution_status.COMPLETE
context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
program = cl.Program(context, SOURCE).build()
advance = program.advance
advance.set_scalar_arg_dtypes([None, None, np.uint32])
checks = []
check = checks.append


def filled(values, how=flags.COPY_HOST_PTR):
    return cl.Buffer(context, flags.READ_WRITE | how, hostbuf=values)


def read(buffer, dtype=np.uint32, on=queue):
    cl.enqueue_copy(on, values := np.empty(buffer.size // np.dtype(dtype).itemsize, dtype), buffer)
    return values


def zeros():
    return filled(np.zeros(N, np.uint32))


def random_commands(seed):
    """Three queues share buffers and sub-buffers, ordered by events alone, against NumPy."""
    rng = random.Random(seed)
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    queues = [queue, cl.CommandQueue(context), cl.CommandQueue(context, properties=unordered)]
    room = np.zeros(2 * N, np.uint32)
    aligned = room[-room.ctypes.data % 128 // 4 :][:N]
    roots = [
        zeros(),
        filled(aligned, flags.USE_HOST_PTR),
        filled(np.zeros(N + 1, np.uint32)[1:], flags.USE_HOST_PTR),
    ]
    views = []
    for root in roots:
        model = np.zeros(N, np.uint32)
        views.append((root, model))
        views += [
            (root.get_sub_region(4 * at, 4 * PART), model[at : at + PART]) for at in (0, 2 * PART)
        ]
    gate = cl.UserEvent(context)
    last, expected = gate, []
    for turn in range(150):
        if turn == 40:
            gate.set_status(COMPLETE)
        on, (y, ym), (x, xm) = rng.choice(queues), rng.choice(views), rng.choice(views)
        n, after = min(len(ym), len(xm)), {"wait_for": [last]}
        action = rng.choice(
            ["launch"] * 4 + ["fill", "copy", "read"] + ["write", "map"] * (turn >= 40)
        )
        if action == "launch":
            if np.shares_memory(ym, xm):
                x, xm, n = y, ym, len(ym)
            last = advance(on, (n,), None, y, x, turn, **after)
            ym[:n] = ym[:n] * 3 + xm[:n] + turn
        elif action == "fill":
            count = rng.choice([n // 2, len(ym)])
            last = cl.enqueue_fill_buffer(on, y, np.uint32(turn), 0, 4 * count, **after)
            ym[:count] = turn
        elif action == "copy" and not np.shares_memory(ym, xm):
            last = cl.enqueue_copy(on, y, x, byte_count=4 * n, **after)
            ym[:n] = xm[:n]
        elif action == "read":
            last = cl.enqueue_copy(on, got := np.empty_like(ym), y, is_blocking=False, **after)
            expected.append((got, ym.copy(), last))
        elif action == "write":
            last = cl.enqueue_copy(on, y, np.full(7, turn, np.uint32), dst_offset=12, **after)
            ym[3:10] = turn
        elif action == "map":
            both = cl.map_flags.READ | cl.map_flags.WRITE
            mapped, _ = cl.enqueue_map_buffer(on, y, both, 16, (8,), np.uint32, **after)
            assert (mapped == ym[4:12]).all()
            mapped += 1
            ym[4:12] += 1
            last = mapped.base.release(on)
    last.wait()
    assert all((got == wanted).all() for got, wanted, _ in expected)
    assert all((read(buffer) == model).all() for buffer, model in views)


@check
def random_commands_agree_with_numpy():
    for seed in range(4):
        random_commands(seed)


@check
def a_mapped_part_survives_launches_on_another_part():
    whole = zeros()
    first, second = (whole.get_sub_region(4 * at, 4 * PART) for at in (0, PART))
    mapped, _ = cl.enqueue_map_buffer(queue, first, cl.map_flags.WRITE, 0, (PART,), np.uint32)
    mapped[:] = 9
    for _ in range(3):
        advance(queue, (PART,), None, second, second, 1).wait()
    assert first.map_count == 1
    mapped.base.release(queue)
    assert read(whole)[: 2 * PART].tolist() == [9] * PART + [21] * PART


@check
def a_kernel_may_write_a_buffer_that_is_called_read_only():
    y = cl.Buffer(context, flags.READ_ONLY | flags.COPY_HOST_PTR, hostbuf=np.zeros(N, np.uint32))
    for _ in range(3):
        advance(queue, (N,), None, y, y, 1)
    assert (read(y) == 21).all()


@check
def structs_local_memory_and_null_buffers_are_passed():
    y, kernel = filled(np.zeros(8, np.uint64)), program.mixed
    for wide in (2**40, 5, 2**63):
        bundle = np.array([wide % 2**32, wide >> 32, *range(10)], np.uint32)
        kernel(queue, (8,), (4,), y, cl.LocalMemory(32), bundle, None)
        assert read(y, np.uint64).tolist() == [wide + 8 + i for i in (3, 2, 1, 0, 7, 6, 5, 4)]


@check
def rectangles_are_copied():
    grid = np.arange(N, dtype=np.uint32).reshape(32, 32)
    y, z, patch = filled(grid), zeros(), np.ones((2, 3), np.uint32)
    where = {
        "buffer_origin": (8, 4),
        "host_origin": (0, 0),
        "region": (12, 2),
        "buffer_pitches": (128,),
    }
    advance(queue, (N,), None, y, z, 0)
    cl.enqueue_copy(queue, y, patch, **where)
    advance(queue, (N,), None, y, z, 0)
    pitches = {"src_pitches": (128,), "dst_pitches": (128,)}
    cl.enqueue_copy(queue, z, y, src_origin=(4, 4), dst_origin=(8, 4), region=(12, 2), **pitches)
    cl.enqueue_copy(queue, patch, z, **where)
    assert patch.tolist() == [[9 * grid[4, 1], 3, 3], [9 * grid[5, 1], 3, 3]]


@check
def images_follow_their_launches():
    pixels = np.random.default_rng(0).integers(0, 9, (6, 8, 4)).astype(np.float32)
    kind = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
    a = cl.create_image(
        context, flags.READ_WRITE | flags.COPY_HOST_PTR, kind, (8, 6), hostbuf=pixels
    )
    b = cl.create_image(context, flags.READ_WRITE, kind, (8, 6))
    sampler = cl.Sampler(context, False, cl.addressing_mode.CLAMP_TO_EDGE, cl.filter_mode.NEAREST)
    kernel = program.brighten
    kernel(queue, (8, 6), None, a, b, sampler)
    cl.enqueue_fill_image(queue, b, np.float32([7] * 4), (1, 1), (2, 1))
    kernel(queue, (8, 6), None, b, a, sampler)
    pixels += 2
    pixels[1, 1:3] = 8
    mapped, *_ = cl.enqueue_map_image(
        queue, a, cl.map_flags.READ, (0, 0), (8, 6), pixels.shape, np.float32
    )
    assert (mapped == pixels).all() and (a.width, a.height, a.element_size) == (8, 6, 16)
    mapped.base.release(queue)
    kernel(queue, (8, 6), None, a, b, sampler)
    cl.enqueue_copy(
        queue,
        flat := cl.Buffer(context, flags.READ_WRITE, pixels.nbytes),
        b,
        offset=0,
        origin=(0, 0),
        region=(8, 6),
    )
    assert (read(flat, np.float32) == pixels.ravel() + 1).all()


@check
def an_enqueue_does_not_wait_for_a_user_event():
    unordered = cl.CommandQueue(
        context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    )
    gate, y, z, called = cl.UserEvent(context), zeros(), zeros(), threading.Event()
    held = advance(unordered, (N,), None, y, y, 1, wait_for=[gate])
    held.set_callback(COMPLETE, lambda _: called.set())
    advance(unordered, (N,), None, z, z, 2).wait()
    marker = cl.enqueue_marker(unordered)
    assert min(held.command_execution_status, marker.command_execution_status) > COMPLETE
    gate.set_status(COMPLETE)
    assert called.wait(60)
    marker.wait()
    assert (read(y) == 1).all() and (read(z) == 2).all()


@check
def a_failed_event_fails_what_waits_for_it():
    own, gate, y = cl.CommandQueue(context), cl.UserEvent(context), zeros()
    event = advance(own, (N,), None, y, y, 1, wait_for=[gate])
    gate.set_status(-5)
    with pytest.raises(cl.Error, match="EXEC_STATUS_ERROR"):
        event.wait()
    assert event.command_execution_status < 0 and not read(y, on=own).any()


@check
def profiles_are_on_one_clock():
    timed = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    y = zeros()
    events = [advance(timed, (N,), None, y, y, 1) for _ in range(4)]
    timed.finish()
    assert all(e.profile.queued <= e.profile.start <= e.profile.end for e in events)
    assert abs(events[-1].profile.end - events[-2].profile.end) < 60e9
    with pytest.raises(cl.Error, match="PROFILING_INFO_NOT_AVAILABLE"):
        cl.enqueue_marker(queue).get_profiling_info(cl.profiling_info.END)


def run_twice(built):
    y, kernel = zeros(), built.add
    for _ in range(2):
        kernel(queue, (N,), None, y)
    return set(read(y))


@check
def a_binary_keeps_its_options_and_outlives_its_headers():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "own.h").write_text("#define B 4")
        source = (
            '#include "own.h"\nkernel void add(global uint *y) { y[get_global_id(0)] += A + B; }'
        )
        built = cl.Program(context, source).build(["-DA=3", "-I", folder], cache_dir=False)
        (binary,) = built.binaries
    assert (
        run_twice(built)
        == run_twice(cl.Program(context, context.devices, [binary]).build())
        == {14}
    )
    for damaged in (b"ELF", binary[:30], binary[:-1]):
        with pytest.raises(cl.Error, match="INVALID_BINARY"):
            cl.Program(context, context.devices, [damaged])


@check
def programs_compile_and_link():
    header = cl.Program(context, "uint five(void);")
    library = cl.Program(context, "uint five(void) { return 5; }").compile()
    source = '#include "five.h"\nkernel void add(global uint *y) { y[get_global_id(0)] += five(); }'
    user = cl.Program(context, source).compile(headers=[("five.h", header)])
    assert run_twice(cl.link_program(context, [user, library])) == {10}


@check
def mistakes_get_their_errors_at_once():
    y, gate, own = zeros(), cl.UserEvent(context), cl.CommandQueue(context)
    cl.enqueue_barrier(own, wait_for=[gate])  # so that no driver sees what follows
    unset, hidden = cl.Kernel(program, "advance"), cl.Buffer(context, flags.HOST_NO_ACCESS, 4)
    for error, action in [
        ("INVALID_WORK_GROUP_SIZE", lambda: advance(own, (N,), (7,), y, y, 0)),
        ("INVALID_KERNEL_ARGS", lambda: cl.enqueue_nd_range_kernel(own, unset, (N,), None)),
        ("INVALID_ARG_SIZE", lambda: unset.set_arg(2, np.uint64(1))),
        ("INVALID_VALUE", lambda: cl.enqueue_copy(own, np.empty(N + 1, np.uint32), y)),
        ("MEM_COPY_OVERLAP", lambda: cl.enqueue_copy(own, y, y, byte_count=8, dst_offset=4)),
        ("INVALID_OPERATION", lambda: cl.enqueue_copy(own, np.empty(1, np.uint32), hidden)),
        ("MISALIGNED_SUB_BUFFER_OFFSET", lambda: y.get_sub_region(4, 4)),
        ("INVALID_BUFFER_SIZE", lambda: cl.Buffer(context, flags.READ_WRITE, 2**60)),
        ("INVALID_KERNEL_NAME", lambda: cl.Kernel(program, "nothing")),
        ("undeclared", lambda: cl.Program(context, "kernel void k() { x = 1; }").build()),
        ("INVALID_OPERATION", lambda: cl.Pipe(context, flags.READ_WRITE, 4, 4, ())),
    ]:
        with pytest.raises(cl.Error, match=error):
            action()
    gate.set_status(COMPLETE)
    own.finish()


@check
def threads_share_a_buffer_through_queues_of_their_own():
    whole = zeros()

    def work(part, kernel):
        own = cl.CommandQueue(context)
        for _ in range(10):
            kernel(own, (PART,), None, part, part, np.uint32(1))
        own.finish()

    parts = [whole.get_sub_region(4 * at, 4 * PART) for at in range(0, N, PART)]
    threads = [
        threading.Thread(target=work, args=(part, cl.Kernel(program, "advance"))) for part in parts
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert set(read(whole)) == {(4**10 - 1) // 3}


@check
def a_file_mapped_for_reading_is_never_written():
    with tempfile.NamedTemporaryFile() as file:
        np.ones(N, np.uint32).tofile(file.name)
        table = np.memmap(file.name, np.uint32, "r")
        x = cl.Buffer(context, flags.READ_ONLY | flags.USE_HOST_PTR, hostbuf=table)
        y = filled(np.zeros(N, np.uint32))
        for _ in range(3):
            advance(queue, (N,), None, y, x, 0)
        assert set(read(y)) == {13}


@check
def a_map_that_fails_leaves_nothing_behind():
    x, y = (filled(np.ones(N, np.uint32)) for _ in range(2))
    (failed := cl.UserEvent(context)).set_status(-1)
    with pytest.raises(cl.Error):
        cl.enqueue_map_buffer(queue, y, cl.map_flags.WRITE, 0, N, np.uint32, wait_for=[failed])
    for _ in range(3):
        advance(queue, (N,), None, y, x, 0)
    assert set(read(y)) == {40} and y.get_info(cl.mem_info.MAP_COUNT) == 0


@check
def buffers_are_refused_where_they_do_not_belong():
    with pytest.raises(cl.LogicError):
        cl.Kernel(program, "advance").set_arg(2, filled(np.ones(N, np.uint32)))
    with pytest.raises(cl.LogicError):
        cl.Buffer(context, flags.READ_ONLY, N).get_sub_region(0, 4, flags.READ_WRITE)


if __name__ == "__main__":
    for each in checks:
        if each.__name__ not in sys.argv:
            each()
            print(each.__name__, flush=True)
    print("all passed")
