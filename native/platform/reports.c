// What the daemon is told: programs, the launches that wait, and the times of those that ran.
#include "platform.h"

#include <inttypes.h>
#include <unistd.h>

// Reading a profile costs as much as a tiny launch, so of those one in so many is timed. A prime,
// so that no cycle of sizes hides one of them.
#define TINY (50 * MICROSECONDS)
enum { TIME_EVERY = 17 };
enum { MAX_RUNS = 256, MAX_SCALARS = 24 }; // which keeps a message under the daemon's limit
enum { LOOK_BACK = 16 };                   // runs that are searched for an equal one
enum { LOOK_AHEAD = 64 };                  // waiting launches that stand for all
enum { LONGEST_SOURCE = 300 << 10 };       // escaped, it fits in a message

// All that bears on a launch's time. It is compared as bytes, so it has no padding.
struct shape {
    struct function *function;
    uint64_t dimensions, global[3], local[3], bytes, scalar_count;
    struct {
        uint64_t position, bits;
    } scalars[MAX_SCALARS];
};

static struct run {
    struct shape shape;
    uint64_t count, timed, moved_bytes;
    int64_t total, start, moving_time;
} runs[MAX_DRIVERS][MAX_RUNS];
static size_t run_counts[MAX_DRIVERS];

void announce_build(struct build *build) {
    if (rotating || !is_linked() || build->announced == link_number()) return;
    build->announced = link_number();
    const char *options = next_word(build->recipe.data), *source = next_word(next_word(options));
    say("{\"type\":\"program\",\"id\":%" PRIu64, build->object.serial);
    size_t controls = 0;
    for (const char *at = source; *at; at++)
        controls += (*at < ' ' && *at != '\n' && *at != '\t') || *at > '~';
    if (!strcmp(build->recipe.data, STEP_BUILD) &&
        build->recipe.size + 2 * controls < LONGEST_SOURCE) {
        char *folder = getcwd(NULL, 0);
        say(",\"source\":"), say_text(source);
        say(",\"options\":"), say_text(options);
        say(",\"folder\":"), say_text(folder ?: "/");
        free(folder);
    } else {
        uint64_t hash = 0xcbf29ce484222325; // FNV-1a
        for (size_t i = 0; i < build->recipe.size; i++)
            hash = (hash ^ (unsigned char)build->recipe.data[i]) * 0x100000001b3;
        say(",\"digest\":\"%" PRIx64 "\"", hash);
    }
    say("}\n");
    send_said();
}

void say_built(const struct build *build, int d) {
    say("{\"type\":\"built\",\"program\":%" PRIu64 ",\"device\":%d}\n", build->object.serial, d);
    send_said();
}

static void shape_of(const struct command *command, struct shape *shape) {
    const struct launch *launch = &command->launch;
    *shape = (struct shape){launch->kernel->function, .dimensions = launch->dimensions};
    for (cl_uint i = 0; i < launch->dimensions; i++)
        shape->global[i] = launch->global[i], shape->local[i] = launch->local[i];
    for (cl_uint i = 0; i < command->use_count; i++) shape->bytes += command->uses[i].memory->size;
    for (cl_uint i = 0; i < MIN(launch->kernel->count, 64) && shape->scalar_count < MAX_SCALARS;
         i++) {
        const struct argument *argument = &launch->arguments[i];
        if (!(shape->function->steering & BIT(i)) || !argument->value ||
            argument->size > sizeof(uint64_t))
            continue;
        shape->scalars[shape->scalar_count].position = i;
        memcpy(&shape->scalars[shape->scalar_count++].bits, argument->value, argument->size);
    }
}

static void say_sizes(const char *key, const uint64_t *sizes, uint64_t count) {
    say(",\"%s\":[", key);
    for (uint64_t i = 0; i < count; i++) say("%s%" PRIu64, i ? "," : "", sizes[i]);
    say("]");
}

// Leaves the object open.
static void say_shape(const struct shape *shape, uint64_t count, bool first) {
    const struct function *function = shape->function;
    say("%s{\"program\":%" PRIu64 ",\"kernel\":%" PRIu64 ",\"count\":%" PRIu64
        ",\"nbytes\":%" PRIu64 ",\"name\":",
        first ? "" : ",", function->build->object.serial, function->serial, count, shape->bytes);
    say_text(function->name);
    say_sizes("global_size", shape->global, shape->dimensions);
    say_sizes("local_size", shape->local, shape->local[0] ? shape->dimensions : 0);
    say(",\"built\":%" PRIu64 ",\"untried\":%" PRIu64 ",\"build_ns\":%" PRId64 ",\"scalars\":{",
        function->build->built & ~function->refused,
        (BIT(driver_count) - 1) & ~function->build->tried, function->build->time);
    for (uint64_t i = 0; i < shape->scalar_count; i++)
        say("%s\"%" PRIu64 "\":%" PRIu64, i ? "," : "", shape->scalars[i].position,
            shape->scalars[i].bits);
    say("}");
}

void say_request(struct queue *queue, const struct command *head) {
    const struct command *kinds[LOOK_AHEAD];
    uint64_t counts[LOOK_AHEAD], missing[MAX_DRIVERS] = {0};
    size_t found = 0, seen = 0;
    for (const struct command *command = head; command && seen < LOOK_AHEAD;
         command = command->next) {
        if (!is_launch(command)) continue;
        size_t at = 0;
        while (at < found && kinds[at]->launch.kernel->function != command->launch.kernel->function)
            at++;
        if (at == found) kinds[found] = command, counts[found++] = 0;
        counts[at]++, seen++;
    }
    for (size_t i = 0; i < found; i++) announce_build(kinds[i]->launch.kernel->function->build);
    for (cl_uint i = 0; i < head->use_count; i++) {
        const struct memory *root = head->uses[i].memory->root;
        EACH_DRIVER(d) missing[d] += is_valid_on(root, d) ? 0 : root->size;
    }
    say("{\"type\":\"launches\",\"id\":%" PRIu64 ",\"queue\":%" PRIu64
        ",\"waiting\":%u,\"able\":%" PRIu64,
        queue->request, queue->object.serial, queue->launches_waiting, able_devices(head));
    say_sizes("missing", missing, driver_count);
    say(",\"next\":[");
    for (size_t i = 0; i < found; i++) {
        struct shape shape;
        shape_of(kinds[i], &shape);
        say_shape(&shape, counts[i], !i);
        say("}");
    }
    say("]}\n");
}

void forget_runs(int d) {
    while (run_counts[d]) drop(runs[d][--run_counts[d]].shape.function->build);
}

void say_runs(int d, uint64_t lease, bool last) {
    int64_t time = now();
    say("{\"type\":\"ran\",\"id\":%" PRIu64 ",\"last\":%s,\"runs\":[", lease,
        last ? "true" : "false");
    for (size_t i = 0; i < run_counts[d]; i++) {
        const struct run *run = &runs[d][i];
        say_shape(&run->shape, run->count, !i);
        say(",\"ns\":%" PRId64 ",\"began_ns_ago\":%" PRId64 ",\"moved_bytes\":%" PRIu64
            ",\"moving_ns\":%" PRId64 "}",
            run->total / (int64_t)run->timed, MAX(time - run->start, 0), run->moved_bytes,
            run->moving_time);
    }
    say("]}\n");
    forget_runs(d);
}

// Of the same kernel, and if `shape` is given of that too.
static struct run *recent_run(int d, const struct function *function, const struct shape *shape) {
    for (size_t back = 1; back <= MIN(run_counts[d], LOOK_BACK); back++) {
        struct run *run = &runs[d][run_counts[d] - back];
        if (run->shape.function == function && !run->moved_bytes &&
            (!shape || !memcmp(&run->shape, shape, sizeof *shape)))
            return run;
    }
    return NULL;
}

void note_run(const struct command *command, uint64_t lease) {
    int d = command->device;
    struct function *function = command->launch.kernel->function;
    bool tiny = command->launch.estimate < TINY && !command->moved_bytes;
    struct run *run =
        tiny && ++function->untimed % TIME_EVERY ? recent_run(d, function, NULL) : NULL;
    if (run) {
        run->count++;
        return;
    }
    int64_t start = 0, end = 0;
    drivers[d].cl->GetEventProfilingInfo(command->real, CL_PROFILING_COMMAND_START, sizeof start,
                                         &start, NULL);
    drivers[d].cl->GetEventProfilingInfo(command->real, CL_PROFILING_COMMAND_END, sizeof end, &end,
                                         NULL);
    int64_t time = MAX(end - start, 1);
    function->on[d].time = time, function->on[d].items = command->launch.items;
    struct shape shape;
    shape_of(command, &shape);
    if (!tiny || time > 2 * TINY || !(run = recent_run(d, function, &shape))) {
        if (run_counts[d] == MAX_RUNS) say_runs(d, lease, false), send_said();
        run = &runs[d][run_counts[d]++];
        *run = (struct run){shape, .moved_bytes = command->moved_bytes,
                            .start = start + drivers[d].clock_offset,
                            .moving_time = command->moving_time};
        hold(function->build);
    }
    run->count++, run->timed++;
    run->total += time;
}
