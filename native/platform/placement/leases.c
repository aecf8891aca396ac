// Leases. Inside one, a launch is started with no message.
//
// The daemon sets the terms: how long a lease lasts, how long it may lie idle, which kernels it
// covers, and how much time other kernels and other queues may take in it.
#include "placement.h"

// A launch is another job than the one that was placed if it should take so many times as long.
enum { GROWTH = 4 };
// Queues that may ask at once: those with short or unknown work, and all. The first answers and
// times usually serve the short ones too.
enum { FEW_REQUESTS = 4, MOST_REQUESTS = 256 };

static struct lease {
    uint64_t id;   // 0 if none is held
    uint64_t lead; // for a helper's, the lease with which it ends
    int64_t began, until, idle, spare, allowance, used;
    struct queue *reserved; // it was granted for a launch of this queue that is still to come
    uint64_t owner;
    unsigned users;
} leases[MAX_DEVICES] GUARDED;

struct node asking;
static unsigned request_count GUARDED;

uint64_t lease_on(int d) { return leases[d].id; }

LOCKED static void release(int d) {
    if (leases[d].id) say_runs(d, leases[d].id, true);
    leases[d] = (struct lease){.users = leases[d].users};
}

LOCKED static struct queue *asker_of(uint64_t request) {
    request_count = 0;
    struct queue *found = NULL;
    EACH(queue, struct queue, asking, &asking)
    request_count++, found = queue->request == request ? queue : found;
    return found;
}

// No sum of such times overflows, whatever a damaged record says.
static int64_t bounded(uint64_t ns) { return MIN(ns, (uint64_t)NEVER / 1024); }

LOCKED static bool begin(uint64_t id, uint64_t d) {
    if (d >= MAX_DEVICES || !(loaded & BIT(d))) return false;
    release(d);
    leases[d].id = id, leases[d].began = leases[d].used = now();
    drivers[d].is_granted = true;
    announce_change();
    return true;
}

void take_lease(const struct lease_record *record) {
    if (!begin(record->id, record->device)) return;
    int d = record->device;
    struct lease *lease = &leases[d];
    struct queue *queue = asker_of(record->id);
    if (!queue) return release(d);
    LOG("queue %" PRIu64 " has %s for %" PRIu64 " ms", queue->object.serial, drivers[d].id,
        record->ns / MILLISECONDS);
    lease->until = lease->began + bounded(record->ns), lease->idle = bounded(record->idle_ns);
    lease->spare = lease->allowance = bounded(record->spare_ns);
    lease->reserved = queue->launches_waiting ? queue : NULL, lease->owner = queue->object.serial;
    detach(&queue->asking);
    queue->request = 0, queue->placed = latest_device = d, queue->unasked_time = 0;
    queue->placed_until = lease->began + bounded(record->stands_ns);
    for (uint64_t i = 0; i + 1 < record->covered.length; i += 2) {
        struct function *function = enrolled_as(FUNCTION, LIST_OF(record, covered)[i]);
        int64_t time = bounded(LIST_OF(record, covered)[i + 1]);
        if (!function) continue;
        function->on[d].covered_time = MAX(time, lease->spare);
        function->on[d].covered_until = time ? queue->placed_until : 0;
    }
}

void take_help(const struct help_record *record) {
    if (!begin(record->id, record->device)) return;
    LOG("%s may help", drivers[record->device].id);
    leases[record->device].lead = record->lead, leases[record->device].until = NEVER;
}

void recall(const struct recall_record *record) {
    if (!record->ns)
        SAY("{\"type\":\"ping\"}\n"); // it may have expired, and must hear that we live
    EACH_OF(d, loaded) {
        if (leases[d].id != record->id) continue;
        LOG("%s is recalled", drivers[d].id);
        leases[d].until = MIN(leases[d].until, leases[d].began + bounded(record->ns));
        leases[d].idle = bounded(record->idle_ns);
    }
}

void give_up_reservation(struct queue *queue) {
    if (queue->placed == NOWHERE || leases[queue->placed].reserved != queue) return;
    leases[queue->placed].reserved = NULL;
    poke_listener();
}

void end_leases(void) {
    EACH_OF(d, loaded) release(d);
    say_runs(NOWHERE, 0, false);
}

// The daemon has gone.
void forget_leases(void) {
    EACH_OF(d, loaded) leases[d].id = 0, release(d);
    EACH(queue, struct queue, asking, &asking) queue->request = 0, detach(&queue->asking);
    announce_change();
}

LOCKED static bool has_lead(const struct lease *lease) {
    EACH_OF(d, loaded) {
        if (leases[d].id == lease->lead) return true;
    }
    return asker_of(lease->lead);
}

// Gives back those that are over or idle, and returns when to look again.
int64_t tend_leases(void) {
    int64_t next = NEVER, time = now();
    for (int helpers = 0; helpers < 2; helpers++) EACH_OF(d, loaded) {
            struct lease *lease = &leases[d];
            if (!lease->id || lease->reserved || !!lease->lead != helpers) continue;
            int64_t end = !helpers          ? MIN(lease->until, lease->used + lease->idle)
                          : has_lead(lease) ? lease->until
                                            : 0;
            if (has_old_runs(d)) say_runs(d, lease->id, false);
            if (time < end)
                next = MIN(next, end);
            else if (!lease->users)
                release(d);
            else
                mind_device(d);
        }
    set_watches();
    return next;
}

uint64_t helpers_of(const struct queue *queue) {
    if (rotation) return rotation == IN_PIECES ? loaded : 0;
    uint64_t devices = 0, lead = queue->placed == NOWHERE ? 0 : leases[queue->placed].id;
    EACH_OF(d, lead ? loaded : 0) {
        if (leases[d].lead == lead && leases[d].until == NEVER) devices |= BIT(d);
    }
    return devices;
}

LOCKED static bool is_covered(const struct launch *launch, int d, int64_t time) {
    const struct function *function = launch->function;
    return time < function->on[d].covered_until &&
           estimate_on(launch, d) / GROWTH <= function->on[d].covered_time;
}

// Another queue's lease will do while this one's own placement stands, and for a little work also
// without one. Queues that take turns on a device would otherwise need the daemon at every turn.
LOCKED static bool may_use_lease(const struct command *command, int d, uint64_t able) {
    if (d == NOWHERE || !leases[d].id || !(able & BIT(d))) return false;
    const struct queue *queue = command->queue;
    const struct lease *lease = &leases[d];
    int64_t time = now(), estimate = estimate_on(&command->launch, d);
    if (time + queue->on[d].backlog >= lease->until) return false;
    bool stands = d == queue->placed && time < queue->placed_until;
    if (!stands && queue->unasked_time + estimate > lease->allowance) return false;
    return is_covered(&command->launch, d, time) || estimate <= lease->spare;
}

LOCKED static void ask(struct command *command, uint64_t able) {
    struct queue *queue = command->queue;
    // A device should not be granted to a launch that then waits for another.
    for (cl_uint i = 0; i < command->wait_count; i++)
        if (command->after[i]->status > 0 && command->after[i]->queue != queue)
            return mind(command->after[i]);
    for (struct command *earlier = command;
         queue->launches_at_work && (earlier = BESIDE(earlier, node, previous, &queue->commands));)
        if (is_launch(earlier) && earlier->state != DONE && earlier->state != WAITING)
            return mind(earlier);
    int64_t time = command->launch.shape->times[first_of(able, latest_device)];
    asker_of(0);
    if (request_count >= (time > WORTH_SHARING ? MOST_REQUESTS : FEW_REQUESTS)) return;
    uint64_t helpers = helpers_of(queue);
    if (queue->placed != NOWHERE && leases[queue->placed].owner == queue->object.serial) {
        EACH_OF(d, BIT(queue->placed) | helpers) {
            if (!leases[d].users) release(d);
        }
    }
    queue->request = new_serial();
    append(&asking, &queue->asking);
    LOG("queue %" PRIu64 " asks for a device for %s", queue->object.serial,
        command->launch.function->name);
    say_request(command, able);
    send_outbox(&daemon_link);
    wake_listener();
}

bool place(struct command *command, uint64_t able, bool is_first, int *d) {
    struct queue *queue = command->queue;
    if (rotation) return *d = first_of((able & -BIT(latest_device + 1)) ?: able, NOWHERE), is_first;
    if (exiting || !is_linked()) return *d = first_of(able, queue->last_device), true;
    if (queue->request) return false;
    *d = queue->placed;
    if (is_first && *d != NOWHERE && leases[*d].reserved == queue && able & BIT(*d)) return true;
    if (is_first) give_up_reservation(queue);
    if (may_use_lease(command, *d, able)) return true;
    EACH_OF(other, able) {
        if (other != queue->placed && may_use_lease(command, other, able)) return *d = other, true;
    }
    if (is_first) ask(command, able);
    return false;
}

void launch_began(struct command *command) {
    int d = command->device;
    struct lease *lease = &leases[d];
    struct queue *queue = command->queue;
    lease->users++, lease->used = command->submitted;
    if (command->launch.role != WHOLE) return;
    if (queue->placed != NOWHERE && leases[queue->placed].reserved == queue) {
        leases[queue->placed].reserved = NULL, leases[queue->placed].used = lease->used;
        wake_listener();
    } else if (!is_covered(&command->launch, d, lease->used)) {
        lease->spare -= MIN(command->estimate, lease->spare);
    }
    if (d != queue->placed || lease->used >= queue->placed_until)
        queue->unasked_time +=
            lease->lead && d != queue->placed ? 0 : MIN(command->estimate, lease->allowance);
    if (rotation) latest_device = d;
    count_launches(d, false, 1);
}

void launch_ended(struct command *command) {
    struct lease *lease = &leases[command->device];
    const struct launch *launch = &command->launch;
    int own = command->queue->placed;
    if (!--lease->users) lease->used = now();
    // A lead is not idle while its helper works.
    if (lease->lead && own != NOWHERE && leases[own].id == lease->lead) leases[own].used = now();
    if (launch->role == WHOLE && !launch->split && !command->real)
        count_launches(command->device, false, -1);
    if (!lease->users && lease->id &&
        (lease->lead ? !has_lead(lease) || lease->until != NEVER : lease->used >= lease->until))
        poke_listener();
}
