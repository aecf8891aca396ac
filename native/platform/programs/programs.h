// Builds, the kernel functions in them, and what the planner has found out about those.
#ifndef HETSCHED_PROGRAMS_H
#define HETSCHED_PROGRAMS_H

#include "../drivers/drivers.h"

// recipes.c
//
// A recipe is a run of NUL-ended words: its step, its options, and the number of parts that follow.
// Those are the source and then each header's name and text; for a link, other recipes.

#define STEP_BUILD "build"
#define STEP_COMPILE "compile"
#define STEP_LINK "link"

static inline const char *next_word(const char *word) { return word + strlen(word) + 1; }
static inline const char *options_of(struct text recipe) { return next_word(recipe.data); }
static inline const char *parts_of(struct text recipe) {
    return next_word(next_word(options_of(recipe)));
}
static inline bool is_step(struct text recipe, const char *step) {
    return !strcmp(recipe.data, step);
}

struct text new_recipe(const char *step, const char *options, size_t parts);
void put_word(struct text *recipe, const char *word);
size_t part_count(struct text recipe);
struct text recipe_at(const char *at, const char *limit);
struct text binary_of(struct text recipe);
struct text recipe_in(struct text binary);
bool needs_gathering(struct text recipe);

// builds.c

enum analysis { UNASKED, ASKED, ANALYSED_NOW };

// Programs with the same recipe share one.
struct build {
    struct object object;
    struct node node;
    struct text recipe;
    char digest[DIGEST_SIZE];
    uint64_t source; // of one that a plan names, whose recipe is a file of the planner's
    struct build **inputs;
    size_t input_count;
    cl_program real[MAX_DEVICES];
    int64_t times[MAX_DEVICES];
    uint64_t allowed, built, building, failed;
    uint64_t prepared_early; // while its first build was still under way
    int first;               // the device that answers queries
    cl_int error;
    bool is_needed; // a device has been asked for
    int chosen;     // the answer, if that was for its first
    enum analysis analysis;
    struct analysis_record *findings;
    struct function_record *default_facts;
    struct node functions;
    unsigned told_daemon, told_planner; // the connections on which they were
    unsigned open_questions;            // the planner answers each, in order
};

// What the layers above do for this one.
struct overseer {
    // Some device among these is needed. The answer is a call of `prepare`.
    void (*need)(struct build *build, uint64_t devices);
    void (*built)(struct build *build, int d);
    void (*analysed)(struct build *build);
    void (*left_out)(struct build *build, const char *function, int d, const char *why);
};

extern struct overseer overseer;
extern int latest_device GUARDED; // the one that was last granted

LOCKED struct build *build_of(struct text recipe);
LOCKED struct build *build_of_source(uint64_t source);
YIELDS cl_int run_build(struct build *build, bool may_move);
LOCKED void prepare(struct build *build, int d);
LOCKED void need(struct build *build, uint64_t devices);
LOCKED void forget_needs(void);
LOCKED bool is_compiling(void);
YIELDS bool build_at_exit(void);

// compiling.c

UNLOCKED cl_program compile(struct text recipe, const cl_program *inputs, int d, cl_int *status);
UNLOCKED char *first_error(cl_program real, int d, cl_int status);

// functions.c

// A kernel function of a build. Every kernel object of that name shares it.
struct function {
    struct object object;
    struct node node;
    struct build *build; // which owns it
    char *name;
    bool exists; // a driver has described it
    cl_uint argument_count;
    size_t largest_group, required_group[3];
    cl_ulong local_bytes;
    struct function_record *own_facts;
    int anchor;         // where it ran while it might not move
    uint64_t left_out;  // devices for which the reason has been given
    uint64_t *accepted; // for each argument, the kind of value that a driver last took
    unsigned untimed;
    struct node shapes, plans; // the latest last
    unsigned shape_count, plan_count, captured_shapes;
    bool is_planning;
    int64_t unplanned_time; // what its launches have taken since a plan was last asked for
    unsigned unrepaid_plans;
    struct {
        cl_kernel real;
        uint64_t *applied;                   // the version of each argument that it has
        int64_t covered_time, covered_until; // the daemon has placed launches of about that time
    } on[MAX_DEVICES];
};

// Compared as bytes. Dimensions that a launch lacks are 0, as is a local size that it leaves open.
struct sizes {
    uint64_t dimensions, global[3], local[3], offset[3];
};

// What has been learned of a function's launches with one set of sizes.
struct shape {
    struct object object;
    struct node node;
    struct sizes sizes;
    double items;
    uint64_t fixed_local[3];
    int64_t times[MAX_DEVICES]; // of a whole launch; 0 if unknown
    uint64_t timed, refused;
    uint64_t warm_whole, warm_pieces;
    uint64_t to_probe, to_probe_whole; // on copies, and there even if it cannot be cut
    uint64_t to_dare;                  // with a real piece
    int64_t probe_until;
    struct splits {
        int64_t whole_time, times[MAX_DEVICES], shares[MAX_DEVICES];
        int64_t forgone;
        double credit, drift;
        unsigned rest, failures, declined;
        const char *why_whole;
    } splits;
    uint64_t launches;
    int64_t total_time;
};

LOCKED struct function *function_of(struct build *build, const char *name);
YIELDS cl_int describe(struct function *function);
LOCKED const struct function_record *facts_of(const struct function *function);
LOCKED struct shape *shape_of(struct function *function, const struct sizes *sizes);
LOCKED void note_time(struct shape *shape, int d, int64_t time);
LOCKED void leave_out(struct function *function, uint64_t devices, const char *why);
LOCKED const uint64_t *fixed_local_size(const struct function *function, struct shape *shape);

// plans.c

// A form of a launch on one device. A global size of 0 means the launch as it is written.
struct way {
    uint64_t source; // 0 for the program's own
    uint64_t global[3], local[3];
    int64_t saved_time;
};

// In the slabs from `first` to `last`, slab `s` may touch the bytes from (stride * s + low) / scale
// to (stride * s + high) / scale of an argument.
struct access {
    int64_t position; // ANY_ARGUMENT if that is not known
    int64_t writes, first, last, stride, low, high, scale;
    int64_t fills; // the launch stores every byte of a buffer of this size, and reads none
};

enum { ANY_ARGUMENT = -1 };

// A slab is the work-groups with one index along the dimension in which the launch is cut.
struct plan {
    struct object object;
    struct node node;
    struct plan_record *record;
    const struct way *whole, *pieces;
    struct build *whole_builds[MAX_DEVICES], *piece_builds[MAX_DEVICES]; // NULL for the program's
    bool is_repaid, is_captured;
};

YIELDS void read_findings(struct build *build);
LOCKED void take_findings(struct build *build, struct text findings);
LOCKED void give_up_analysis(struct build *build);
LOCKED struct plan *find_plan(struct function *function, const struct sizes *sizes,
                              const uint64_t *values);
LOCKED void prepare_plans(struct build *build, int d);

// planner.c

YIELDS bool gather(struct text *recipe);
LOCKED void ask_for_analysis(struct build *build);
LOCKED void put_launch(struct text *json, const struct function *function,
                       const struct sizes *sizes, const uint64_t *values);
LOCKED void ask_for_plan(struct function *function, const struct sizes *sizes,
                         const uint64_t *values, const char *capture);

extern struct node builds GUARDED;

#endif
