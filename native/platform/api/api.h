// The entry points: they check their arguments, since a command may reach a driver only later.
#ifndef HETSCHED_API_H
#define HETSCHED_API_H

#include "../placement/placement.h"

// Holds the lock to the end of the block.
static inline ANALYSED(no_thread_safety_analysis) void leave_entry(int *scope) {
    (void)scope;
    unlock();
}
static inline ANALYSED(assert_capability(the_lock), no_thread_safety_analysis) int enter(void) {
    lock();
    return 0;
}
#define ENTER __attribute__((cleanup(leave_entry), unused)) int scope = enter()

// Our object behind a handle, or NULL if it is of another kind.
#define AS(kind, handle) (is(handle, kind) ? (void *)(handle) : NULL)

static inline void *made(void *object, cl_int status, cl_int *error) {
    if (error) *error = status;
    return object;
}
#define REFUSE(status) made(NULL, status, error)

// The two entry points that count the references to one kind of object.
#define COUNTED(type, kind, error)                                                                 \
    static cl_int retain_##type(type handle) {                                                     \
        ENTER;                                                                                     \
        return is(handle, kind) ? (hold(handle), 0) : error;                                       \
    }                                                                                              \
    static cl_int release_##type(type handle) {                                                    \
        ENTER;                                                                                     \
        return is(handle, kind) ? (drop(handle), 0) : error;                                       \
    }

struct program {
    struct object object;
    char *source, *options;
    struct text binary; // the one that it was made from, or the one last asked for
    struct build *build;
    cl_int status;
    cl_uint kernels;
    bool is_from_binary;
};

// The limits that hold on every real device to which work may go.
struct limits {
    cl_ulong largest_buffer, local_bytes;
    size_t alignment, largest_group, stated_group, largest_sizes[3];
    uint64_t imaging; // the devices that have images
};

extern struct dispatch entries;
extern struct object the_platform, the_device;
extern struct limits limits;

// process.c
UNLOCKED bool start_platform(void);
LOCKED void guard_exit(void);

// device.c
UNLOCKED void find_limits(void);
cl_int check_devices(cl_uint count, const cl_device_id *devices);

// context.c
void tell_contexts(const char *text, const void *details, size_t size, void *data);

// buffers.c
cl_int check_flags(cl_context context, cl_bitfield flags, const void *host);
cl_int inherit_flags(cl_bitfield *flags, const struct memory *parent);

// queues.c
LOCKED cl_int check_command(cl_command_queue queue, cl_uint waits, const cl_event *after);
YIELDS cl_int enqueue_marker(cl_command_queue queue, cl_uint type, bool blocking, EVENTS);

// Each file that implements entry points puts them in the table.
void add_device_entries(void), add_context_entries(void), add_buffer_entries(void),
    add_image_entries(void), add_program_entries(void), add_kernel_entries(void),
    add_queue_entries(void), add_event_entries(void), add_transfer_entries(void);

#endif
