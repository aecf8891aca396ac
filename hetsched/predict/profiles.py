"""What the analytic models know of a device. Latencies and costs are in the device's cycles."""

from typing import Annotated

import msgspec

_Positive = Annotated[float, msgspec.Meta(ge=1e-9, le=1e9)]
_NotNegative = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 31)]
_Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 31)]


class _Profile(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="kind"
):
    name: str
    architecture: str = ""
    matches: tuple[str, ...] = ()
    """Words that stand in the OpenCL names of such devices."""
    origins: dict[str, str] = {}
    """For each figure: `measured`, `published`, `fitted` or `assumed`."""
    launch_us: _Positive
    bandwidth_gbs: _Positive
    sharpness: Annotated[float, msgspec.Meta(ge=1, le=16)]
    """Limits combine as this norm: 1 is their sum, and a large one their maximum."""


class GpuProfile(_Profile, tag="gpu", frozen=True, kw_only=True):
    target: str = ""
    """What its compiler calls it, such as `sm_80` or `gfx90a`."""
    sms: _Count
    lanes_per_sm: _Count
    clock_mhz: _Positive
    l2_mb: _NotNegative
    l1_kb: _NotNegative
    """As far as global loads are cached there."""
    fp64_lanes: _Positive
    sfu_lanes: _Positive
    # Occupancy
    warp_size: _Count
    max_warps: _Count
    max_groups: _Count
    max_group_size: _Count
    registers_per_sm: _Count
    register_files: _Size
    """Separate parts of the register file. 0 where a whole group's are allotted at once."""
    register_unit: _Count
    max_registers: _Count
    local_per_sm: _Count
    local_per_group: _Count
    local_unit: _Count
    local_reserved: _Size
    # Latencies
    alu_latency: _Positive
    local_latency: _Positive
    l2_latency: _Positive
    dram_latency: _Positive
    # For Hong and Kim's model, and GPUPerf
    departure_coalesced: _Positive
    departure_uncoalesced: _Positive
    barrier_gamma: _Positive
    # For the default model
    dram_efficiency: _Positive
    dram_scatter: _Positive
    """The share of a 128-byte line's unwanted bytes that DRAM is charged for."""
    issue_cost: _Positive
    """Over what the lanes alone would allow."""
    local_pass_cycles: _Positive
    line_cycles: _Positive
    l2_sector_cycles: _Positive
    l2_write_cycles: _Positive
    l1_miss: _Positive
    """The share of a group's reuse that the L1 cache fails to catch."""
    group_cycles: _Positive
    barrier_cycles: _Positive
    """Per warp of the group."""
    latency_scale: _Positive
    # These may be left out. Their defaults switch their effects off.
    other_cost: _Positive = 1.0
    """Of an instruction that is not float arithmetic, and may have a pipe of its own."""
    free_sharpness: _NotNegative = 0.0
    """`sharpness` for a kernel without barriers, whose warps do not go through phases together."""
    issue_lanes: _NotNegative = 0.0
    """Work-items for which a compute unit can issue any instruction in a cycle."""
    l1_latency: _NotNegative = 0.0
    conversion_lanes: _NotNegative = 0.0
    """Of the unit that converts between integers and floats, if that is a narrow one."""
    scalar_unit: _NotNegative = 0.0
    """1 if what is the same for a whole warp, loads included, runs on a unit of its own."""
    quad_cycles: _NotNegative = 0.0
    """For each word that four neighbouring work-items touch, where addresses are taken in fours."""
    request_cycles: _NotNegative = 0.0
    """Of the load and store unit, for any request."""
    word_cycles: _NotNegative = 0.0
    """For each word that a request brings to each work-item."""
    unaligned_cycles: _NotNegative = 0.0
    """For a local read that a compiler merges with its neighbours although they are not aligned."""
    shared_pipe: _NotNegative = 0.0
    """1 where local memory and the L1 cache are one, and their requests take turns."""
    warp_cycles: _NotNegative = 0.0
    """From one of a warp's instructions to its next, if that need not wait."""
    warps_to_fill: _NotNegative = 0.0
    """With so many warps on a compute unit, its pipes are busy half of the time."""
    spill_cycles: _NotNegative = 0.0
    """To store one register of 32 work-items and load it again, while the caches hold it."""
    keeps_order: _NotNegative = 0.0
    """1 if its compiler spills loaded values rather than reorder their uses, as AMD's does."""
    log_error: _NotNegative = 0.0
    """The sigma of the model's log error on kernels that it was not fitted to; 0 if unknown."""
    watts: _NotNegative = 0.0
    """Its power limit; 0 if unknown."""


class CpuProfile(_Profile, tag="cpu", frozen=True, kw_only=True):
    """One CPU runtime. Costs are nanoseconds of one core for one work-item, or one byte."""

    cores: _Count
    core_bandwidth_gbs: _Positive
    l1_kb: _Positive
    l2_kb: _Positive
    l3_mb: _Positive
    masking: _Positive
    """The share of a vector's idle lanes that is paid for."""
    group_ns: _Positive
    item_ns: _Positive
    operation_ns: _Positive
    loop_operation_ns: _Positive
    chain_ns: _Positive
    branch_ns: _Positive
    divide_ns: _Positive
    special_ns: _Positive
    transcendental_ns: _Positive
    barrier_ns: _Positive
    access_ns: _Positive
    loop_access_ns: _Positive
    gather_ns: _Positive
    local_ns: _Positive
    atomic_ns: _Positive
    l2_byte_ns: _Positive
    l3_byte_ns: _Positive
    miss_ns: _Positive
    """For a line from DRAM that no prefetcher could foresee."""


Profile = GpuProfile | CpuProfile
