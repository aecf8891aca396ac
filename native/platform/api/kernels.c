// Kernels, their arguments and their launches.
#include "api.h"

struct kernel {
    struct object object;
    struct program *program;
    struct function *function;
    struct argument arguments[];
};

LOCKED static void destroy_kernel(void *address) {
    struct kernel *kernel = address;
    for (cl_uint i = 0; i < kernel->function->argument_count; i++) free(kernel->arguments[i].value);
    kernel->program->kernels--;
    drop(kernel->program);
}

YIELDS static struct kernel *new_kernel(struct program *program, const char *name, cl_int *status) {
    struct function *function = function_of(program->build, name);
    program->kernels++; // which keeps it from being built again meanwhile
    if ((*status = describe(function))) return program->kernels--, NULL;
    struct kernel *kernel =
        make(sizeof *kernel + function->argument_count * sizeof *kernel->arguments, KERNEL,
             program->object.owner, destroy_kernel);
    kernel->program = hold(program), kernel->function = function;
    return kernel;
}

static cl_kernel create_kernel(cl_program handle, const char *name, cl_int *error) {
    ENTER;
    struct program *program = AS(PROGRAM, handle);
    if (!program) return REFUSE(CL_INVALID_PROGRAM);
    if (program->status != CL_BUILD_SUCCESS) return REFUSE(CL_INVALID_PROGRAM_EXECUTABLE);
    cl_int status = CL_INVALID_VALUE;
    struct kernel *kernel = name ? new_kernel(program, name, &status) : NULL;
    return made(kernel, status, error);
}

static cl_int create_kernels(cl_program program, cl_uint room, cl_kernel *kernels, cl_uint *count) {
    size_t size = 0;
    cl_int status = entries.GetProgramInfo(program, CL_PROGRAM_KERNEL_NAMES, 0, NULL, &size);
    if (status) return status;
    char *names = allocate(size + 1), *rest;
    status = entries.GetProgramInfo(program, CL_PROGRAM_KERNEL_NAMES, size, names, NULL);
    ENTER;
    cl_uint found = 0;
    for (char *name = strtok_r(names, ";", &rest); name && !status;
         name = strtok_r(NULL, ";", &rest)) {
        if (kernels && found == room)
            status = CL_INVALID_VALUE;
        else if (!kernels ||
                 (kernels[found] = (cl_kernel)new_kernel((void *)program, name, &status)))
            found++;
    }
    free(names);
    while (status && found) drop(kernels[--found]);
    if (count) *count = found;
    return status;
}

// An argument is only bytes. Those that are the address of a living buffer, image or sampler are
// taken for it: a driver need not keep argument types for linked or loaded programs.
static cl_int set_argument(cl_kernel handle, cl_uint index, size_t size, const void *value) {
    ENTER;
    struct kernel *kernel = AS(KERNEL, handle);
    if (!kernel) return CL_INVALID_KERNEL;
    if (index >= kernel->function->argument_count) return CL_INVALID_ARG_INDEX;
    if (!size) return CL_INVALID_ARG_SIZE;
    struct argument *argument = &kernel->arguments[index];
    struct object *object = NULL;
    if (value && size == sizeof object) memcpy(&object, value, size);
    if (object && !is((object = enrolled_at(object)), MEMORY) && !is(object, SAMPLER))
        object = NULL;
    bool is_alike = argument->version && !argument->object && !object && size == argument->size &&
                    !value == !argument->value;
    if (is_alike && (!value || !memcmp(value, argument->value, size))) return 0;
    cl_int status =
        judge_argument(kernel->function, index, (struct argument){0, size, (void *)value, object});
    if (status) return status;
    if (!is_alike)
        free(argument->value), argument->value = value && !object ? allocate(size) : NULL;
    if (argument->value) memcpy(argument->value, value, size);
    *argument =
        (struct argument){object ? object->serial : new_serial(), size, argument->value, object};
    return 0;
}

// A driver may run a larger group than it reports for the kernel, so that is left to it.
static cl_int check_sizes(const struct function *function, cl_uint dimensions, const size_t *offset,
                          const size_t *global, const size_t *local, struct sizes *sizes) {
    if (dimensions < 1 || dimensions > 3) return CL_INVALID_WORK_DIMENSION;
    if (!global) return CL_INVALID_GLOBAL_WORK_SIZE;
    const size_t *required = function->required_group;
    double group = 1;
    *sizes = (struct sizes){.dimensions = dimensions};
    for (cl_uint i = 0; i < dimensions; i++) {
        size_t width = local ? local[i] : required[i] ?: 1;
        if (offset && offset[i] + global[i] < global[i]) return CL_INVALID_GLOBAL_OFFSET;
        if (!width || global[i] % width || (*required && width != required[i]))
            return CL_INVALID_WORK_GROUP_SIZE;
        sizes->global[i] = global[i], sizes->local[i] = local ? width : 0, group *= width;
        sizes->offset[i] = offset ? offset[i] : 0;
    }
    for (cl_uint i = dimensions; i < 3; i++)
        if (required[i] > 1) return CL_INVALID_WORK_GROUP_SIZE;
    if (*required) return 0;
    if (group > limits.largest_group) return CL_INVALID_WORK_GROUP_SIZE;
    for (cl_uint i = 0; i < dimensions; i++)
        if (sizes->local[i] > limits.largest_sizes[i]) return CL_INVALID_WORK_ITEM_SIZE;
    return 0;
}

static cl_int launch_kernel(cl_command_queue queue, cl_uint type, cl_kernel handle,
                            cl_uint dimensions, const size_t *offset, const size_t *global,
                            const size_t *local, EVENTS) {
    ENTER;
    struct kernel *kernel = AS(KERNEL, handle);
    struct sizes sizes;
    cl_int status = check_command(queue, waits, after);
    if (status || !kernel) return status ?: CL_INVALID_KERNEL;
    if (kernel->object.owner != ((struct object *)queue)->owner) return CL_INVALID_CONTEXT;
    if ((status = check_sizes(kernel->function, dimensions, offset, global, local, &sizes)))
        return status;
    for (cl_uint i = 0; i < kernel->function->argument_count; i++) {
        const struct argument *argument = &kernel->arguments[i];
        struct object *object = argument->object;
        if (!argument->version ||
            (object && (!enrolled_at(object) || object->serial != argument->version)))
            return CL_INVALID_KERNEL_ARGS;
    }
    for (cl_uint i = 0; i < dimensions; i++)
        if (!global[i]) return enqueue_marker(queue, type, false, EVENT_ARGS);
    struct command *command = new_launch((void *)queue, type, kernel->function, kernel->arguments,
                                         &sizes, waits, (void *)after);
    return submit(command, false, event);
}

static cl_int enqueue_range(cl_command_queue queue, cl_kernel kernel, cl_uint dimensions,
                            const size_t *offset, const size_t *global, const size_t *local,
                            EVENTS) {
    return launch_kernel(queue, CL_COMMAND_NDRANGE_KERNEL, kernel, dimensions, offset, global,
                         local, EVENT_ARGS);
}

static cl_int enqueue_task(cl_command_queue queue, cl_kernel kernel, EVENTS) {
    const size_t one = 1;
    return launch_kernel(queue, CL_COMMAND_TASK, kernel, 1, NULL, &one, &one, EVENT_ARGS);
}

// These ask the first device, whose real kernel never changes.
#define FIRST_REAL(kernel, d) ((kernel)->function->on[d = (kernel)->function->build->first].real)

static cl_int get_kernel_info(cl_kernel handle, QUERY) {
    struct kernel *kernel = AS(KERNEL, handle);
    if (!kernel) return CL_INVALID_KERNEL;
    int d;
    cl_kernel real = FIRST_REAL(kernel, d);
    if (name == CL_KERNEL_ATTRIBUTES) return cl(d)->GetKernelInfo(real, QUERY_ARGS);
    ENTER;
    switch (name) {
    case CL_KERNEL_FUNCTION_NAME: return ANSWER_TEXT(kernel->function->name);
    case CL_KERNEL_NUM_ARGS: return ANSWER(cl_uint, kernel->function->argument_count);
    case CL_KERNEL_REFERENCE_COUNT: return ANSWER(cl_uint, kernel->object.references);
    case CL_KERNEL_CONTEXT: return ANSWER(void *, kernel->object.owner);
    case CL_KERNEL_PROGRAM: return ANSWER(void *, kernel->program);
    default: return CL_INVALID_VALUE;
    }
}

// A launch that another device's build of the kernel cannot take is kept off that device.
static cl_int get_group_info(cl_kernel handle, cl_device_id device, QUERY) {
    struct kernel *kernel = AS(KERNEL, handle);
    if (!kernel) return CL_INVALID_KERNEL;
    if (device && check_devices(1, &device)) return CL_INVALID_DEVICE;
    const struct function *function = kernel->function;
    const size_t *required = function->required_group;
    if (name == CL_KERNEL_WORK_GROUP_SIZE) {
        size_t limit = MAX(limits.stated_group, required[0] * required[1] * required[2]);
        return ANSWER(size_t, MIN(function->largest_group ?: limit, limit));
    }
    if (name == CL_KERNEL_LOCAL_MEM_SIZE) {
        cl_ulong bytes = function->local_bytes;
        for (cl_uint i = 0; i < function->argument_count; i++) {
            const struct argument *argument = &kernel->arguments[i];
            bytes += argument->value || argument->object ? 0 : argument->size;
        }
        return ANSWER(cl_ulong, bytes);
    }
    int d;
    cl_kernel real = FIRST_REAL(kernel, d);
    return cl(d)->GetKernelWorkGroupInfo(real, drivers[d].device, QUERY_ARGS);
}

static cl_int get_argument_info(cl_kernel handle, cl_uint index, QUERY) {
    struct kernel *kernel = AS(KERNEL, handle);
    if (!kernel) return CL_INVALID_KERNEL;
    if (index >= kernel->function->argument_count) return CL_INVALID_ARG_INDEX;
    if (name < CL_KERNEL_ARG_ADDRESS_QUALIFIER || name > CL_KERNEL_ARG_NAME)
        return CL_INVALID_VALUE;
    int d;
    cl_kernel real = FIRST_REAL(kernel, d);
    size_t needed = 0;
    cl_int status = cl(d)->GetKernelArgInfo(real, index, name, 0, NULL, &needed);
    if (status || (value && size < needed)) return status ?: CL_INVALID_VALUE;
    return cl(d)->GetKernelArgInfo(real, index, QUERY_ARGS);
}

COUNTED(cl_kernel, KERNEL, CL_INVALID_KERNEL)

void add_kernel_entries(void) {
    entries.CreateKernel = create_kernel;
    entries.CreateKernelsInProgram = create_kernels;
    entries.SetKernelArg = set_argument;
    entries.GetKernelInfo = get_kernel_info;
    entries.GetKernelWorkGroupInfo = get_group_info;
    entries.GetKernelArgInfo = get_argument_info;
    entries.EnqueueNDRangeKernel = enqueue_range;
    entries.EnqueueTask = enqueue_task;
    entries.RetainKernel = retain_cl_kernel;
    entries.ReleaseKernel = release_cl_kernel;
}
