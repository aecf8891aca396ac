// The ends of commands: noticing them, waiting for them, and telling the program.
#include "platform.h"

// Intel's runtime also works on the thread that waits for it, which must then keep to its cores.
// For less work than this, moving the thread there would cost more than the work.
#define WORTH_CONFINING (200 * MICROSECONDS)

void append(struct line *line, struct command *command) {
    command->next = NULL;
    *(line->last ? &line->last->next : &line->first) = command;
    line->last = command;
}

static void poke(handle event, cl_int status, void *data) {
    (void)event, (void)status, (void)data;
    poke_keeper();
}

void flush(struct queue *queue) {
    if (queue->unflushed) drivers[queue->device].cl->Flush(queue->real[queue->device]);
    queue->unflushed = false;
}

// Has the keeper woken when the forwarded command ends.
void watch(struct command *command) {
    if (command->watched) return;
    command->watched = !drivers[command->device].cl->SetEventCallback(command->real, CL_COMPLETE,
                                                                      (callback)poke, NULL);
    flush(command->queue);
}

static void make_due_calls(struct command *command) {
    for (struct call **link = &command->callbacks, *call; (call = *link);) {
        if (call->status < command->status) {
            link = &call->next;
            continue;
        }
        *link = call->next;
        if (command->status < 0) call->status = command->status;
        call_back(call);
    }
    if (command->callbacks && command->real) watch(command);
}

// At its end a command lets go of what it used, and its queue lets go of it.
void settle(struct command *command, cl_int status) {
    command->status = status;
    if (command->awaited) announce_change();
    command->awaited = false;
    make_due_calls(command);
    if (status > 0 || !command->queue) return;
    if (is_launch(command)) {
        struct launch *launch = &command->launch;
        if (command->real) launch_ended(command, !status);
        for (cl_uint i = 0; i < launch->kernel->count; i++) drop(launch->arguments[i].object);
        drop(launch->kernel);
    }
    while (command->use_count) drop(command->uses[--command->use_count].memory);
    drop(command);
}

static cl_int real_status(const struct command *command) {
    cl_int status;
    return drivers[command->device].cl->GetEventInfo(
               command->real, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof status, &status, NULL)
               ?: status;
}

// Real queues run in order. The caller keeps the queue alive.
void reap(struct queue *queue) {
    queue->unreaped = 0;
    cl_int status;
    for (struct command *command;
         (command = queue->forwarded.first) && (status = real_status(command)) <= 0;) {
        if (!(queue->forwarded.first = command->next)) queue->forwarded.last = NULL;
        if (status) queue->error = status;
        settle(command, status);
    }
}

// AGAIN once the command has ended.
enum step await(struct command *command, bool may_block) {
    hold(command);
    if (command->real && !may_block) reap(command->queue);
    while (command->status > 0 && may_block) {
        if (!command->real) {
            command->awaited = true;
            if (!exiting || (!serve_at_exit() && !command->real && command->status > 0))
                wait_for_change();
            continue;
        }
        int d = command->device;
        bool long_wait = command->queue->backlog > WORTH_CONFINING;
        cpu_set_t before;
        unlock();
        if (long_wait) confine(d, &before);
        drivers[d].cl->WaitForEvents(1, &command->real);
        if (long_wait) unconfine(d, &before);
        lock();
        reap(command->queue);
    }
    enum step step = command->status > 0 ? MUST_WAIT : AGAIN;
    drop(command);
    return step;
}

static cl_int wait_for_events(cl_uint count, const handle *events) {
    LOCKED;
    if (!count || !events) return CL_INVALID_VALUE;
    for (cl_uint i = 0; i < count; i++) {
        struct command *command = events[i];
        if (!is(command, EVENT)) return CL_INVALID_EVENT;
        if (command->queue && count > 1) flush(command->queue);
    }
    cl_int status = 0;
    for (cl_uint i = 0; i < count; i++) {
        struct command *command = events[i];
        await(command, true);
        if (command->status < 0) status = CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST;
    }
    return status;
}

static cl_int current_status(struct command *command) {
    if (command->status <= 0 || !command->real) return command->status;
    flush(command->queue);
    cl_int status = real_status(command);
    if (status > 0) return MIN(status, CL_SUBMITTED);
    reap(command->queue);
    return status;
}

static cl_int get_event_info(handle event, QUERY) {
    LOCKED;
    struct command *command = event;
    if (!is(command, EVENT)) return CL_INVALID_EVENT;
    switch (name) {
    case CL_EVENT_COMMAND_QUEUE: return ANSWER(handle, command->queue);
    case CL_EVENT_CONTEXT: return ANSWER(handle, command->object.context);
    case CL_EVENT_COMMAND_TYPE: return ANSWER(cl_uint, command->type);
    case CL_EVENT_REFERENCE_COUNT: return ANSWER(cl_uint, command->object.references);
    case CL_EVENT_COMMAND_EXECUTION_STATUS: return ANSWER(cl_int, current_status(command));
    default: return CL_INVALID_VALUE;
    }
}

// Each device has a clock of its own, so all are given on the host's.
static cl_int get_profiling_info(handle event, QUERY) {
    LOCKED;
    struct command *command = event;
    if (!is(command, EVENT)) return CL_INVALID_EVENT;
    if (!command->queue || !(command->queue->properties & CL_QUEUE_PROFILING_ENABLE) ||
        current_status(command))
        return CL_PROFILING_INFO_NOT_AVAILABLE;
    if (name < CL_PROFILING_COMMAND_QUEUED || name > CL_PROFILING_COMMAND_END)
        return CL_INVALID_VALUE;
    const struct driver *driver = &drivers[command->device];
    uint64_t time;
    return driver->cl->GetEventProfilingInfo(command->real, name, sizeof time, &time, NULL)
               ?: ANSWER(uint64_t, time + driver->clock_offset);
}

static cl_int set_event_callback(handle event, cl_int status, callback notify, void *data) {
    LOCKED;
    struct command *command = event;
    if (!is(command, EVENT)) return CL_INVALID_EVENT;
    if (!notify || status < CL_COMPLETE || status > CL_SUBMITTED) return CL_INVALID_VALUE;
    struct call *call = allocate(sizeof *call);
    *call = (struct call){command->callbacks, notify, hold(command), data, status, true};
    command->callbacks = call;
    make_due_calls(command);
    return 0;
}

static void destroy_user_event(void *event) { (void)event; }

static handle create_user_event(handle context, cl_int *error) {
    LOCKED;
    if (!is(context, CONTEXT)) return REFUSE(CL_INVALID_CONTEXT);
    struct command *event = make(sizeof *event, EVENT, context, destroy_user_event);
    event->type = CL_COMMAND_USER;
    event->status = CL_SUBMITTED;
    return made(event, 0, error);
}

static cl_int set_user_event(handle address, cl_int status) {
    LOCKED;
    struct command *event = address;
    if (!is(event, EVENT) || event->queue) return CL_INVALID_EVENT;
    if (status > 0) return CL_INVALID_VALUE;
    if (event->status <= 0) return CL_INVALID_OPERATION;
    settle(event, status);
    return 0;
}

static cl_int retain_event(handle event) { return retain_if(event, EVENT, CL_INVALID_EVENT); }
static cl_int release_event(handle event) { return release_if(event, EVENT, CL_INVALID_EVENT); }

void add_event_entries(void) {
    entries.WaitForEvents = wait_for_events;
    entries.GetEventInfo = get_event_info;
    entries.GetEventProfilingInfo = get_profiling_info;
    entries.SetEventCallback = set_event_callback;
    entries.CreateUserEvent = create_user_event;
    entries.SetUserEventStatus = set_user_event;
    entries.RetainEvent = retain_event;
    entries.ReleaseEvent = release_event;
}
