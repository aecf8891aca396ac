// A recipe's real programs. The caller waits for the first, and the others are made on need, each
// by its device's builder.
#include "programs.h"

// Programs that the application has released. Some build the same one again for each call.
enum { KEPT_BUILDS = 32 };

// These are offered if any device has them. A source that asks for one may fall back to another
// type without it, while the program goes on passing the one that it was promised.
static const char *const TYPE_EXTENSIONS[] = {"cl_khr_fp64", "cl_khr_fp16"};

struct overseer overseer;
struct node builds;
int latest_device = NOWHERE;

static struct worker builders[MAX_DEVICES] GUARDED;
static struct build *kept[KEPT_BUILDS] GUARDED;

RELEASER(Program, cl_program)

LOCKED static void destroy_build(void *address) {
    struct build *build = address;
    strike_off(build);
    detach(&build->node);
    EACH(function, struct function, node, &build->functions) drop(function);
    EACH_OF(d, loaded) {
        if (build->real[d]) after_unlock(release_real_cl_program, build->real[d]);
    }
    while (build->input_count) drop(build->inputs[--build->input_count]);
    free(build->inputs), free(build->findings), free(build->default_facts);
    discard(&build->recipe);
}

LOCKED static struct build *new_build(void) {
    struct build *build = make(sizeof *build, BUILD, NULL, destroy_build);
    build->first = build->chosen = NOWHERE;
    build->allowed = loaded;
    append(&builds, &build->node);
    enrol(build);
    return build;
}

// Until it has been analysed, a mention is enough.
static uint64_t with_its_types(struct text recipe) {
    uint64_t devices = loaded;
    for (size_t i = 0; i < COUNT(TYPE_EXTENSIONS); i++)
        if (memmem(recipe.data, recipe.size, TYPE_EXTENSIONS[i], strlen(TYPE_EXTENSIONS[i])))
            devices = (devices & with_extension(TYPE_EXTENSIONS[i])) ?: devices;
    return devices;
}

// Gives a reference.
struct build *build_of(struct text recipe) {
    // From OpenCL C 2 on, a program may have variables of its own.
    bool is_shared = !memmem(recipe.data, recipe.size, "-cl-std=CL2", strlen("-cl-std=CL2")) &&
                     !memmem(recipe.data, recipe.size, "-cl-std=CL3", strlen("-cl-std=CL3"));
    EACH(build, struct build, node, &builds) {
        if (is_shared && *build->digest && build->built && build->recipe.size == recipe.size &&
            !memcmp(build->recipe.data, recipe.data, recipe.size))
            return hold(build);
    }
    struct build *build = new_build();
    put(&build->recipe, recipe.data, recipe.size);
    digest_of(recipe, build->digest);
    build->allowed = with_its_types(recipe);
    if (is_step(recipe, STEP_LINK)) {
        build->inputs = allocate(part_count(recipe) * sizeof *build->inputs);
        for (const char *at = parts_of(recipe); build->input_count < part_count(recipe);) {
            struct text input = recipe_at(at, recipe.data + recipe.size);
            build->allowed &= (build->inputs[build->input_count++] = build_of(input))->allowed;
            at += input.size;
        }
    }
    return build;
}

struct build *build_of_source(uint64_t source) {
    EACH(build, struct build, node, &builds) {
        if (build->source == source) return hold(build);
    }
    struct build *build = new_build();
    build->source = source;
    return build;
}

UNLOCKED static cl_program follow(const struct build *build, const cl_program *inputs, int d,
                                  cl_int *status) {
    if (!build->source) return compile(build->recipe, inputs, d, status);
    struct text file = read_checked("%s/sources/%016" PRIx64, setup_folder, build->source);
    struct text recipe = file.data ? recipe_at(file.data, file.data + file.size) : file;
    *status = CL_INVALID_BINARY;
    cl_program real =
        recipe.data && is_step(recipe, STEP_BUILD) ? compile(recipe, 0, d, status) : 0;
    discard(&file);
    return real;
}

YIELDS static void build_on(struct build *build, int d);

YIELDS static cl_int build_inputs(struct build *build, int d, cl_program *reals) {
    for (size_t i = 0; i < build->input_count; i++) {
        struct build *input = build->inputs[i];
        while (input->building & BIT(d)) wait_for_change();
        if (!((input->built | input->failed) & BIT(d)))
            input->building |= BIT(d), build_on(input, d);
        if (!(input->built & BIT(d))) return CL_LINK_PROGRAM_FAILURE;
        reals[i] = input->real[d];
    }
    return 0;
}

YIELDS static void try_to_build(struct build *build, int d) {
    cl_program *inputs = allocate(build->input_count * sizeof *inputs), real = NULL;
    int64_t began = now();
    cl_int status = build_inputs(build, d, inputs);
    unlock();
    if (!status) real = follow(build, inputs, d, &status);
    if (status == CL_OUT_OF_RESOURCES || status == CL_OUT_OF_HOST_MEMORY) { // which may pass
        if (real) cl(d)->ReleaseProgram(real);
        real = follow(build, inputs, d, &status);
    }
    char *why = status ? first_error(real, d, status) : NULL;
    lock();
    build->real[d] = real, build->times[d] = now() - began;
    LOG("program %" PRIu64 " took %" PRId64 " ms to build on %s: %s", build->object.serial,
        build->times[d] / MILLISECONDS, drivers[d].id, why ?: "done");
    // While none has succeeded, the first to have failed gives the error and the log.
    if (!build->built && (!status || (real && build->first == NOWHERE))) build->first = d;
    *(status ? &build->failed : &build->built) |= BIT(d);
    build->error = build->error ?: status;
    if (why && !build->source) overseer.left_out(build, "", d, why);
    free(why), free(inputs);
}

// The caller has marked it as building there.
static void build_on(struct build *build, int d) {
    cl_int status = open_driver(d);
    if (!status) try_to_build(build, d);
    if (status) {
        build->error = build->error ?: status;
        overseer.left_out(build, "", d, "it could not be opened, so it is full or in use");
    }
    build->building &= ~BIT(d);
    if (!build->source) overseer.built(build, d);
    if (build->built & BIT(d)) prepare_plans(build, d);
    announce_change();
}

void need(struct build *build, uint64_t devices) {
    if (build->is_needed || build->building & devices) return;
    build->is_needed = true;
    overseer.need(build, devices);
}

// No answer will come.
void forget_needs(void) {
    EACH(build, struct build, node, &builds) build->is_needed = false;
    announce_change();
}

// Where it cannot move, it must be built now and only now, since a file that it reads may change.
// It fails only if no device can build it.
cl_int run_build(struct build *build, bool may_move) {
    if (build->built) return 0;
    read_findings(build);
    for (uint64_t open;
         !build->built && (open = build->allowed & working_devices() & ~build->failed);) {
        if (build->chosen == NOWHERE) need(build, open);
        int d = build->chosen;
        if (d == NOWHERE) {
            wait_for_change();
        } else {
            build->building |= BIT(d);
            build_on(build, d);
            build->chosen = NOWHERE;
        }
    }
    if (!build->built) return build->error ?: CL_OUT_OF_RESOURCES;
    if (!may_move) *build->digest = 0, build->allowed = build->built, give_up_analysis(build);
    latest_device = build->first;
    static size_t next;
    drop(kept[next]);
    kept[next++] = hold(build), next %= KEPT_BUILDS;
    EACH_OF(d, build->prepared_early) prepare(build, d);
    return 0;
}

struct preparation {
    struct build *build;
    int device;
};

// The compiler keeps off the cores of the device that is at work.
YIELDS static void run_preparation(void *address) {
    struct preparation *preparation = address;
    cpu_set_t cores;
    CPU_XOR(&cores, &allowed_cores, &drivers[latest_device == NOWHERE ? 0 : latest_device].cores);
    if (!exiting) sched_setaffinity(0, sizeof cores, CPU_COUNT(&cores) ? &cores : &allowed_cores);
    build_on(preparation->build, preparation->device);
    drop(preparation->build);
    free(preparation);
}

// The device may be opened, and the program is to be built there.
void prepare(struct build *build, int d) {
    drivers[d].is_granted = true;
    bool is_first = !build->built && !build->source;
    if (build->is_needed && is_first) build->chosen = d;
    if (build->is_needed) announce_change();
    build->is_needed = false;
    if (is_first) build->prepared_early |= BIT(d);
    uint64_t open = build->allowed & working_devices();
    if (is_first || !(open & ~(build->built | build->building | build->failed) & BIT(d))) return;
    struct preparation *preparation = allocate(sizeof *preparation);
    *preparation = (struct preparation){hold(build), d};
    build->building |= BIT(d);
    post(&builders[d], run_preparation, preparation);
}

bool is_compiling(void) {
    EACH_OF(d, loaded) {
        if (builders[d].unfinished) return true;
    }
    return false;
}

bool build_at_exit(void) {
    EACH_OF(d, loaded) {
        if (run_posted(&builders[d])) return true;
    }
    return false;
}
