// Commands and their events, from the program's queues to the drivers' and back.
//
// The caller starts a command at once if nothing is in its way. Otherwise its queue is stalled, and
// whichever thread next sees a change goes on with it. Nothing here waits for a device except the
// program's own waits and the movers' copies, so a few threads serve any number of queues.
#ifndef HETSCHED_QUEUE_H
#define HETSCHED_QUEUE_H

#include "../memory/memory.h"
#include "../programs/programs.h"

// A launch that is shorter gains nothing from a second device: starting it there, and hearing of
// its end, take half as long.
#define WORTH_SHARING (300 * MICROSECONDS)
// Stands for the time of a launch that has never been timed. Sums of many still fit.
#define UNKNOWN_TIME (NEVER >> 20)

struct sampler {
    struct object object;
    cl_uint normalized, addressing, filter;
    cl_sampler real[MAX_DEVICES];
};

struct argument {
    uint64_t version; // 0 while unset; an object's serial; or else a new serial for each value
    size_t size;
    void *value;           // NULL for local memory
    struct object *object; // a buffer, image or sampler
};

enum role { WHOLE, PIECE, SHADOW };

struct launch {
    struct function *function; // it holds the function's build, its shape and its plan
    struct shape *shape;
    struct plan *plan;
    struct argument *arguments;
    uint64_t *values; // what plans are told of each argument
    enum role role;
    bool has_been_examined, has_asked, stays_whole;
    struct split *split;    // while it is split
    struct command *parent; // of a piece
    int64_t first_slab, slabs;
    // As it goes to its driver:
    struct function *form;
    size_t offset[3], global[3], local[3];
};

// One end of a transfer. In a buffer the first coordinate counts bytes, and in an image pixels.
struct side {
    struct memory *memory; // NULL for the program's own memory
    char *address;         // of the first byte, in host memory
    size_t origin[3], given_pitches[2], row_pitch, slice_pitch, extent;
};

struct transfer {
    struct side from, to;
    size_t region[3], row_bytes, pattern_size;
    void *host;
    struct mapping *mapping;
};

struct snapshot {
    struct memory **copies; // one for each use, or else it goes to a file
    struct text header, path;
    struct command *launch; // whose plan awaits the file
};

struct command;

// How a kind of command is carried out. Each may lack either of the first two.
struct action {
    // Unlocked, with the device taken and the real objects made.
    cl_int (*forward)(struct command *command, int d, cl_command_queue queue, EVENTS);
    void (*on_host)(struct command *command); // unlocked
    void (*end)(struct command *command);     // locked
};

enum state { WAITING, AT_WORK, FORWARDED, DONE };

// A command is its own event. It completes once it is done and all before it have completed.
struct command {
    struct object object;
    struct node node, in_lane, to_watch;
    struct queue *queue; // NULL for a user event
    const struct action *action;
    cl_uint type, wait_count, use_count;
    cl_int status, outcome;
    enum state state;
    struct command **after;
    struct use *uses;
    struct node callbacks;
    bool is_awaited, is_watched, has_callback, is_polled, is_timed;
    bool is_fence;   // a marker or barrier that waits for all before it
    bool is_held_up; // in an out-of-order queue, where others go round it
    bool has_passed; // it began before an earlier one that is not in its lane was done
    pthread_t waiter;
    int device;
    struct lane *lane;
    cl_event real;
    uint64_t refused;
    unsigned setbacks; // on its present device
    cl_int setback;    // the status of the last
    int64_t estimate, queued, submitted, started, ended, moving_time;
    size_t moved_bytes;
    union {
        struct launch launch;
        struct transfer transfer;
        struct snapshot snapshot;
    };
    _Alignas(uint64_t) char extra[];
};

// A real queue. The commands that one of the program's has on a device are all in one lane.
struct lane {
    int device;
    cl_command_queue real;
    struct node commands;
    unsigned count, unreaped;
    bool is_unflushed;
    int64_t last_end;
};

struct queue {
    struct object object;
    cl_bitfield properties;
    struct node commands, stalled;
    struct command *first_waiting, *split;
    unsigned waiting, launches_waiting, at_work, launches_at_work;
    bool is_served;
    int last_device;
    uint64_t helpers; // further devices that it could use when it last placed a launch
    cl_int error;     // of a command that failed after it was accepted
    struct track {
        struct lane *lane;
        unsigned forwarded, launches;
        int64_t backlog;
    } on[HOST + 1];
    // Placement's own:
    struct node asking;
    uint64_t request;
    int placed;
    int64_t placed_until, unasked_time;
};

// The layer above, which holds the devices.
struct placer {
    // Gives the queue's own device for a launch. Only the first that waits may ask for one.
    bool (*place)(struct command *launch, uint64_t able, bool is_first, int *d);
    uint64_t (*helpers)(const struct queue *queue);
    void (*began)(struct command *launch);
    void (*ended)(struct command *launch);
    // A launch, or the pieces of it that one device ran, and their share of it.
    void (*ran)(const struct command *launch, double share);
    void (*gave_up)(struct queue *queue); // it will not use the device that it was given
    void (*need)(uint64_t devices);
};

extern struct placer placer;
extern const struct action LAUNCH, TRANSFER, IMAGE_FILL, MAPPING, MARKER;

static inline bool is_launch(const struct command *command) { return command->action == &LAUNCH; }

static inline bool is_in_order(const struct queue *queue) {
    return !(queue->properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE);
}

// commands.c

LOCKED struct queue *new_queue(void *context, cl_bitfield properties);
LOCKED struct command *new_command(struct queue *queue, const struct action *action, cl_uint type,
                                   size_t uses, size_t extra, size_t waits,
                                   struct command *const *after);
LOCKED struct use *add_use(struct command *command, struct memory *memory, struct range range,
                           bool writes);
LOCKED void line_up(struct command *command, struct node *before);
YIELDS cl_int submit(struct command *command, bool blocking, cl_event *event);
LOCKED void set_state(struct command *command, enum state state);
LOCKED void set_status(struct command *command, cl_int status);
LOCKED void finish(struct command *command, cl_int outcome);

// order.c

LOCKED struct command *obstacle_on(struct command *command, int d);
LOCKED uint64_t devices_followed(const struct command *command);
YIELDS void serve(struct queue *queue);
YIELDS void pump(void);
LOCKED void stall(struct queue *queue);
LOCKED void unstall(struct queue *queue);

// choice.c

LOCKED uint64_t able_devices(struct command *launch, bool *may_grow);
LOCKED void note_anchor(const struct command *command);
LOCKED int64_t estimate_on(const struct launch *launch, int d);
YIELDS bool try_launch(struct command *command, bool is_first, int64_t *ahead);
YIELDS bool try_transfer(struct command *command);

// running.c

LOCKED int64_t wait_on_device(int d);
LOCKED bool is_idle(int d);
LOCKED bool is_bulk(const struct command *command, int d);
LOCKED size_t bytes_to_allocate(const struct command *command, int d);
YIELDS bool start(struct command *command, int d);
LOCKED void leave_device(struct command *command);
YIELDS bool move_at_exit(void);

// lanes.c

// Finished commands are collected once in so many, which keeps their number and the cost small.
enum { REAP_EVERY = 32 };

YIELDS cl_int hand_over(struct command *command);
LOCKED void mind(struct command *command);
LOCKED void mind_device(int d);
YIELDS void set_watches(void);
YIELDS void flush_queue(struct queue *queue);
YIELDS void reap(struct lane *lane);
YIELDS int64_t tend_lanes(void);
YIELDS void wait_in_driver(struct command *command);
YIELDS void await(struct command *command);

// launches.c

LOCKED struct command *new_launch(struct queue *queue, cl_uint type, struct function *function,
                                  const struct argument *arguments, const struct sizes *sizes,
                                  size_t waits, struct command *const *after);
LOCKED void find_plan_for(struct command *command);
LOCKED bool choose_form(struct command *command, int d);
LOCKED bool can_run_pieces(const struct command *command, int d);
LOCKED void cut_to(struct command *command, int d, int64_t first_slab, int64_t slabs);
YIELDS cl_int judge_argument(struct function *function, cl_uint index, struct argument argument);

// pieces.c

extern bool may_split_launches;

LOCKED uint64_t team_for(struct command *command, int lead, uint64_t helpers);
LOCKED void begin_split(struct command *command, int lead, uint64_t team);
YIELDS bool feed(struct command *command);
LOCKED void piece_ended(struct command *piece);

// snapshots.c

extern const char *capture_folder;

void start_snapshots(void);
LOCKED bool examine(struct command *launch);
LOCKED bool has_shadow(int d);
LOCKED void shadow_ended(struct command *shadow);
YIELDS void wait_for_shadows(void);

#endif
