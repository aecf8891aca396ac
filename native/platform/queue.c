// Command queues, markers and barriers.
#include "platform.h"

struct queue *queues;

static void destroy_queue(void *address) {
    struct queue *queue = address, **link = &queues;
    while (*link != queue) link = &(*link)->next;
    *link = queue->next;
    give_up_reservation(queue);
    EACH_DRIVER(d) if (queue->real[d]) drivers[d].cl->ReleaseCommandQueue(queue->real[d]);
}

static handle create_queue(handle context, handle device, cl_bits properties, cl_int *error) {
    LOCKED;
    if (!is(context, CONTEXT)) return REFUSE(CL_INVALID_CONTEXT);
    if (device != &the_device) return REFUSE(CL_INVALID_DEVICE);
    if (properties & ~(cl_bits)(CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE | CL_QUEUE_PROFILING_ENABLE))
        return REFUSE(CL_INVALID_VALUE);
    struct queue *queue = make(sizeof *queue, QUEUE, context, destroy_queue);
    queue->properties = properties;
    queue->placed = NOWHERE;
    queue->next = queues;
    return made(queues = queue, 0, error);
}

// This is OpenCL 2.0's, but programs built with newer headers call it without asking the version.
static handle create_queue_with_properties(handle context, handle device, const cl_bits *list,
                                           cl_int *error) {
    if (list && list[0] && (list[0] != CL_QUEUE_PROPERTIES || list[2]))
        return REFUSE(CL_INVALID_VALUE);
    return create_queue(context, device, list && list[0] ? list[1] : 0, error);
}

static cl_int get_queue_info(handle address, QUERY) {
    LOCKED;
    struct queue *queue = address;
    if (!is(queue, QUEUE)) return CL_INVALID_COMMAND_QUEUE;
    switch (name) {
    case CL_QUEUE_CONTEXT: return ANSWER(handle, queue->object.context);
    case CL_QUEUE_DEVICE: return ANSWER(handle, &the_device);
    case CL_QUEUE_REFERENCE_COUNT: return ANSWER(cl_uint, queue->object.references);
    case CL_QUEUE_PROPERTIES: return ANSWER(cl_bits, queue->properties);
    default: return CL_INVALID_VALUE;
    }
}

static cl_int flush_queue(handle queue) {
    LOCKED;
    if (!is(queue, QUEUE)) return CL_INVALID_COMMAND_QUEUE;
    flush(queue);
    return 0;
}

// The last of those that are no younger than `serial`. Other threads may be adding more.
static struct command *last_up_to(const struct line *line, uint64_t serial) {
    struct command *found = line->last;
    if (!found || found->object.serial <= serial) return found;
    found = NULL;
    for (struct command *command = line->first; command; command = command->next)
        if (command->object.serial <= serial) found = command;
    return found;
}

static cl_int finish(handle address) {
    LOCKED;
    struct queue *queue = address;
    if (!is(queue, QUEUE)) return CL_INVALID_COMMAND_QUEUE;
    uint64_t serial = 0;
    for (struct command *command = queue->forwarded.first; command; command = command->next)
        serial = MAX(serial, command->object.serial);
    if (queue->waiting.last) serial = MAX(serial, queue->waiting.last->object.serial);
    for (struct command *last;
         (last = last_up_to(&queue->waiting, serial) ?: last_up_to(&queue->forwarded, serial));)
        await(last, true);
    cl_int status = queue->error;
    queue->error = 0;
    return status;
}

static cl_int marker_after(handle queue, EVENTS) {
    LOCKED;
    return enqueue_marker(queue, CL_COMMAND_MARKER, false, EVENT_ARGS);
}

static cl_int barrier_after(handle queue, EVENTS) {
    LOCKED;
    return enqueue_marker(queue, CL_COMMAND_BARRIER, false, EVENT_ARGS);
}

static cl_int marker(handle queue, handle *event) {
    return event ? marker_after(queue, 0, NULL, event) : CL_INVALID_VALUE;
}
static cl_int barrier(handle queue) { return barrier_after(queue, 0, NULL, NULL); }
static cl_int wait_in_queue(handle queue, cl_uint waits, const handle *after) {
    return waits ? barrier_after(queue, waits, after, NULL) : CL_INVALID_VALUE;
}

static cl_int retain_queue(handle queue) {
    return retain_if(queue, QUEUE, CL_INVALID_COMMAND_QUEUE);
}
static cl_int release_queue(handle queue) {
    return flush_queue(queue) ?: release_if(queue, QUEUE, CL_INVALID_COMMAND_QUEUE);
}

void add_queue_entries(void) {
    entries.CreateCommandQueue = create_queue;
    entries.CreateCommandQueueWithProperties = create_queue_with_properties;
    entries.GetCommandQueueInfo = get_queue_info;
    entries.RetainCommandQueue = retain_queue;
    entries.ReleaseCommandQueue = release_queue;
    entries.Flush = flush_queue;
    entries.Finish = finish;
    entries.EnqueueMarkerWithWaitList = marker_after;
    entries.EnqueueBarrierWithWaitList = barrier_after;
    entries.EnqueueMarker = marker;
    entries.EnqueueBarrier = barrier;
    entries.EnqueueWaitForEvents = wait_in_queue;
}
