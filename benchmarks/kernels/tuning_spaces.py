"""Search spaces timed on recent GPUs, from a checkout of AutoTuningAssociation/benchmark_hub."""

import gzip
import json
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np

CONFIGURATIONS = 200
SIZE = 4096
_OLDER = "currently_unused/cachefiles/KernelTuner data"
_RTX = {
    "rtx-2080-ti": "RTX_2080_Ti",
    "titan-rtx": "RTX_Titan",
    "rtx-3090": "RTX_3090",
    "rtx-3060-laptop": "RTX_3060_laptop",
}
_NEWER = {
    name: name.partition("-")[0].upper()
    for name in ("a100-pcie", "a4000", "a6000", "mi250x", "w6600", "w7800")
}
_CONVOLUTION = (
    "block_size_x",
    "block_size_y",
    "tile_size_x",
    "tile_size_y",
    "read_only",
    "use_padding",
)
_DEDISPERSION = (*_CONVOLUTION[:4], "tile_stride_x", "tile_stride_y")
_GEMM = ("MWG", "NWG", "KWG", "MDIMC", "NDIMC", "MDIMA", "NDIMB", "KWI", "VWM", "VWN", "SA", "SB")


class Space(NamedTuple):
    kernel: str
    launches: list[tuple]
    """The arguments of `hetsched.explain`, without the device."""
    seconds: dict[str, list[float]]
    """By profile, for each launch."""


def _times(path, names):
    """Rows without shared memory were timed with a source that is not published."""
    with gzip.open(path) as file:
        rows = json.load(file)["cache"].values()
    return {
        tuple(row[name] for name in names): row["time"] / 1e3
        for row in rows
        if isinstance(row["time"], float) and row["time"] < 1e9 and row.get("use_shmem", 1)
    }


def _space(kernel, files, names, launch, seed):
    """A random sample of the configurations that ran on all of these cards."""
    times = {card: _times(path, names) for card, path in files.items()}
    common = sorted(set.intersection(*map(set, times.values())))
    chosen = random.Random(seed).sample(common, CONFIGURATIONS)
    launches = [launch(dict(zip(names, values, strict=True))) for values in chosen]
    return Space(kernel, launches, {card: [own[c] for c in chosen] for card, own in times.items()})


def _options(macros):
    return [f"-D{name}={value}" for name, value in macros.items()]


def _shifts():
    """The delay of each of 1,536 channels from 1,425 MHz up, in samples of 40.96 us."""
    squares = (1425 + 0.1953125 * np.arange(1536)) ** -2.0
    return (4148.808 * (squares - squares[-1]) / 40.96e-6).astype(np.float32)


def spaces(hub, seed=0):
    hub = Path(hub)
    parts = ("common", "xgemm_part1", "xgemm_part2", "xgemm_part3")
    text = "".join((hub / f"currently_unused/kernels/gemm/{p}.opencl").read_text() for p in parts)

    def convolution(c):
        block = c["block_size_x"], c["block_size_y"]
        tiles = c["tile_size_x"], c["tile_size_y"]
        whole = tuple(-(-SIZE // (b * t)) * b for b, t in zip(block, tiles, strict=True))
        options = _options(c | {"filter_width": 15, "filter_height": 15})
        return hub / "kernels/convolution_milo.cu", "convolution_kernel", whole, block, {}, options

    def gemm(c):
        whole = SIZE // c["MWG"] * c["MDIMC"], SIZE // c["NWG"] * c["NDIMC"]
        args = {f"kSize{axis}": SIZE for axis in "MNK"} | {"arg_alpha": 1, "arg_beta": 1}
        return text, "Xgemm", whole, (c["MDIMC"], c["NDIMC"]), args, _options(c | {"PRECISION": 32})

    def dedispersion(c):
        block = c["block_size_x"], c["block_size_y"]
        tiles = c["tile_size_x"], c["tile_size_y"]
        sizes = zip((25000, 2048), block, tiles, strict=True)
        whole = tuple(-(-size // (b * t)) * b for size, b, t in sizes)
        source = hub / "kernels/dedisp_milo/dedispersion.cu"
        return source, "dedispersion_kernel", whole, block, {"shifts": _shifts()}, _options(c)

    radio = {card: hub / f"cachefiles/dedispersion_milo/{n}.json.gz" for card, n in _NEWER.items()}
    newer = {card: hub / f"cachefiles/convolution_milo/{n}.json.gz" for card, n in _NEWER.items()}
    newer["mi50"] = hub / _OLDER / "convolution_milo/mi50.json.gz"
    older, products = (
        {card: hub / _OLDER / f"{folder}/{name}.json.gz" for card, name in _RTX.items()}
        for folder in ("convolution", "gemm")
    )
    return [
        _space("convolution", newer, _CONVOLUTION, convolution, seed),
        _space("convolution", older, _CONVOLUTION, convolution, seed),
        _space("gemm", products, _GEMM, gemm, seed),
        _space("dedispersion", radio, _DEDISPERSION, dedispersion, seed),
    ]
