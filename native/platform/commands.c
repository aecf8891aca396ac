// A command's way to a driver.
//
// The caller forwards it at once if nothing is in the way. Otherwise it waits in its queue, and a
// background thread serves that queue until it is empty. So an enqueue never blocks, and what has
// been forwarded can always finish by itself.
#include "platform.h"

// Finished commands are collected once in so many, which keeps their number and the cost small.
enum { REAP_EVERY = 32 };

cl_int check_command(handle queue, cl_uint waits, const handle *after) {
    if (!is(queue, QUEUE)) return CL_INVALID_COMMAND_QUEUE;
    if (!waits != !after) return CL_INVALID_EVENT_WAIT_LIST;
    for (cl_uint i = 0; i < waits; i++) {
        if (!is(after[i], EVENT)) return CL_INVALID_EVENT_WAIT_LIST;
        if (((struct object *)after[i])->context != ((struct object *)queue)->context)
            return CL_INVALID_CONTEXT;
    }
    return 0;
}

static void destroy_command(void *address) {
    struct command *command = address;
    if (command->real) drivers[command->device].cl->ReleaseEvent(command->real);
    drop(command->queue);
}

struct command *new_command(handle queue, cl_uint type, cl_uint uses, size_t extra, cl_uint waits,
                            const handle *after) {
    extra += -extra % sizeof(void *);
    struct command *command =
        make(sizeof *command + extra + uses * sizeof(struct use) + waits * sizeof(handle), EVENT,
             ((struct object *)queue)->context, destroy_command);
    command->queue = hold(queue);
    command->type = type;
    command->status = CL_QUEUED;
    command->uses = (struct use *)(command->extra + extra);
    command->after = (struct command **)(command->uses + uses);
    for (cl_uint i = 0; i < waits; i++)
        if (((struct command *)after[i])->status != CL_COMPLETE)
            command->after[command->wait_count++] = hold(after[i]);
    return command;
}

// A use that `replaces` needs none of the old contents.
void add_use(struct command *command, struct memory *memory, bool writes, bool replaces) {
    command->uses[command->use_count++] = (struct use){hold(memory), writes, replaces};
}

cl_int forward_marker(struct command *command, int d, handle queue, EVENTS) {
    (void)command;
    return drivers[d].cl->EnqueueMarkerWithWaitList(queue, EVENT_ARGS);
}

cl_int enqueue_marker(handle queue, cl_uint type, bool blocking, EVENTS) {
    cl_int status = check_command(queue, waits, after);
    if (status) return status;
    struct command *command = new_command(queue, type, 0, 0, waits, after);
    command->forward = forward_marker;
    return submit(command, blocking, event);
}

// Other commands than launches need no lease. They run where their data is.
static int nearest_device(const struct command *command) {
    const struct queue *queue = command->queue;
    uint64_t able = able_devices(command), near = 0;
    for (cl_uint i = 0; i < command->use_count && !near; i++) EACH_DRIVER(d)
    if (!command->uses[i].replaces && drivers[d].context &&
        is_valid_on(command->uses[i].memory->root, d))
        near |= BIT(d) & able;
    int preferred = queue->forwarded.first     ? queue->device
                    : queue->placed != NOWHERE ? queue->placed
                                               : latest_device;
    return first_of(near ?: able, preferred);
}

// Events and queues of two drivers cannot wait for each other, so the host waits between them.
static struct command *unfinished_elsewhere(const struct command *command, int d) {
    if (command->queue->forwarded.last && command->queue->device != d)
        return command->queue->forwarded.last;
    for (cl_uint i = 0; i < command->wait_count; i++)
        if (command->after[i]->status > 0 && command->after[i]->device != d)
            return command->after[i];
    return NULL;
}

static void claim(struct command *command, struct command *claimant) {
    for (cl_uint i = 0; i < command->use_count; i++)
        command->uses[i].memory->root->claimant = claimant;
    if (!claimant && command->awaited) announce_change();
}

static cl_int gather(struct command *command, int d) {
    cl_int status = 0;
    for (cl_uint i = 0; i < command->use_count && !status; i++) {
        struct use *use = &command->uses[i];
        handle real;
        if ((status = real_memory(use->memory, d, &real)) || use->replaces ||
            is_valid_on(use->memory->root, d))
            continue;
        int64_t began = now();
        status = bring(use->memory->root, d);
        command->moved_bytes += use->memory->root->size;
        command->moving_time += now() - began;
    }
    return status;
}

static cl_int hand_over(struct command *command, int d) {
    struct queue *queue = command->queue;
    cl_int status = 0;
    if (!queue->real[d])
        queue->real[d] = drivers[d].cl->CreateCommandQueue(drivers[d].context, drivers[d].device,
                                                           CL_QUEUE_PROFILING_ENABLE, &status);
    if (status) return status;
    handle *reals = command->wait_count ? allocate(command->wait_count * sizeof *reals) : NULL,
           real = NULL;
    cl_uint count = 0;
    for (cl_uint i = 0; i < command->wait_count; i++) {
        struct command *earlier = command->after[i];
        if (earlier->status <= 0 || earlier->queue == queue) continue;
        flush(earlier->queue);
        reals[count++] = earlier->real;
    }
    // A driver may copy while it enqueues. A launch keeps the lock, which guards its real kernel.
    if (!is_launch(command)) unlock();
    status = command->forward(command, d, queue->real[d], count, count ? reals : NULL, &real);
    if (!is_launch(command)) lock();
    free(reals);
    if (!status) command->real = real, command->device = d;
    return status;
}

// READY means that the command has been handed over, or has failed with `status`.
static enum step attempt(struct command *command, bool may_block, cl_int *status) {
    for (cl_uint i = 0; i < command->wait_count; i++)
        if (command->after[i]->status < 0)
            return *status = CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST, READY;
    if (!able_devices(command)) return *status = *status ?: CL_INVALID_OPERATION, READY;
    int d = NOWHERE;
    enum step step = is_launch(command) ? place_launch(command, may_block, &d)
                                        : (d = nearest_device(command), READY);
    if (step != READY) return step;
    struct command *earlier = unfinished_elsewhere(command, d);
    if (earlier) return await(earlier, may_block);
    if (!drivers[d].context)
        return !may_block ? MUST_WAIT : (*status = open_driver(d)) ? READY : AGAIN;
    for (cl_uint i = 0; i < command->use_count; i++) {
        struct memory *root = command->uses[i].memory->root;
        if (root->claimant) return root->claimant->awaited = true, MUST_WAIT;
        if (!may_block && !command->uses[i].replaces && !is_valid_on(root, d)) return MUST_WAIT;
    }
    claim(command, command);
    *status = gather(command, d) ?: hand_over(command, d);
    claim(command, NULL);
    if (!*status || !is_launch(command)) return READY;
    // Another device may have the memory, or take these sizes. The first one judges the arguments.
    struct function *function = command->launch.kernel->function;
    bool invalid = *status <= CL_INVALID_VALUE;
    if (invalid && d == function->build->first) return READY;
    if (invalid) function->refused |= BIT(d);
    command->launch.refused |= BIT(d);
    give_up_reservation(command->queue);
    return able_devices(command) ? AGAIN : READY;
}

void forget_mapping(struct mapping *mapping) {
    struct mapping **link = &mapping->memory->root->mappings;
    while (*link != mapping) link = &(*link)->next;
    *link = mapping->next;
    free(mapping);
}

// A map that failed gave the program nothing to write to.
static void track_mapping(struct command *command, cl_int status) {
    struct mapping *mapping = command->transfer.mapping;
    if (command->type == CL_COMMAND_MAP_BUFFER || command->type == CL_COMMAND_MAP_IMAGE)
        mapping->open = true, mapping->writable &= !status;
    if (command->type == CL_COMMAND_UNMAP_MEM_OBJECT && mapping->open) forget_mapping(mapping);
}

static void leave_waiting(struct command *command, cl_int status) {
    struct queue *queue = command->queue;
    struct command **link = &queue->waiting.first, *before = NULL;
    while (*link != command) before = *link, link = &before->next;
    if (!(*link = command->next)) queue->waiting.last = before;
    queue->launches_waiting -= is_launch(command);
    if (is_launch(command)) give_up_reservation(queue);
    while (command->wait_count) drop(command->after[--command->wait_count]);
    track_mapping(command, status);
    if (status) {
        if (status != CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST) queue->error = status;
        return settle(command, status);
    }
    for (cl_uint i = 0; i < command->use_count; i++) {
        struct memory *root = command->uses[i].memory->root;
        if (command->uses[i].writes) root->valid = copy_on(root, command->device);
    }
    append(&queue->forwarded, command);
    queue->device = command->device;
    queue->unflushed = true;
    if (is_launch(command)) launch_forwarded(command);
    wake_keeper();
    settle(command, CL_SUBMITTED);
    if (++queue->unreaped >= REAP_EVERY) reap(queue);
}

// The first command whose predecessors have all left their queues. An out-of-order queue runs in
// order too, except that a command may pass one that waits for an event.
static struct command *next_command(struct queue *queue) {
    for (struct command *command = queue->waiting.first; command; command = command->next) {
        bool ready = command == queue->waiting.first || command->forward != forward_marker ||
                     command->wait_count;
        for (cl_uint i = 0; i < command->wait_count; i++) {
            struct command *earlier = command->after[i];
            if (earlier->status > 0 && !earlier->real) earlier->awaited = true, ready = false;
        }
        if (ready) return command;
        if (!(queue->properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE) ||
            command->type == CL_COMMAND_BARRIER)
            break;
    }
    return NULL;
}

static enum step advance(struct queue *queue, bool may_block) {
    struct command *command = next_command(queue);
    cl_int status = 0;
    enum step step = command ? attempt(command, may_block, &status) : MUST_WAIT;
    if (step == READY) leave_waiting(command, status);
    return step;
}

static void serve(void *address) {
    struct queue *queue = address;
    while (queue->waiting.first && !exiting) {
        if (advance(queue, true) == MUST_WAIT && !exiting) {
            flush(queue);
            wait_for_change();
        }
    }
    flush(queue);
    queue->served = false;
    if (exiting) announce_change();
    drop(queue);
}

// At the exit our threads have stopped, so a destructor that waits does the work itself.
// Returns whether any command left its queue. May block.
bool serve_at_exit(void) {
    bool progress = false;
    for (struct queue *queue = hold(queues), *next; queue; queue = next) {
        if (!queue->served) {
            queue->served = true;
            while (advance(queue, true) != MUST_WAIT) progress = true;
            queue->served = false;
        }
        next = hold(queue->next);
        drop(queue);
    }
    if (progress) announce_change();
    return progress;
}

cl_int submit(struct command *command, bool blocking, handle *event) {
    struct queue *queue = command->queue;
    cl_int earlier_error = queue->error;
    append(&queue->waiting, hold(command));
    queue->launches_waiting += is_launch(command);
    if (exiting) {
        serve_at_exit();
    } else if (!queue->served) {
        queue->served = true;
        while (queue->waiting.first == command && advance(queue, false) != MUST_WAIT) continue;
        if (command->status < 0) queue->error = earlier_error; // this call reports it
        if ((queue->served = queue->waiting.first)) in_background(serve, hold(queue));
    } else if (queue->properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE) {
        announce_change();
    }
    if (blocking) await(command, true);
    cl_int status = MIN(command->status, 0);
    if (!blocking && status == CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST) status = 0;
    // What was read may lack the work of a command that failed, which nobody has been told of.
    if (blocking) status = status ?: queue->error, queue->error = 0;
    if (event && !status)
        *event = command;
    else
        drop(command);
    return status;
}
