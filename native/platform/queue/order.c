// Which commands of a queue may start, and serving the queues that are stalled.
//
// A command may start behind others in their lane. It may also pass earlier ones elsewhere, if the
// program cannot tell: they touch different memory, and all still complete in order.
#include "queue.h"

enum { WINDOW = 32 }; // waiting commands that are searched for one that can pass

static struct node stalled GUARDED;
static uint64_t changes_seen GUARDED;

// Whether the memory that it names is all that it reads and writes.
LOCKED static bool is_pure(const struct command *command) {
    if (!is_launch(command)) return command->action == &TRANSFER;
    const struct function_record *facts = facts_of(command->launch.function);
    return facts && facts->is_pure;
}

struct touch {
    struct range addresses;
    bool writes;
};

// Every memory object has addresses on the host, so these compare with the program's own pointers.
static struct touch touch_of(const struct command *command, cl_uint i) {
    if (i < command->use_count) {
        const struct use *use = &command->uses[i];
        uintptr_t host = (uintptr_t)use->memory->root->host;
        return (struct touch){{host + use->range.begin, host + use->range.end}, use->writes};
    }
    if (command->action != &TRANSFER) return (struct touch){{0, 0}, false};
    const struct transfer *transfer = &command->transfer;
    const struct side *own = transfer->to.memory ? &transfer->from : &transfer->to;
    uintptr_t host = (uintptr_t)own->address;
    return (struct touch){{host, host + (own->memory ? 0 : own->extent)}, own == &transfer->to};
}

static bool conflict(const struct command *a, const struct command *b) {
    for (cl_uint i = 0; i <= a->use_count; i++) {
        struct touch own = touch_of(a, i);
        for (cl_uint j = 0; j <= b->use_count; j++) {
            struct touch other = touch_of(b, j);
            if ((own.writes || other.writes) && overlap(own.addresses, other.addresses))
                return true;
        }
    }
    return false;
}

// Whether the queue's own order covers this wait.
static bool is_own(const struct command *command, const struct command *event) {
    return event->queue == command->queue && is_in_order(command->queue);
}

// A read never passes, so that results reach the program's memory in order.
LOCKED static bool may_pass(const struct command *command, const struct command *earlier) {
    if (!is_pure(command) || !is_pure(earlier)) return false;
    if (!is_launch(command) && !command->transfer.to.memory) return false;
    // What the earlier one waits for comes before this one too.
    for (cl_uint i = 0; i < earlier->wait_count; i++)
        if (earlier->after[i]->status > 0 && !is_own(earlier, earlier->after[i])) return false;
    return !conflict(command, earlier);
}

// An event or an earlier command that must be done before it starts on this device.
struct command *obstacle_on(struct command *command, int d) {
    struct queue *queue = command->queue;
    int lane = is_bulk(command, d) || d == HOST ? NOWHERE : d;
    for (cl_uint i = 0; i < command->wait_count; i++) {
        struct command *event = command->after[i];
        bool is_there = event->state == FORWARDED && event->device == lane;
        if (is_own(command, event) ? !is_there && event->state != DONE
                                   : event->status > 0 && (!is_there || event->has_passed))
            return event;
    }
    command->has_passed = false;
    if (command == queue->first_waiting &&
        queue->at_work == (lane == NOWHERE ? 0 : queue->on[d].forwarded))
        return NULL;
    for (struct command *earlier = command;
         (earlier = BESIDE(earlier, node, previous, &queue->commands));) {
        if (earlier->state == DONE || (earlier->state == FORWARDED && earlier->device == lane))
            continue;
        if (earlier->is_held_up && !command->is_fence) continue;
        if (!may_pass(command, earlier)) return earlier;
        command->has_passed = true;
        mind(earlier); // since this one cannot complete before it
    }
    return NULL;
}

// Where the earlier commands are that it cannot pass. HOST stands for those that are nowhere yet.
uint64_t devices_followed(const struct command *command) {
    const struct node *line = &command->queue->commands;
    uint64_t devices = 0;
    for (const struct command *earlier = command;
         (earlier = BESIDE(earlier, node, previous, line));) {
        uint64_t own = BIT(earlier->state == FORWARDED ? earlier->device : HOST);
        if (earlier->state != DONE && !(devices & own) && !may_pass(command, earlier))
            devices |= own;
    }
    return devices;
}

// Such an event may be far off, as a user event may.
LOCKED static bool waits_for_event(struct command *command) {
    for (cl_uint i = 0; i < command->wait_count; i++) {
        struct command *event = command->after[i];
        if (event->status > 0 && event->state != FORWARDED && !is_own(command, event))
            return mind(event), true;
    }
    return false;
}

static bool follows_failure(const struct command *command) {
    for (cl_uint i = 0; i < command->wait_count; i++)
        if (command->after[i]->status < 0 || command->after[i]->outcome < 0) return true;
    return false;
}

// Searching further pays where another device, or a card's copy engine, could be at work meanwhile.
LOCKED static bool is_worth_searching(const struct queue *queue) {
    int d = queue->last_device;
    return d != NOWHERE && (queue->helpers || !drivers[d].in_place_alignment) &&
           (queue->split || queue->at_work != queue->on[d].forwarded ||
            queue->on[d].backlog >= WORTH_SHARING * queue->on[d].launches);
}

// Says whether it has started or ended anything. If not, it has not let go of the lock.
YIELDS static bool step(struct queue *queue) {
    if (queue->split && feed(queue->split)) return true;
    int64_t ahead[MAX_DEVICES] = {0};
    unsigned seen = 0;
    bool is_any_held_up = false;
    for (struct command *command = queue->first_waiting; command;
         command = BESIDE(command, node, next, &queue->commands)) {
        if (command->state != WAITING) continue;
        if (follows_failure(command))
            return finish(command, CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST), true;
        command->is_held_up = false;
        if (waits_for_event(command) || (is_any_held_up && command->is_fence)) {
            if (is_in_order(queue) || command->type == CL_COMMAND_BARRIER) return false;
            command->is_held_up = is_any_held_up = true;
            continue;
        }
        if (seen && !is_pure(command)) return false;
        if (is_launch(command) ? try_launch(command, !seen, ahead) : try_transfer(command))
            return true;
        if (++seen == WINDOW || !is_pure(command) || !is_worth_searching(queue)) return false;
    }
    return false;
}

void unstall(struct queue *queue) { detach(&queue->stalled); }

void stall(struct queue *queue) {
    if (!queue->stalled.next && !queue->is_served) append(&stalled, &queue->stalled);
    wake_listener();
}

void serve(struct queue *queue) {
    if (queue->is_served) return; // that thread will look again before it stops
    queue->is_served = true;
    hold(queue);
    unstall(queue);
    while (step(queue)) continue;
    queue->is_served = false;
    if (queue->waiting || queue->split) stall(queue);
    drop(queue);
}

// Call it after anything that may have announced a change.
void pump(void) {
    for (set_watches(); changes_seen != changes; set_watches()) {
        changes_seen = changes;
        struct node round = {0};
        EACH(queue, struct queue, stalled, &stalled)
        unstall(queue), append(&round, &queue->stalled);
        for (struct queue *queue; (queue = FIRST(&round, struct queue, stalled));) {
            unstall(queue);
            serve(queue);
        }
    }
}
