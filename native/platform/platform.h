// hetsched as an OpenCL platform: one device, behind which the real ones take turns.
//
// This library is mechanism only. It keeps a real object for each device, knows where each buffer
// is valid, and asks the daemon where launches should run. docs/platform.md describes it.
//
// One lock guards everything. A function that "may block" lets go of it meanwhile.
// All times are nanoseconds of the monotonic clock.
#ifndef HETSCHED_PLATFORM_H
#define HETSCHED_PLATFORM_H

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../opencl.h"

enum { MAX_DRIVERS = 16, NOWHERE = -1 };
#define MICROSECONDS INT64_C(1000)
#define MILLISECONDS INT64_C(1000000)
#define BIT(index) (UINT64_C(1) << (index))
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define EACH_DRIVER(d) for (int d = 0; d < driver_count; d++)

// objects.c

// Far from zero, so that stray memory seldom passes for an object.
enum kind {
    PLATFORM = 0x68730001,
    DEVICE,
    CONTEXT,
    QUEUE,
    MEMORY,
    SAMPLER,
    PROGRAM,
    BUILD,
    KERNEL,
    EVENT
};

struct object {
    const struct dispatch *dispatch;
    enum kind kind;
    cl_uint references;
    uint64_t serial;
    struct object *context;
    void (*destroy)(void *object);
};

extern struct dispatch entries;
extern struct object the_platform, the_device;

void *allocate(size_t size);
void *make(size_t size, enum kind kind, struct object *context, void (*destroy)(void *));
void *hold(void *object);
void drop(void *object);
cl_int retain_if(handle object, enum kind kind, cl_int error);
cl_int release_if(handle object, enum kind kind, cl_int error);
void enrol(void *object);
void strike_off(void *object);
bool is_enrolled(const void *address);

static inline bool is(const void *object, enum kind kind) {
    return object && ((const struct object *)object)->kind == kind;
}

static inline handle made(handle object, cl_int status, cl_int *error) {
    if (error) *error = status;
    return object;
}
#define REFUSE(status) made(NULL, status, error)

// threads.c

extern bool exiting;
extern bool forked; // this is a child process, in which the drivers' threads do not exist

// A callback of the program's: for an event if `for_event`, else for a memory object.
struct call {
    struct call *next;
    callback function;
    handle subject;
    void *data;
    cl_int status;
    bool for_event;
};

void lock(void);
void unlock(void);
void unlock_at_exit(int *scope);
// Holds the lock to the end of the block.
#define LOCKED __attribute__((cleanup(unlock_at_exit))) int scope = (lock(), 0)
void wait_for_change(void);
void announce_change(void);
int64_t now(void);
void start_thread(void *(*run)(void *));
void in_background(void (*task)(void *), void *data);
void call_back(struct call *call);
void guard_exit(void);

// drivers.c

struct driver {
    const char *id, *key, *library, *platform_name;
    unsigned long namesake, index, largest_group;
    int position;       // among those that were listed, some of which may not have loaded
    bool in_place;      // it works directly on aligned host memory
    bool caches_builds; // so its binaries are not worth keeping
    bool confined;
    cpu_set_t cores;
    const struct dispatch *cl;
    handle platform, device, context, queue;
    int64_t clock_offset; // ours minus the device's
    bool has_images;
    char *extensions;
};

extern struct driver drivers[MAX_DRIVERS];
extern int driver_count;
extern int latest_device; // the one that was last granted, where new objects are made
extern bool rotating;     // the test mode, in which every launch goes to the next device

bool load_drivers(void);
cl_int open_driver(int d);
bool has_extension(int d, const char *name);
void confine(int d, cpu_set_t *before);
void unconfine(int d, const cpu_set_t *before);
int first_of(uint64_t devices, int preferred);

// context.c

struct sampler {
    struct object object;
    cl_uint normalized, addressing, filter;
    handle real[MAX_DRIVERS];
};

cl_int check_devices(cl_uint count, const handle *devices);
cl_int real_sampler(struct sampler *sampler, int d, handle *real);

// memory.c

struct image_format {
    cl_uint order, type;
};
struct image_description {
    cl_uint type;
    size_t width, height, depth, array_size, row_pitch, slice_pitch;
    cl_uint mip_levels, samples;
    handle buffer;
};

struct mapping {
    struct mapping *next;
    struct memory *memory;
    char *address;
    size_t origin[3], region[3];
    bool writable;
    bool open;     // its map has been enqueued on a device, and its unmap has not
    bool unmapped; // the program has asked for its unmap
};

// A root owns its contents. A sub-buffer, or an image made from a buffer, is a view of its root.
struct memory {
    struct object object;
    struct memory *parent, *root;
    cl_bits flags;
    size_t size, offset;
    char *host; // the program's own memory, or ours. Maps point into it, and moves go through it.
    handle real[MAX_DRIVERS];
    uint64_t able; // the devices that can hold it
    struct call *destructors;
    // Of images:
    struct image_format format;
    struct image_description description;
    size_t extent[3], element, row_pitch, slice_pitch;
    // Of roots:
    bool aligned;
    uint64_t valid;           // a bit for each device with its own copy, and IN_HOST
    struct command *claimant; // nothing else may use it until this one is with its driver
    struct mapping *mappings;
};

static inline bool is_image(const struct memory *memory) { return memory->description.type; }
bool is_in_place(const struct memory *memory, int d);
cl_int real_memory(struct memory *memory, int d, handle *real);

// residence.c

#define IN_HOST BIT(MAX_DRIVERS)
uint64_t copy_on(const struct memory *root, int d);
bool is_valid_on(const struct memory *root, int d);
cl_int bring(struct memory *root, int d);

// builds.c

// A kernel function of a build. Every kernel object of that name shares what is known of it.
struct function {
    struct function *next;
    struct build *build;
    char *name;
    uint64_t serial, refused;
    uint64_t read_only, steering; // bits for the first 64 arguments, from the daemon's analysis
    cl_uint analysed_arguments;
    unsigned untimed;
    struct {
        int64_t time; // of `items` work-items; 0 if unknown
        double items;
        int64_t covered_time, covered_until; // the daemon has placed launches of about that time
    } on[MAX_DRIVERS];
};

// A recipe is a run of NUL-ended words: its step, its options, and the number of words that follow.
// Those are the source and then each header's name and text; for a link, that many recipes.
#define STEP_BUILD "build"
#define STEP_COMPILE "compile"
#define STEP_LINK "link"

struct bytes {
    char *data;
    size_t size;
};

struct build {
    struct object object;
    struct build *next;
    struct bytes recipe, binaries[MAX_DRIVERS];
    handle real[MAX_DRIVERS];
    uint64_t built, tried;
    int first; // the device that answers queries
    int64_t time;
    unsigned announced; // the connection on which the daemon was told of it
    struct function *functions;
};

extern struct build *builds;
const char *next_word(const char *word);
const char *recipe_end(const char *recipe, const char *limit, int depth);
struct build *new_build(struct bytes recipe);
cl_int run_build(struct build *build);
void prepare_build(struct build *build, int d);
struct function *function_of(struct build *build, const char *name);

// program.c

struct program {
    struct object object;
    char *source, *options;
    struct bytes binary; // the one it was made from, or the one last asked for
    struct build *build;
    cl_int status;
    cl_uint kernels;
    bool from_binary;
};

// kernel.c

struct argument {
    uint64_t version; // 0 while unset; an object's serial; or else new for each value
    size_t size;
    void *value;           // NULL for local memory
    struct object *object; // a buffer, image or sampler
};

struct kernel {
    struct object object;
    struct program *program;
    struct function *function;
    handle real[MAX_DRIVERS];
    size_t largest_group, required_group[3];
    uint64_t *applied; // by device and argument: the version that the real kernel has
    cl_uint count;
    struct argument arguments[];
};

// commands.c

struct use {
    struct memory *memory;
    bool writes, replaces;
};

struct launch {
    struct kernel *kernel;
    struct argument *arguments;
    cl_uint dimensions;
    size_t offset[3], global[3], local[3];
    double items;
    uint64_t refused;
    int64_t estimate;
};

struct transfer {
    size_t origin[3], other[3], region[3], pitches[4];
    void *host;
    struct mapping *mapping;
};

// A command is its own event. It is QUEUED while it waits here, and SUBMITTED once forwarded.
struct command {
    struct object object;
    struct command *next;
    struct queue *queue; // NULL for a user event
    cl_uint type, wait_count, use_count;
    cl_int status;
    int device;
    handle real;
    struct command **after;
    struct use *uses;
    struct call *callbacks;
    bool awaited, watched;
    size_t moved_bytes;
    int64_t moving_time;
    cl_int (*forward)(struct command *command, int d, handle queue, EVENTS);
    union {
        struct launch launch;
        struct transfer transfer;
    };
    char extra[];
};

struct line {
    struct command *first, *last;
};

struct queue {
    struct object object;
    struct queue *next;
    cl_bits properties;
    handle real[MAX_DRIVERS];
    struct line waiting, forwarded;
    int device; // of all that is forwarded
    bool served, unflushed;
    cl_int error; // of a command that failed after it was accepted
    unsigned launches_waiting, launches_forwarded, unreaped;
    int64_t backlog; // the estimated time of the forwarded launches
    int placed;      // the device of its latest grant
    int64_t placed_until;
    uint64_t request; // its unanswered one
};

// What an attempt to make progress came to.
enum step { READY, AGAIN, MUST_WAIT };

extern struct queue *queues;
static inline bool is_launch(const struct command *command) {
    return command->type == CL_COMMAND_NDRANGE_KERNEL || command->type == CL_COMMAND_TASK;
}
cl_int check_command(handle queue, cl_uint waits, const handle *after);
struct command *new_command(handle queue, cl_uint type, cl_uint uses, size_t extra, cl_uint waits,
                            const handle *after);
void add_use(struct command *command, struct memory *memory, bool writes, bool replaces);
void forget_mapping(struct mapping *mapping);
bool serve_at_exit(void);
cl_int submit(struct command *command, bool blocking, handle *event);
cl_int forward_marker(struct command *command, int d, handle queue, EVENTS);
cl_int enqueue_marker(handle queue, cl_uint type, bool blocking, EVENTS);

// events.c

void append(struct line *line, struct command *command);
void settle(struct command *command, cl_int status);
void flush(struct queue *queue);
void reap(struct queue *queue);
void watch(struct command *command);
enum step await(struct command *command, bool may_block);

// leases.c

void begin_lease(uint64_t request, int d, int64_t length, int64_t idle, int64_t spare,
                 int64_t stands);
void recall_lease(uint64_t id, int64_t length, int64_t idle);
void end_leases(void);
void forget_leases(void);
int64_t tend_leases(void);
uint64_t able_devices(const struct command *command);
enum step place_launch(struct command *command, bool may_block, int *d);
void launch_forwarded(struct command *command);
void launch_ended(struct command *command, bool succeeded);
void give_up_reservation(struct queue *queue);

// reports.c

void announce_build(struct build *build);
void say_built(const struct build *build, int d);
void say_request(struct queue *queue, const struct command *launch);
void note_run(const struct command *launch, uint64_t lease);
void say_runs(int d, uint64_t lease, bool last);
void forget_runs(int d);

// link.c

bool is_linked(void);
void disown_link(void);
unsigned link_number(void);
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);
void say_text(const char *text);
void send_said(void);
void wake_keeper(void);
void poke_keeper(void);

// Each file that implements entry points puts them in the table.
void add_device_entries(void), add_context_entries(void), add_memory_entries(void),
    add_program_entries(void), add_kernel_entries(void), add_queue_entries(void),
    add_event_entries(void), add_transfer_entries(void);

#endif
