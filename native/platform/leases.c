// Holding devices by the daemon's leases. Inside one, a launch is forwarded with no message.
//
// The daemon sets a lease's terms: how long it lasts, how long it may lie idle, which kernels it
// covers, and how much time other kernels may take in it.
#include "platform.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

// So much work is put in a driver's queue. What is there can be neither moved nor recalled.
#define HORIZON (10 * MILLISECONDS)
// However short they are thought to be: this bounds the harm when they turn out long.
enum { MAX_FORWARDED = 512 };
// A launch is another job than the one that was placed if it should take so many times as long.
enum { GROWTH = 4 };

static struct lease {
    uint64_t id; // 0 if none is held
    int64_t began, until, idle, spare, used;
    struct queue *reserved; // it was granted for a launch of this queue that is still to come
    uint64_t owner;
    bool renewing; // its owner will give it back together with its next request
    unsigned forwarded;
} leases[MAX_DRIVERS];

static void release(int d) {
    if (leases[d].id) say_runs(d, leases[d].id, true);
    leases[d] = (struct lease){.forwarded = leases[d].forwarded};
}

void begin_lease(uint64_t request, int d, int64_t length, int64_t idle, int64_t spare,
                 int64_t stands) {
    struct queue *queue = queues;
    while (queue && queue->request != request) queue = queue->next;
    release(d);
    int64_t time = now();
    leases[d] = (struct lease){
        request, time, time + length, idle, spare, time, .forwarded = leases[d].forwarded};
    if (!queue) return release(d);
    leases[d].reserved = queue->launches_waiting ? queue : NULL;
    leases[d].owner = queue->object.serial;
    queue->request = 0;
    queue->placed = latest_device = d;
    queue->placed_until = time + stands;
    announce_change();
}

void recall_lease(uint64_t id, int64_t length, int64_t idle) {
    EACH_DRIVER(d)
    if (leases[d].id == id)
        leases[d].until = MIN(leases[d].until, leases[d].began + length), leases[d].idle = idle;
}

void give_up_reservation(struct queue *queue) {
    if (queue->placed == NOWHERE || leases[queue->placed].reserved != queue) return;
    leases[queue->placed].reserved = NULL;
    poke_keeper();
}

void end_leases(void) {
    EACH_DRIVER(d) release(d);
    send_said();
}

// The daemon has gone.
void forget_leases(void) {
    EACH_DRIVER(d) {
        forget_runs(d);
        leases[d] = (struct lease){.forwarded = leases[d].forwarded};
    }
    for (struct queue *queue = queues; queue; queue = queue->next) queue->request = 0;
    announce_change();
}

// Gives back those that are over or idle, and returns when to look again.
int64_t tend_leases(void) {
    int64_t next = INT64_MAX, time = now();
    EACH_DRIVER(d) {
        struct lease *lease = &leases[d];
        int64_t end = MIN(lease->until, lease->used + lease->idle);
        if (!lease->id || lease->reserved || lease->renewing) continue;
        if (time < end)
            next = MIN(next, end);
        else if (!lease->forwarded)
            release(d);
        else
            for (struct queue *queue = queues; queue; queue = queue->next)
                if (queue->launches_forwarded && queue->device == d) watch(queue->forwarded.last);
    }
    return next;
}

uint64_t able_devices(const struct command *command) {
    uint64_t able = BIT(driver_count) - 1;
    for (cl_uint i = 0; i < command->use_count; i++) able &= command->uses[i].memory->able;
    if (!is_launch(command)) return able;
    const struct function *function = command->launch.kernel->function;
    return able & function->build->built & ~function->refused & ~command->launch.refused;
}

// Nothing is put behind a launch that has never been timed there.
static int64_t estimate(const struct launch *launch, int d) {
    const struct function *function = launch->kernel->function;
    if (!function->on[d].time) return INT64_MAX / 2 / MAX_FORWARDED;
    return MIN(function->on[d].time * MAX(launch->items / function->on[d].items, 1), 1e15);
}

static bool is_covered(const struct launch *launch, int d, int64_t time) {
    const struct function *function = launch->kernel->function;
    return time < function->on[d].covered_until &&
           estimate(launch, d) / GROWTH <= function->on[d].covered_time;
}

// Another queue's lease will do while this one's own placement stands. Two queues that take turns
// on one device would otherwise need the daemon at every turn.
static bool may_use_lease(const struct command *command, int64_t time) {
    const struct queue *queue = command->queue;
    int d = queue->placed;
    if (d == NOWHERE || !leases[d].id || !(able_devices(command) & BIT(d))) return false;
    if (time >= queue->placed_until || time + queue->backlog >= leases[d].until) return false;
    return is_covered(&command->launch, d, time) ||
           estimate(&command->launch, d) <= leases[d].spare;
}

static bool is_full(const struct queue *queue) {
    return queue->launches_forwarded >= MAX_FORWARDED ||
           (queue->backlog >= HORIZON && queue->launches_forwarded > 1);
}

static struct command *forwarded_launch(const struct queue *queue, unsigned position) {
    struct command *command = queue->forwarded.first;
    while (!is_launch(command) || position--) command = command->next;
    return command;
}

static enum step ask(struct command *command) {
    static uint64_t requests;
    struct queue *queue = command->queue;
    // A device should not be granted to a launch that then waits for another.
    for (cl_uint i = 0; i < command->wait_count; i++)
        if (command->after[i]->status > 0 && command->after[i]->queue != queue)
            return await(command->after[i], true);
    struct lease *own =
        queue->placed != NOWHERE && leases[queue->placed].owner == queue->object.serial
            ? &leases[queue->placed]
            : NULL;
    if (queue->launches_forwarded) {
        if (own) own->renewing = true;
        await(forwarded_launch(queue, queue->launches_forwarded - 1), true);
        if (own) own->renewing = false, poke_keeper();
        return AGAIN;
    }
    if (own && !own->forwarded) release(queue->placed);
    queue->request = ++requests;
    say_request(queue, command);
    send_said();
    wake_keeper();
    return MUST_WAIT;
}

enum step place_launch(struct command *command, bool may_block, int *d) {
    struct queue *queue = command->queue;
    uint64_t able = able_devices(command);
    if (rotating) {
        *d = first_of(able & -BIT(latest_device + 1) ?: able, NOWHERE);
        return READY;
    }
    if (exiting || !is_linked()) {
        *d = first_of(able, queue->placed);
        return READY;
    }
    if (queue->request) return MUST_WAIT;
    *d = queue->placed;
    if (*d != NOWHERE && leases[*d].reserved == queue && able & BIT(*d)) return READY;
    give_up_reservation(queue);
    int64_t time = now();
    if (may_use_lease(command, time) && !is_full(queue)) return READY;
    reap(queue);
    if (!may_use_lease(command, time)) return may_block ? ask(command) : MUST_WAIT;
    return is_full(queue)
               ? await(forwarded_launch(queue, (queue->launches_forwarded - 1) / 2), may_block)
               : READY;
}

// HETSCHED_PLATFORM_COUNT names a file with a number for each device, to which launches are added.
static void count_launch(int d) {
    static uint64_t *counts, unreported[MAX_DRIVERS];
    if (!counts) {
        const char *path = getenv("HETSCHED_PLATFORM_COUNT");
        int file = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
        counts = mmap(NULL, sizeof unreported, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        if (counts == MAP_FAILED) counts = unreported;
        if (file >= 0) close(file);
    }
    __atomic_add_fetch(&counts[drivers[d].position], 1, __ATOMIC_RELAXED);
}

void launch_forwarded(struct command *command) {
    int d = command->device;
    struct lease *lease = &leases[d];
    command->launch.estimate = lease->id ? estimate(&command->launch, d) : 0;
    lease->used = now();
    if (!is_covered(&command->launch, d, lease->used))
        lease->spare -= MIN(command->launch.estimate, lease->spare);
    lease->forwarded++;
    command->queue->launches_forwarded++;
    command->queue->backlog += command->launch.estimate;
    if (rotating) latest_device = d;
    count_launch(d);
}

void launch_ended(struct command *command, bool succeeded) {
    struct lease *lease = &leases[command->device];
    command->queue->launches_forwarded--;
    command->queue->backlog -= command->launch.estimate;
    if (!--lease->forwarded) lease->used = now();
    if (succeeded && lease->id) note_run(command, lease->id);
}
