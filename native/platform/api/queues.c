// Command queues, markers and barriers.
#include "api.h"

static cl_command_queue create_queue(cl_context context, cl_device_id device,
                                     cl_bitfield properties, cl_int *error) {
    ENTER;
    if (!is(context, CONTEXT)) return REFUSE(CL_INVALID_CONTEXT);
    if (check_devices(1, &device)) return REFUSE(CL_INVALID_DEVICE);
    if (properties &
        ~(cl_bitfield)(CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE | CL_QUEUE_PROFILING_ENABLE))
        return REFUSE(CL_INVALID_VALUE);
    return made(new_queue(context, properties), 0, error);
}

// This is OpenCL 2.0's, but programs built with newer headers call it without asking the version.
static cl_command_queue create_queue_with_properties(cl_context context, cl_device_id device,
                                                     const cl_bitfield *list, cl_int *error) {
    if (list && list[0] && (list[0] != CL_QUEUE_PROPERTIES || list[2]))
        return REFUSE(CL_INVALID_VALUE);
    return create_queue(context, device, list && list[0] ? list[1] : 0, error);
}

static cl_int get_queue_info(cl_command_queue handle, QUERY) {
    ENTER;
    struct queue *queue = AS(QUEUE, handle);
    if (!queue) return CL_INVALID_COMMAND_QUEUE;
    switch (name) {
    case CL_QUEUE_CONTEXT: return ANSWER(void *, queue->object.owner);
    case CL_QUEUE_DEVICE: return ANSWER(void *, &the_device);
    case CL_QUEUE_REFERENCE_COUNT: return ANSWER(cl_uint, queue->object.references);
    case CL_QUEUE_PROPERTIES: return ANSWER(cl_bitfield, queue->properties);
    default: return CL_INVALID_VALUE;
    }
}

static cl_int flush(cl_command_queue queue) {
    ENTER;
    if (!is(queue, QUEUE)) return CL_INVALID_COMMAND_QUEUE;
    if (!forked) flush_queue((void *)queue);
    return 0;
}

// The last of those that are no younger than `serial`, or our own. Other threads may be adding
// more.
LOCKED static struct command *last_up_to(struct queue *queue, uint64_t serial) {
    struct command *command = LAST(&queue->commands, struct command, node);
    while (command && command->type && command->object.serial > serial)
        command = BESIDE(command, node, previous, &queue->commands);
    return command;
}

static cl_int finish_queue(cl_command_queue handle) {
    ENTER;
    struct queue *queue = AS(QUEUE, handle);
    if (!queue) return CL_INVALID_COMMAND_QUEUE;
    uint64_t serial = new_serial();
    for (struct command *last; (last = last_up_to(queue, serial));) await(last);
    cl_int status = queue->error;
    queue->error = 0;
    return status;
}

cl_int check_command(cl_command_queue queue, cl_uint waits, const cl_event *after) {
    if (!is(queue, QUEUE)) return CL_INVALID_COMMAND_QUEUE;
    if (!waits != !after) return CL_INVALID_EVENT_WAIT_LIST;
    for (cl_uint i = 0; i < waits; i++) {
        if (!is(after[i], EVENT)) return CL_INVALID_EVENT_WAIT_LIST;
        if (((struct object *)after[i])->owner != ((struct object *)queue)->owner)
            return CL_INVALID_CONTEXT;
    }
    return 0;
}

// It also stands for a command of another type that has nothing to do.
cl_int enqueue_marker(cl_command_queue queue, cl_uint type, bool blocking, EVENTS) {
    cl_int status = check_command(queue, waits, after);
    if (status) return status;
    struct command *command = new_command((void *)queue, &MARKER, type, 0, 0, waits, (void *)after);
    command->is_fence = !waits && (type == CL_COMMAND_MARKER || type == CL_COMMAND_BARRIER);
    return submit(command, blocking, event);
}

static cl_int marker_after(cl_command_queue queue, EVENTS) {
    ENTER;
    return enqueue_marker(queue, CL_COMMAND_MARKER, false, EVENT_ARGS);
}

static cl_int barrier_after(cl_command_queue queue, EVENTS) {
    ENTER;
    return enqueue_marker(queue, CL_COMMAND_BARRIER, false, EVENT_ARGS);
}

static cl_int marker(cl_command_queue queue, cl_event *event) {
    return event || !is(queue, QUEUE) ? marker_after(queue, 0, NULL, event) : CL_INVALID_VALUE;
}

static cl_int barrier(cl_command_queue queue) { return barrier_after(queue, 0, NULL, NULL); }

static cl_int wait_in_queue(cl_command_queue queue, cl_uint waits, const cl_event *after) {
    cl_int status = waits && after ? barrier_after(queue, waits, after, NULL) : CL_INVALID_VALUE;
    return status == CL_INVALID_EVENT_WAIT_LIST ? CL_INVALID_EVENT : status;
}

COUNTED(cl_command_queue, QUEUE, CL_INVALID_COMMAND_QUEUE)

static cl_int release_queue(cl_command_queue queue) {
    return flush(queue) ?: release_cl_command_queue(queue);
}

void add_queue_entries(void) {
    entries.CreateCommandQueue = create_queue;
    entries.CreateCommandQueueWithProperties = create_queue_with_properties;
    entries.GetCommandQueueInfo = get_queue_info;
    entries.RetainCommandQueue = retain_cl_command_queue;
    entries.ReleaseCommandQueue = release_queue;
    entries.Flush = flush;
    entries.Finish = finish_queue;
    entries.EnqueueMarkerWithWaitList = marker_after;
    entries.EnqueueBarrierWithWaitList = barrier_after;
    entries.EnqueueMarker = marker;
    entries.EnqueueBarrier = barrier;
    entries.EnqueueWaitForEvents = wait_in_queue;
}
