// A context on each device, made at its first use, and the device's clock.
#include "drivers.h"

// Filling so much makes Intel's runtime start its threads, which take over the caller's cores.
enum { WARM_UP_BYTES = 1 << 20 };
// A card that is full or held by another process is left alone for so long.
#define RETRY (10000 * MILLISECONDS)

context_callback on_driver_error;

static uint64_t opened GUARDED, failed GUARDED;

// A driver's threads take over the cores of the one that starts them.
void confine(int d, cpu_set_t *before) {
    sched_getaffinity(0, sizeof *before, before);
    sched_setaffinity(0, sizeof *before,
                      drivers[d].record->cores.length ? &drivers[d].cores : &allowed_cores);
}

void unconfine(const cpu_set_t *before) { sched_setaffinity(0, sizeof *before, before); }

// Also compares the clocks.
UNLOCKED static cl_int warm_up(int d, cl_context context, cl_command_queue queue) {
    struct driver *driver = &drivers[d];
    size_t size = driver->is_confined ? WARM_UP_BYTES : sizeof(cl_int);
    cl_int status, zero = 0;
    cl_mem buffer = cl(d)->CreateBuffer(context, CL_MEM_READ_WRITE, size, NULL, &status);
    for (int round = 0; round < 2 && !status; round++) { // the first is slow to be queued
        cl_event event;
        driver->first_time = now();
        status = cl(d)->EnqueueFillBuffer(queue, buffer, &zero, sizeof zero, 0, size, 0, 0, &event);
        if (status) break;
        status = cl(d)->WaitForEvents(1, &event);
        if (cl(d)->GetEventProfilingInfo(event, CL_PROFILING_COMMAND_QUEUED, sizeof(int64_t),
                                         &driver->first_tick, NULL))
            driver->first_time = 0;
        cl(d)->ReleaseEvent(event);
    }
    if (buffer) cl(d)->ReleaseMemObject(buffer);
    return status;
}

UNLOCKED static cl_context new_context(int d, cl_int *status) {
    struct driver *driver = &drivers[d];
    const intptr_t properties[] = {CL_CONTEXT_PLATFORM, (intptr_t)driver->platform, 0};
    cl_context context =
        cl(d)->CreateContext(properties, 1, &driver->device, on_driver_error, NULL, status);
    if (!context) return NULL;
    cl_command_queue queue =
        cl(d)->CreateCommandQueue(context, driver->device, CL_QUEUE_PROFILING_ENABLE, status);
    if (queue) {
        *status = warm_up(d, context, queue);
        cl(d)->ReleaseCommandQueue(queue);
    }
    if (*status) cl(d)->ReleaseContext(context);
    return *status ? NULL : context;
}

// Every context of the program's shares the device's one.
cl_int open_driver(int d) {
    struct driver *driver = &drivers[d];
    while (driver->is_opening) wait_for_change();
    if (driver->context) return 0;
    driver->is_opening = true;
    unlock();
    cl_int status;
    cpu_set_t before;
    confine(d, &before);
    cl_context context = new_context(d, &status);
    unconfine(&before);
    lock();
    LOG("%s is opened, with the status %d", driver->id, status);
    driver->is_opening = false, driver->context = context, driver->failed_until = now() + RETRY;
    if (context) opened |= BIT(d);
    failed = context ? failed & ~BIT(d) : failed | BIT(d);
    announce_change();
    return status;
}

uint64_t open_devices(void) { return opened; }

// Those that have not lately failed to open.
uint64_t working_devices(void) {
    EACH_OF(d, failed) {
        if (now() > drivers[d].failed_until) failed &= ~BIT(d);
    }
    return loaded & ~failed;
}

// If it fails, a change is announced once the device is given back.
bool try_to_take(int d) {
    if (drivers[d].is_taken) return drivers[d].is_wanted = true, false;
    return drivers[d].is_taken = true;
}

void take(int d) {
    while (!try_to_take(d)) wait_for_change();
}

void give_back(int d) {
    if (drivers[d].is_wanted) announce_change(), poke_listener();
    drivers[d].is_taken = drivers[d].is_wanted = false;
}

// On our clock, as far as the device's timer can tell. Some run at another rate, or not at all.
bool read_times(int d, cl_event event, int64_t *start, int64_t *end) {
    const struct driver *driver = &drivers[d];
    double scale = 1e-9 * driver->record->timer_scale_ppb;
    int64_t ticks[2];
    for (int i = 0; i < 2; i++)
        if (!scale || !driver->first_time ||
            cl(d)->GetEventProfilingInfo(event, CL_PROFILING_COMMAND_START + i, sizeof *ticks,
                                         &ticks[i], NULL))
            return false;
    *start = driver->first_time + (int64_t)(scale * ((double)ticks[0] - driver->first_tick));
    *end = *start + (int64_t)(scale * (int64_t)((uint64_t)ticks[1] - ticks[0]));
    return ticks[0] && ticks[1] >= ticks[0];
}
