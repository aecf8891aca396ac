// Kernels and launches. A launch keeps a copy of its arguments, to set them wherever it runs.
#include "platform.h"

// Versions of values count down, so that they never meet the serials of objects.
static uint64_t versions;

static int first_device(const struct kernel *kernel) { return kernel->function->build->first; }

static void destroy_kernel(void *address) {
    struct kernel *kernel = address;
    EACH_DRIVER(d) if (kernel->real[d]) drivers[d].cl->ReleaseKernel(kernel->real[d]);
    for (cl_uint i = 0; i < kernel->count; i++) free(kernel->arguments[i].value);
    free(kernel->applied);
    kernel->program->kernels--;
    drop(kernel->program);
}

static struct kernel *new_kernel(struct program *program, const char *name, cl_int *status) {
    static size_t largest_group;
    int d = program->build->first;
    const struct dispatch *cl = drivers[d].cl;
    handle real = cl->CreateKernel(program->build->real[d], name, status),
           device = drivers[d].device;
    if (!real) return NULL;
    cl_uint count = 0;
    cl->GetKernelInfo(real, CL_KERNEL_NUM_ARGS, sizeof count, &count, NULL);
    struct kernel *kernel = make(sizeof *kernel + count * sizeof *kernel->arguments, KERNEL,
                                 program->object.context, destroy_kernel);
    kernel->program = hold(program);
    kernel->function = function_of(program->build, name);
    kernel->real[d] = real;
    kernel->count = count;
    kernel->applied = allocate(driver_count * count * sizeof *kernel->applied);
    program->kernels++;
    if (!largest_group)
        entries.GetDeviceInfo(&the_device, CL_DEVICE_MAX_WORK_GROUP_SIZE, sizeof largest_group,
                              &largest_group, NULL);
    cl->GetKernelWorkGroupInfo(real, device, CL_KERNEL_WORK_GROUP_SIZE, sizeof(size_t),
                               &kernel->largest_group, NULL);
    cl->GetKernelWorkGroupInfo(real, device, CL_KERNEL_COMPILE_WORK_GROUP_SIZE,
                               sizeof kernel->required_group, kernel->required_group, NULL);
    kernel->largest_group = MIN(kernel->largest_group ?: largest_group, largest_group);
    return kernel;
}

static cl_int check_built(const struct program *program) {
    return !is(program, PROGRAM)                 ? CL_INVALID_PROGRAM
           : program->status != CL_BUILD_SUCCESS ? CL_INVALID_PROGRAM_EXECUTABLE
                                                 : 0;
}

static handle create_kernel(handle program, const char *name, cl_int *error) {
    LOCKED;
    cl_int status = check_built(program) ?: name ? 0 : CL_INVALID_VALUE;
    handle kernel = status ? NULL : new_kernel(program, name, &status);
    return made(kernel, status, error);
}

static cl_int create_kernels(handle program, cl_uint room, handle *kernels, cl_uint *count) {
    size_t size = 0;
    cl_int status = entries.GetProgramInfo(program, CL_PROGRAM_KERNEL_NAMES, 0, NULL, &size);
    if (status) return status;
    char *names = allocate(size + 1), *rest;
    entries.GetProgramInfo(program, CL_PROGRAM_KERNEL_NAMES, size, names, NULL);
    LOCKED;
    cl_uint found = 0;
    for (char *name = strtok_r(names, ";", &rest); name && !status;
         name = strtok_r(NULL, ";", &rest)) {
        if (kernels && found == room)
            status = CL_INVALID_VALUE;
        else if (!kernels || (kernels[found] = new_kernel(program, name, &status)))
            found++;
    }
    free(names);
    while (status && found) drop(kernels[--found]);
    if (count) *count = found;
    return status;
}

static cl_int set_argument(handle address, cl_uint index, size_t size, const void *value) {
    LOCKED;
    struct kernel *kernel = address;
    if (!is(kernel, KERNEL)) return CL_INVALID_KERNEL;
    if (index >= kernel->count) return CL_INVALID_ARG_INDEX;
    struct argument *argument = &kernel->arguments[index];
    struct object *object = NULL;
    if (value && size == sizeof object) memcpy(&object, value, size);
    if (object && is_enrolled(object)) {
        if (!argument->object && is(object, MEMORY) && !is_image((struct memory *)object)) {
            int d = first_device(kernel); // a driver judges whether a pointer belongs here
            cl_int status = drivers[d].cl->SetKernelArg(kernel->real[d], index, size, &(handle){0});
            if (status) return status;
            kernel->applied[d * kernel->count + index] = 0;
        }
        free(argument->value);
        *argument = (struct argument){object->serial, size, NULL, object};
        return 0;
    }
    bool alike = argument->version && !argument->object && size == argument->size &&
                 !value == !argument->value;
    if (alike && (!value || !memcmp(value, argument->value, size))) return 0;
    uint64_t version = --versions;
    if (!alike) { // a driver judges each new size
        int d = first_device(kernel);
        cl_int status = drivers[d].cl->SetKernelArg(kernel->real[d], index, size, value);
        if (status) return status;
        kernel->applied[d * kernel->count + index] = version;
        free(argument->value);
        argument->value = value ? allocate(size) : NULL;
    }
    if (value) memcpy(argument->value, value, size);
    *argument = (struct argument){version, size, argument->value, NULL};
    return 0;
}

// A constant table or a file that is mapped for reading, into which nothing may ever be copied.
static bool may_be_protected(const struct memory *root) {
    return root->flags & CL_MEM_READ_ONLY && root->flags & CL_MEM_USE_HOST_PTR;
}

static cl_int forward_launch(struct command *command, int d, handle queue, EVENTS) {
    const struct dispatch *cl = drivers[d].cl;
    const struct launch *launch = &command->launch;
    struct kernel *kernel = launch->kernel;
    cl_int status = 0;
    if (!kernel->real[d])
        kernel->real[d] =
            cl->CreateKernel(kernel->function->build->real[d], kernel->function->name, &status);
    uint64_t *applied = kernel->applied + d * kernel->count;
    for (cl_uint i = 0; i < kernel->count && !status; i++) {
        const struct argument *argument = &launch->arguments[i];
        if (applied[i] == argument->version) continue;
        handle real = NULL;
        if (is(argument->object, MEMORY))
            real = ((struct memory *)argument->object)->real[d];
        else if (argument->object)
            status = real_sampler((struct sampler *)argument->object, d, &real);
        if (!status)
            status = cl->SetKernelArg(kernel->real[d], i, argument->size,
                                      real ? &real : argument->value);
        applied[i] = status ? 0 : argument->version;
    }
    return status
               ?: cl->EnqueueNDRangeKernel(
                      queue, kernel->real[d], launch->dimensions,
                      launch->offset[0] | launch->offset[1] | launch->offset[2] ? launch->offset
                                                                                : NULL,
                      launch->global, launch->local[0] ? launch->local : NULL, EVENT_ARGS);
}

static cl_int check_sizes(const struct kernel *kernel, cl_uint dimensions, const size_t *global,
                          const size_t *local) {
    if (dimensions < 1 || dimensions > 3) return CL_INVALID_WORK_DIMENSION;
    if (!global) return CL_INVALID_GLOBAL_WORK_SIZE;
    double group = 1;
    for (cl_uint i = 0; local && i < dimensions; i++) {
        if (!local[i] || global[i] % local[i] ||
            (kernel->required_group[0] && local[i] != kernel->required_group[i]))
            return CL_INVALID_WORK_GROUP_SIZE;
        group *= local[i];
    }
    return group > kernel->largest_group ? CL_INVALID_WORK_GROUP_SIZE : 0;
}

static cl_int launch_kernel(handle queue, cl_uint type, struct kernel *kernel, cl_uint dimensions,
                            const size_t *offset, const size_t *global, const size_t *local,
                            EVENTS) {
    LOCKED;
    cl_int status = check_command(queue, waits, after);
    if (status || !is(kernel, KERNEL)) return status ?: CL_INVALID_KERNEL;
    if (kernel->object.context != ((struct object *)queue)->context) return CL_INVALID_CONTEXT;
    if ((status = check_sizes(kernel, dimensions, global, local))) return status;
    size_t extra = kernel->count * sizeof *kernel->arguments;
    cl_uint uses = 0;
    for (cl_uint i = 0; i < kernel->count; i++) {
        const struct argument *argument = &kernel->arguments[i];
        struct object *object = argument->object;
        if (!argument->version ||
            (object && (!is_enrolled(object) || object->serial != argument->version)))
            return CL_INVALID_KERNEL_ARGS;
        extra += argument->value ? argument->size : 0;
        uses += is(object, MEMORY);
    }
    double items = 1;
    for (cl_uint i = 0; i < dimensions; i++) items *= global[i];
    if (!items) return enqueue_marker(queue, CL_COMMAND_MARKER, false, EVENT_ARGS);
    struct command *command = new_command(queue, type, uses, extra, waits, after);
    struct launch *launch = &command->launch;
    *launch = (struct launch){hold(kernel), (struct argument *)command->extra, dimensions,
                              .items = items};
    for (cl_uint i = 0; i < dimensions; i++) {
        launch->offset[i] = offset ? offset[i] : 0;
        launch->global[i] = global[i];
        launch->local[i] = local ? local[i] : 0;
    }
    // Only analysis proves that a buffer is not written. Kernels do write to CL_MEM_READ_ONLY ones.
    const struct function *function = kernel->function;
    uint64_t read_only = function->analysed_arguments == kernel->count ? function->read_only : 0;
    char *values = (char *)(launch->arguments + kernel->count);
    for (cl_uint i = 0; i < kernel->count; i++, read_only >>= 1) {
        struct argument *argument = &launch->arguments[i];
        *argument = kernel->arguments[i];
        struct memory *memory = hold(argument->object);
        if (is(memory, MEMORY))
            add_use(command, memory, !(read_only & 1) && !may_be_protected(memory->root), false);
        if (argument->value)
            values = mempcpy(values, argument->value, argument->size),
            argument->value = values - argument->size;
    }
    command->forward = forward_launch;
    return submit(command, false, event);
}

static cl_int enqueue_range(handle queue, handle kernel, cl_uint dimensions, const size_t *offset,
                            const size_t *global, const size_t *local, EVENTS) {
    return launch_kernel(queue, CL_COMMAND_NDRANGE_KERNEL, kernel, dimensions, offset, global,
                         local, EVENT_ARGS);
}

static cl_int enqueue_task(handle queue, handle kernel, EVENTS) {
    const size_t one = 1;
    return launch_kernel(queue, CL_COMMAND_TASK, kernel, 1, NULL, &one, &one, EVENT_ARGS);
}

static cl_int get_kernel_info(handle address, QUERY) {
    LOCKED;
    struct kernel *kernel = address;
    if (!is(kernel, KERNEL)) return CL_INVALID_KERNEL;
    switch (name) {
    case CL_KERNEL_FUNCTION_NAME: return ANSWER_TEXT(kernel->function->name);
    case CL_KERNEL_NUM_ARGS: return ANSWER(cl_uint, kernel->count);
    case CL_KERNEL_REFERENCE_COUNT: return ANSWER(cl_uint, kernel->object.references);
    case CL_KERNEL_CONTEXT: return ANSWER(handle, kernel->object.context);
    case CL_KERNEL_PROGRAM: return ANSWER(handle, kernel->program);
    case CL_KERNEL_ATTRIBUTES:
        return drivers[first_device(kernel)].cl->GetKernelInfo(kernel->real[first_device(kernel)],
                                                               QUERY_ARGS);
    default: return CL_INVALID_VALUE;
    }
}

// A launch that another device's build of the kernel cannot take is kept off that device.
static cl_int get_group_info(handle address, handle device, QUERY) {
    LOCKED;
    struct kernel *kernel = address;
    if (!is(kernel, KERNEL)) return CL_INVALID_KERNEL;
    if (device && device != &the_device) return CL_INVALID_DEVICE;
    if (name == CL_KERNEL_WORK_GROUP_SIZE) return ANSWER(size_t, kernel->largest_group);
    int d = first_device(kernel);
    return drivers[d].cl->GetKernelWorkGroupInfo(kernel->real[d], drivers[d].device, QUERY_ARGS);
}

static cl_int get_argument_info(handle address, cl_uint index, QUERY) {
    LOCKED;
    struct kernel *kernel = address;
    if (!is(kernel, KERNEL)) return CL_INVALID_KERNEL;
    return drivers[first_device(kernel)].cl->GetKernelArgInfo(kernel->real[first_device(kernel)],
                                                              index, QUERY_ARGS);
}

static cl_int retain_kernel(handle kernel) { return retain_if(kernel, KERNEL, CL_INVALID_KERNEL); }
static cl_int release_kernel(handle kernel) {
    return release_if(kernel, KERNEL, CL_INVALID_KERNEL);
}

void add_kernel_entries(void) {
    entries.CreateKernel = create_kernel;
    entries.CreateKernelsInProgram = create_kernels;
    entries.SetKernelArg = set_argument;
    entries.GetKernelInfo = get_kernel_info;
    entries.GetKernelWorkGroupInfo = get_group_info;
    entries.GetKernelArgInfo = get_argument_info;
    entries.EnqueueNDRangeKernel = enqueue_range;
    entries.EnqueueTask = enqueue_task;
    entries.RetainKernel = retain_kernel;
    entries.ReleaseKernel = release_kernel;
}
