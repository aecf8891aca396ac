// Programs, and their binaries.
//
// A binary is MAGIC, the recipe, and then for some devices a key, a size and the driver's own
// binary. So it runs on any device, and loads as quickly as the driver's would where it was made.
#include "platform.h"

static const char MAGIC[] = "hetsched program 1";

static FILE *writing(struct bytes *bytes) {
    FILE *out = open_memstream(&bytes->data, &bytes->size);
    if (!out) abort();
    return out;
}

static void put_word(FILE *out, const char *word) {
    fwrite(word ?: "", 1, strlen(word ?: "") + 1, out);
}

static FILE *begin_recipe(struct bytes *recipe, const char *step, const char *options,
                          cl_uint count) {
    FILE *out = writing(recipe);
    put_word(out, step);
    put_word(out, options);
    fprintf(out, "%u%c", count, 0);
    return out;
}

static struct bytes copy_of(const char *data, size_t size) {
    return (struct bytes){memcpy(allocate(size + 1), data, size), size};
}

// Gives the recipe, or no data if the binary is not ours. Copies the drivers' binaries into
// `build`.
static struct bytes read_binary(struct bytes binary, struct build *build) {
    const char *limit = binary.data + binary.size;
    if (binary.size < sizeof MAGIC || memcmp(binary.data, MAGIC, sizeof MAGIC))
        return (struct bytes){0};
    const char *recipe = binary.data + sizeof MAGIC, *end = recipe_end(recipe, limit, 0);
    for (const char *key = end; key && key < limit;) {
        const char *number = memchr(key, 0, limit - key) ? next_word(key) : limit;
        if (!memchr(number, 0, limit - number)) return (struct bytes){0};
        const char *data = next_word(number);
        size_t size = strtoul(number, NULL, 10);
        if (size > (size_t)(limit - data)) return (struct bytes){0};
        EACH_DRIVER(d)
        if (build && !build->binaries[d].data && !strcmp(key, drivers[d].key))
            build->binaries[d] = copy_of(data, size);
        key = data + size;
    }
    return end ? (struct bytes){(char *)recipe, end - recipe} : (struct bytes){0};
}

static struct bytes write_binary(const struct build *build) {
    struct bytes binary;
    FILE *out = writing(&binary);
    const char *recipe = build->recipe.data;
    put_word(out, MAGIC);
    fwrite(recipe, 1, build->recipe.size, out);
    // A driver's binary loses the arguments' names. It is needed if the headers may be gone.
    bool wanted = !strcmp(recipe, STEP_BUILD) && !strstr(next_word(recipe), "-cl-kernel-arg-info"),
         includes = memmem(recipe, build->recipe.size, "include", strlen("include"));
    EACH_DRIVER(d) {
        const struct dispatch *cl = drivers[d].cl;
        size_t size = 0;
        if (!wanted || !(build->built & BIT(d)) || (drivers[d].caches_builds && !includes) ||
            cl->GetProgramInfo(build->real[d], CL_PROGRAM_BINARY_SIZES, sizeof size, &size, NULL) ||
            !size)
            continue;
        char *data = allocate(size);
        if (!cl->GetProgramInfo(build->real[d], CL_PROGRAM_BINARIES, sizeof data, &data, NULL)) {
            fprintf(out, "%s%c%zu%c", drivers[d].key, 0, size, 0);
            fwrite(data, 1, size, out);
        }
        free(data);
    }
    fclose(out);
    return binary;
}

static struct bytes recipe_of(const struct program *program) {
    if (program->status == CL_BUILD_SUCCESS) return program->build->recipe;
    return program->from_binary ? read_binary(program->binary, NULL) : (struct bytes){0};
}

static cl_uint binary_type(const struct program *program) {
    const char *step = recipe_of(program).data;
    if (!step) return CL_PROGRAM_BINARY_TYPE_NONE;
    if (!strcmp(step, STEP_COMPILE)) return CL_PROGRAM_BINARY_TYPE_COMPILED_OBJECT;
    return strstr(next_word(step), "-create-library") ? CL_PROGRAM_BINARY_TYPE_LIBRARY
                                                      : CL_PROGRAM_BINARY_TYPE_EXECUTABLE;
}

static void destroy_program(void *address) {
    struct program *program = address;
    drop(program->build);
    free(program->source);
    free(program->options);
    free(program->binary.data);
}

static struct program *new_program(handle context) {
    struct program *program = make(sizeof *program, PROGRAM, context, destroy_program);
    program->status = CL_BUILD_NONE;
    return program;
}

static handle create_from_source(handle context, cl_uint count, const char **texts,
                                 const size_t *lengths, cl_int *error) {
    LOCKED;
    if (!is(context, CONTEXT)) return REFUSE(CL_INVALID_CONTEXT);
    if (!count || !texts) return REFUSE(CL_INVALID_VALUE);
    for (cl_uint i = 0; i < count; i++)
        if (!texts[i]) return REFUSE(CL_INVALID_VALUE);
    struct bytes source;
    FILE *out = writing(&source);
    for (cl_uint i = 0; i < count; i++)
        fwrite(texts[i], 1,
               lengths && lengths[i] ? strnlen(texts[i], lengths[i]) : strlen(texts[i]), out);
    fclose(out);
    struct program *program = new_program(context);
    program->source = source.data;
    return made(program, 0, error);
}

static handle create_from_binary(handle context, cl_uint count, const handle *devices,
                                 const size_t *lengths, const unsigned char **binaries,
                                 cl_int *statuses, cl_int *error) {
    LOCKED;
    if (!is(context, CONTEXT)) return REFUSE(CL_INVALID_CONTEXT);
    cl_int status = count && lengths && binaries && *lengths && *binaries
                        ? check_devices(count, devices)
                        : CL_INVALID_VALUE;
    if (!status && !read_binary((struct bytes){(char *)*binaries, *lengths}, NULL).data)
        status = CL_INVALID_BINARY;
    for (cl_uint i = 0; statuses && i < count; i++) statuses[i] = status;
    if (status) return REFUSE(status);
    struct program *program = new_program(context);
    program->binary = copy_of((const char *)*binaries, *lengths);
    program->from_binary = true;
    return made(program, 0, error);
}

static handle create_built_in(handle context, cl_uint count, const handle *devices,
                              const char *names, cl_int *error) {
    (void)names;
    return REFUSE(!is(context, CONTEXT) ? CL_INVALID_CONTEXT : check_devices(count, devices) ?: CL_INVALID_VALUE);
}

static cl_int check_building(const struct program *program, cl_uint count, const handle *devices,
                             callback notify, void *data) {
    if (!is(program, PROGRAM)) return CL_INVALID_PROGRAM;
    if (program->kernels || program->status == CL_BUILD_IN_PROGRESS) return CL_INVALID_OPERATION;
    return data && !notify ? CL_INVALID_VALUE : check_devices(count, devices);
}

// May block.
static cl_int build_from(struct program *program, struct bytes recipe, const char *options,
                         callback notify, void *data) {
    drop(program->build);
    free(program->options);
    program->options = copy_of(options ?: "", strlen(options ?: "")).data;
    program->build = new_build(recipe);
    if (program->from_binary) {
        read_binary(program->binary, program->build);
    } else {
        free(program->binary.data);
        program->binary = (struct bytes){0};
    }
    program->status = CL_BUILD_IN_PROGRESS;
    cl_int status = run_build(program->build);
    program->status = status ? CL_BUILD_ERROR : CL_BUILD_SUCCESS;
    unlock();
    if (notify) ((void (*)(handle, void *))notify)(program, data);
    lock();
    return status;
}

static cl_int build_program(handle address, cl_uint count, const handle *devices,
                            const char *options, callback notify, void *data) {
    LOCKED;
    struct program *program = address;
    cl_int status = check_building(program, count, devices, notify, data);
    if (status) return status;
    struct bytes recipe, own = recipe_of(program);
    if (!program->source && !own.data) return CL_INVALID_OPERATION;
    FILE *out = program->source ? begin_recipe(&recipe, STEP_BUILD, options, 1)
                : binary_type(program) != CL_PROGRAM_BINARY_TYPE_EXECUTABLE
                    ? begin_recipe(&recipe, STEP_LINK, "", 1)
                    : writing(&recipe);
    if (program->source)
        put_word(out, program->source);
    else
        fwrite(own.data, 1, own.size, out);
    fclose(out);
    return build_from(program, recipe, options, notify, data);
}

static cl_int compile_program(handle address, cl_uint count, const handle *devices,
                              const char *options, cl_uint header_count, const handle *headers,
                              const char **names, callback notify, void *data) {
    LOCKED;
    struct program *program = address;
    cl_int status = check_building(program, count, devices, notify, data);
    if (status || !program->source) return status ?: CL_INVALID_OPERATION;
    if (!header_count != !headers || !header_count != !names) return CL_INVALID_VALUE;
    for (cl_uint i = 0; i < header_count; i++)
        if (!is(headers[i], PROGRAM)) return CL_INVALID_PROGRAM;
    struct bytes recipe;
    FILE *out = begin_recipe(&recipe, STEP_COMPILE, options, 1 + 2 * header_count);
    put_word(out, program->source);
    for (cl_uint i = 0; i < header_count; i++) {
        put_word(out, names[i]);
        put_word(out, ((struct program *)headers[i])->source);
    }
    fclose(out);
    return build_from(program, recipe, options, notify, data);
}

static handle link_program(handle context, cl_uint count, const handle *devices,
                           const char *options, cl_uint input_count, const handle *inputs,
                           callback notify, void *data, cl_int *error) {
    LOCKED;
    if (!is(context, CONTEXT)) return REFUSE(CL_INVALID_CONTEXT);
    cl_int status = !input_count || !inputs || (data && !notify) ? CL_INVALID_VALUE
                                                                 : check_devices(count, devices);
    for (cl_uint i = 0; i < input_count && !status; i++) {
        cl_uint type = is(inputs[i], PROGRAM) ? binary_type(inputs[i]) : 0;
        if (type != CL_PROGRAM_BINARY_TYPE_COMPILED_OBJECT &&
            type != CL_PROGRAM_BINARY_TYPE_LIBRARY)
            status = is(inputs[i], PROGRAM) ? CL_INVALID_OPERATION : CL_INVALID_PROGRAM;
    }
    if (status) return REFUSE(status);
    struct bytes recipe;
    FILE *out = begin_recipe(&recipe, STEP_LINK, options, input_count);
    for (cl_uint i = 0; i < input_count; i++)
        fwrite(recipe_of(inputs[i]).data, 1, recipe_of(inputs[i]).size, out);
    fclose(out);
    struct program *program = new_program(context);
    return made(program, build_from(program, recipe, options, notify, data), error);
}

static cl_int get_program_info(handle address, QUERY) {
    LOCKED;
    struct program *program = address;
    if (!is(program, PROGRAM)) return CL_INVALID_PROGRAM;
    struct build *build = program->status == CL_BUILD_SUCCESS ? program->build : NULL;
    if (build && !program->binary.data &&
        (name == CL_PROGRAM_BINARY_SIZES || name == CL_PROGRAM_BINARIES))
        program->binary = write_binary(build);
    switch (name) {
    case CL_PROGRAM_REFERENCE_COUNT: return ANSWER(cl_uint, program->object.references);
    case CL_PROGRAM_CONTEXT: return ANSWER(handle, program->object.context);
    case CL_PROGRAM_NUM_DEVICES: return ANSWER(cl_uint, 1);
    case CL_PROGRAM_DEVICES: return ANSWER(handle, &the_device);
    case CL_PROGRAM_SOURCE: return ANSWER_TEXT(program->source ?: "");
    case CL_PROGRAM_BINARY_SIZES: return ANSWER(size_t, program->binary.size);
    case CL_PROGRAM_BINARIES:
        if (value && size < sizeof(char *)) return CL_INVALID_VALUE;
        if (value && *(char **)value && program->binary.size)
            memcpy(*(char **)value, program->binary.data, program->binary.size);
        return answer(NULL, sizeof(char *), 0, NULL, used);
    case CL_PROGRAM_NUM_KERNELS:
    case CL_PROGRAM_KERNEL_NAMES:
        return build
                   ? drivers[build->first].cl->GetProgramInfo(build->real[build->first], QUERY_ARGS)
                   : CL_INVALID_PROGRAM_EXECUTABLE;
    default: return CL_INVALID_VALUE;
    }
}

static cl_int get_build_info(handle address, handle device, QUERY) {
    LOCKED;
    struct program *program = address;
    if (!is(program, PROGRAM)) return CL_INVALID_PROGRAM;
    if (device != &the_device) return CL_INVALID_DEVICE;
    int d = program->build ? program->build->first : NOWHERE;
    switch (name) {
    case CL_PROGRAM_BUILD_STATUS: return ANSWER(cl_int, program->status);
    case CL_PROGRAM_BUILD_OPTIONS: return ANSWER_TEXT(program->options ?: "");
    case CL_PROGRAM_BINARY_TYPE: return ANSWER(cl_uint, binary_type(program));
    case CL_PROGRAM_BUILD_LOG:
        return d == NOWHERE ? ANSWER_TEXT("")
                            : drivers[d].cl->GetProgramBuildInfo(program->build->real[d],
                                                                 drivers[d].device, QUERY_ARGS);
    default: return CL_INVALID_VALUE;
    }
}

static cl_int retain_program(handle program) {
    return retain_if(program, PROGRAM, CL_INVALID_PROGRAM);
}
static cl_int release_program(handle program) {
    return release_if(program, PROGRAM, CL_INVALID_PROGRAM);
}

void add_program_entries(void) {
    entries.CreateProgramWithSource = create_from_source;
    entries.CreateProgramWithBinary = create_from_binary;
    entries.CreateProgramWithBuiltInKernels = create_built_in;
    entries.BuildProgram = build_program;
    entries.CompileProgram = compile_program;
    entries.LinkProgram = link_program;
    entries.GetProgramInfo = get_program_info;
    entries.GetProgramBuildInfo = get_build_info;
    entries.RetainProgram = retain_program;
    entries.ReleaseProgram = release_program;
}
