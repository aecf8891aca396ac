// Reads, writes, copies, fills, maps and markers, on a device and on the host.
#include "queue.h"

UNLOCKED static cl_int forward_transfer(struct command *command, int d, cl_command_queue queue,
                                        EVENTS) {
    const struct dispatch *api = cl(d);
    const struct transfer *t = &command->transfer;
    const size_t *from = t->from.origin, *to = t->to.origin, *region = t->region;
    const size_t *p = t->from.given_pitches, *q = t->to.given_pitches;
    cl_mem source = t->from.memory ? t->from.memory->on[d].real : NULL;
    cl_mem target = t->to.memory ? t->to.memory->on[d].real : NULL;
    switch (command->type) {
    case CL_COMMAND_READ_BUFFER:
        return api->EnqueueReadBuffer(queue, source, false, *from, *region, t->host, EVENT_ARGS);
    case CL_COMMAND_WRITE_BUFFER:
        return api->EnqueueWriteBuffer(queue, target, false, *to, *region, t->host, EVENT_ARGS);
    case CL_COMMAND_COPY_BUFFER:
        return api->EnqueueCopyBuffer(queue, source, target, *from, *to, *region, EVENT_ARGS);
    case CL_COMMAND_FILL_BUFFER:
        return api->EnqueueFillBuffer(queue, target, command->extra, t->pattern_size, *to, *region,
                                      EVENT_ARGS);
    case CL_COMMAND_READ_BUFFER_RECT:
        return api->EnqueueReadBufferRect(queue, source, false, from, to, region, p[0], p[1], q[0],
                                          q[1], t->host, EVENT_ARGS);
    case CL_COMMAND_WRITE_BUFFER_RECT:
        return api->EnqueueWriteBufferRect(queue, target, false, to, from, region, q[0], q[1], p[0],
                                           p[1], t->host, EVENT_ARGS);
    case CL_COMMAND_COPY_BUFFER_RECT:
        return api->EnqueueCopyBufferRect(queue, source, target, from, to, region, p[0], p[1], q[0],
                                          q[1], EVENT_ARGS);
    case CL_COMMAND_READ_IMAGE:
        return api->EnqueueReadImage(queue, source, false, from, region, q[0], q[1], t->host,
                                     EVENT_ARGS);
    case CL_COMMAND_WRITE_IMAGE:
        return api->EnqueueWriteImage(queue, target, false, to, region, p[0], p[1], t->host,
                                      EVENT_ARGS);
    case CL_COMMAND_COPY_IMAGE:
        return api->EnqueueCopyImage(queue, source, target, from, to, region, EVENT_ARGS);
    case CL_COMMAND_FILL_IMAGE:
        return api->EnqueueFillImage(queue, target, command->extra, to, region, EVENT_ARGS);
    case CL_COMMAND_COPY_IMAGE_TO_BUFFER:
        return api->EnqueueCopyImageToBuffer(queue, source, target, from, region, *to, EVENT_ARGS);
    default:
        return api->EnqueueCopyBufferToImage(queue, source, target, *from, to, region, EVENT_ARGS);
    }
}

static void fill(char *target, size_t size, const char *pattern, size_t filled) {
    enum { IN_CACHE = 1 << 16 };
    memcpy(target, pattern, filled);
    for (size_t more; (more = MIN(MIN(filled, IN_CACHE), size - filled)); filled += more)
        memcpy(target + filled, target, more);
}

static void transfer_on_host(struct command *command) {
    const struct transfer *t = &command->transfer;
    if (t->pattern_size) return fill(t->to.address, t->row_bytes, command->extra, t->pattern_size);
    for (size_t z = 0; z < t->region[2]; z++)
        for (size_t y = 0; y < t->region[1]; y++)
            memmove(t->to.address + z * t->to.slice_pitch + y * t->to.row_pitch,
                    t->from.address + z * t->from.slice_pitch + y * t->from.row_pitch,
                    t->row_bytes);
}

// A map points into the host's copy, so it only has to make that valid. One that has failed gave
// the program nothing to write to.
LOCKED static void end_mapping(struct command *command) {
    struct mapping *mapping = command->transfer.mapping;
    if (command->type != CL_COMMAND_UNMAP_MEM_OBJECT)
        mapping->is_open = true, mapping->is_writable &= !command->outcome;
    else if (mapping->is_open)
        detach(&mapping->node), free(mapping);
}

UNLOCKED static cl_int forward_marker(struct command *command, int d, cl_command_queue queue,
                                      EVENTS) {
    (void)command;
    return cl(d)->EnqueueMarkerWithWaitList(queue, EVENT_ARGS);
}

const struct action TRANSFER = {forward_transfer, transfer_on_host, NULL};
const struct action IMAGE_FILL = {forward_transfer, NULL, NULL}; // only a driver converts colours
const struct action MAPPING = {NULL, NULL, end_mapping};
const struct action MARKER = {forward_marker, NULL, NULL};
