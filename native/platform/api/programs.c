// Programs: their sources and binaries, and building, compiling and linking them.
#include "api.h"

static struct text recipe_of(const struct program *program) {
    if (program->status == CL_BUILD_SUCCESS) return program->build->recipe;
    return program->is_from_binary ? recipe_in(program->binary) : (struct text){0};
}

static cl_uint binary_type(const struct program *program) {
    struct text recipe = recipe_of(program);
    if (!recipe.data) return CL_PROGRAM_BINARY_TYPE_NONE;
    if (is_step(recipe, STEP_COMPILE)) return CL_PROGRAM_BINARY_TYPE_COMPILED_OBJECT;
    return strstr(options_of(recipe), "-create-library") ? CL_PROGRAM_BINARY_TYPE_LIBRARY
                                                         : CL_PROGRAM_BINARY_TYPE_EXECUTABLE;
}

LOCKED static void destroy_program(void *address) {
    struct program *program = address;
    drop(program->build);
    free(program->source), free(program->options), discard(&program->binary);
}

LOCKED static struct program *new_program(cl_context context) {
    struct program *program = make(sizeof *program, PROGRAM, context, destroy_program);
    program->status = CL_BUILD_NONE;
    return program;
}

static cl_program create_from_source(cl_context context, cl_uint count, const char **texts,
                                     const size_t *lengths, cl_int *error) {
    if (!is(context, CONTEXT)) return REFUSE(CL_INVALID_CONTEXT);
    if (!count || !texts) return REFUSE(CL_INVALID_VALUE);
    for (cl_uint i = 0; i < count; i++)
        if (!texts[i]) return REFUSE(CL_INVALID_VALUE);
    struct text source = {0};
    for (cl_uint i = 0; i < count; i++)
        put(&source, texts[i],
            lengths && lengths[i] ? strnlen(texts[i], lengths[i]) : strlen(texts[i]));
    ENTER;
    struct program *program = new_program(context);
    program->source = source.data;
    return made(program, 0, error);
}

static cl_program create_from_binary(cl_context context, cl_uint count, const cl_device_id *devices,
                                     const size_t *lengths, const unsigned char **binaries,
                                     cl_int *statuses, cl_int *error) {
    ENTER;
    if (!is(context, CONTEXT)) return REFUSE(CL_INVALID_CONTEXT);
    cl_int status = count && lengths && binaries && *lengths && *binaries
                        ? check_devices(count, devices)
                        : CL_INVALID_VALUE;
    if (!status && !recipe_in((struct text){(char *)*binaries, *lengths, 0}).data)
        status = CL_INVALID_BINARY;
    for (cl_uint i = 0; statuses && i < count; i++) statuses[i] = status;
    if (status) return REFUSE(status);
    struct program *program = new_program(context);
    put(&program->binary, *binaries, *lengths);
    program->is_from_binary = true;
    return made(program, 0, error);
}

static cl_program create_built_in(cl_context context, cl_uint count, const cl_device_id *devices,
                                  const char *names, cl_int *error) {
    (void)names;
    return REFUSE(!is(context, CONTEXT) ? CL_INVALID_CONTEXT : check_devices(count, devices) ?: CL_INVALID_VALUE);
}

static cl_int check_building(const struct program *program, cl_uint count,
                             const cl_device_id *devices, program_callback notify, void *data) {
    if (!program) return CL_INVALID_PROGRAM;
    if (program->kernels || program->status == CL_BUILD_IN_PROGRESS) return CL_INVALID_OPERATION;
    return data && !notify ? CL_INVALID_VALUE : check_devices(count, devices);
}

// Takes over the recipe. A source's headers are captured now, since they may change or go.
YIELDS static cl_int build_from(struct program *program, struct text recipe, const char *options,
                                program_callback notify, void *data) {
    guard_exit();
    drop(program->build), program->build = NULL;
    free(program->options), program->options = copy_of(options ?: "");
    if (!program->is_from_binary) discard(&program->binary);
    program->status = CL_BUILD_IN_PROGRESS;
    bool may_move = !program->source || !needs_gathering(recipe) || gather(&recipe);
    program->build = build_of(recipe);
    discard(&recipe);
    cl_int status = run_build(program->build, may_move);
    program->status = status ? CL_BUILD_ERROR : CL_BUILD_SUCCESS;
    pump();
    unlock();
    if (notify) notify((cl_program)program, data);
    lock();
    return status;
}

static cl_int build_program(cl_program handle, cl_uint count, const cl_device_id *devices,
                            const char *options, program_callback notify, void *data) {
    ENTER;
    struct program *program = AS(PROGRAM, handle);
    cl_int status = check_building(program, count, devices, notify, data);
    if (status) return status;
    struct text recipe = {0}, own = recipe_of(program);
    if (program->source) {
        recipe = new_recipe(STEP_BUILD, options, 1);
        put_word(&recipe, program->source);
    } else if (own.data) {
        if (binary_type(program) != CL_PROGRAM_BINARY_TYPE_EXECUTABLE)
            recipe = new_recipe(STEP_LINK, "", 1);
        put(&recipe, own.data, own.size);
    }
    return recipe.data ? build_from(program, recipe, options, notify, data) : CL_INVALID_OPERATION;
}

static cl_int compile_program(cl_program handle, cl_uint count, const cl_device_id *devices,
                              const char *options, cl_uint header_count, const cl_program *headers,
                              const char **names, program_callback notify, void *data) {
    ENTER;
    struct program *program = AS(PROGRAM, handle);
    cl_int status = check_building(program, count, devices, notify, data);
    if (status || !program->source) return status ?: CL_INVALID_OPERATION;
    if (!header_count != !headers || !header_count != !names) return CL_INVALID_VALUE;
    for (cl_uint i = 0; i < header_count; i++)
        if (!is(headers[i], PROGRAM)) return CL_INVALID_PROGRAM;
    struct text recipe = new_recipe(STEP_COMPILE, options, 1 + 2 * (size_t)header_count);
    put_word(&recipe, program->source);
    for (cl_uint i = 0; i < header_count; i++)
        put_word(&recipe, names[i]), put_word(&recipe, ((struct program *)headers[i])->source);
    return build_from(program, recipe, options, notify, data);
}

static cl_program link_program(cl_context context, cl_uint count, const cl_device_id *devices,
                               const char *options, cl_uint input_count, const cl_program *inputs,
                               program_callback notify, void *data, cl_int *error) {
    ENTER;
    if (!is(context, CONTEXT)) return REFUSE(CL_INVALID_CONTEXT);
    cl_int status = !input_count || !inputs || (data && !notify) ? CL_INVALID_VALUE
                                                                 : check_devices(count, devices);
    struct text recipe = new_recipe(STEP_LINK, options, input_count);
    for (cl_uint i = 0; i < input_count && !status; i++) {
        const struct program *input = AS(PROGRAM, inputs[i]);
        cl_uint type = input ? binary_type(input) : 0;
        if (type == CL_PROGRAM_BINARY_TYPE_COMPILED_OBJECT ||
            type == CL_PROGRAM_BINARY_TYPE_LIBRARY)
            put(&recipe, recipe_of(input).data, recipe_of(input).size);
        else
            status = input ? CL_INVALID_OPERATION : CL_INVALID_PROGRAM;
    }
    if (!status && !recipe_at(recipe.data, recipe.data + recipe.size).data)
        status = CL_OUT_OF_RESOURCES;
    if (status) return discard(&recipe), REFUSE(status);
    struct program *program = new_program(context);
    return made(program, build_from(program, recipe, options, notify, data), error);
}

YIELDS static cl_int ask_first_device(struct build *build, bool of_build, QUERY) {
    int d = build->first;
    cl_program real = build->real[d];
    hold(build);
    unlock();
    cl_int status = of_build ? cl(d)->GetProgramBuildInfo(real, drivers[d].device, QUERY_ARGS)
                             : cl(d)->GetProgramInfo(real, QUERY_ARGS);
    lock();
    drop(build);
    return status;
}

static cl_int get_program_info(cl_program handle, QUERY) {
    ENTER;
    struct program *program = AS(PROGRAM, handle);
    if (!program) return CL_INVALID_PROGRAM;
    struct build *build = program->status == CL_BUILD_SUCCESS ? program->build : NULL;
    if (build && !program->binary.data &&
        (name == CL_PROGRAM_BINARY_SIZES || name == CL_PROGRAM_BINARIES))
        program->binary = binary_of(build->recipe);
    switch (name) {
    case CL_PROGRAM_REFERENCE_COUNT: return ANSWER(cl_uint, program->object.references);
    case CL_PROGRAM_CONTEXT: return ANSWER(void *, program->object.owner);
    case CL_PROGRAM_NUM_DEVICES: return ANSWER(cl_uint, 1);
    case CL_PROGRAM_DEVICES: return ANSWER(void *, &the_device);
    case CL_PROGRAM_SOURCE: return ANSWER_TEXT(program->source ?: "");
    case CL_PROGRAM_BINARY_SIZES: return ANSWER(size_t, program->binary.size);
    case CL_PROGRAM_BINARIES:
        if (value && size < sizeof(char *)) return CL_INVALID_VALUE;
        if (value && *(char **)value && program->binary.size)
            memcpy(*(char **)value, program->binary.data, program->binary.size);
        return answer(NULL, sizeof(char *), 0, NULL, used);
    case CL_PROGRAM_NUM_KERNELS:
    case CL_PROGRAM_KERNEL_NAMES:
        return build ? ask_first_device(build, false, QUERY_ARGS) : CL_INVALID_PROGRAM_EXECUTABLE;
    default: return CL_INVALID_VALUE;
    }
}

static cl_int get_build_info(cl_program handle, cl_device_id device, QUERY) {
    ENTER;
    struct program *program = AS(PROGRAM, handle);
    if (!program) return CL_INVALID_PROGRAM;
    if (check_devices(1, &device)) return CL_INVALID_DEVICE;
    struct build *build = program->build;
    switch (name) {
    case CL_PROGRAM_BUILD_STATUS: return ANSWER(cl_int, program->status);
    case CL_PROGRAM_BUILD_OPTIONS: return ANSWER_TEXT(program->options ?: "");
    case CL_PROGRAM_BINARY_TYPE: return ANSWER(cl_uint, binary_type(program));
    case CL_PROGRAM_BUILD_LOG:
        return build && build->first != NOWHERE ? ask_first_device(build, true, QUERY_ARGS)
                                                : ANSWER_TEXT("");
    default: return CL_INVALID_VALUE;
    }
}

COUNTED(cl_program, PROGRAM, CL_INVALID_PROGRAM)

void add_program_entries(void) {
    entries.CreateProgramWithSource = create_from_source;
    entries.CreateProgramWithBinary = create_from_binary;
    entries.CreateProgramWithBuiltInKernels = create_built_in;
    entries.BuildProgram = build_program;
    entries.CompileProgram = compile_program;
    entries.LinkProgram = link_program;
    entries.GetProgramInfo = get_program_info;
    entries.GetProgramBuildInfo = get_build_info;
    entries.RetainProgram = retain_cl_program;
    entries.ReleaseProgram = release_cl_program;
}
