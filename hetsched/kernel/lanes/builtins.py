"""The built-in functions that ask about the launch or touch memory."""

import re
from collections.abc import Sequence

import numpy as np

from hetsched.kernel import ir
from hetsched.kernel.lanes import library
from hetsched.kernel.lanes.arithmetic import Value, convert, stack, step_of
from hetsched.kernel.lanes.sample import Mask, Sample
from hetsched.kernel.lanes.state import State
from hetsched.kernel.types import Opaque, Pointer, Vector

_VECTOR_ACCESS = re.compile(r"v(load|store)a?(_half)?(\d*)(_rt.)?")
_IMAGE_EDGES = ("get_image_width", "get_image_height", "get_image_depth")


def call(state: State, node: ir.Call, args: Sequence[Value], mask: Mask) -> Value:
    name = node.name
    if name.startswith(("get_image_", "read_image", "write_image")):
        return _image(state, node, args, mask)
    if name.startswith("get_"):
        return convert(_work_item(state.sample.as_launched, name, args), node.type)
    pointers = [i for i, arg in enumerate(node.args) if isinstance(arg.type, Pointer)]
    if not pointers or name in ("printf", "prefetch", "wait_group_events"):
        return library.compute(name, args, node.type)
    if match := _VECTOR_ACCESS.fullmatch(name):
        return _vector_access(state, node, args, mask, int(match[3] or 1), bool(match[2]))
    if name.startswith("async_work_group"):
        return _copy(state, node, args, mask)
    # An atomic, or a second result such as `sincos` gives.
    pointer = node.args[pointers[0]].type
    assert isinstance(pointer, Pointer)
    kind = "atomic" if name.startswith("atom") else "write"
    if found := state.touch(node, kind, args[pointers[0]], pointer.target, mask, node.line):
        found[0].store(found[1], None, pointer.target, mask)
    return None


def _work_item(sample: Sample, name: str, args: Sequence[Value]) -> Value:
    if name == "get_work_dim":
        return np.int64(sample.dimensions)
    if name.endswith("_linear_id"):
        kind = name.removesuffix("_linear_id")
        x, y, z = (_work_item(sample, f"{kind}_id", [np.int64(d)]) for d in range(3))
        sizes = sample.global_size if kind == "get_global" else sample.local_size
        return x + sizes[0] * (y + sizes[1] * z)
    if not args or args[0] is None:
        return None
    d = int(args[0].flat[0])
    if not 0 <= d < sample.dimensions or name == "get_global_offset":
        return np.uint64(name.endswith(("size", "groups")))
    match name:
        case "get_global_id":
            return (
                sample.group_ids[d] * sample.local_size[d] + sample.local_ids[d] + sample.offset[d]
            )
        case "get_local_id":
            return sample.local_ids[d]
        case "get_group_id":
            return sample.group_ids[d]
    wholes = {"get_global_size": sample.global_size, "get_num_groups": sample.grid}
    return np.uint64(wholes.get(name, sample.local_size)[d])


def _vector_access(
    state: State, node: ir.Call, args: Sequence[Value], mask: Mask, count: int, halves: bool
) -> Value:
    *stored, index, base = args
    pointer = node.args[-1].type
    assert isinstance(pointer, Pointer)
    element = pointer.target
    type = Vector(element, count) if count > 1 else element  # type: ignore[arg-type]
    address = state.advance(base, index, count * element.size, mask, node.line)
    if not stored:
        return convert(state.load(node, address, type, mask, node.line), node.type)
    state.store(
        node, address, convert(stored[0], type) if halves else stored[0], type, mask, node.line
    )
    return None


def _copy(state: State, node: ir.Call, args: Sequence[Value], mask: Mask) -> Value:
    """As if the group's work-items each moved every so many elements."""
    sample, pointer = state.sample, node.args[0].type
    assert isinstance(pointer, Pointer)
    lane = sample.lane % sample.pitch
    count = np.int64(sample.group_size) if args[2] is None else args[2].astype(np.int64)
    strided = args[3] if "strided" in node.name else np.int64(1)
    if (busy := mask.only(lane < count)) is not None:
        busy = busy.times(np.maximum(count / sample.group_size, 1))
        for kind, base, arg in (("write", args[0], node.args[0]), ("read", args[1], node.args[1])):
            far = getattr(arg.type, "space", "") != "local" and strided is not None
            index = lane * strided.astype(np.int64) if far else lane
            address = state.advance(base, index, step_of(pointer), busy, node.line)
            found = state.touch(node, kind, address, pointer.target, busy, node.line)
            if found and kind == "write":
                found[0].fill(None)
    return None


def _image(state: State, node: ir.Call, args: Sequence[Value], mask: Mask) -> Value:
    """An image counts as a buffer of rows, whose pixels are unknown."""
    block = None if args[0] is None else state.memory.find(args[0], mask)
    if block is None or not block.shape:
        return None
    width, height, depth = block.shape
    if node.name in _IMAGE_EDGES:
        return np.int32(block.shape[_IMAGE_EDGES.index(node.name)])
    if node.name == "get_image_dim":
        edges = [np.int32(edge) for edge in (*block.shape, 0)]
        return stack(edges[: getattr(node.type, "count", 2)])
    if node.name.startswith("get_"):
        return None
    writes = node.name.startswith("write")
    at, index = args[1 if writes else -1], None
    if at is not None:
        at = at.astype(np.int64) if at.ndim == 2 else at.astype(np.int64).reshape(1, -1)
        index = sum(row * pitch for row, pitch in zip(at, (1, width, width * height), strict=False))
        index = np.broadcast_to(index, mask.on.shape)
    pixel = Opaque("pixel", block.size // (width * height * depth) or 4)
    address = state.advance(args[0], index, pixel.size, mask, node.line)
    state.touch(node, "write" if writes else "read", address, pixel, mask, node.line)
    return None
