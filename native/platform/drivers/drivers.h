// The real devices: their drivers, their facts and their timers.
#ifndef HETSCHED_DRIVERS_H
#define HETSCHED_DRIVERS_H

#include "../base/base.h"

#include <assert.h>

// Where a device is meant, the host can also stand: for a command that needs none, or for its copy
// of a buffer. A set of devices is a bit for each.
enum { NOWHERE = -1, HOST = MAX_DEVICES };

#define EACH_OF(d, devices)                                                                        \
    for (int d = first_of(devices, NOWHERE); d != NOWHERE;                                         \
         d = first_of((devices) & -BIT(d + 1), NOWHERE))

// Only `is_granted` and what follows it change after loading.
struct driver {
    const struct driver_record *record;
    const char *id;
    const struct dispatch *entries;
    cl_platform_id platform;
    cl_device_id device;
    cl_bitfield type;
    cl_ulong memory;
    cl_uint compute_units;
    size_t in_place_alignment; // host memory that it works on directly has this; 0 if there is none
    bool is_confined;
    cpu_set_t cores;
    bool is_granted; // it may be opened
    bool is_opening;
    bool is_taken; // a thread is using its real kernels and queues, or making real objects
    bool is_wanted;
    int64_t failed_until;
    cl_context context;
    int64_t first_tick, first_time; // one moment, on its clock and on ours
};

// The test modes, which use no daemon and never share memory between devices.
enum rotation { AS_PLACED, ROTATING, IN_PIECES };

// loading.c

extern struct driver drivers[MAX_DEVICES];
extern int driver_count;
extern uint64_t loaded, gpus; // sets of devices
extern enum rotation rotation;
extern cpu_set_t allowed_cores;
extern struct text setup_file;
extern const struct setup_record *setup;
extern const char *setup_folder;

UNLOCKED void load_drivers(void);
uint64_t with_extension(const char *name);

static inline int first_of(uint64_t devices, int preferred) {
    if (preferred != NOWHERE && devices & BIT(preferred)) return preferred;
    return devices ? __builtin_ctzll(devices) : NOWHERE;
}

// Every call to a driver goes through this.
UNLOCKED static inline const struct dispatch *cl(int d) {
    assert(!holds_lock());
    return drivers[d].entries;
}

// For `after_unlock`. A driver's object begins with its dispatch table.
#define RELEASER(Kind, type)                                                                       \
    static void release_real_##type(void *real) {                                                  \
        (*(const struct dispatch **)real)->Release##Kind((type)real);                              \
    }

// opening.c

extern context_callback on_driver_error;

void confine(int d, cpu_set_t *before);
void unconfine(const cpu_set_t *before);
YIELDS cl_int open_driver(int d);
LOCKED uint64_t working_devices(void);
LOCKED uint64_t open_devices(void);
LOCKED bool try_to_take(int d);
YIELDS void take(int d);
LOCKED void give_back(int d);
UNLOCKED bool read_times(int d, cl_event event, int64_t *start, int64_t *end);

#endif
