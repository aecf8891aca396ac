import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from pyopencl import cltypes

import hetsched

SOURCE = """
typedef short count;
typedef struct { char tag; long weight; int ids[2]; } Item;
kernel void scalars(global float *out, int i, count c, uchar u, float f, ulong l) {
    out[0] = i; out[1] = c; out[2] = u; out[3] = f; out[4] = l;
}
kernel void by_value(global float *out, float3 v, float2 z, Item item) {
    out[0] = v.z; out[1] = z.y; out[2] = item.weight + item.ids[1];
}
kernel void conjugate(global float2 *z) { z[get_global_id(0)].y *= -1; }
kernel void triples(global float3 *v) { v[get_global_id(0)].z = 1; }
kernel void weigh(global Item *items) {
    items[get_global_id(0)].weight += items[get_global_id(0)].ids[1];
}
kernel void flip(global char *flags) { flags[get_global_id(0)] ^= 1; }
kernel void optional(global int *out, global const int *maybe) { out[0] = maybe ? maybe[0] : -1; }
kernel void reverse(global int *a, local int *tile) {
    tile[get_local_id(0)] = a[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    a[get_global_id(0)] = tile[get_local_size(0) - 1 - get_local_id(0)];
}
kernel void ranked(global int *out, global int *in) {
    int i = get_global_id(0);
    out[i] = in[i] * 100 + i;
}
kernel void both(global int *a, global int *b) { a[0] += 1; b[0] += 1; }
kernel void shift(read_only image2d_t in, write_only image2d_t out, sampler_t s) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    write_imagef(out, at, read_imagef(in, s, at + (int2)(1, 0)));
}
kernel void voxels(read_only image3d_t in, global uint *out) {
    const sampler_t s = CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;
    out[0] = read_imageui(in, s, (int4)(3, 2, 1, 0)).x;
}
"""
ITEM = np.dtype([("tag", "i1"), ("weight", "i8"), ("ids", "i4", 2)], align=True)


@pytest.fixture(params=[0, 1], ids=["first device", "second device"])
def k(request, rt):
    with rt.pinned(rt.devices[request.param]):
        yield rt.program(SOURCE)


def ints(*shape):
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)


def test_scalars_are_converted_by_the_signature(k):
    out = np.zeros(5, np.float32)
    k.scalars((1,), None, out, np.int64(-3), np.array(7), np.True_, np.int32(5), 2**63).result()
    assert out.tolist() == [-3, 7, 1, 5, 2**63]


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (1, 2**31, "'int i', holds -2147483648 to 2147483647"),
        (1, 1.5, "needs an integer"),
        (2, 40_000, "'short c'"),
        (3, -1, "out of that range"),
        (4, 1e39, "out of range"),
        (4, "1", "needs a real number"),
        (4, np.ones(3), "array of shape"),
        (0, np.zeros(5, float), "needs float32, not float64"),
        (0, [0.0] * 5, "needs a NumPy or managed array"),
        (0, np.frombuffer(bytes(40), "f"), "'global float\\* out', may be written .* read-only"),
        (0, np.ma.zeros(5), "mask"),
    ],
)
def test_bad_arguments_are_named(open_runtime, position, value, message):
    args = [np.zeros(5, np.float32), 1, 1, 1, 1.0, 1]
    args[position] = value
    with pytest.raises(hetsched.ArgumentError, match=message):
        open_runtime().program(SOURCE).scalars((1,), None, *args)


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        (((500,), (32,)), {}, r"does not divide .* \(512,\)"),
        (((4, 4), (2,)), {}, "as many dimensions"),
        (((-1,), None), {}, "at least 0"),
        (((2.5,), None), {}, "integers"),
        (((4,), (0,)), {}, "at least 1"),
        (((4,), None), {"wait_for": []}, "ordered for you"),
        (((4,), None), {"priority": "high"}, "priority"),
        (((4,), None), {"device": "fpga"}, "This runtime has"),
        (((4,), None, 1), {}, r"takes 1 arguments \(flags\).* 2 were given"),
    ],
)
def test_bad_launches_are_named(open_runtime, sizes, options, message):
    with pytest.raises(hetsched.HetschedError, match=message):
        open_runtime().program(SOURCE).flip(*sizes, np.zeros(512, bool), **options)


def test_vectors_and_structs_by_value(k):
    item, out = np.array([(1, 2, (3, 4))], ITEM)[0], np.zeros(3, np.float32)
    for vector in ((1, 2, 3), cltypes.make_float3(1, 2, 3), np.float64([1, 2, 3])):
        k.by_value((1,), None, out, vector, 1 + 7j, item).result()
        assert out.tolist() == [3, 7, 6]
    with pytest.raises(hetsched.ArgumentError, match="needs 3 numbers"):
        k.by_value((1,), None, out, (1, 2), 1j, item)


def test_vector_struct_bool_and_null_buffers(rt, k):
    z, pairs = np.complex64([1 + 2j, 3 + 4j]), np.ones((2, 2), np.float32)
    items, flags = np.array([(1, 2, (3, 4))] * 2, ITEM), rt.array([True, False])
    triples, out = np.zeros(2, cltypes.float3), ints(1)
    for kernel, array in (
        ("conjugate", z),
        ("conjugate", pairs),
        ("weigh", items),
        ("flip", flags),
        ("triples", triples),
    ):
        k[kernel]((2,), None, array)
    k.optional((1,), None, out, None)
    rt.wait()
    assert z.tolist() == [1 - 2j, 3 - 4j] and pairs[1].tolist() == [1, -1]
    assert items["weight"].tolist() == [6] * 2 and flags.get().tolist() == [False, True]
    assert out[0] == -1 and triples["z"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("kernel", "array", "message"),
    [
        (
            "weigh",
            np.zeros(2, [("tag", "i1"), ("weight", "f8"), ("ids", "i4", 2)]),
            "weight at byte 8",
        ),
        (
            "weigh",
            np.zeros(2, np.dtype([("tag", "i1"), ("weight", "f8"), ("ids", "i4", 2)], align=True)),
            "24 bytes",
        ),
        ("conjugate", np.zeros(2, np.complex128), "float32 in groups of 2"),
        ("conjugate", np.zeros(3, np.float32), "whole number"),
        ("triples", np.zeros((4, 3), np.float32), "Pad the last axis"),
    ],
)
def test_layouts_that_do_not_match_are_refused(open_runtime, kernel, array, message):
    with pytest.raises(hetsched.ArgumentError, match=message):
        open_runtime().program(SOURCE)[kernel]((1,), None, array)


def test_local_memory_offset_and_a_local_size_per_device(rt):
    reverse = rt.program(SOURCE).reverse
    for device, expected in zip(rt.devices, ([0, 1, 3, 2, 5, 4], [0, 1, 5, 4, 3, 2]), strict=True):
        a = ints(6)
        local = lambda d: (2,) if d == rt.devices[0] else (4,)  # noqa: E731
        reverse((4,), local, a, cl.LocalMemory(16), global_offset=(2,), device=device).result()
        assert a.tolist() == expected
    with pytest.raises(hetsched.ArgumentError, match="LocalMemory"):
        reverse((4,), None, a, 16)


VIEWS = {
    "strided": lambda a: a[::2],
    "reversed": lambda a: a[::-1, ::-1],
    "transposed": lambda a: a.T,
    "one row": lambda a: a[:1],
    "one column": lambda a: a[:, 2:3],
    "fortran": np.asfortranarray,
    "byte-swapped": lambda a: a.astype(">i4"),
    "misaligned": lambda a: np.frombuffer(bytearray(97), np.int32, 24, offset=1),
}


def test_views_work_as_inputs_and_outputs(k):
    for name, view in VIEWS.items():
        source, whole, model = view(ints(4, 6)), ints(4, 6), ints(4, 6)
        target, expected = view(whole), view(model)
        expected[...] = source * 100 + ints(*source.shape)
        k.ranked((source.size,), None, target, source).result()
        assert np.array_equal(target, expected) and np.array_equal(whole, model), name


def test_read_only_broadcast_and_empty_inputs(rt, k):
    out = ints(2)
    k.ranked((2,), None, out, np.frombuffer(np.int32([1, 2]).tobytes(), np.int32)).result()
    k.ranked((1,), None, out, np.broadcast_to(np.int32(3), 5)).result()
    assert out.tolist() == [300, 201]
    assert k.ranked((0,), None, ints(0), rt.empty(0, np.int32)).result() is None
    k.optional((1,), None, out, np.int32([])).result()
    assert rt.zeros((0, 3)).get().shape == (0, 3)


@pytest.mark.parametrize("managed", [False, True])
def test_aliased_arguments(rt, k, managed):
    a = rt.array(ints(64)) if managed else ints(64)
    k.both((1,), None, a, a[:])
    k.ranked((32,), None, a[32:], a[1:33]).result()
    assert np.asarray(a)[[0, 32, 63]].tolist() == [2, 100, 3231]
    with pytest.raises(hetsched.ArgumentError, match="overlap"):
        k.both((1,), None, a[:2], a[1:])


def test_pyopencl_arrays_go_in_and_come_back(k, drivers):
    source, target = (cla.to_device(drivers[0].queue, ints(3)) for _ in range(2))
    k.ranked((3,), None, target, source)
    assert target.get().tolist() == [0, 101, 202]
    with pytest.raises(hetsched.ArgumentError, match="belongs to one device"):
        k.ranked((3,), None, target, source.data)


@pytest.mark.parametrize(("dtype", "channels"), [("f4", ()), ("f4", (4,)), ("u1", (4,))])
def test_images_and_samplers(rt, k, drivers, dtype, channels):
    pixels = ints(3, 5, *channels).astype(dtype)
    edge = pixels[:, [1, 2, 3, 4, 4]]
    out, managed = np.zeros_like(pixels), rt.empty(pixels.shape, dtype)
    own = cl.Sampler(
        drivers[0].context, False, cl.addressing_mode.CLAMP_TO_EDGE, cl.filter_mode.NEAREST
    )
    k.shift((5, 3), None, rt.image(pixels), managed, hetsched.Sampler(False, "clamp_to_edge"))
    k.shift((5, 3), None, managed, out, own).result()
    assert np.array_equal(managed.get(), edge) and np.array_equal(out, edge[:, [1, 2, 3, 4, 4]])


def test_three_dimensional_images_and_unfit_pixels(k):
    volume, out = ints(2, 3, 4).astype(np.uint16), np.zeros(1, np.uint32)
    k.voxels((1,), None, volume, out).result()
    assert out[0] == volume[1, 2, 3]
    with pytest.raises(hetsched.ArgumentError, match="imageui calls, which take uint8"):
        k.voxels((1,), None, volume.astype(np.float32), out)
    with pytest.raises(hetsched.ArgumentError, match="Pad RGB"):
        k.voxels((1,), None, np.zeros((2, 2, 2, 3), np.uint8), out)
