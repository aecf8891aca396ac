// Simulated discrete GPUs, as an OpenCL driver. A real CPU driver computes the results. This adds
// what it lacks: cards with an identity, memory that runs out, an engine each for uploads, kernels
// and downloads that takes simulated time, a clock of their own, limits and failures.
//
// Its objects are the real driver's. Each begins with a dispatch table, which this replaces.
//
// fake_gpu.py builds it. The settings live in the file named by FAKE_GPU_SETTINGS, so that they
// can change while programs run.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>

#include "../native/opencl.h"

enum { CARDS = 4, MOST = 256, EVENT_SLOTS = 1 << 13 };
enum engine { UPLOAD, COMPUTE, DOWNLOAD, ENGINES };

// As `Card` and `Settings` in fake_gpu.py.
struct card {
    int64_t memory, taken, broken, wrong, platform, anonymous, exclusive, group_limit, deaf;
    double launch_seconds, item_seconds, byte_seconds, jitter_seconds, clock_rate, free_seconds;
    int64_t used, launches, uploaded, downloaded, pinned, overlapped, contexts, waits;
    char rejected[64];
};
static struct settings {
    int64_t count, calls, fail_call, commands, fail_command;
    char platform_name[64], real_library[1024];
    struct card cards[CARDS];
} * settings;

static struct dispatch table;
static const struct dispatch *below;
static const struct dispatch *platforms[CARDS], *devices[CARDS]; // each points to `table`
static cl_platform_id real_platform;
static cl_device_id real_device;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER, engines[CARDS][ENGINES];
static int64_t used[CARDS];

#define ADD(variable, amount) __atomic_add_fetch(&(variable), amount, __ATOMIC_SEQ_CST)
#define FAILS (ADD(settings->calls, 1) == settings->fail_call)

static int index_in(const struct dispatch **array, const void *item) {
    uintptr_t index = ((uintptr_t)item - (uintptr_t)array) / sizeof *array;
    return index < CARDS ? (int)index : -1;
}

static void *adopt(void *object) {
    if (object) *(const struct dispatch **)object = &table;
    return object;
}

static void *refuse(cl_int status, cl_int *error) {
    if (error) *error = status;
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

// Identity

static cl_int get_platform_ids(cl_uint room, cl_platform_id *list, cl_uint *count) {
    cl_uint own = 0;
    for (int i = 0; i < settings->count; i++)
        if (settings->cards[i].platform >= own) own = settings->cards[i].platform + 1;
    for (cl_uint i = 0; list && i < room && i < own; i++) list[i] = (void *)&platforms[i];
    if (count) *count = own;
    return 0;
}

static cl_int get_platform_info(cl_platform_id platform, QUERY) {
    (void)platform;
    if (name == CL_PLATFORM_NAME) return ANSWER_TEXT(settings->platform_name);
    if (name == CL_PLATFORM_EXTENSIONS) return ANSWER_TEXT("cl_khr_icd");
    return below->GetPlatformInfo(real_platform, QUERY_ARGS);
}

// Under NVIDIA's name or beside its NVML, it shows only the cards in CUDA_VISIBLE_DEVICES.
static cl_int get_device_ids(cl_platform_id platform, cl_bitfield type, cl_uint room,
                             cl_device_id *list, cl_uint *count) {
    char words[MOST], *rest = words;
    int is_nvidias = strstr(settings->platform_name, "NVIDIA") || getenv("FAKE_NVML");
    snprintf(words, MOST, "%s", (is_nvidias ? getenv("CUDA_VISIBLE_DEVICES") : NULL) ?: "0,1,2,3");
    cl_uint found = 0;
    for (char *word; type & (CL_DEVICE_TYPE_GPU | 1) && (word = strsep(&rest, ",")) && *word;) {
        int card = strncmp(word, "GPU-", 4) ? atoi(word) : word[5] - '1';
        if (card < 0 || card >= settings->count) continue;
        if (settings->cards[card].platform != index_in(platforms, platform)) continue;
        if (list && found < room) list[found] = (void *)&devices[card];
        found++;
    }
    if (count) *count = found;
    return found ? 0 : CL_DEVICE_NOT_FOUND;
}

// Like NVIDIA's, it has no cl_khr_fp16.
#define EXTENSIONS                                                                                 \
    "cl_khr_fp64 cl_khr_byte_addressable_store cl_khr_global_int32_base_atomics "                  \
    "cl_khr_global_int32_extended_atomics cl_khr_local_int32_base_atomics "                        \
    "cl_khr_local_int32_extended_atomics"

static cl_int get_device_info(cl_device_id device, QUERY) {
    int card = index_in(devices, device);
    struct card *own = &settings->cards[card];
    switch (name) {
    case CL_DEVICE_TYPE: return ANSWER(cl_bitfield, CL_DEVICE_TYPE_GPU);
    case CL_DEVICE_NAME: return ANSWER_TEXT("Simulated GPU");
    case CL_DEVICE_PLATFORM: return ANSWER(void *, &platforms[own->platform]);
    case CL_DEVICE_HOST_UNIFIED_MEMORY: return ANSWER(cl_uint, 0);
    case CL_DEVICE_GLOBAL_MEM_SIZE:
    case CL_DEVICE_MAX_MEM_ALLOC_SIZE: return ANSWER(cl_ulong, own->memory);
    case CL_DEVICE_EXTENSIONS:
        if (own->anonymous) return ANSWER_TEXT(EXTENSIONS);
        return ANSWER_TEXT(EXTENSIONS " cl_khr_device_uuid cl_khr_pci_bus_info");
    case CL_DEVICE_UUID_KHR: return answer((char[16]){card + 1}, 16, size, value, used);
    case CL_DEVICE_PCI_BUS_INFO_KHR:
        return answer((cl_uint[4]){0, 0x10 + card}, 16, size, value, used);
    case CL_DEVICE_MAX_WORK_GROUP_SIZE:
        if (own->group_limit) return ANSWER(size_t, own->group_limit);
    }
    return below->GetDeviceInfo(real_device, QUERY_ARGS);
}

static cl_int keep_device(cl_device_id device) { return (void)device, 0; }

// Contexts, programs and memory

static struct owner {
    const void *object;
    int card;
    context_callback notify;
    void *data;
    struct owner *next;
} * owners; // of contexts and queues, the latest first

static void *own(void *object, struct owner like) {
    struct owner *owner = malloc(sizeof *owner);
    pthread_mutex_lock(&lock);
    *owner = like, owner->object = object, owner->next = owners;
    __atomic_store_n(&owners, owner, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&lock);
    return adopt(object);
}

static struct owner *owner_of(const void *object) {
    struct owner *owner = __atomic_load_n(&owners, __ATOMIC_ACQUIRE);
    while (owner->object != object) owner = owner->next;
    return owner;
}

static int card_of(const void *object) { return owner_of(object)->card; }

static cl_int complain(const void *object, cl_int status) {
    struct owner *owner = owner_of(object);
    if (owner->notify) owner->notify("the simulated card has refused a command", 0, 0, owner->data);
    return status;
}

static int has_room(int card, int64_t bytes) {
    return used[card] + bytes <= settings->cards[card].memory - settings->cards[card].taken;
}

static cl_context create_context(const intptr_t *properties, cl_uint count,
                                 const cl_device_id *list, context_callback notify, void *data,
                                 cl_int *error) {
    (void)properties, (void)count;
    int card = index_in(devices, *list);
    if (settings->cards[card].exclusive) return refuse(CL_INVALID_DEVICE, error);
    if (FAILS || !has_room(card, 1)) return refuse(CL_OUT_OF_RESOURCES, error);
    ADD(settings->cards[card].contexts, 1);
    return own(below->CreateContext(NULL, 1, &real_device, NULL, NULL, error),
               (struct owner){.card = card, .notify = notify, .data = data});
}

static cl_context create_context_of(const intptr_t *properties, cl_bitfield type,
                                    context_callback notify, void *data, cl_int *error) {
    cl_device_id device;
    cl_int status =
        get_device_ids(properties ? (void *)properties[1] : platforms, type, 1, &device, NULL);
    return status ? refuse(status, error) : create_context(NULL, 1, &device, notify, data, error);
}

static cl_int context_info(cl_context context, QUERY) {
    if (name == CL_CONTEXT_DEVICES) return ANSWER(void *, &devices[card_of(context)]);
    return below->GetContextInfo(context, QUERY_ARGS);
}

static cl_command_queue create_queue(cl_context context, cl_device_id device,
                                     cl_bitfield properties, cl_int *error) {
    (void)device;
    if (FAILS) return refuse(CL_OUT_OF_RESOURCES, error);
    return own(below->CreateCommandQueue(context, real_device, properties, error),
               *owner_of(context));
}

static cl_command_queue create_queue_with(cl_context context, cl_device_id device,
                                          const cl_bitfield *properties, cl_int *error) {
    return create_queue(context, device, properties && *properties ? properties[1] : 0, error);
}

static cl_int queue_info(cl_command_queue queue, QUERY) {
    if (name == CL_QUEUE_DEVICE) return ANSWER(void *, &devices[card_of(queue)]);
    return below->GetCommandQueueInfo(queue, QUERY_ARGS);
}

#define FAILING(call) (FAILS ? CL_OUT_OF_RESOURCES : below->call)
#define MAKING(call) (FAILS ? refuse(CL_OUT_OF_RESOURCES, error) : adopt(below->call))

static cl_program create_from_source(cl_context context, cl_uint count, const char **texts,
                                     const size_t *lengths, cl_int *error) {
    return MAKING(CreateProgramWithSource(context, count, texts, lengths, error));
}

static cl_program create_from_binary(cl_context context, cl_uint count, const cl_device_id *list,
                                     const size_t *lengths, const unsigned char **binaries,
                                     cl_int *statuses, cl_int *error) {
    list = &real_device;
    return MAKING(
        CreateProgramWithBinary(context, count, list, lengths, binaries, statuses, error));
}

static cl_int build(cl_program program, cl_uint count, const cl_device_id *list,
                    const char *options, program_callback notify, void *data) {
    return FAILING(BuildProgram(program, count, list ? &real_device : NULL, options, notify, data));
}

static cl_int compile(cl_program program, cl_uint count, const cl_device_id *list,
                      const char *options, cl_uint header_count, const cl_program *headers,
                      const char **names, program_callback notify, void *data) {
    return FAILING(CompileProgram(program, count, list ? &real_device : NULL, options, header_count,
                                  headers, names, notify, data));
}

static cl_program link_parts(cl_context context, cl_uint count, const cl_device_id *list,
                             const char *options, cl_uint input_count, const cl_program *inputs,
                             program_callback notify, void *data, cl_int *error) {
    return MAKING(LinkProgram(context, count, list ? &real_device : NULL, options, input_count,
                              inputs, notify, data, error));
}

static cl_int build_info(cl_program program, cl_device_id device, QUERY) {
    return (void)device, FAILING(GetProgramBuildInfo(program, real_device, QUERY_ARGS));
}

static cl_int program_info(cl_program program, QUERY) {
    cl_context context;
    below->GetProgramInfo(program, CL_PROGRAM_CONTEXT, sizeof context, &context, NULL);
    if (name == CL_PROGRAM_DEVICES) return ANSWER(void *, &devices[card_of(context)]);
    return FAILING(GetProgramInfo(program, QUERY_ARGS));
}

// As on ROCm, a required size raises a kernel's limit above the device's.
static size_t group_limit(cl_kernel kernel) {
    size_t sizes[3] = {0};
    below->GetKernelWorkGroupInfo(kernel, real_device, CL_KERNEL_COMPILE_WORK_GROUP_SIZE,
                                  sizeof sizes, sizes, NULL);
    return sizes[0] * sizes[1] * sizes[2] ?: (size_t)settings->cards[0].group_limit;
}

static cl_int group_info(cl_kernel kernel, cl_device_id device, QUERY) {
    if (name == CL_KERNEL_WORK_GROUP_SIZE && settings->cards[0].group_limit)
        return ANSWER(size_t, group_limit(kernel));
    return (void)device, FAILING(GetKernelWorkGroupInfo(kernel, real_device, QUERY_ARGS));
}

static cl_kernel create_kernel(cl_program program, const char *name, cl_int *error) {
    return MAKING(CreateKernel(program, name, error));
}

static cl_int set_arg(cl_kernel kernel, cl_uint index, size_t size, const void *value) {
    return FAILING(SetKernelArg(kernel, index, size, value));
}

static void book(int card, int64_t bytes) {
    ADD(used[card], bytes);
    ADD(settings->cards[card].used, bytes);
}

static void *give_back(void *booking) {
    int card = (intptr_t)booking % CARDS;
    double seconds = settings->cards[card].free_seconds;
    if (seconds) nanosleep(&(struct timespec){0, 1e9 * seconds}, NULL);
    book(card, -((intptr_t)booking / CARDS));
    return NULL;
}

static void freed(cl_mem memory, void *booking) {
    (void)memory;
    pthread_t thread;
    if (!settings->cards[(intptr_t)booking % CARDS].free_seconds)
        give_back(booking);
    else if (!pthread_create(&thread, NULL, give_back, booking))
        pthread_detach(thread);
}

static cl_mem booked(cl_mem memory, int card, cl_int *error) {
    size_t size = 0;
    if (!memory || below->GetMemObjectInfo(memory, CL_MEM_SIZE, sizeof size, &size, 0)) return NULL;
    if (FAILS || !has_room(card, size)) {
        below->ReleaseMemObject(memory);
        return refuse(CL_MEM_OBJECT_ALLOCATION_FAILURE, error);
    }
    book(card, size);
    below->SetMemObjectDestructorCallback(memory, freed, (void *)(size * CARDS + card));
    return memory;
}

// A card never works on the program's own memory.
static cl_bitfield copying(cl_bitfield flags) {
    return flags & CL_MEM_USE_HOST_PTR ? flags ^ CL_MEM_USE_HOST_PTR ^ CL_MEM_COPY_HOST_PTR : flags;
}

static cl_mem create_buffer(cl_context context, cl_bitfield flags, size_t size, void *host,
                            cl_int *error) {
    cl_mem buffer = below->CreateBuffer(context, copying(flags), size, host, error);
    return flags & CL_MEM_ALLOC_HOST_PTR ? buffer : booked(buffer, card_of(context), error);
}

static cl_mem create_image(cl_context context, cl_bitfield flags, const cl_image_format *format,
                           const cl_image_desc *description, void *host, cl_int *error) {
    cl_mem image = below->CreateImage(context, copying(flags), format, description, host, error);
    return description->buffer ? image : booked(image, card_of(context), error);
}

static struct pinned { const char *start, *end; } pinned[MOST]; // a ring
static unsigned pinned_made;

static void *map(cl_command_queue queue, cl_mem buffer, cl_uint blocking, cl_bitfield flags,
                 size_t offset, size_t size, EVENTS, cl_int *error) {
    if (FAILS) return refuse(CL_OUT_OF_RESOURCES, error);
    char *start =
        below->EnqueueMapBuffer(queue, buffer, blocking, flags, offset, size, EVENT_ARGS, error);
    pinned[ADD(pinned_made, 1) % MOST] = (struct pinned){start, start + size};
    return start;
}

static void count_copy(int card, int64_t *total, const char *host, size_t size) {
    ADD(*total, size);
    for (int i = 0; i < MOST; i++)
        if (pinned[i].start <= host && host < pinned[i].end)
            return (void)ADD(settings->cards[card].pinned, size);
}

// Commands. The real one waits for a user event, which its queue's thread sets when the simulated
// one is over. A command that fails is really a marker, and only its record says otherwise.

static struct record {
    cl_event event;
    int card, failed;
    double start, end;
} records[EVENT_SLOTS]; // a ring, which keeps its events alive so that their addresses stay theirs
static unsigned records_made;

struct command {
    struct command *next;
    struct record *record;
    enum engine engine;
    double seconds, enqueued;
    cl_event gate;
    cl_uint waits;
    cl_event after[MOST]; // and then the gate
};

static struct queue {
    cl_command_queue real;
    struct command *first, **last;
    pthread_cond_t filled;
    struct queue *next;
} * queues;

static struct record *find(cl_event event) {
    for (unsigned age = 0, last = records_made; age < EVENT_SLOTS && age < last; age++)
        if (records[(last - age) % EVENT_SLOTS].event == event)
            return &records[(last - age) % EVENT_SLOTS];
    return NULL;
}

static int any_failed(cl_uint count, const cl_event *events) {
    for (cl_uint i = 0; i < count; i++)
        if (find(events[i]) && find(events[i])->failed) return 1;
    return 0;
}

static void *serve(void *argument) {
    static double free_at[CARDS][ENGINES];
    struct queue *queue = argument;
    prctl(PR_SET_TIMERSLACK, 1);
    for (double previous = 0;;) {
        pthread_mutex_lock(&lock);
        while (!queue->first) pthread_cond_wait(&queue->filled, &lock);
        struct command *command = queue->first;
        if (!(queue->first = command->next)) queue->last = &queue->first;
        pthread_mutex_unlock(&lock);
        // Simulated times follow from each other, so that this thread's own delays do not add up.
        struct record *record = command->record;
        double start = command->enqueued > previous ? command->enqueued : previous;
        for (cl_uint i = 0; i < command->waits; i++) {
            below->WaitForEvents(1, &command->after[i]);
            double ready = find(command->after[i]) ? find(command->after[i])->end : now();
            start = ready > start ? ready : start;
            below->ReleaseEvent(command->after[i]);
        }
        double *engine_free = &free_at[record->card][command->engine];
        pthread_mutex_lock(&engines[record->card][command->engine]);
        record->start = *engine_free > start ? *engine_free : start;
        previous = *engine_free = record->end = record->start + command->seconds;
        pthread_mutex_unlock(&engines[record->card][command->engine]);
        if (command->engine != COMPUTE && record->start < free_at[record->card][COMPUTE])
            ADD(settings->cards[record->card].overlapped, 1);
        struct timespec until = {previous, 1e9 * (previous - (time_t)previous)};
        while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL)) continue;
        below->SetUserEventStatus(command->gate, 0);
        below->ReleaseEvent(command->gate);
        free(command);
    }
    return NULL;
}

static void post(cl_command_queue real_queue, struct command *command) {
    pthread_mutex_lock(&lock);
    struct queue *queue = queues;
    while (queue && queue->real != real_queue) queue = queue->next;
    if (!queue) {
        pthread_t thread;
        queue = calloc(1, sizeof *queue);
        *queue = (struct queue){real_queue, NULL, &queue->first, PTHREAD_COND_INITIALIZER, queues};
        queues = queue;
        pthread_create(&thread, NULL, serve, queue);
        pthread_setname_np(thread, "fake-gpu");
        pthread_detach(thread);
    }
    *queue->last = command;
    queue->last = &command->next;
    pthread_cond_signal(&queue->filled);
    pthread_mutex_unlock(&lock);
}

static struct command *prepare(cl_command_queue queue, int card, enum engine engine, double seconds,
                               cl_uint waits, const cl_event *after) {
    struct command *command = calloc(1, sizeof *command);
    cl_context context;
    below->GetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, sizeof context, &context, NULL);
    command->record = &records[ADD(records_made, 1) % EVENT_SLOTS];
    if (command->record->event) below->ReleaseEvent(command->record->event);
    int chosen = ADD(settings->commands, 1) == settings->fail_command;
    *command->record = (struct record){.card = card, .failed = chosen || any_failed(waits, after)};
    command->engine = engine;
    command->seconds = seconds + settings->cards[card].jitter_seconds * drand48();
    command->enqueued = now();
    for (command->waits = 0; command->waits < waits; command->waits++)
        below->RetainEvent(command->after[command->waits] = after[command->waits]);
    command->gate = command->after[waits] = below->CreateUserEvent(context, NULL);
    return command;
}

static cl_int wait_for_events(cl_uint count, const cl_event *events) {
    cl_int status = below->WaitForEvents(count, events);
    return any_failed(count, events) ? CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST : status;
}

// A deaf card's waits all fail at once.
static cl_int wait_for_program(cl_uint count, const cl_event *events) {
    ADD(settings->cards[0].waits, 1);
    return FAILS || settings->cards[0].deaf ? CL_OUT_OF_RESOURCES : wait_for_events(count, events);
}

static cl_int complete(cl_command_queue queue, struct command *command, cl_int status,
                       cl_event made, int blocking, cl_event *event) {
    if (!status) below->RetainEvent(command->record->event = adopt(made));
    post(queue, command);
    if (status) return status;
    below->Flush(queue);
    if (blocking) status = wait_for_events(1, &made);
    if (event && !status)
        *event = made;
    else
        below->ReleaseEvent(made);
    return status;
}

// `call` is the real entry, and takes the arguments that follow and then the events.
#define SIMULATE(engine, seconds, blocking, call, ...)                                             \
    if (FAILS || settings->cards[card].broken) return complain(queue, CL_OUT_OF_RESOURCES);        \
    struct command *command = prepare(queue, card, engine, seconds, waits, after);                 \
    cl_event made = NULL;                                                                          \
    cl_int status =                                                                                \
        command->record->failed || (strstr(#call, "Kernel") && settings->cards[card].wrong)        \
            ? below->EnqueueMarkerWithWaitList(queue, waits + 1, command->after, &made)            \
            : below->call(queue, __VA_ARGS__, waits + 1, command->after, &made);                   \
    return complete(queue, command, status, made, blocking, event)

static cl_int launch(cl_command_queue queue, cl_kernel kernel, cl_uint dimensions,
                     const size_t *offset, const size_t *global, const size_t *local, EVENTS) {
    int card = card_of(queue);
    struct card *own = &settings->cards[card];
    char name[MOST] = "";
    below->GetKernelInfo(kernel, CL_KERNEL_FUNCTION_NAME, MOST, name, NULL);
    if (!strcmp(name, own->rejected)) return complain(queue, CL_OUT_OF_RESOURCES);
    double items = 1, group = 1;
    for (cl_uint i = 0; i < dimensions; i++) items *= global[i], group *= local ? local[i] : 1;
    if (own->group_limit && group > group_limit(kernel)) return CL_INVALID_WORK_GROUP_SIZE;
    ADD(own->launches, 1);
    SIMULATE(COMPUTE, own->launch_seconds + items * own->item_seconds, 0, EnqueueNDRangeKernel,
             kernel, dimensions, offset, global, local);
}

static cl_int upload(cl_command_queue queue, cl_mem buffer, cl_uint blocking, size_t offset,
                     size_t size, const void *host, EVENTS) {
    int card = card_of(queue);
    count_copy(card, &settings->cards[card].uploaded, host, size);
    SIMULATE(UPLOAD, size * settings->cards[card].byte_seconds, blocking, EnqueueWriteBuffer,
             buffer, 0, offset, size, host);
}

static cl_int download(cl_command_queue queue, cl_mem buffer, cl_uint blocking, size_t offset,
                       size_t size, void *host, EVENTS) {
    int card = card_of(queue);
    count_copy(card, &settings->cards[card].downloaded, host, size);
    SIMULATE(DOWNLOAD, size * settings->cards[card].byte_seconds, blocking, EnqueueReadBuffer,
             buffer, 0, offset, size, host);
}

static cl_int event_info(cl_event event, QUERY) {
    cl_int status = below->GetEventInfo(event, QUERY_ARGS);
    if (!status && value && name == CL_EVENT_COMMAND_EXECUTION_STATUS && !*(cl_int *)value &&
        any_failed(1, &event))
        *(cl_int *)value = CL_OUT_OF_RESOURCES;
    return status;
}

static cl_int profiling_info(cl_event event, QUERY) {
    struct record *record = find(event);
    cl_int status = below->GetEventProfilingInfo(event, QUERY_ARGS);
    if (status || !record) return status;
    if (FAILS) return CL_OUT_OF_RESOURCES;
    double seconds = name == CL_PROFILING_COMMAND_END ? record->end : record->start;
    return ANSWER(cl_ulong, 1e9 * seconds * settings->cards[record->card].clock_rate);
}

static cl_int flush(cl_command_queue queue) { return FAILING(Flush(queue)); }

static cl_int copy(cl_command_queue queue, cl_mem from, cl_mem to, size_t from_offset,
                   size_t to_offset, size_t size, EVENTS) {
    int card = card_of(queue);
    SIMULATE(COMPUTE, 0, 0, EnqueueCopyBuffer, from, to, from_offset, to_offset, size);
}

static cl_int fill(cl_command_queue queue, cl_mem buffer, const void *pattern, size_t pattern_size,
                   size_t offset, size_t size, EVENTS) {
    int card = card_of(queue);
    SIMULATE(COMPUTE, 0, 0, EnqueueFillBuffer, buffer, pattern, pattern_size, offset, size);
}

static cl_int set_callback(cl_event event, cl_int status, event_callback notify, void *data) {
    return FAILING(SetEventCallback(event, status, notify, data));
}

static void start(void) {
    int file = open(getenv("FAKE_GPU_SETTINGS"), O_RDWR | O_CLOEXEC);
    settings = mmap(NULL, sizeof *settings, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    void *(*find)(const char *) =
        dlsym(dlopen(settings->real_library, RTLD_LAZY), "clGetExtensionFunctionAddress");
    ((typeof(&get_platform_ids))find("clIcdGetPlatformIDsKHR"))(1, &real_platform, NULL);
    table = *(below = *(const struct dispatch **)real_platform);
    below->GetDeviceIDs(real_platform, CL_DEVICE_TYPE_CPU, 1, &real_device, NULL);
    for (int i = 0; i < CARDS; i++) platforms[i] = devices[i] = &table;
    table.GetPlatformIDs = get_platform_ids;
    table.UnloadCompiler = NULL; // with the last, it may mark a table of cl_khr_icd 2.0
    table.GetPlatformInfo = get_platform_info;
    table.GetDeviceIDs = get_device_ids;
    table.GetDeviceInfo = get_device_info;
    table.RetainDevice = table.ReleaseDevice = keep_device;
    table.CreateContext = create_context;
    table.CreateContextFromType = create_context_of;
    table.GetContextInfo = context_info;
    table.CreateCommandQueue = create_queue;
    table.CreateCommandQueueWithProperties = create_queue_with;
    table.GetCommandQueueInfo = queue_info;
    table.CreateProgramWithSource = create_from_source;
    table.CreateProgramWithBinary = create_from_binary;
    table.BuildProgram = build;
    table.CompileProgram = compile;
    table.LinkProgram = link_parts;
    table.GetProgramBuildInfo = build_info;
    table.GetProgramInfo = program_info;
    table.GetKernelWorkGroupInfo = group_info;
    table.CreateKernel = create_kernel;
    table.SetKernelArg = set_arg;
    table.CreateBuffer = create_buffer;
    table.CreateImage = create_image;
    table.EnqueueMapBuffer = map;
    table.EnqueueNDRangeKernel = launch;
    table.EnqueueWriteBuffer = upload;
    table.EnqueueReadBuffer = download;
    table.EnqueueCopyBuffer = copy;
    table.EnqueueFillBuffer = fill;
    table.WaitForEvents = wait_for_program;
    table.GetEventInfo = event_info;
    table.GetEventProfilingInfo = profiling_info;
    table.SetEventCallback = set_callback;
    table.Flush = flush;
}

EXPORTED void *clGetExtensionFunctionAddress(const char *name) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    if (!strcmp(name, "clIcdGetPlatformIDsKHR")) return get_platform_ids;
    return strcmp(name, "clGetPlatformInfo") ? NULL : get_platform_info;
}
