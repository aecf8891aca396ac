// What the daemon is told: programs, the launches that wait, and the times of those that ran.
#include "placement.h"

#include <unistd.h>

enum { MOST_RUNS = 256, MOST_SCALARS = 24 }; // which keeps a message under the daemon's limit
enum { LOOK_BACK = 64 };                     // runs that are searched for one to join
enum { LOOK_AHEAD = 64 };                    // waiting launches that stand for all
// The daemon takes a tenth of a millisecond to file a run. So shorter launches of one shape are
// reported together while their times are within a factor of each other, or all tiny.
#define REPORTED_ALONE (20 * MILLISECONDS)
#define TINY (100 * MICROSECONDS)
static const double ALIKE = 1.5;
// Under a long lease, runs are reported at least so often.
#define REPORT_EVERY (300 * MILLISECONDS)

// Some launches of one shape, with all else that bears on their time.
struct run {
    struct function *function;
    struct shape *shape;
    uint64_t bytes, scalar_count, positions[MOST_SCALARS], scalars[MOST_SCALARS];
    uint64_t count, timed, moved_bytes, tuned_on;
    double share, total; // summed; the second is what the timed ones would have taken whole
    int64_t start, moving_time, estimate;
    int device;
    bool is_piece, is_probe;
};

static struct run runs[MOST_RUNS] GUARDED;
static size_t run_count GUARDED;

LOCKED static void say_description(const struct build *build) {
    if (build->findings)
        SAY("%s", TEXT_OF(build->findings, description));
    else if (build->analysis == ANALYSED_NOW)
        SAY("{\"type\":\"described\",\"digest\":\"%s\"}\n", build->digest);
}

void say_program(struct build *build) {
    if (build->told_daemon == link_number) return;
    build->told_daemon = link_number;
    say_description(build);
    SAY("{\"type\":\"program\",\"id\":%" PRIu64 ",\"digest\":\"%s\"}\n", build->object.serial,
        build->digest);
}

void say_analysed(struct build *build) {
    if (!is_linked()) return;
    build->told_daemon == link_number ? say_description(build) : say_program(build);
    send_outbox(&daemon_link);
}

void say_built(struct build *build, int d) {
    if (!is_linked()) return;
    say_program(build);
    SAY("{\"type\":\"built\",\"program\":%" PRIu64 ",\"device\":%d,\"ns\":%" PRId64
        ",\"succeeded\":%s}\n",
        build->object.serial, d, build->times[d], build->built & BIT(d) ? "true" : "false");
    send_outbox(&daemon_link);
}

// If there is any such device, its launches are other work than those of the kernel as written.
static uint64_t tuned_on(const struct plan *plan) {
    uint64_t devices = 0;
    EACH_OF(d, plan ? loaded : 0) devices |= plan->whole[d].global[0] ? BIT(d) : 0;
    return devices;
}

LOCKED static struct run run_of(const struct command *command) {
    const struct launch *launch = &command->launch;
    const struct function_record *facts = facts_of(launch->function);
    struct run run = {launch->function, launch->shape, .tuned_on = tuned_on(launch->plan)};
    for (cl_uint i = 0; i < launch->function->argument_count; i++) {
        const struct argument *argument = &launch->arguments[i];
        if (is(argument->object, MEMORY)) run.bytes += launch->values[i];
        if (i >= 64 || (facts && !(facts->steering & BIT(i))) || !argument->value ||
            argument->size > sizeof(uint64_t) || run.scalar_count == MOST_SCALARS)
            continue;
        run.positions[run.scalar_count] = i, run.scalars[run.scalar_count++] = launch->values[i];
    }
    return run;
}

// Leaves the object open.
LOCKED static void put_run(struct text *json, const struct run *run) {
    const struct build *build = run->function->build;
    const struct sizes *sizes = &run->shape->sizes;
    enrol(run->shape);
    print(json,
          "{\"program\":%" PRIu64 ",\"kernel\":%" PRIu64 ",\"shape\":%" PRIu64 ",\"count\":%" PRIu64
          ",\"nbytes\":%" PRIu64 ",\"built\":%" PRIu64 ",\"untried\":%" PRIu64
          ",\"tuned_on\":%" PRIu64,
          build->object.serial, run->function->object.serial, run->shape->object.serial, run->count,
          run->bytes, build->built & build->allowed & ~run->shape->refused,
          build->allowed & working_devices() & ~(build->built | build->building | build->failed),
          run->tuned_on);
    put_string(json, "name", run->function->name);
    put_numbers(json, "global_size", sizes->global, sizes->dimensions);
    put_numbers(json, "local_size", sizes->local, sizes->local[0] ? sizes->dimensions : 0);
    put_numbers(json, "positions", run->positions, run->scalar_count);
    put_numbers(json, "scalars", run->scalars, run->scalar_count);
}

void say_request(const struct command *head, uint64_t able) {
    const struct queue *queue = head->queue;
    const struct command *kinds[LOOK_AHEAD];
    uint64_t counts[LOOK_AHEAD], missing[MAX_DEVICES] = {0};
    size_t found = 0, seen = 0;
    for (const struct command *command = head; command && seen < LOOK_AHEAD;
         command = BESIDE(command, node, next, &queue->commands)) {
        if (!is_launch(command) || command->state != WAITING) continue;
        size_t at = 0;
        while (at < found && kinds[at]->launch.shape != command->launch.shape) at++;
        if (at == found) kinds[found] = command, counts[found++] = 0;
        counts[at]++, seen++;
    }
    for (size_t i = 0; i < found; i++) say_program(kinds[i]->launch.function->build);
    for (cl_uint i = 0; i < head->use_count; i++)
        EACH_OF(d, loaded) missing[d] += missing_bytes(&head->uses[i], d);
    SAY("{\"type\":\"launches\",\"id\":%" PRIu64 ",\"queue\":%" PRIu64
        ",\"waiting\":%u,\"able\":%" PRIu64,
        queue->request, queue->object.serial, queue->launches_waiting, able);
    put_numbers(&daemon_link.outbox, "missing", missing, driver_count);
    SAY(",\"next\":[");
    for (size_t i = 0; i < found; i++) {
        struct run run = run_of(kinds[i]);
        const struct launch *launch = &kinds[i]->launch;
        run.count = counts[i];
        run.tuned_on = tuned_on(
            launch->plan ?: find_plan(launch->function, &launch->shape->sizes, launch->values));
        put_run(&daemon_link.outbox, &run);
        SAY(i + 1 < found ? "}," : "}");
    }
    SAY("]}\n");
}

// Where a few were timed for many, those may have been slow. All have ended by `time`.
static int64_t mean_time(const struct run *run, int64_t time) {
    double mean = run->timed ? run->total / run->timed : run->estimate;
    return run->timed == run->count ? mean : MIN(mean, MAX(time - run->start, 0) / run->share);
}

// Those on the device, and any on a device without a lease. A capture's folder gets them too.
void say_runs(int d, uint64_t lease, bool is_last) {
    struct text json = {0};
    size_t kept = 0, said = 0;
    int64_t time = now();
    print(&json, "{\"type\":\"ran\",\"id\":%" PRIu64 ",\"last\":%s,\"runs\":[", lease,
          is_last ? "true" : "false");
    for (const struct run *run = runs; run < runs + run_count; run++) {
        if (run->device != d && lease_on(run->device)) {
            runs[kept++] = *run;
            continue;
        }
        print(&json, said++ ? "," : " ");
        put_run(&json, run);
        print(&json,
              ",\"device\":%d,\"ns\":%" PRId64
              ",\"share_ppm\":%d,\"is_probe\":%s,\"began_ns_ago\":%" PRId64
              ",\"moved_bytes\":%" PRIu64 ",\"moving_ns\":%" PRId64 "}",
              run->device, mean_time(run, time),
              (int)MAX(MIN(1e6 * run->share / run->count, 1e6), 1),
              run->is_probe ? "true" : "false", MAX(time - run->start, 0), run->moved_bytes,
              run->moving_time);
        drop(run->shape), drop(run->function->build);
    }
    run_count = kept;
    print(&json, "]}\n");
    if (lease) put(&daemon_link.outbox, json.data, json.size);
    if (capture_folder && said) {
        struct text path = {0};
        print(&path, "%s/%d.runs", capture_folder, getpid());
        append_to_file(path.data, json.data);
        discard(&path);
    }
    discard(&json);
}

bool has_old_runs(int d) {
    for (const struct run *run = runs; run < runs + run_count; run++)
        if (run->device == d) return now() - run->start > REPORT_EVERY;
    return false;
}

// A launch that was not timed is tiny, and counts as one more of its kernel's last tiny ones.
LOCKED static struct run *run_to_join(const struct command *command, double time, bool is_piece) {
    const struct launch *launch = &command->launch;
    if (time > REPORTED_ALONE || launch->role == SHADOW) return NULL;
    for (size_t back = 1; back <= MIN(run_count, LOOK_BACK); back++) {
        struct run *run = &runs[run_count - back];
        if (run->function != launch->function || run->device != command->device || run->is_probe ||
            run->is_piece != is_piece || run->tuned_on != tuned_on(launch->plan))
            continue;
        double usual = run->timed ? run->total / run->timed : run->estimate;
        if (!command->is_timed && usual < TINY) return run;
        if (command->is_timed && run->shape == launch->shape &&
            (MAX(time, usual) < TINY || MAX(time, usual) < ALIKE * MIN(time, usual)))
            return run;
    }
    return NULL;
}

void note_run(const struct command *command, double share) {
    int d = command->device;
    bool is_piece = share < 1 || command->launch.split, is_timed = command->is_timed;
    double time = (command->ended - command->started) / share;
    if (command->launch.split) count_launches(d, true, 1);
    struct run *run = run_to_join(command, time, is_piece);
    if (!run) {
        if (run_count == MOST_RUNS) {
            EACH_OF(each, loaded) {
                if (lease_on(each)) say_runs(each, lease_on(each), false);
            }
            say_runs(NOWHERE, 0, false);
            send_outbox(&daemon_link);
        }
        run = &runs[run_count++];
        *run = run_of(command);
        run->device = d, run->is_piece = is_piece, run->is_probe = command->launch.role == SHADOW;
        run->start = is_timed ? command->started : command->submitted;
        run->estimate = command->estimate;
        hold(run->shape), hold(run->function->build);
    }
    run->count++, run->share += share;
    run->moved_bytes += command->moved_bytes, run->moving_time += command->moving_time;
    if (is_timed) run->timed++, run->total += time;
}
