// Kernel functions, and the shapes in which they are launched.
#include "programs.h"

enum { KEPT_SHAPES = 32 }; // of one function. A new one starts from the times of the latest.

// A time that changes by this factor means other work, which is so on every device.
static const double OTHER_WORK = 1.5;

RELEASER(Kernel, cl_kernel)

LOCKED static void destroy_function(void *address) {
    struct function *function = address;
    strike_off(function);
    EACH_OF(d, loaded) {
        if (function->on[d].real) after_unlock(release_real_cl_kernel, function->on[d].real);
        free(function->on[d].applied);
    }
    EACH(shape, struct shape, node, &function->shapes) detach(&shape->node), drop(shape);
    EACH(plan, struct plan, node, &function->plans) detach(&plan->node), drop(plan);
    free(function->name), free(function->own_facts), free(function->accepted);
}

struct function *function_of(struct build *build, const char *name) {
    EACH(function, struct function, node, &build->functions) {
        if (!strcmp(function->name, name)) return function;
    }
    struct function *function = make(sizeof *function, FUNCTION, NULL, destroy_function);
    function->build = build, function->name = copy_of(name), function->anchor = NOWHERE;
    append(&build->functions, &function->node);
    enrol(function);
    return function;
}

#define ASK(name, field)                                                                           \
    cl(d)->GetKernelWorkGroupInfo(real, drivers[d].device, name, sizeof found.field, &found.field, \
                                  0)

// Asks the first device about it, which fails if the program has no such kernel.
cl_int describe(struct function *function) {
    if (function->exists) return 0;
    int d = function->build->first;
    cl_program program = function->build->real[d];
    struct function found;
    cl_int status = 0;
    unlock();
    cl_kernel real = cl(d)->CreateKernel(program, function->name, &status);
    if (real)
        status = cl(d)->GetKernelInfo(real, CL_KERNEL_NUM_ARGS, sizeof(cl_uint),
                                      &found.argument_count, NULL)
                     ?: ASK(CL_KERNEL_WORK_GROUP_SIZE, largest_group)
                     ?: ASK(CL_KERNEL_COMPILE_WORK_GROUP_SIZE, required_group)
                     ?: ASK(CL_KERNEL_LOCAL_MEM_SIZE, local_bytes);
    lock();
    if (real && (status || function->exists)) after_unlock(release_real_cl_kernel, real);
    if (status || function->exists) return status;
    function->exists = true;
    function->argument_count = found.argument_count;
    function->largest_group = found.largest_group, function->local_bytes = found.local_bytes;
    memcpy(function->required_group, found.required_group, sizeof found.required_group);
    function->accepted = allocate(found.argument_count * sizeof *function->accepted);
    function->on[d].real = real;
    function->on[d].applied = allocate(found.argument_count * sizeof(uint64_t));
    return 0;
}

// NULL until its program has been analysed. The driver's kernel may not be the one that was read.
const struct function_record *facts_of(const struct function *function) {
    const struct function_record *own = function->own_facts;
    return own && own->arguments == function->argument_count ? own : function->build->default_facts;
}

void leave_out(struct function *function, uint64_t devices, const char *why) {
    EACH_OF(d, devices & ~function->left_out) {
        function->left_out |= BIT(d);
        overseer.left_out(function->build, function->name, d, why);
    }
}

LOCKED static void destroy_shape(void *shape) { strike_off(shape); }

struct shape *shape_of(struct function *function, const struct sizes *sizes) {
    struct shape *latest = LAST(&function->shapes, struct shape, node), *shape = latest;
    while (shape && memcmp(&shape->sizes, sizes, sizeof *sizes))
        shape = BESIDE(shape, node, previous, &function->shapes);
    if (shape && shape == latest) return shape;
    if (!shape) {
        shape = make(sizeof *shape, SHAPE, NULL, destroy_shape);
        shape->sizes = *sizes, shape->items = 1;
        for (uint64_t i = 0; i < sizes->dimensions; i++) shape->items *= sizes->global[i];
        // Fewer items need not be quicker, and it is safer to expect too much.
        EACH_OF(d, latest ? loaded : 0)
        shape->times[d] = MIN(latest->times[d] * MAX(shape->items / latest->items, 1), 1e15);
        function->shape_count++;
    }
    detach(&shape->node);
    append(&function->shapes, &shape->node);
    if (function->shape_count > KEPT_SHAPES) {
        struct shape *oldest = FIRST(&function->shapes, struct shape, node);
        detach(&oldest->node), drop(oldest), function->shape_count--;
    }
    return shape;
}

void note_time(struct shape *shape, int d, int64_t time) {
    double change = shape->times[d] ? (double)time / shape->times[d] : 1;
    if (change > OTHER_WORK || change < 1 / OTHER_WORK) {
        EACH_OF(other, loaded) {
            if (shape->times[other])
                shape->times[other] = MIN(shape->times[other] * change, 1e15) + 1;
            shape->splits.times[other] = MIN(shape->splits.times[other] * change, 1e15);
        }
    }
    shape->times[d] = MAX(time, 1), shape->timed |= BIT(d);
}

static uint64_t largest_divisor(uint64_t size, uint64_t limit) {
    const uint64_t lanes = 16;
    for (uint64_t n = MIN(size, limit) / lanes * lanes; n; n -= lanes)
        if (!(size % n)) return n;
    uint64_t n = MAX(MIN(size, limit), 1);
    while (size % n) n--;
    return n;
}

// The local size for a launch that gives none, of a kernel that may see its groups. It is needed
// before the planner can answer, so this repeats `fixed_local_size` in execution/sizes.py.
const uint64_t *fixed_local_size(const struct function *function, struct shape *shape) {
    const uint64_t *global = shape->sizes.global, groups = 64, depth = 64;
    uint64_t *local = shape->fixed_local, limit = MIN(256, function->largest_group);
    if (local[0]) return local;
    EACH_OF(d, loaded) limit = MIN(limit, drivers[d].record->largest_group ?: limit);
    uint64_t items = MIN(shape->items, 1e18), rest = items;
    uint64_t room = MAX(MIN(limit, MAX(items / groups, MIN(groups, items / 2))), 1);
    for (uint64_t i = 0; i < shape->sizes.dimensions; i++) {
        bool is_last = (rest /= global[i]) == 1 && i < 2;
        local[i] = largest_divisor(global[i], is_last ? room : MIN(room, depth));
        room /= local[i];
    }
    if (items <= limit && global[2] <= depth) memcpy(local, global, sizeof shape->fixed_local);
    return local;
}
