// What starpu_side.py asks of StarPU: empty tasks, and OpenCL kernels with a model of their times.

#define CL_TARGET_OPENCL_VERSION 120
#include <starpu.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_ARGS = 8 };

struct kernel {
    struct starpu_codelet codelet;
    struct starpu_perfmodel model;
    cl_kernel built[STARPU_MAXOPENCLDEVS];
};

// An argument is an array if it has a handle, and otherwise these four bytes.
struct launch {
    struct kernel *kernel;
    size_t dimensions, global[3], local[3], count;
    starpu_data_handle_t handles[MAX_ARGS];
    unsigned scalars[MAX_ARGS];
};

static struct starpu_opencl_program program;

static void check(int status) {
    if (status) abort();
}

static void nothing(void **buffers, void *arg) { (void)buffers, (void)arg; }

static void enqueue(void **buffers, void *arg) {
    struct launch *launch = arg;
    int device = starpu_worker_get_devid(starpu_worker_get_id());
    cl_kernel *kernel = &launch->kernel->built[device];
    cl_command_queue queue;
    if (!*kernel)
        check(starpu_opencl_load_kernel(kernel, &queue, &program, launch->kernel->codelet.name, device));
    starpu_opencl_get_queue(device, &queue);
    for (size_t i = 0; i < launch->count; i++) {
        if (launch->handles[i]) {
            cl_mem memory = (cl_mem)STARPU_VECTOR_GET_DEV_HANDLE(*buffers++);
            check(clSetKernelArg(*kernel, i, sizeof memory, &memory));
        } else {
            check(clSetKernelArg(*kernel, i, sizeof(unsigned), &launch->scalars[i]));
        }
    }
    check(clEnqueueNDRangeKernel(queue, *kernel, launch->dimensions, NULL, launch->global,
                                 launch->local[0] ? launch->local : NULL, 0, NULL, NULL));
    check(clFinish(queue));
}

int start(const char *source) {
    check(starpu_init(NULL));
    if (source) check(starpu_opencl_load_opencl_from_string(source, &program, ""));
    return starpu_opencl_worker_get_count();
}

void empty_tasks(int count, int wait) {
    static struct starpu_perfmodel model = {.type = STARPU_HISTORY_BASED, .symbol = "empty"};
    static struct starpu_codelet codelet = {
        .cpu_funcs = {nothing}, .nbuffers = 1, .modes = {STARPU_RW}, .model = &model};
    float value = 0;
    starpu_data_handle_t handle;
    starpu_variable_data_register(&handle, STARPU_MAIN_RAM, (uintptr_t)&value, sizeof value);
    for (int i = 0; i < count; i++) {
        check(starpu_task_insert(&codelet, STARPU_RW, handle, STARPU_TASK_SYNCHRONOUS, wait, 0));
    }
    starpu_data_unregister(handle);
}

struct kernel *new_kernel(const char *name) {
    struct kernel *kernel = calloc(1, sizeof *kernel);
    kernel->model.type = STARPU_HISTORY_BASED;
    kernel->model.symbol = kernel->codelet.name = strdup(name);
    kernel->codelet.model = &kernel->model;
    kernel->codelet.opencl_funcs[0] = enqueue;
    kernel->codelet.nbuffers = STARPU_VARIABLE_NBUFFERS;
    return kernel;
}

starpu_data_handle_t new_array(void *bytes, size_t count) {
    starpu_data_handle_t handle;
    starpu_vector_data_register(&handle, STARPU_MAIN_RAM, (uintptr_t)bytes, count, 1);
    return handle;
}

// The first argument is the output.
void submit(struct launch *launch) {
    struct starpu_task *task = starpu_task_create();
    task->cl = &launch->kernel->codelet;
    task->cl_arg = launch;
    for (size_t i = 0; i < launch->count; i++) {
        if (launch->handles[i]) {
            task->handles[task->nbuffers] = launch->handles[i];
            task->modes[task->nbuffers++] = i ? STARPU_R : STARPU_RW;
        }
    }
    check(starpu_task_submit(task));
}
