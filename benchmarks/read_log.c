// An OpenCL layer for compatibility.py. It appends what a program reads back to the file READ_LOG.
#include <stdio.h>
#include <stdlib.h>

#include "../native/layering.h"

static cl_int read_buffer(handle queue, handle buffer, cl_uint blocking, size_t offset, size_t size,
                          void *host, EVENTS) {
    (void)blocking;
    cl_int status = below->EnqueueReadBuffer(queue, buffer, 1, offset, size, host, EVENT_ARGS);
    FILE *log = status ? NULL : fopen(getenv("READ_LOG"), "ab");
    if (log) {
        fwrite(host, 1, size, log);
        fwrite("\0\0\0", 1, -size % 4, log);
        fclose(log);
    }
    return status;
}

static void start(void) { table.EnqueueReadBuffer = read_buffer; }
