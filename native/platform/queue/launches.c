// Launches: their arguments, the form in which each goes to its driver, and their times.
#include "queue.h"

// Reading a profile costs as much as a tiny launch, so of those one in so many is timed. A prime,
// so that no cycle of kernels hides one of them.
#define TINY (50 * MICROSECONDS)
enum { TIME_EVERY = 17 };
// A plan takes the planner some tens of milliseconds, and is lost on arguments that never come
// again. For each that has not been used, a kernel runs so much longer before it asks for another.
#define PLAN_PRICE (20 * MILLISECONDS)

// A constant table or a file that is mapped for reading, into which nothing may ever be copied.
static bool may_be_protected(const struct memory *root) {
    return root->flags & CL_MEM_READ_ONLY && root->flags & CL_MEM_USE_HOST_PTR;
}

static uint64_t value_of(const struct argument *argument) {
    uint64_t value = 0;
    if (is(argument->object, MEMORY)) return ((struct memory *)argument->object)->size;
    if (argument->object) return 0;
    if (!argument->value) return argument->size;
    if (argument->size > sizeof value) return hash_of(argument->value, argument->size);
    memcpy(&value, argument->value, argument->size);
    return value;
}

// Only analysis proves that a buffer is not written. Kernels do write to CL_MEM_READ_ONLY ones.
LOCKED static void mark_writes(struct command *command) {
    const struct launch *launch = &command->launch;
    const struct function_record *facts = facts_of(launch->function);
    struct use *use = command->uses;
    for (cl_uint i = 0; i < launch->function->argument_count; i++) {
        if (!is(launch->arguments[i].object, MEMORY)) continue;
        bool is_read_only = facts && i < 64 && facts->read_only & BIT(i);
        use->writes = !is_read_only && !may_be_protected(use->memory->root);
        use++;
    }
}

// It keeps a copy of the arguments, to set them wherever it runs. It has room for two uses of each.
struct command *new_launch(struct queue *queue, cl_uint type, struct function *function,
                           const struct argument *arguments, const struct sizes *sizes,
                           size_t waits, struct command *const *after) {
    cl_uint count = function->argument_count, uses = 0;
    size_t extra = count * (sizeof *arguments + sizeof(uint64_t));
    for (cl_uint i = 0; i < count; i++) {
        extra += arguments[i].value ? arguments[i].size : 0;
        uses += is(arguments[i].object, MEMORY) * (type ? 1 : 2);
    }
    struct command *command = new_command(queue, &LAUNCH, type, uses, extra, waits, after);
    struct launch *launch = &command->launch;
    launch->function = function, hold(function->build);
    launch->shape = hold(shape_of(function, sizes));
    launch->arguments = (void *)command->extra,
    launch->values = (void *)(launch->arguments + count);
    char *bytes = (char *)(launch->values + count);
    for (cl_uint i = 0; i < count; i++) {
        struct argument *argument = &launch->arguments[i];
        *argument = arguments[i], launch->values[i] = value_of(argument);
        struct memory *memory = hold(argument->object);
        if (type && is(memory, MEMORY))
            add_use(command, memory, range_of(memory, 0, memory->size), 1);
        if (!argument->value) continue;
        argument->value = memcpy(bytes, argument->value, argument->size), bytes += argument->size;
    }
    if (type) mark_writes(command);
    return command;
}

// Finds its plan, or asks for one if that may pay.
void find_plan_for(struct command *command) {
    struct launch *launch = &command->launch;
    struct function *function = launch->function;
    const struct function_record *facts = facts_of(function);
    if (!facts || (launch->plan && !launch->plan->record->needs_capture)) return;
    if (command->state == WAITING) mark_writes(command); // the analysis may have come meanwhile
    int64_t longest = 0;
    EACH_OF(d, loaded) longest = MAX(longest, launch->shape->times[d]);
    bool may_split = may_split_launches && !facts->why_whole.length && loaded & (loaded - 1);
    if (!facts->is_tuned && !(may_split && (longest >= WORTH_SHARING || rotation == IN_PIECES))) {
        if (!function->plan_count || longest) return;
    }
    drop(launch->plan);
    launch->plan = hold(find_plan(function, &launch->shape->sizes, launch->values));
    bool is_wanted = facts->is_tuned || (may_split && (longest || rotation == IN_PIECES));
    if (launch->plan || !is_wanted || function->is_planning || launch->has_asked) return;
    int64_t price = PLAN_PRICE * function->unrepaid_plans + (facts->is_tuned ? 0 : facts->price_ns);
    if (function->unplanned_time < price && !rotation) return;
    launch->has_asked = true;
    ask_for_plan(function, &launch->shape->sizes, launch->values, "");
}

LOCKED static void set_sizes(struct launch *launch, const uint64_t *global, const uint64_t *local) {
    const struct function_record *facts = facts_of(launch->function);
    if (!local[0] && launch->function->required_group[0])
        local = launch->function->required_group;
    else if (!local[0] && (!facts || facts->sees_groups) && loaded & (loaded - 1))
        local = fixed_local_size(launch->function, launch->shape);
    for (int i = 0; i < 3; i++) {
        launch->offset[i] = launch->shape->sizes.offset[i];
        launch->global[i] = global[i], launch->local[i] = local[i];
    }
}

LOCKED static void set_form(struct launch *launch, struct build *build, const struct way *way) {
    launch->form = build ? function_of(build, launch->function->name) : launch->function;
    set_sizes(launch, way ? way->global : launch->shape->sizes.global,
              way ? way->local : launch->shape->sizes.local);
}

// A tuned form reorders the work of its items, and was checked on separate buffers.
LOCKED static bool has_aliases(const struct command *command) {
    for (const struct use *a = command->uses; a < command->uses + command->use_count; a++)
        for (const struct use *b = command->uses; b < a; b++) {
            uintptr_t x = (uintptr_t)a->memory->host, y = (uintptr_t)b->memory->host;
            if ((a->writes || b->writes) && overlap((struct range){x, x + a->memory->size},
                                                    (struct range){y, y + b->memory->size}))
                return true;
        }
    return false;
}

bool can_run_pieces(const struct command *command, int d) {
    const struct plan *plan = command->launch.plan;
    if (!plan || !plan->record->slabs || !plan->pieces[d].global[0] || !may_split_launches)
        return false;
    const struct build *build = plan->piece_builds[d] ?: command->launch.function->build;
    return build->built & BIT(d) && !(plan->pieces[d].saved_time && has_aliases(command));
}

// For a piece or a shadow, whose plan is its parent's.
void cut_to(struct command *command, int d, int64_t first_slab, int64_t slabs) {
    struct launch *launch = &command->launch;
    const struct plan *plan = launch->plan;
    launch->first_slab = first_slab, launch->slabs = slabs, command->is_timed = true;
    command->estimate = estimate_on(launch, d);
    if (!slabs) return set_form(launch, NULL, NULL);
    set_form(launch, plan->piece_builds[d], &plan->pieces[d]);
    size_t axis = plan->record->dimension, width = launch->global[axis] / plan->record->slabs;
    launch->offset[axis] += first_slab * width, launch->global[axis] = slabs * width;
    if (launch->shape->times[d]) command->estimate *= (double)slabs / plan->record->slabs;
}

// For a whole launch. It is false if a tuned form is worth waiting for.
bool choose_form(struct command *command, int d) {
    struct launch *launch = &command->launch;
    const struct plan *plan = launch->plan;
    const struct way *way = plan && plan->whole[d].global[0] ? &plan->whole[d] : NULL;
    struct build *build = way ? plan->whole_builds[d] : NULL;
    if (way && has_aliases(command)) way = NULL;
    if (way && build && !(build->built & BIT(d))) {
        prepare(build, d);
        if (build->building & BIT(d) && way->saved_time > launch->function->build->times[d])
            return false;
        way = NULL;
    }
    set_form(launch, way ? build : NULL, way);
    // PoCL compiles for each form at its first launch, and the pieces' is ready.
    struct shape *shape = launch->shape;
    if (!way && shape->warm_pieces & ~shape->warm_whole & BIT(d) && can_run_pieces(command, d) &&
        !plan->pieces[d].saved_time)
        set_form(launch, plan->piece_builds[d], &plan->pieces[d]);
    else
        shape->warm_whole |= BIT(d);
    command->estimate = estimate_on(launch, d);
    command->is_timed |= command->estimate >= TINY || !(++launch->function->untimed % TIME_EVERY);
    command->is_awaited |= !shape->times[d]; // other launches may wait to hear its time
    if (command->estimate >= WORTH_SHARING || rotation)
        LOG("%s runs %s on %s", launch->function->name, way ? "tuned" : "whole", drivers[d].id);
    return true;
}

UNLOCKED static cl_int set_real_argument(cl_kernel real, cl_uint i, struct argument argument,
                                         int d) {
    struct memory *memory = (void *)argument.object;
    struct sampler *sampler = (void *)argument.object;
    cl_int status = 0;
    if (is(memory, MEMORY)) argument.value = &memory->on[d].real;
    if (is(sampler, SAMPLER) && !*(cl_sampler *)(argument.value = &sampler->real[d]))
        sampler->real[d] = cl(d)->CreateSampler(drivers[d].context, sampler->normalized,
                                                sampler->addressing, sampler->filter, &status);
    return status ?: cl(d)->SetKernelArg(real, i, argument.size, argument.value);
}

UNLOCKED static cl_int forward_launch(struct command *command, int d, cl_command_queue queue,
                                      EVENTS) {
    const struct launch *launch = &command->launch;
    struct function *form = launch->form;
    cl_uint count = launch->function->argument_count;
    cl_int status = 0;
    if (!form->on[d].real)
        form->on[d].real = cl(d)->CreateKernel(form->build->real[d], form->name, &status);
    uint64_t *applied =
        form->on[d].applied ?: (form->on[d].applied = allocate(count * sizeof *applied));
    for (cl_uint i = 0; i < count && !status; i++) {
        const struct argument *argument = &launch->arguments[i];
        const struct memory *memory = (void *)argument->object;
        uint64_t version = is(memory, MEMORY) ? memory->on[d].serial : argument->version;
        if (applied[i] == version) continue;
        status = set_real_argument(form->on[d].real, i, *argument, d);
        applied[i] = status ? 0 : version;
    }
    bool has_offset = launch->offset[0] | launch->offset[1] | launch->offset[2];
    return status
               ?: cl(d)->EnqueueNDRangeKernel(queue, form->on[d].real,
                                              launch->shape->sizes.dimensions,
                                              has_offset ? launch->offset : NULL, launch->global,
                                              launch->local[0] ? launch->local : NULL, EVENT_ARGS);
}

// The first device judges each kind of value once: its size, and what it is the handle of.
cl_int judge_argument(struct function *function, cl_uint index, struct argument argument) {
    struct memory *memory = is(argument.object, MEMORY) ? (void *)argument.object : NULL;
    bool is_buffer = memory && !is_image(memory);
    uint64_t what = memory ? (memory->description.image_type << 3 | (memory->flags & KERNEL_ACCESS))
                    : argument.object ? 2
                                      : !!argument.value;
    uint64_t kind = argument.size << 20 | (is_buffer ? 3 : what) << 1 | 1;
    if (function->accepted[index] == kind) return 0;
    int d = function->build->first;
    cl_kernel real = function->on[d].real;
    struct use use = {.memory = memory};
    // A buffer goes wherever a null one does, which needs no room on the device.
    cl_mem null = NULL;
    if (is_buffer) argument.object = NULL, argument.value = &null;
    if (argument.object &&
        !(memory ? memory->able & BIT(d) : drivers[d].record->image_formats.length))
        return 0;
    while (memory && !is_buffer && memory->root->is_being_evicted) wait_for_change();
    if (memory && !is_buffer) begin_use(&use, d, false, NULL);
    take(d);
    cl_int status = memory && !is_buffer ? realise(memory, d) : 0;
    unlock();
    status = status ? CL_OUT_OF_RESOURCES : set_real_argument(real, index, argument, d);
    lock();
    function->on[d].applied[index] = 0;
    give_back(d);
    if (memory && !is_buffer) end_use(&use);
    if (!status) function->accepted[index] = kind;
    return is_lack(status) ? 0 : status;
}

LOCKED static void learn_from(struct command *command) {
    struct launch *launch = &command->launch;
    int64_t time = command->ended - command->started;
    if (command->is_timed) note_time(launch->shape, command->device, time);
    if (command->is_timed) launch->shape->splits.whole_time = time + command->moving_time;
    launch->shape->total_time += time, launch->function->unplanned_time += time;
    placer.ran(command, 1);
    if (time >= WORTH_SHARING) find_plan_for(command); // for the next, or for the next run
}

LOCKED static void end_launch(struct command *command) {
    struct launch *launch = &command->launch;
    if (launch->role == PIECE)
        piece_ended(command);
    else if (launch->role == SHADOW)
        shadow_ended(command);
    else if (!command->outcome && !launch->split)
        learn_from(command);
    free(launch->split);
    for (cl_uint i = 0; i < launch->function->argument_count; i++)
        drop(launch->arguments[i].object);
    drop(launch->plan), drop(launch->shape), drop(launch->function->build);
}

const struct action LAUNCH = {forward_launch, NULL, end_launch};
