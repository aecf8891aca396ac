// Copies of a launch's data, taken just before it. On those, a shadow of the launch times another
// device while the program goes on. In a file, they let Python explain, tune or verify the kernel.
//
//   HETSCHED_PLATFORM_CAPTURE  a folder for the files
//   HETSCHED_PLATFORM_VERIFY   if set, later launches are captured too, each also after its end
#include "queue.h"

#include <fcntl.h>
#include <unistd.h>

// Of one file, and of all that one process keeps. The kernels that take least time make way.
#define MOST_CAPTURED ((size_t)1 << 30)
#define MOST_KEPT ((size_t)2 << 30)

const char *capture_folder;
static bool is_verifying;

static struct queue *shadow_queues[MAX_DEVICES] GUARDED;
static struct capture {
    struct shape *shape;
    char *path;
    size_t bytes;
} * captures GUARDED;
static size_t capture_count GUARDED, captured_bytes GUARDED;

void start_snapshots(void) {
    const char *folder = getenv("HETSCHED_PLATFORM_CAPTURE");
    capture_folder = folder ? copy_of(folder) : NULL;
    is_verifying = getenv("HETSCHED_PLATFORM_VERIFY");
}

// A line of JSON, and then the bytes of each memory argument.
static void write_capture(const struct command *command) {
    const struct snapshot *snapshot = &command->snapshot;
    int file = open(snapshot->path.data, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    FILE *out = file < 0 ? NULL : fdopen(file, "wb");
    if (!out) return;
    bool is_whole = fwrite(snapshot->header.data, snapshot->header.size, 1, out);
    for (cl_uint i = 0; i < command->use_count; i++)
        is_whole &= fwrite(command->uses[i].memory->host, command->uses[i].memory->size, 1, out);
    if (fclose(out) || !is_whole) unlink(snapshot->path.data);
}

static void take_snapshot(struct command *command) {
    if (!command->snapshot.copies) return write_capture(command);
    for (cl_uint i = 0; i < command->use_count; i++) {
        const struct use *use = &command->uses[i];
        size_t begin = use->range.begin - use->memory->offset,
               size = use->range.end - use->range.begin;
        if (size)
            memcpy(command->snapshot.copies[i]->host + begin, use->memory->host + begin, size);
    }
}

LOCKED static void end_snapshot(struct command *command) {
    struct snapshot *snapshot = &command->snapshot;
    for (cl_uint i = 0; snapshot->copies && i < command->use_count; i++) {
        const struct use *use = &command->uses[i];
        size_t offset = use->range.end ? use->memory->offset : 0;
        note_written(snapshot->copies[i],
                     (struct range){use->range.begin - offset, use->range.end - offset}, HOST);
        drop(snapshot->copies[i]);
    }
    const struct command *checked = snapshot->launch;
    if (checked && checked->state != DONE)
        ask_for_plan(checked->launch.function, &checked->launch.shape->sizes,
                     checked->launch.values, snapshot->path.data);
    else if (checked)
        unlink(snapshot->path.data);
    drop(snapshot->launch);
    discard(&snapshot->header), discard(&snapshot->path);
}

static const struct action SNAPSHOT = {NULL, take_snapshot, end_snapshot};

LOCKED static struct command *new_snapshot(struct command *launch, size_t extra) {
    struct command *snapshot = new_command(launch->queue, &SNAPSHOT, 0, launch->use_count, extra,
                                           launch->wait_count, launch->after);
    for (cl_uint i = 0; i < launch->use_count; i++)
        add_use(snapshot, launch->uses[i].memory, launch->uses[i].range, false);
    return snapshot;
}

// Files

LOCKED static void put_argument(struct text *json, const struct argument *argument) {
    const struct memory *memory = (void *)argument->object;
    const struct sampler *sampler = (void *)argument->object;
    print(json, "{\"size\":%zu", is(memory, MEMORY) ? memory->size : argument->size);
    if (is(memory, MEMORY)) print(json, ",\"address\":%" PRIuPTR, (uintptr_t)memory->host);
    if (is(memory, MEMORY) && is_image(memory))
        put_numbers(json, "image",
                    (uint64_t[]){memory->description.image_type, memory->format.image_channel_order,
                                 memory->format.image_channel_data_type, memory->extent[0],
                                 memory->extent[1], memory->extent[2], memory->element,
                                 memory->row_pitch, memory->slice_pitch},
                    9);
    if (is(sampler, SAMPLER))
        put_numbers(json, "sampler",
                    (uint64_t[]){sampler->normalized, sampler->addressing, sampler->filter}, 3);
    if (argument->value)
        put_bytes(json, "value", (struct text){argument->value, argument->size, 0});
    put(json, "}", 1);
}

LOCKED static struct command *capture(struct command *command, const char *folder,
                                      const char *suffix, struct node *before) {
    const struct launch *launch = &command->launch;
    struct command *snapshot = new_snapshot(command, 0);
    struct text *json = &snapshot->snapshot.header;
    print(&snapshot->snapshot.path, "%s/%d-%" PRIu64 "-%" PRIu64 ".%s", folder, getpid(),
          launch->shape->object.serial, command->object.serial, suffix);
    print(json, "{\"arguments\":[");
    for (cl_uint i = 0; i < launch->function->argument_count; i++)
        print(json, i ? "," : " "), put_argument(json, &launch->arguments[i]);
    put(json, "]", 1);
    put_string(json, "digest", launch->function->build->digest);
    put_bytes(json, "recipe", launch->function->build->recipe);
    put_launch(json, launch->function, &launch->shape->sizes, launch->values);
    put(json, "}\n", 2);
    line_up(snapshot, before);
    drop(snapshot);
    return snapshot;
}

static void remove_file(void *path) { unlink(path), free(path); }

// A shape that has not run yet may be the costliest, so it takes the place of any that has.
LOCKED static bool make_room(const struct shape *shape, size_t bytes) {
    while (captured_bytes + bytes > MOST_KEPT) {
        struct capture *least = NULL;
        for (struct capture *at = captures; at < captures + capture_count; at++)
            if (!least || at->shape->total_time < least->shape->total_time) least = at;
        if (!least || is_verifying || shape->total_time) return false;
        captured_bytes -= least->bytes;
        after_unlock(remove_file, least->path), drop(least->shape);
        *least = captures[--capture_count];
    }
    return true;
}

// The first launch of each of a kernel's first shapes, and for verifying the 4th, the 16th and so
// on.
LOCKED static bool capture_if_due(struct command *command, size_t bytes) {
    enum { SHAPES_OF_A_KERNEL = 8 };
    struct shape *shape = command->launch.shape;
    uint64_t count = ++shape->launches;
    bool is_due =
        count == 1 || (is_verifying && !(count & (count - 1)) && __builtin_ctzll(count) % 2 == 0);
    if (count == 1 && command->launch.function->captured_shapes++ >= SHAPES_OF_A_KERNEL)
        is_due = false;
    if (!is_due || bytes > MOST_CAPTURED || !make_room(shape, bytes *= 1 + is_verifying))
        return false;
    const struct command *before = capture(command, capture_folder, "before", &command->node);
    if (is_verifying) capture(command, capture_folder, "after", command->node.next);
    captures = reallocate(captures, (capture_count + 1) * sizeof *captures);
    captures[capture_count++] =
        (struct capture){hold(shape), copy_of(before->snapshot.path.data), bytes};
    captured_bytes += bytes;
    return true;
}

// Shadows

bool has_shadow(int d) { return shadow_queues[d] && !is_empty(&shadow_queues[d]->commands); }

LOCKED static void cast_shadow(struct command *command, struct command *snapshot, int d,
                               int64_t first_slab, int64_t slabs) {
    const struct launch *launch = &command->launch;
    cl_uint count = launch->function->argument_count;
    struct argument *arguments =
        memcpy(allocate(count * sizeof *arguments), launch->arguments, count * sizeof *arguments);
    for (cl_uint i = 0, use = 0; i < count; i++)
        if (is(arguments[i].object, MEMORY))
            arguments[i].object = &snapshot->snapshot.copies[use++]->object;
    if (!shadow_queues[d]) (shadow_queues[d] = new_queue(NULL, 0))->placed = d;
    struct command *shadow =
        new_launch(shadow_queues[d], CL_COMMAND_NDRANGE_KERNEL, launch->function, arguments,
                   &launch->shape->sizes, 1, &snapshot);
    shadow->launch.role = SHADOW, shadow->launch.plan = hold(launch->plan),
    shadow->is_awaited = true;
    cut_to(shadow, d, first_slab, slabs);
    line_up(shadow, &shadow_queues[d]->commands);
    stall(shadow_queues[d]);
    drop(shadow), free(arguments);
}

// Two pieces, since PoCL compiles apart for an offset of zero. A launch that cannot be cut has one
// whole shadow.
LOCKED static bool probe(struct command *command, int d) {
    const struct launch *launch = &command->launch;
    int64_t slabs = launch->plan ? launch->plan->record->slabs : 0;
    int64_t size = slabs ? launch->plan->record->probe_slabs : 0;
    struct command *snapshot = new_snapshot(command, command->use_count * sizeof(void *));
    struct memory **copies = (void *)snapshot->extra;
    cl_uint made = 0;
    while (made < command->use_count && (copies[made] = blank_like(command->uses[made].memory)))
        made++;
    if (made < command->use_count) {
        while (made) drop(copies[--made]);
        finish(snapshot, 0), drop(snapshot);
        return false;
    }
    LOG("%s is timed on %s, on copies of its data", launch->function->name, drivers[d].id);
    snapshot->snapshot.copies = copies;
    line_up(snapshot, &command->node);
    if (slabs >= 2 * size && slabs) cast_shadow(command, snapshot, d, slabs - size, size);
    cast_shadow(command, snapshot, d, 0, size);
    drop(snapshot);
    return true;
}

void shadow_ended(struct command *shadow) {
    const struct launch *launch = &shadow->launch;
    int d = shadow->queue->placed;
    if (shadow->outcome) return leave_out(launch->function, BIT(d), "a trial there has failed");
    if (launch->first_slab) return; // the first is on cold caches
    double share = launch->slabs ? (double)launch->slabs / launch->plan->record->slabs : 1;
    launch->shape->times[d] = (shadow->ended - shadow->started) / share + 1;
    launch->shape->splits.times[d] = 0;
    *(launch->slabs ? &launch->shape->warm_pieces : &launch->shape->warm_whole) |= BIT(d);
    LOG("%s would take %" PRId64 " us on %s", launch->function->name,
        launch->shape->times[d] / MICROSECONDS, drivers[d].id);
    placer.ran(shadow, share);
}

// A driver must not be compiling one while its library is taken down.
void wait_for_shadows(void) {
    EACH_OF(d, loaded) {
        for (struct command *shadow;
             has_shadow(d) &&
             (shadow = FIRST(&shadow_queues[d]->commands, struct command, node))->state ==
                 FORWARDED;)
            wait_in_driver(LAST(&shadow->lane->commands, struct command, in_lane));
    }
}

// Puts a snapshot before a launch that is about to start, if one is due, and says whether it has.
bool examine(struct command *command) {
    struct launch *launch = &command->launch;
    struct shape *shape = launch->shape;
    struct plan *plan = launch->plan;
    bool is_unchecked = plan && plan->record->needs_capture && !plan->is_captured;
    if (launch->has_been_examined || !(capture_folder || shape->to_probe || is_unchecked))
        return false;
    launch->has_been_examined = true;
    size_t bytes = 0;
    for (cl_uint i = 0; i < command->use_count; i++) bytes += command->uses[i].memory->size;
    if (capture_folder && capture_if_due(command, bytes)) return true;
    if (is_unchecked && bytes <= MOST_CAPTURED && !launch->function->is_planning) {
        struct text folder = {0};
        print(&folder, "%s/captures", setup_folder);
        capture(command, folder.data, "before", &command->node)->snapshot.launch = hold(command);
        discard(&folder);
        return plan->is_captured = true;
    }
    const struct function_record *facts = facts_of(launch->function);
    bool may_grow, is_cut = plan && plan->record->slabs && may_split_launches;
    if (now() > shape->probe_until || !facts || !facts->is_pure) shape->to_probe = 0;
    EACH_OF(d, shape->to_probe & able_devices(command, &may_grow)) {
        if (has_shadow(d) || (is_cut && !can_run_pieces(command, d))) continue;
        if (!is_cut && !(shape->to_probe_whole & BIT(d))) continue;
        shape->to_probe &= ~BIT(d);
        if (!is_cut) drop(launch->plan), launch->plan = NULL;
        return probe(command, d);
    }
    return false;
}
