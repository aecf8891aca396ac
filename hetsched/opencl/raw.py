"""The few uses of PyOpenCL's internals, in one place.

Its public `Program.build` and `Kernel.__call__` go through disk caches whose locks have
blocked whole clusters, and warn about any compiler output. Its public `set_arg` takes
about 20 us per scalar, because it finds the argument's kind by catching C++ exceptions.
"""

from collections.abc import Callable
from typing import Any, cast

import pyopencl as cl

_internals: Any = cl._cl

set_arg_bytes = cast("Callable[[cl.Kernel, int, bytes], None]", _internals.Kernel._set_arg_buf)
event_status = cast("Callable[[cl.Event, int], int]", _internals.Event.get_info)


def build_program(context: cl.Context, code: str | bytes, options: bytes) -> Any:
    """Build source text, or a binary given as bytes. A failure's message is the log."""
    device = context.devices[0]
    if isinstance(code, str):
        program = _internals._Program(context, code)
    else:
        program = _internals._Program(context, [device], [code])
    try:
        program._build(options, [device])
    except cl.Error as error:
        if error.code != cl.status_code.BUILD_PROGRAM_FAILURE:
            raise
        log = program.get_build_info(device, cl.program_build_info.LOG)
        raise CompileFailure(log.strip() or str(error)) from None
    return program


class CompileFailure(Exception):
    """The compiler rejected the source."""
