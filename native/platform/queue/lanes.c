// The real queues: handing commands over, noticing their ends, and waiting for them.
#include "queue.h"

// As many of the program's queues can run side by side on one device. Further ones share.
enum { LANES = 16 };
// The round where an end is awaited, and no callback will tell of it or one came before its status.
#define SHORT_ROUND (200 * MICROSECONDS)
// Intel's runtime also works on the thread that waits for it, which must then keep to its cores.
// For less work than this, moving the thread there would cost more than the work.
#define WORTH_CONFINING (200 * MICROSECONDS)

static struct lane lanes[MAX_DEVICES][LANES] GUARDED;
static struct node to_watch GUARDED;
static unsigned unreliable GUARDED; // commands in lanes whose drivers would not take a callback
static uint64_t callbacks_heard, callbacks_due GUARDED;

#define EACH_LANE(lane, d) for (struct lane *lane = lanes[d]; lane < lanes[d] + LANES; lane++)

LOCKED static struct lane *lane_for(const struct queue *queue, int d) {
    if (queue->on[d].forwarded) return queue->on[d].lane;
    struct lane *best = lanes[d];
    EACH_LANE(lane, d) {
        if (lane->count < best->count) best = lane;
    }
    return best;
}

// The caller has taken the command's device.
cl_int hand_over(struct command *command) {
    int d = command->device;
    struct queue *queue = command->queue;
    struct lane *lane = lane_for(queue, d);
    struct earlier {
        cl_event *events;
        cl_command_queue *queues;
        cl_uint count;
    } after = {0};
    for (cl_uint i = 0; i < command->wait_count; i++) {
        const struct command *event = command->after[i];
        if (event->state != FORWARDED || event->lane == lane) continue;
        after.events = after.events ?: allocate(command->wait_count * sizeof *after.events);
        after.queues = after.queues ?: allocate(command->wait_count * sizeof *after.queues);
        after.events[after.count] = event->real, after.queues[after.count++] = event->lane->real;
    }
    cl_command_queue real = lane->real;
    cl_event event = NULL;
    cl_int status = 0;
    bool is_long = command->estimate >= WORTH_SHARING;
    command->submitted = now();
    unlock();
    if (!real)
        real = cl(d)->CreateCommandQueue(drivers[d].context, drivers[d].device,
                                         CL_QUEUE_PROFILING_ENABLE, &status);
    for (cl_uint i = 0; i < after.count; i++) cl(d)->Flush(after.queues[i]);
    if (real)
        status = command->action->forward(command, d, real, after.count, after.events, &event);
    if (!status && is_long) cl(d)->Flush(real);
    free(after.events), free(after.queues);
    lock();
    lane->real = real, lane->device = d;
    if (status) return status;
    command->real = event, command->lane = queue->on[d].lane = lane;
    append(&lane->commands, &((struct command *)hold(command))->in_lane);
    lane->count++, lane->unreaped++, lane->is_unflushed = !is_long, queue->on[d].forwarded++;
    set_state(command, FORWARDED);
    // Without a timer, a time is only as good as the notice of its end.
    if (command->is_awaited || (command->is_timed && !drivers[d].record->timer_scale_ppb))
        mind(command);
    wake_listener();
    return 0;
}

// Something waits for it. A change is announced at each of its steps, with no delay.
void mind(struct command *command) {
    command->is_awaited = true;
    if (command->state != FORWARDED || command->is_watched) return;
    command->is_watched = true;
    append(&to_watch, &((struct command *)hold(command))->to_watch);
}

void mind_device(int d) {
    EACH_LANE(lane, d) {
        if (lane->count) mind(LAST(&lane->commands, struct command, in_lane));
    }
}

static void hear_of_end(cl_event event, cl_int status, void *data) {
    (void)event, (void)status, (void)data;
    __atomic_add_fetch(&callbacks_heard, 1, __ATOMIC_RELAXED);
    poke_listener();
}

void set_watches(void) {
    for (struct command *command; (command = FIRST(&to_watch, struct command, to_watch));) {
        int d = command->device;
        cl_command_queue real = command->lane->real;
        detach(&command->to_watch);
        unlock();
        cl_int status = cl(d)->SetEventCallback(command->real, CL_COMPLETE, hear_of_end, NULL);
        cl(d)->Flush(real);
        lock();
        if (command->state == DONE)
            callbacks_due += !status;
        else if ((command->has_callback = !status), status)
            command->is_polled = true, unreliable++, poke_listener();
        drop(command);
    }
}

YIELDS static void flush(struct lane *lane) {
    if (!lane->is_unflushed) return;
    lane->is_unflushed = false;
    cl_command_queue real = lane->real;
    int d = lane->device;
    unlock();
    cl_int status = cl(d)->Flush(real);
    lock();
    if (status) lane->is_unflushed = true;
}

void flush_queue(struct queue *queue) {
    EACH_OF(d, loaded) {
        if (queue->on[d].forwarded) flush(queue->on[d].lane);
    }
}

struct ending {
    struct command *command;
    bool is_timed, has_times;
    cl_int status;
    int64_t start, end;
};

// Says whether it has ended. Where the driver cannot tell, its end is made sure of.
UNLOCKED static bool look_at(struct ending *ending, cl_command_queue real, int d, cl_int doubt) {
    cl_event event = ending->command->real;
    cl_int *status = &ending->status;
    cl_int error =
        cl(d)->GetEventInfo(event, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof *status, status, NULL);
    if (error || (doubt && *status > 0)) {
        cl_int outcome = cl(d)->Finish(real);
        error = cl(d)->GetEventInfo(event, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof *status,
                                    status, NULL);
        if (error || (outcome && *status > 0)) *status = error ?: outcome;
    }
    if (!*status && ending->is_timed)
        ending->has_times = read_times(d, event, &ending->start, &ending->end);
    return *status <= 0;
}

// It ran between its submission and `noticed`, whatever the timer says. Without one, the commands
// that were found ended together share the time.
LOCKED static void set_times(const struct ending *ending, int64_t noticed, unsigned together) {
    struct command *command = ending->command;
    int64_t earliest = MIN(MAX(command->submitted, command->lane->last_end), noticed - 1);
    int64_t room = noticed - earliest, time = room / together;
    if (ending->has_times) time = MIN(ending->end - ending->start, room);
    command->started =
        ending->has_times ? MIN(MAX(ending->start, earliest), noticed - time) : earliest;
    command->lane->last_end = command->ended = command->started + MAX(time, 1);
}

LOCKED static void settle(const struct ending *ending, int64_t noticed, unsigned together) {
    struct command *command = ending->command;
    if (ending->is_timed) set_times(ending, noticed, together);
    detach(&command->in_lane);
    command->lane->count--, command->queue->on[command->device].forwarded--;
    callbacks_due += command->has_callback, unreliable -= command->is_polled;
    finish(command, ending->status);
    drop(command);
}

// A wait for the commands up to `doubted` has returned an error.
YIELDS static void reap_doubting(struct lane *lane, const struct command *doubted, cl_int doubt) {
    struct ending endings[2 * REAP_EVERY];
    cl_command_queue real = lane->real;
    int d = lane->device;
    lane->unreaped = 0;
    for (size_t count = 0, ended = 0; lane->count && ended == count;) {
        count = ended = 0;
        for (struct command *command = FIRST(&lane->commands, struct command, in_lane);
             command && count < COUNT(endings);
             command = BESIDE(command, in_lane, next, &lane->commands))
            endings[count++] = (struct ending){hold(command), .is_timed = command->is_timed};
        cl_int own = doubted && doubted->state != DONE ? doubt : 0;
        unlock();
        for (; ended < count && look_at(&endings[ended], real, d, own); ended++)
            if (endings[ended].command == doubted) own = 0;
        int64_t noticed = now();
        lock();
        for (size_t i = 0; i < count; i++) {
            if (i < ended && endings[i].command->state != DONE)
                settle(&endings[i], noticed, ended - i);
            drop(endings[i].command);
        }
    }
}

void reap(struct lane *lane) { reap_doubting(lane, NULL, 0); }

// Returns when to look again.
int64_t tend_lanes(void) {
    bool is_busy = false;
    uint64_t heard = __atomic_load_n(&callbacks_heard, __ATOMIC_RELAXED);
    EACH_OF(d, open_devices()) { EACH_LANE(lane, d) flush(lane), reap(lane); }
    pump();
    EACH_OF(d, open_devices()) { EACH_LANE(lane, d) is_busy |= lane->count; }
    return !is_busy ? NEVER : now() + (unreliable || heard > callbacks_due ? SHORT_ROUND : ROUND);
}

void wait_in_driver(struct command *command) {
    int d = command->device;
    bool is_long = drivers[d].is_confined && command->queue->on[d].backlog > WORTH_CONFINING;
    cpu_set_t before;
    hold(command);
    unlock();
    if (is_long) confine(d, &before);
    cl_int status = cl(d)->WaitForEvents(1, &command->real);
    if (is_long) unconfine(&before);
    lock();
    reap_doubting(command->lane, command, status);
    drop(command);
}

// The first of the waiting commands that this one follows, in any queue, or this one itself.
LOCKED static struct command *first_in_line(struct command *command) {
    for (struct command *next = command; next && next->state == WAITING && next->queue;) {
        command = is_in_order(next->queue) ? next->queue->first_waiting ?: next : next;
        next = NULL;
        for (cl_uint i = 0; i < command->wait_count; i++)
            if (command->after[i]->state == WAITING) next = command->after[i];
    }
    return command;
}

// One that is with a driver, and must end before this one completes.
LOCKED static struct command *forwarded_for(struct command *command) {
    if (command->state == FORWARDED) return command;
    if (command->state != WAITING || !command->queue || command->queue->split) return NULL;
    struct command *earlier = BESIDE(command, node, previous, &command->queue->commands);
    if (earlier && earlier->state == FORWARDED && is_in_order(command->queue)) return earlier;
    for (cl_uint i = 0; i < command->wait_count; i++)
        if (command->after[i]->state == FORWARDED) return command->after[i];
    return NULL;
}

// At the exit our threads have stopped, so a destructor that waits does their work itself.
YIELDS static bool work_at_exit(void) {
    if (move_at_exit()) return true;
    EACH_OF(d, open_devices()) {
        EACH_LANE(lane, d) {
            if (lane->count)
                return wait_in_driver(FIRST(&lane->commands, struct command, in_lane)), true;
        }
    }
    return build_at_exit();
}

// The thread waits in a driver whenever it can. That wakes it sooner than the listener would, and
// Intel's runtime counts it as one of its workers, so that a core would otherwise stay idle.
void await(struct command *command) {
    hold(command);
    for (pump(); command->status > 0; pump()) {
        struct command *first = first_in_line(command), *forwarded = forwarded_for(first);
        if (forwarded) {
            wait_in_driver(forwarded);
        } else {
            uint64_t seen = changes;
            command->is_awaited = first->is_awaited = true;
            if (!(exiting && work_at_exit()) && seen == changes) wait_for_change();
        }
    }
    drop(command);
}
