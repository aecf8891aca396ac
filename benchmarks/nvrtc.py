"""Compiling CUDA with NVRTC, from pip's nvidia-cuda-nvrtc. It needs no GPU."""

import ctypes


def compile_cuda(library, text, flags=(), instance=None):
    """Whether it compiles, and the log."""
    nvrtc, handle, size = ctypes.CDLL(library), ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(handle), text.encode(), b"k.cu", 0, None, None)
    if instance:
        nvrtc.nvrtcAddNameExpression(handle, instance.encode())
    words = [word.encode() for word in ("-arch=sm_90", "--no-cache", *flags)]
    status = nvrtc.nvrtcCompileProgram(handle, len(words), (ctypes.c_char_p * len(words))(*words))
    nvrtc.nvrtcGetProgramLogSize(handle, ctypes.byref(size))
    nvrtc.nvrtcGetProgramLog(handle, log := ctypes.create_string_buffer(size.value))
    return status == 0, log.value.decode()
