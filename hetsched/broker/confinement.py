"""The environment in which a process sees one device and no other."""

from collections.abc import Collection, Mapping
from pathlib import Path

from hetsched.broker.processes import GRANT_VARIABLE
from hetsched.broker.protocol import Access
from hetsched.core.values import Device
from hetsched.environment import confining, drivers_in
from hetsched.opencl.libraries import LAYER

_THREAD_LIMITS = (
    *("DPCPP_CPU_NUM_CUS", "POCL_CPU_MAX_CU_COUNT", "POCL_MAX_PTHREAD_COUNT"),
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"),
)
_UNDONE = ("OCL_ICD_FILENAMES", "HETSCHED_DEVICES", "HETSCHED_LAYER_TYPE", "PYOPENCL_TEST")
"""Inherited, these would show other devices or ask for them."""


def device_environment(
    device: Device,
    access: Access,
    environment: Mapping[str, str],
    token: str,
    device_type: int | None,
    folder: Path,
    cores: Collection[int],
) -> tuple[dict[str, str], str]:
    """Also gives the device's index there. Launches are counted in the file `folder/launches`."""
    (count := folder / "launches").write_bytes(bytes(16))
    threads = str(len(cores) or 1)
    env = {name: value for name, value in environment.items() if name not in _UNDONE}
    if access.library:
        (folder / "granted.icd").write_text(access.library + "\n")
        env |= drivers_in(folder)
    if access.library and LAYER.exists():
        (folder / "witness.icd").write_text(f"{LAYER}\n")  # see native/layer.c
    if device.cores:
        env |= {name: threads for name in _THREAD_LIMITS if not _lower(env.get(name, ""), threads)}
    hidden = _hide_other_gpus(device, access, env)
    index = "0" if hidden or LAYER.exists() else str(access.index)
    env |= {GRANT_VARIABLE: token, "PYOPENCL_CTX": f"0:{index}"}
    if LAYER.exists():
        # The last layer is the nearest to the program, so ours sees what the others add.
        env["OPENCL_LAYERS"] = ":".join(filter(None, [env.get("OPENCL_LAYERS"), str(LAYER)]))
        settings = {"PLATFORM": access.platform, "DEVICE": access.index, "COUNT": count}
        settings["NAMESAKE"] = access.namesake
        settings |= {"TYPE": device_type} if device_type else {}
        env |= {f"HETSCHED_LAYER_{name}": str(value) for name, value in settings.items()}
    return confining(env, dict(environment)), index


def _lower(own: str, threads: str) -> bool:
    return own.isdecimal() and 0 < int(own) < int(threads)


def _hide_other_gpus(device: Device, access: Access, env: dict[str, str]) -> bool:
    """By the vendors' variables, which CUDA and HIP obey too. Say whether its own are hidden."""
    nvidia, amd = (device.kind != "cpu" and device.vendor == name for name in ("nvidia", "amd"))
    if not nvidia or access.uuid:
        env["CUDA_VISIBLE_DEVICES"] = f"GPU-{access.uuid}" if nvidia else ""
    else:
        env["CUDA_VISIBLE_DEVICES"] = _entry(env.get("CUDA_VISIBLE_DEVICES", ""), access.index)
    if amd:
        env["GPU_DEVICE_ORDINAL"] = _entry(env.get("GPU_DEVICE_ORDINAL", ""), access.index)
    return nvidia or amd


def _entry(visible: str, index: int) -> str:
    """What stands for the device at `index` among those that such a list leaves visible."""
    return (visible.split(",")[index : index + 1] or [""])[0].strip() or str(index)
