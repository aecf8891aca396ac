// Starting a command on its device, bringing its data there, and taking it back if that fails.
#include "queue.h"

#include <unistd.h>

// The thread that finds a command ready copies up to so many bytes itself.
enum { QUICK_BYTES = 256 << 10 };
// After the first failure on a device, a command makes room there. After the second it waits until
// the device is idle, and makes all the room that it can. After the third it goes elsewhere,
// unless that room may yet come. Then it tries again after pauses that double, for half a second.
enum { MAKES_ROOM = 1, NEEDS_ALL_ROOM = 2, MOST_SETBACKS = 3, MOST_PAUSES = 9 };
enum { FIRST_PAUSE_MICROSECONDS = 1000 };

static struct worker movers[HOST + 1] GUARDED;
static struct load {
    unsigned commands;
    int64_t backlog, since;
    bool is_awaited;
    bool is_reserved; // by a command that is making all the room that it can
} loads[HOST + 1] GUARDED;

bool is_idle(int d) {
    loads[d].is_awaited |= loads[d].commands;
    return !loads[d].commands;
}

// A launch that is overdue is taken to need half as long again.
int64_t wait_on_device(int d) {
    int64_t left = loads[d].backlog - (now() - loads[d].since);
    return loads[d].commands ? MAX(left, -left / 2) : 0;
}

// Whether it is a large read or write of a card's memory, which a mover does beside the kernels.
bool is_bulk(const struct command *command, int d) {
    return (command->type == CL_COMMAND_READ_BUFFER || command->type == CL_COMMAND_WRITE_BUFFER) &&
           command->use_count && command->transfer.row_bytes >= BULK_BYTES &&
           copy_for(command->uses[0].memory, d) != HOST && !(drivers[d].type & CL_DEVICE_TYPE_CPU);
}

size_t bytes_to_allocate(const struct command *command, int d) {
    size_t bytes = 0;
    for (cl_uint i = 0; i < command->use_count; i++) {
        const struct memory *root = command->uses[i].memory->root;
        if (copy_for(root, d) != HOST && !root->on[d].real) bytes += root->size;
    }
    return bytes;
}

LOCKED static void enter_device(struct command *command, int d, bool is_staging) {
    struct track *track = &command->queue->on[d];
    command->device = d;
    command->submitted = now();
    set_state(command, AT_WORK);
    if (command->status > CL_SUBMITTED) set_status(command, CL_SUBMITTED);
    for (cl_uint i = 0; i < command->use_count; i++)
        begin_use(&command->uses[i], d, is_staging, command);
    if (!loads[d].commands++) loads[d].since = command->submitted;
    if (d != HOST && (is_launch(command) || !is_staging)) command->queue->last_device = d;
    if (!is_launch(command)) return;
    loads[d].backlog += command->estimate, track->backlog += command->estimate, track->launches++;
    note_anchor(command);
    placer.began(command);
}

void leave_device(struct command *command) {
    int d = command->device;
    struct track *track = &command->queue->on[d];
    if (is_launch(command) && command->launch.split) return placer.ended(command);
    for (cl_uint i = 0; i < command->use_count; i++) end_use(&command->uses[i]);
    if (!--loads[d].commands && loads[d].is_awaited) loads[d].is_awaited = false, announce_change();
    if (!is_launch(command)) return;
    loads[d].backlog -= command->estimate, track->backlog -= command->estimate, track->launches--;
    if (command->ended) loads[d].since = command->ended;
    placer.ended(command);
}

// Whether it would fit, but for memory that is being freed, or that others use on other devices.
LOCKED static bool may_get_room(const struct command *command, int d) {
    size_t bytes = 0;
    for (cl_uint i = 0; i < command->use_count; i++) bytes += command->uses[i].memory->root->size;
    return has_room(d, bytes_to_allocate(command, d)) ? is_freeing(d) : bytes <= drivers[d].memory;
}

// Nothing has run, so it can wait again, for this device or another.
LOCKED static void take_back(struct command *command, cl_int status) {
    int d = command->device;
    const char *id = d == HOST ? "the host" : drivers[d].id;
    bool is_invalid = status <= CL_INVALID_VALUE;
    LOG("%s refuses a command of the type %#x with the status %d", id, command->type, status);
    leave_device(command);
    command->setback = status;
    bool may_wait = d != HOST && is_lack(status) && may_get_room(command, d);
    unsigned most = MOST_SETBACKS + may_wait * MOST_PAUSES;
    if (is_invalid || ++command->setbacks >= most) {
        command->refused |= BIT(d), command->setbacks = 0;
        if (d != HOST && is_lack(status)) note_crowded(d, bytes_to_allocate(command, d) ?: 1);
        struct launch *launch = &command->launch;
        if (is_launch(command) && (!is_invalid || d != launch->function->build->first)) {
            char why[100];
            snprintf(why, sizeof why, "it %s, with the status %d",
                     is_lack(status) ? "had no room for a launch" : "refused a launch", status);
            leave_out(launch->function, BIT(d), why);
            if (is_invalid && launch->role == WHOLE) launch->shape->refused |= BIT(d);
            if (is_invalid) command->setback = CL_OUT_OF_RESOURCES;
        }
    }
    set_state(command, WAITING);
    stall(command->queue);
    announce_change();
}

LOCKED static void note_writes(struct command *command) {
    struct shape *spreader =
        is_launch(command) && command->launch.role == PIECE ? command->launch.shape : NULL;
    for (cl_uint i = 0; i < command->use_count; i++) {
        struct use *use = &command->uses[i];
        struct memory *root = use->memory->root;
        bool is_lost = command->action == &MAPPING && !command->transfer.mapping->is_writable;
        if (!use->writes || is_lost) continue;
        note_written(root, use->range, use->copy);
        if (root->spreader != (void *)spreader)
            drop(root->spreader), root->spreader = hold(spreader);
    }
}

YIELDS static cl_int move_in_bulk(struct command *command) {
    const struct use *use = &command->uses[0];
    return move(use->memory->root, use->range, command->transfer.host, command->device,
                use->writes ? UPLOAD : DOWNLOAD);
}

// Its data is there. For a device, the caller has taken that unless the command is a bulk one.
YIELDS static void carry_out(struct command *command) {
    int d = command->device;
    cl_int status = 0;
    bool is_forwarded = d != HOST && !is_bulk(command, d);
    hold(command);
    if (is_forwarded) {
        for (cl_uint i = 0; i < command->use_count && !status; i++)
            status = realise(command->uses[i].memory, d);
        status = status ?: hand_over(command);
        give_back(d);
    } else {
        command->started = now();
        if (d != HOST) {
            status = move_in_bulk(command);
        } else if (command->action->on_host) {
            unlock();
            command->action->on_host(command);
            lock();
        }
        command->ended = MAX(now(), command->started + 1);
    }
    status ? take_back(command, status) : note_writes(command);
    if (!status && !is_forwarded) finish(command, 0);
    if (!status && is_forwarded && command->lane->unreaped >= REAP_EVERY) reap(command->lane);
    drop(command);
}

YIELDS static cl_int bring_data(struct command *command) {
    int d = command->device;
    int pauses = (int)command->setbacks - MOST_SETBACKS;
    if (pauses >= 0) unlock(), usleep(FIRST_PAUSE_MICROSECONDS << pauses), lock();
    cl_int status = d == HOST ? 0 : open_driver(d);
    if (!status && d != HOST && command->setbacks >= MAKES_ROOM && is_lack(command->setback))
        evict(d,
              command->setbacks >= NEEDS_ALL_ROOM ? SIZE_MAX : bytes_to_allocate(command, d) + 1);
    for (cl_uint i = 0; i < command->use_count && !status; i++) {
        struct use *use = &command->uses[i];
        if (d != HOST && (status = make_real(use->memory, d))) break;
        int64_t began = now();
        size_t moved = 0;
        status = bring(use, d, &moved);
        if (!moved) continue;
        LOG("%zu bytes are moved for %s", moved, d == HOST ? "the host" : drivers[d].id);
        command->moved_bytes += moved, command->moving_time += now() - began;
        // A split is to blame for what a whole launch must then collect.
        struct shape *spreader = (void *)use->memory->root->spreader;
        if (spreader && is_launch(command) && command->launch.role == WHOLE)
            spreader->splits.credit -= (double)(now() - began) / (spreader->splits.whole_time + 1);
    }
    return status;
}

YIELDS static void stage(void *address) {
    struct command *command = address;
    int d = command->device;
    cl_int status = bring_data(command);
    if (!status && d != HOST && !is_bulk(command, d)) take(d);
    for (cl_uint i = 0; i < command->use_count; i++) end_staging(&command->uses[i]);
    bool has_reserved = command->setbacks >= NEEDS_ALL_ROOM;
    status ? take_back(command, status) : carry_out(command);
    loads[d].is_reserved &= !has_reserved;
    announce_change();
    drop(command);
}

LOCKED static bool needs_mover(const struct command *command, int d) {
    size_t bytes = 0;
    for (cl_uint i = 0; i < command->use_count; i++) {
        const struct use *use = &command->uses[i];
        if (missing_bytes(use, d)) return true;
        bytes += use->range.end - use->range.begin;
    }
    if (d == HOST)
        return command->action->on_host && bytes > QUICK_BYTES && command->waiter != pthread_self();
    return !drivers[d].context || command->setbacks || is_bulk(command, d) ||
           !has_room(d, bytes_to_allocate(command, d));
}

// Nothing in its queue is in its way. It says whether it has begun, and only then may it yield.
bool start(struct command *command, int d) {
    if (command->device != d) command->setbacks = 0;
    bool needs_all_room = command->setbacks >= NEEDS_ALL_ROOM && d != HOST;
    if (loads[d].is_reserved) return false;
    if (needs_all_room && !is_idle(d)) return mind_device(d), false;
    for (cl_uint i = 0; i < command->use_count; i++) {
        void *rival;
        if (!is_contested(&command->uses[i], d, &rival)) continue;
        if (rival) mind(rival);
        return false;
    }
    bool is_staging = needs_mover(command, d);
    if (!is_staging && d != HOST && !try_to_take(d)) return false;
    loads[d].is_reserved = needs_all_room;
    enter_device(command, d, is_staging);
    is_staging ? post(&movers[d], stage, hold(command)) : carry_out(command);
    return true;
}

bool move_at_exit(void) {
    EACH_OF(d, loaded | BIT(HOST)) {
        if (run_posted(&movers[d])) return true;
    }
    return false;
}
