"""Memory that one thread evicts, frees or asks about while another is half way through."""

import threading
from unittest import mock

import numpy as np
import pytest
from fake_gpu import with_fake_gpus
from support import PATIENCE, blocked

import hetsched
from hetsched.core.spans import SpanIndex
from hetsched.memory.storage import Storage

PUT = "kernel void put(global uint *y, uint c) { y[get_global_id(0)] = c; }"
N = 1 << 16


@pytest.mark.parametrize("split", [False, True])
@with_fake_gpus()
def test_an_eviction_leaves_alone_what_a_cpu_is_overwriting(gpus, split):
    with hetsched.Runtime() as rt:
        put, a = rt.program(PUT).put, rt.zeros(N, np.uint32)
        targets = rt._engine.devices.values()
        card = next(target for target in targets if not target.in_place)
        cpu = next(target for target in targets if target.in_place)
        put((N,), None, a, 1, device=card.id).result(PATIENCE)
        note, evicted = Storage.written_on_device, []

        def evict_and_note(storage, region, replica, by, lo, hi):
            if not replica.nbytes and not evicted:
                by.wait()
                storage.on_host(region)  # as an eviction does
                evicted.append(True)
            note(storage, region, replica, by, lo, hi)

        with mock.patch.object(Storage, "written_on_device", evict_and_note):
            how = {"split": True} if split else {"device": cpu.id}
            put((N,), None, a, 2, **how).result(PATIENCE)
        assert (evicted or split) and (a.get() == 2).all()


def test_a_buffer_that_two_threads_release_is_freed_once(open_runtime):
    target = next(iter(open_runtime(zero_copy=False)._engine.devices.values()))
    replica = target.new_replica(np.zeros(N, np.uint8), None)
    threads = [threading.Thread(target=replica.release) for _ in range(2)]
    with target._ledger:
        for thread in threads:
            thread.start()
            thread.join(0.05)
        assert replica.nbytes == target.used == N
    for thread in threads:
        thread.join(PATIENCE)
    assert target.used == 0 and len(target._pool) == 1


def test_a_write_stays_known_while_a_later_one_takes_its_place(open_runtime):
    rt, x, seen = open_runtime(), np.zeros(4, np.uint32), []
    put, discard = rt.program(PUT).put, SpanIndex.discard

    def discard_and_look(index, *args):
        discard(index, *args)
        seen.append(rt._engine.snapshots.has_writes())

    with blocked(rt):
        put((4,), None, x, 1)
        with mock.patch.object(SpanIndex, "discard", discard_and_look):
            put((4,), None, x, 2)
    assert seen and all(seen)
