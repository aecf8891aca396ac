// Events: waiting for them, their states and times, callbacks, and the program's own.
#include "api.h"

static cl_int wait_for_events(cl_uint count, const cl_event *events) {
    ENTER;
    if (!count || !events) return CL_INVALID_VALUE;
    struct command *const *commands = (void *)events;
    for (cl_uint i = 0; i < count; i++) {
        if (!is(commands[i], EVENT)) return CL_INVALID_EVENT;
        if (commands[i]->object.owner != commands[0]->object.owner) return CL_INVALID_CONTEXT;
    }
    for (cl_uint i = 1; i < count; i++)
        if (commands[i]->queue) flush_queue(commands[i]->queue);
    cl_int status = 0;
    for (cl_uint i = 0; i < count; i++) {
        await(commands[i]);
        if (commands[i]->status < 0) status = CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST;
    }
    return status;
}

YIELDS static cl_int current_status(struct command *command) {
    if (command->state == FORWARDED) {
        flush_queue(command->queue);
        reap(command->lane);
        pump();
    }
    return command->status;
}

static cl_int get_event_info(cl_event event, QUERY) {
    ENTER;
    struct command *command = AS(EVENT, event);
    if (!command) return CL_INVALID_EVENT;
    switch (name) {
    case CL_EVENT_COMMAND_QUEUE: return ANSWER(void *, command->queue);
    case CL_EVENT_CONTEXT: return ANSWER(void *, command->object.owner);
    case CL_EVENT_COMMAND_TYPE: return ANSWER(cl_uint, command->type);
    case CL_EVENT_REFERENCE_COUNT: return ANSWER(cl_uint, command->object.references);
    case CL_EVENT_COMMAND_EXECUTION_STATUS: return ANSWER(cl_int, current_status(command));
    default: return CL_INVALID_VALUE;
    }
}

// All are on the host's clock. A split launch lasts from its first piece's start to its last's end.
static cl_int get_profiling_info(cl_event event, QUERY) {
    ENTER;
    struct command *command = AS(EVENT, event);
    if (!command) return CL_INVALID_EVENT;
    if (!command->queue || !(command->queue->properties & CL_QUEUE_PROFILING_ENABLE) ||
        current_status(command))
        return CL_PROFILING_INFO_NOT_AVAILABLE;
    switch (name) {
    case CL_PROFILING_COMMAND_QUEUED: return ANSWER(cl_ulong, command->queued);
    case CL_PROFILING_COMMAND_SUBMIT: return ANSWER(cl_ulong, command->submitted);
    case CL_PROFILING_COMMAND_START: return ANSWER(cl_ulong, command->started);
    case CL_PROFILING_COMMAND_END: return ANSWER(cl_ulong, command->ended);
    default: return CL_INVALID_VALUE;
    }
}

static cl_int set_event_callback(cl_event event, cl_int status, event_callback notify, void *data) {
    ENTER;
    struct command *command = AS(EVENT, event);
    if (!command) return CL_INVALID_EVENT;
    if (!notify || status < CL_COMPLETE || status > CL_SUBMITTED) return CL_INVALID_VALUE;
    struct call *call = new_call(EVENT, (void (*)(void))notify, hold(command), data, "");
    call->status = status;
    append(&command->callbacks, &call->node);
    set_status(command, command->status);
    mind(command);
    pump();
    return 0;
}

static cl_event create_user_event(cl_context context, cl_int *error) {
    ENTER;
    if (!is(context, CONTEXT)) return REFUSE(CL_INVALID_CONTEXT);
    struct command *event = make(sizeof *event, EVENT, context, NULL);
    event->type = CL_COMMAND_USER, event->status = CL_SUBMITTED;
    return made(event, 0, error);
}

static cl_int set_user_event(cl_event handle, cl_int status) {
    ENTER;
    struct command *event = AS(EVENT, handle);
    if (!event || event->queue) return CL_INVALID_EVENT;
    if (status > 0) return CL_INVALID_VALUE;
    if (event->status <= 0) return CL_INVALID_OPERATION;
    set_status(event, status);
    pump();
    return 0;
}

COUNTED(cl_event, EVENT, CL_INVALID_EVENT)

void add_event_entries(void) {
    entries.WaitForEvents = wait_for_events;
    entries.GetEventInfo = get_event_info;
    entries.GetEventProfilingInfo = get_profiling_info;
    entries.SetEventCallback = set_event_callback;
    entries.CreateUserEvent = create_user_event;
    entries.SetUserEventStatus = set_user_event;
    entries.RetainEvent = retain_cl_event;
    entries.ReleaseEvent = release_cl_event;
}
