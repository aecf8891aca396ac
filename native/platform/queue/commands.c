// Queues, and a command's life in one: lining up, being done, and completing in order.
#include "queue.h"

// While fewer wait, a new command may be one that can start before the others.
enum { LOOKED_AT = 32 };

struct placer placer;

RELEASER(Event, cl_event)

LOCKED static void destroy_queue(void *queue) {
    unstall(queue);
    placer.gave_up(queue);
    detach(&((struct queue *)queue)->asking);
}

struct queue *new_queue(void *context, cl_bitfield properties) {
    struct queue *queue = make(sizeof *queue, QUEUE, context, destroy_queue);
    queue->properties = properties;
    queue->placed = queue->last_device = NOWHERE;
    return queue;
}

LOCKED static void destroy_command(void *address) {
    struct command *command = address;
    if (command->real) after_unlock(release_real_cl_event, command->real);
    drop(command->queue);
}

struct command *new_command(struct queue *queue, const struct action *action, cl_uint type,
                            size_t uses, size_t extra, size_t waits, struct command *const *after) {
    extra += -extra % sizeof(void *);
    struct command *command =
        make(sizeof *command + extra + uses * sizeof(struct use) + waits * sizeof *after, EVENT,
             queue->object.owner, destroy_command);
    command->queue = hold(queue), command->action = action, command->type = type;
    command->status = CL_QUEUED, command->device = NOWHERE;
    command->is_timed = queue->properties & CL_QUEUE_PROFILING_ENABLE;
    if (command->is_timed) command->queued = now();
    command->uses = (struct use *)(void *)(command->extra + extra);
    command->after = (struct command **)(command->uses + uses);
    for (size_t i = 0; i < waits; i++)
        if (after[i]->status != CL_COMPLETE) command->after[command->wait_count++] = hold(after[i]);
    return command;
}

struct use *add_use(struct command *command, struct memory *memory, struct range range,
                    bool writes) {
    struct use *use = &command->uses[command->use_count++];
    *use = (struct use){.memory = hold(memory), .range = range, .writes = writes};
    return use;
}

LOCKED static void count(struct command *command, int change) {
    struct queue *queue = command->queue;
    int launches = is_launch(command) * change;
    if (command->state == WAITING && command->node.next)
        queue->waiting += change, queue->launches_waiting += launches;
    if (command->state == AT_WORK || command->state == FORWARDED)
        queue->at_work += change, queue->launches_at_work += launches;
}

LOCKED static void find_first_waiting(struct queue *queue, struct command *from) {
    while (from && queue->waiting && from->state != WAITING)
        from = BESIDE(from, node, next, &queue->commands);
    queue->first_waiting = queue->waiting ? from : NULL;
}

// The queue holds it until it completes.
void line_up(struct command *command, struct node *before) {
    struct queue *queue = command->queue;
    insert_before(before, &((struct command *)hold(command))->node);
    count(command, 1);
    if (!queue->first_waiting || before == &queue->first_waiting->node)
        queue->first_waiting = command;
}

void set_state(struct command *command, enum state state) {
    struct queue *queue = command->queue;
    count(command, -1);
    command->state = state;
    count(command, 1);
    if (state == WAITING)
        find_first_waiting(queue, FIRST(&queue->commands, struct command, node));
    else if (command == queue->first_waiting)
        find_first_waiting(queue, command);
    if (command->is_awaited) announce_change();
}

// Also makes the calls that are due, so the status may be the one that it has.
void set_status(struct command *command, cl_int status) {
    command->status = status;
    if (command->is_awaited) announce_change();
    EACH(call, struct call, node, &command->callbacks) {
        if (call->status < status) continue;
        if (status < 0) call->status = status;
        detach(&call->node), call_back(call);
    }
}

// What is read may lack the work of a command that failed. That stays so until clFinish has told of
// it, since PyOpenCL repeats a read that fails, and would hide an error that came only once.
LOCKED static void complete(struct command *command) {
    bool reads = command->type == CL_COMMAND_MAP_BUFFER || command->type == CL_COMMAND_MAP_IMAGE ||
                 (command->action == &TRANSFER && !command->transfer.to.memory);
    if (reads && !command->outcome) command->outcome = command->queue->error;
    detach(&command->node);
    set_status(command, command->outcome);
    drop(command);
}

// It lets go of all that it used. The caller holds the queue, or the command.
void finish(struct command *command, cl_int outcome) {
    struct queue *queue = command->queue;
    bool is_lined_up = command->node.next;
    command->outcome = outcome;
    if (outcome) LOG("a command of the type %#x fails with the status %d", command->type, outcome);
    if (command->state != WAITING) leave_device(command);
    if (command->state == WAITING && is_launch(command)) placer.gave_up(queue);
    set_state(command, DONE);
    if (command->action->end) command->action->end(command);
    while (command->use_count) drop(command->uses[--command->use_count].memory);
    while (command->wait_count) drop(command->after[--command->wait_count]);
    if (!is_lined_up) return;
    if (outcome && outcome != CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST) queue->error = outcome;
    if (!is_in_order(queue)) return complete(command);
    int64_t last_end = 0;
    for (struct command *first;
         (first = FIRST(&queue->commands, struct command, node)) && first->state == DONE;) {
        last_end = first->ended = MAX(first->ended, last_end);
        complete(first);
    }
}

// Takes over the caller's reference.
cl_int submit(struct command *command, bool blocking, cl_event *event) {
    struct queue *queue = command->queue;
    cl_int earlier_error = queue->error;
    if (blocking) command->waiter = pthread_self();
    line_up(command, &queue->commands);
    if (queue->waiting <= LOOKED_AT || !is_in_order(queue)) serve(queue);
    if (command->status < 0) queue->error = earlier_error; // this call reports it
    blocking ? await(command) : pump();
    cl_int status = MIN(command->status, 0);
    if (!blocking && status == CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST) status = 0;
    if (event && !status)
        *event = (cl_event)command;
    else
        drop(command);
    return status;
}
