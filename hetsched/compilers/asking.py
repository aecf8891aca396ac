"""One kernel's text for a card's compiler, and the compiler's answer, which is kept."""

import functools
import threading
from pathlib import Path

import msgspec

from hetsched.child import Child, ChildEnded
from hetsched.compilers import amd, nvidia
from hetsched.errors import HetschedError
from hetsched.home import FileCache
from hetsched.kernel.counts import Compiled
from hetsched.kernel.cuda import device_code
from hetsched.kernel.info import ProgramInfo
from hetsched.variants.cuda_printing import with_typedefs
from hetsched.variants.translating import as_cuda, name_in_cuda

MAX_SECONDS = 60.0
"""Of one compilation. Thousands of unrolled multiplications take ten."""
_KEPT_ANSWERS = 16384
"""They are small, and one ranking asks for up to 256."""
_ANSWER = msgspec.json.Decoder(Compiled | str)


def ask(program: ProgramInfo, kernel: str, target: str, folder: Path) -> Compiled | str:
    """For a target such as `sm_80` or `gfx90a`. Without an answer, why there is none."""
    compiler, extra = (nvidia, "nvidia") if target.startswith("sm_") else (amd, "amd")
    if not compiler.version():
        return f"install hetsched[{extra}] to ask the compiler"
    try:
        text = _alone(program, kernel) if program.source.cuda else as_cuda(program, [kernel])
    except HetschedError as error:
        return str(error).removesuffix(".")
    cache = FileCache(folder / "compiled", _KEPT_ANSWERS)
    if (
        stored := cache.get(key := repr((compiler.version(), target, kernel, text.split())))
    ) is None:
        name = kernel if program.source.cuda else name_in_cuda(kernel)
        try:
            answer = _child(threading.get_ident()).call(
                compiler.compiled, text, name, target, folder, timeout=MAX_SECONDS
            )
        except ChildEnded as error:
            return f"{compiler.version()} gave no answer: {error}"
        except HetschedError as error:
            answer = f"{compiler.version()} refused it: {error}"
        cache.put(key, stored := msgspec.json.encode(answer))
    found: Compiled | str = _ANSWER.decode(stored)
    return found


@functools.lru_cache(maxsize=16)
def _child(thread: int) -> Child:
    """NVRTC is a library, and can neither be interrupted nor be trusted not to crash."""
    return Child(idle_seconds=5.0)


def _alone(program: ProgramInfo, kernel: str) -> str:
    text, (_, body, _) = program.text.decode(), program.module.kernels[kernel].extent
    others = [
        each
        for each in device_code.declarations(text)
        if "__global__" in text[each.start : each.end] and not each.start <= body < each.end
    ]
    return with_typedefs(device_code.for_todays_compilers(device_code.without(text, others)))
