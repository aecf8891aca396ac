// An OpenCL layer for compatibility.py. It appends what a program reads back to the file READ_LOG.
#include <stdio.h>
#include <stdlib.h>

#include "../../native/layering.h"

// Before the first launch a program can only read what it wrote, or memory that nobody has set.
static int launched;

static cl_int launch(cl_command_queue queue, cl_kernel kernel, cl_uint rank, const size_t *offset,
                     const size_t *global, const size_t *local, EVENTS) {
    launched = 1;
    return below->EnqueueNDRangeKernel(queue, kernel, rank, offset, global, local, EVENT_ARGS);
}

static void note(const void *data, size_t size) {
    if (!launched) return;
    FILE *log = fopen(getenv("READ_LOG"), "ab");
    if (!log) return;
    fwrite(data, 1, size, log);
    fwrite("\0\0\0", 1, -size % 4, log);
    fclose(log);
}

static cl_int read_buffer(cl_command_queue queue, cl_mem buffer, cl_uint blocking, size_t offset, size_t size,
                          void *host, EVENTS) {
    (void)blocking;
    cl_int status = below->EnqueueReadBuffer(queue, buffer, 1, offset, size, host, EVENT_ARGS);
    if (!status) note(host, size);
    return status;
}

static void *map_buffer(cl_command_queue queue, cl_mem buffer, cl_uint blocking, cl_bitfield flags,
                         size_t offset, size_t size, EVENTS, cl_int *error) {
    (void)blocking;
    void *host = below->EnqueueMapBuffer(queue, buffer, 1, flags, offset, size, EVENT_ARGS, error);
    if (host && flags == CL_MAP_READ) note(host, size);
    return host;
}

static void start(void) {
    table.EnqueueNDRangeKernel = launch;
    table.EnqueueReadBuffer = read_buffer;
    table.EnqueueMapBuffer = map_buffer;
}
