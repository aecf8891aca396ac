// Making a recipe into a real program. One device builds at once; the others when the daemon asks.
#include "platform.h"

enum { DEEPEST_LINK = 32 }; // libraries within libraries: only a damaged binary has more

struct build *builds;

const char *next_word(const char *word) { return word + strlen(word) + 1; }

// NULL unless a whole recipe lies before `limit`.
const char *recipe_end(const char *at, const char *limit, int depth) {
    const char *words[3];
    for (size_t i = 0; i < COUNT(words); at = next_word(words[i++] = at))
        if (!memchr(at, 0, limit - at)) return NULL;
    bool links = !strcmp(words[0], STEP_LINK);
    unsigned long count = strtoul(words[2], NULL, 10);
    if (!count || depth > DEEPEST_LINK || (!links && count % 2 == 0)) return NULL;
    while (at && count--)
        at = links                       ? recipe_end(at, limit, depth + 1)
             : memchr(at, 0, limit - at) ? next_word(at)
                                         : NULL;
    return at;
}

static handle from_text(const struct driver *driver, const char *text, cl_int *status) {
    return *status ? NULL
                   : driver->cl->CreateProgramWithSource(driver->context, 1, &text, NULL, status);
}

// A program that failed is returned too, for its log.
static handle follow(const char **recipe, const struct driver *driver, cl_int *status) {
    const struct dispatch *cl = driver->cl;
    const char *step = *recipe, *options = next_word(step), *at = next_word(options);
    size_t count = strtoul(at, NULL, 10), parts = 0;
    handle program = NULL, *inputs = allocate(count * sizeof *inputs);
    const char **names = allocate(count * sizeof *names);
    at = next_word(at);
    if (!strcmp(step, STEP_LINK)) {
        while (parts < count && !*status) inputs[parts++] = follow(&at, driver, status);
        if (!*status)
            program = cl->LinkProgram(driver->context, 1, &driver->device, options, parts, inputs,
                                      NULL, NULL, status);
    } else {
        program = from_text(driver, at, status);
        for (at = next_word(at); parts < count / 2; at = next_word(next_word(at))) {
            names[parts] = at;
            inputs[parts++] = from_text(driver, next_word(at), status);
        }
        if (!*status && !strcmp(step, STEP_BUILD))
            *status = cl->BuildProgram(program, 1, &driver->device, options, NULL, NULL);
        else if (!*status)
            *status = cl->CompileProgram(program, 1, &driver->device, options, parts,
                                         parts ? inputs : NULL, parts ? names : NULL, NULL, NULL);
    }
    while (parts--)
        if (inputs[parts]) cl->ReleaseProgram(inputs[parts]);
    free(inputs);
    free(names);
    *recipe = at;
    return program;
}

static handle from_binary(const struct driver *driver, struct bytes binary, const char *options) {
    const unsigned char *data = (unsigned char *)binary.data;
    handle program = driver->cl->CreateProgramWithBinary(driver->context, 1, &driver->device,
                                                         &binary.size, &data, NULL, NULL);
    if (!program || !driver->cl->BuildProgram(program, 1, &driver->device, options, NULL, NULL))
        return program;
    driver->cl->ReleaseProgram(program);
    return NULL;
}

static bool mentions(const struct build *build, const char *word) {
    return memmem(build->recipe.data, build->recipe.size, word, strlen(word));
}

// A kernel may fall back to float where double is missing, while the program, which was told that
// there is double, goes on passing that.
static bool lacks_type(const struct build *build, int d, const char *extension) {
    bool offered = false;
    EACH_DRIVER(other) offered |= has_extension(other, extension);
    return offered && !has_extension(d, extension) && mentions(build, extension);
}

// May block.
static cl_int build_on(struct build *build, int d) {
    if (lacks_type(build, d, "cl_khr_fp64") || lacks_type(build, d, "cl_khr_fp16"))
        return CL_BUILD_PROGRAM_FAILURE;
    cl_int status = open_driver(d);
    if (status) return status;
    const char *recipe = build->recipe.data;
    unlock();
    int64_t began = now();
    handle real = build->binaries[d].data
                      ? from_binary(&drivers[d], build->binaries[d], next_word(recipe))
                      : NULL;
    if (!real) real = follow(&recipe, &drivers[d], &status);
    lock();
    build->time = MAX(build->time, now() - began);
    build->real[d] = real;
    if (!status) build->built |= BIT(d);
    if (real && (build->first == NOWHERE || (!status && !(build->built & BIT(build->first)))))
        build->first = d;
    return status;
}

static void destroy_build(void *address) {
    struct build *build = address, **link = &builds;
    while (*link != build) link = &(*link)->next;
    *link = build->next;
    EACH_DRIVER(d) {
        if (build->real[d]) drivers[d].cl->ReleaseProgram(build->real[d]);
        free(build->binaries[d].data);
    }
    for (struct function *function = build->functions, *next; function; function = next) {
        next = function->next;
        free(function->name);
        free(function);
    }
    free(build->recipe.data);
}

// Takes the recipe over.
struct build *new_build(struct bytes recipe) {
    struct build *build = make(sizeof *build, BUILD, NULL, destroy_build);
    build->recipe = recipe;
    build->first = NOWHERE;
    build->next = builds;
    return builds = build;
}

// May block. Fails only if no device can build it, and then with the first one's error.
cl_int run_build(struct build *build) {
    guard_exit();
    if (!strcmp(build->recipe.data, STEP_BUILD)) announce_build(build);
    // A header may change or go, and an image's format may exist on only one device. So a program
    // with either is built everywhere now.
    bool everywhere = rotating || mentions(build, "#include") || mentions(build, "# include") ||
                      mentions(build, "-include") || mentions(build, "read_image") ||
                      mentions(build, "write_image");
    cl_int first_error = 0;
    for (int d;
         (d = first_of((BIT(driver_count) - 1) & ~build->tried, latest_device)) != NOWHERE;) {
        build->tried |= BIT(d);
        cl_int status = build_on(build, d);
        first_error = first_error ?: status;
        if (!status && !everywhere) break;
    }
    return build->built ? 0 : first_error;
}

struct preparation {
    struct build *build;
    int device;
};

static void prepare(void *address) {
    struct preparation *preparation = address;
    cpu_set_t before;
    confine(preparation->device, &before); // which keeps the compiler from the devices at work
    if (!exiting && !build_on(preparation->build, preparation->device))
        say_built(preparation->build, preparation->device);
    unconfine(preparation->device, &before);
    drop(preparation->build);
    free(preparation);
}

// Builds it for one more device, in the background.
void prepare_build(struct build *build, int d) {
    if (build->tried & BIT(d) || !build->built) return;
    struct preparation *preparation = allocate(sizeof *preparation);
    *preparation = (struct preparation){hold(build), d};
    build->tried |= BIT(d);
    in_background(prepare, preparation);
}

struct function *function_of(struct build *build, const char *name) {
    static uint64_t serials;
    struct function *function = build->functions;
    while (function && strcmp(function->name, name)) function = function->next;
    if (function) return function;
    function = allocate(sizeof *function);
    function->name = strcpy(allocate(strlen(name) + 1), name);
    function->build = build;
    function->serial = ++serials;
    function->steering = ~UINT64_C(0);
    function->next = build->functions;
    return build->functions = function;
}
