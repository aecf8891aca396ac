"""The calls that the suite's applications make, on plain PyOpenCL and one device."""

import numpy as np
import pyopencl as cl

import hetsched


class Plain:
    def __init__(self, context):
        self.queue, self._programs = cl.CommandQueue(context), {}

    def program(self, path, options=""):
        if (path, options) not in self._programs:
            self._programs[path, options] = _Program(self.queue, path, options)
        return self._programs[path, options]

    def empty(self, shape, dtype):
        return _Buffer(self.queue, shape, dtype)

    def zeros(self, shape, dtype):
        return self.array(np.zeros(shape, dtype))

    def array(self, values):
        buffer = self.empty(values.shape, values.dtype)
        buffer.set(values)
        return buffer


class _Buffer:
    def __init__(self, queue, shape, dtype):
        self.queue, self.shape, self.dtype = queue, shape, np.dtype(dtype)
        self.data = cl.Buffer(
            queue.context, cl.mem_flags.READ_WRITE, int(np.prod(shape)) * self.dtype.itemsize
        )

    def set(self, values):
        cl.enqueue_copy(self.queue, self.data, np.ascontiguousarray(values))

    def get(self):
        cl.enqueue_copy(self.queue, out := np.empty(self.shape, self.dtype), self.data)
        return out


class _Program:
    def __init__(self, queue, path, options):
        built = cl.Program(queue.context, path.read_text()).build(options)
        for name, info in hetsched.analyze(path, options).items():
            kernel = cl.Kernel(built, name)
            kernel.set_scalar_arg_dtypes(
                [None if p.is_memory else f"{p.type.kind}{p.type.size}" for p in info.params]
            )

            def launch(global_size, local_size, *args, kernel=kernel):
                kernel(
                    queue,
                    global_size,
                    local_size,
                    *(a.data if isinstance(a, _Buffer) else a for a in args),
                )

            setattr(self, name, launch)
