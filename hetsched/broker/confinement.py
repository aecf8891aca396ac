"""The environment in which a process sees its devices and no other."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from hetsched.broker.processes import GRANT_VARIABLE
from hetsched.broker.protocol import Access
from hetsched.environment import confining, drivers_in
from hetsched.opencl.libraries import LAYER
from hetsched.opencl.visibility import showing

_THREAD_LIMITS = (
    *("DPCPP_CPU_NUM_CUS", "POCL_CPU_MAX_CU_COUNT", "POCL_MAX_PTHREAD_COUNT"),
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"),
)
_UNDONE = ("OCL_ICD_FILENAMES", "HETSCHED_DEVICES", "HETSCHED_LAYER_TYPE", "PYOPENCL_TEST")
"""Inherited, these would show other devices or ask for them."""


def device_environment(
    granted: Sequence[Access],
    vendors: Collection[str],
    environment: Mapping[str, str],
    token: str,
    device_type: int | None,
    folder: Path,
    threads: int,
) -> tuple[dict[str, str], str]:
    """Also gives the first device's index there. `vendors` are those of the machine's cards.

    Launches are counted in the file `folder/launches`. With no `threads`, they are not limited.
    """
    (count := folder / "launches").write_bytes(bytes(16))
    env = {name: value for name, value in environment.items() if name not in _UNDONE}
    if threads:
        env |= {name: str(threads) for name in _THREAD_LIMITS if not _lower(env.get(name), threads)}
    hiding = showing([access.card for access in granted if access.card], vendors)
    env = {name: value for name, value in (env | hiding).items() if value is not None}
    env[GRANT_VARIABLE], index = token, "0"
    if offered := [access for access in granted if access.platform]:
        first = offered[0]
        index = "0" if first.card or LAYER.exists() else str(first.index)
        env["PYOPENCL_CTX"] = f"0:{index}"
        if first.library:
            (folder / "granted.icd").write_text(first.library + "\n")
            env |= drivers_in(folder)
        if first.library and LAYER.exists():
            (folder / "witness.icd").write_text(f"{LAYER}\n")  # see native/layer.c
        if LAYER.exists():
            # The last layer is the nearest to the program, so ours sees what the others add.
            env["OPENCL_LAYERS"] = ":".join(filter(None, [env.get("OPENCL_LAYERS"), str(LAYER)]))
            indices = (a.index for a in offered if a.platform == first.platform)
            settings = {"PLATFORM": first.platform, "DEVICE": ",".join(map(str, indices))}
            settings |= {"COUNT": str(count), "NAMESAKE": str(first.namesake)}
            settings |= {"CARDS": "1" if first.card else "0"}
            settings |= {"TYPE": str(device_type)} if device_type else {}
            env |= {f"HETSCHED_LAYER_{name}": value for name, value in settings.items()}
    return confining(env, dict(environment)), index


def _lower(own: str | None, threads: int) -> bool:
    return own is not None and own.isdecimal() and 0 < int(own) < threads
