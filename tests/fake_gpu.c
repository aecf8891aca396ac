// Simulated discrete GPUs, as an OpenCL layer. A real CPU driver computes the results. This adds
// what it lacks: cards with an identity, memory that runs out, an engine each for uploads, kernels
// and downloads that takes simulated time, a clock of their own, and failures.
//
// fake_gpu.py builds it. The settings live in the file named by FAKE_GPU_SETTINGS, so that they
// can change while programs run.

#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>

#include "../native/layering.h"

enum { CARDS = 4, MOST = 256, EVENT_SLOTS = 1 << 13 };
enum engine { UPLOAD, COMPUTE, DOWNLOAD, ENGINES };

// As `Card` and `Settings` in fake_gpu.py.
struct card {
    int64_t memory, taken, broken, wrong, platform, anonymous;
    double launch_seconds, item_seconds, byte_seconds, jitter_seconds, clock_rate;
    int64_t used, launches, uploaded, downloaded;
    char rejected[64];
};
static struct settings {
    int64_t count, calls, fail_call, commands, fail_command;
    char platform_name[64];
    struct card cards[CARDS];
} *settings;

static char platforms[CARDS], devices[CARDS];  // only their addresses matter
static handle real_platform, real_device;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER, engines[CARDS][ENGINES];
static int64_t used[CARDS];

#define ADD(variable, amount) __atomic_add_fetch(&(variable), amount, __ATOMIC_SEQ_CST)
#define FAILS (ADD(settings->calls, 1) == settings->fail_call)

static int index_in(const char *array, handle item) {
    uintptr_t offset = (uintptr_t)item - (uintptr_t)array;
    return offset < CARDS ? (int)offset : -1;
}

static handle real(handle device) { return index_in(devices, device) < 0 ? device : real_device; }

static handle refuse(cl_int status, cl_int *error) {
    if (error) *error = status;
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

// Identity

static cl_int get_platform_ids(cl_uint room, handle *list, cl_uint *count) {
    handle all[MOST];
    cl_uint found = 0, own = 0;
    below->GetPlatformIDs(MOST - CARDS, all, &found);
    for (cl_uint i = 0; i < found; i++) {
        char name[MOST] = "";
        handle device;
        below->GetPlatformInfo(all[i], CL_PLATFORM_NAME, MOST, name, NULL);
        // PoCL, if it is there: it builds faster, and starts a launch sooner after a user event.
        if ((!real_device || strstr(name, "Portable")) && !below->GetDeviceIDs(all[i], 2, 1, &device, NULL))
            real_platform = all[i], real_device = device;
    }
    for (int i = 0; i < settings->count; i++)
        if (settings->cards[i].platform >= own) own = settings->cards[i].platform + 1;
    for (cl_uint i = 0; i < own; i++) all[found++] = &platforms[i];
    for (cl_uint i = 0; list && i < room && i < found; i++) list[i] = all[i];
    if (count) *count = found;
    return 0;
}

static cl_int get_platform_info(handle platform, QUERY) {
    if (index_in(platforms, platform) < 0) return below->GetPlatformInfo(platform, QUERY_ARGS);
    if (name == CL_PLATFORM_NAME) return ANSWER_TEXT(settings->platform_name);
    return below->GetPlatformInfo(real_platform, QUERY_ARGS);
}

// Like NVIDIA's driver, this shows only the cards in CUDA_VISIBLE_DEVICES, in that order.
static cl_int get_device_ids(handle platform, cl_bits type, cl_uint room, handle *list, cl_uint *count) {
    int number = index_in(platforms, platform);
    if (number < 0) return below->GetDeviceIDs(platform, type, room, list, count);
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    char words[MOST], *rest = words;
    snprintf(words, MOST, "%s", visible ? visible : "0,1,2,3");
    cl_uint found = 0;
    for (char *word; (word = strsep(&rest, ",")) && *word;) {
        int card = strncmp(word, "GPU-", 4) ? atoi(word) : word[5] - '1';
        if (card < 0 || card >= settings->count || settings->cards[card].platform != number) continue;
        if (list && found < room) list[found] = &devices[card];
        found++;
    }
    if (count) *count = found;
    return found && type & (CL_DEVICE_TYPE_GPU | 1) ? 0 : CL_DEVICE_NOT_FOUND;
}

static cl_int get_device_info(handle device, QUERY) {
    int card = index_in(devices, device);
    if (card < 0) return below->GetDeviceInfo(device, QUERY_ARGS);
    struct card *own = &settings->cards[card];
    switch (name) {
    case CL_DEVICE_TYPE: return ANSWER(cl_bits, CL_DEVICE_TYPE_GPU);
    case CL_DEVICE_NAME: return ANSWER_TEXT("Simulated GPU");
    case CL_DEVICE_PLATFORM: return ANSWER(handle, &platforms[own->platform]);
    case CL_DEVICE_GLOBAL_MEM_SIZE:
    case CL_DEVICE_MAX_MEM_ALLOC_SIZE: return ANSWER(cl_bits, own->memory);
    case CL_DEVICE_EXTENSIONS:
        if (own->anonymous) return ANSWER_TEXT("cl_khr_fp64");
        return ANSWER_TEXT("cl_khr_fp64 cl_khr_device_uuid cl_khr_pci_bus_info");
    case CL_DEVICE_UUID_KHR: return answer((char[16]){card + 1}, 16, size, value, used);
    case CL_DEVICE_PCI_BUS_INFO_KHR: return answer((cl_uint[4]){0, 0x10 + card}, 16, size, value, used);
    }
    return below->GetDeviceInfo(real_device, QUERY_ARGS);
}

static cl_int keep_device(handle device) { return (void)device, 0; }

// Contexts, programs and memory

static struct owner {
    handle object;
    int card;
    struct owner *next;
} *owners;  // of contexts and queues, the latest first

static void own(handle object, int card) {
    struct owner *owner = malloc(sizeof *owner);
    pthread_mutex_lock(&lock);
    *owner = (struct owner){object, card, owners};
    owners = owner;
    pthread_mutex_unlock(&lock);
}

static int card_of(handle object) {
    for (struct owner *owner = owners; owner; owner = owner->next)
        if (owner->object == object) return owner->card;
    return -1;
}

static int has_room(int card, int64_t bytes) {
    return used[card] + bytes <= settings->cards[card].memory - settings->cards[card].taken;
}

static handle create_context(const intptr_t *properties, cl_uint count, const handle *list,
                             callback notify, void *data, cl_int *error) {
    int card = index_in(devices, *list);
    if (card >= 0 && (FAILS || !has_room(card, 1))) return refuse(CL_OUT_OF_RESOURCES, error);
    handle context = card < 0 ? below->CreateContext(properties, count, list, notify, data, error)
                              : below->CreateContext(NULL, 1, &real_device, notify, data, error);
    return own(context, card), context;
}

static handle create_queue(handle context, handle device, cl_bits properties, cl_int *error) {
    if (card_of(context) >= 0 && FAILS) return refuse(CL_OUT_OF_RESOURCES, error);
    handle queue = below->CreateCommandQueue(context, real(device), properties, error);
    return own(queue, card_of(context)), queue;
}

static handle create_queue_with(handle context, handle device, const cl_bits *properties, cl_int *error) {
    return create_queue(context, device, properties && *properties ? properties[1] : 0, error);
}

static handle create_from_binary(handle context, cl_uint count, const handle *list, const size_t *lengths,
                                 const unsigned char **binaries, cl_int *statuses, cl_int *error) {
    handle device = real(*list);
    return below->CreateProgramWithBinary(context, count, &device, lengths, binaries, statuses, error);
}

static cl_int build(handle program, cl_uint count, const handle *list, const char *options,
                    callback notify, void *data) {
    handle device = count ? real(*list) : NULL;
    if (FAILS) return CL_OUT_OF_RESOURCES;
    return below->BuildProgram(program, count, count ? &device : NULL, options, notify, data);
}

static cl_int build_info(handle program, handle device, QUERY) {
    return FAILS ? CL_OUT_OF_RESOURCES : below->GetProgramBuildInfo(program, real(device), QUERY_ARGS);
}

static cl_int program_info(handle program, QUERY) {
    return FAILS ? CL_OUT_OF_RESOURCES : below->GetProgramInfo(program, QUERY_ARGS);
}

static cl_int group_info(handle kernel, handle device, QUERY) {
    return FAILS ? CL_OUT_OF_RESOURCES : below->GetKernelWorkGroupInfo(kernel, real(device), QUERY_ARGS);
}

static handle create_kernel(handle program, const char *name, cl_int *error) {
    return FAILS ? refuse(CL_OUT_OF_RESOURCES, error) : below->CreateKernel(program, name, error);
}

static cl_int set_arg(handle kernel, cl_uint index, size_t size, const void *value) {
    return FAILS ? CL_OUT_OF_RESOURCES : below->SetKernelArg(kernel, index, size, value);
}

static void book(int card, int64_t bytes) {
    ADD(used[card], bytes);
    ADD(settings->cards[card].used, bytes);
}

static void freed(handle memory, void *booking) {
    (void)memory;
    book((intptr_t)booking % CARDS, -((intptr_t)booking / CARDS));
}

static handle create_buffer(handle context, cl_bits flags, size_t size, void *host, cl_int *error) {
    const cl_bits use_host = 8, on_host = 16, copy_host = 32;
    int card = card_of(context);
    if (card < 0 || flags & on_host) return below->CreateBuffer(context, flags, size, host, error);
    if (FAILS || !has_room(card, size)) return refuse(CL_MEM_OBJECT_ALLOCATION_FAILURE, error);
    handle buffer = below->CreateBuffer(context, flags & use_host ? flags ^ use_host ^ copy_host : flags, size, host, error);
    if (!buffer) return NULL;
    book(card, size);
    below->SetMemObjectDestructorCallback(buffer, (callback)freed, (void *)(size * CARDS + card));
    return buffer;
}

// Commands. The real one waits for a user event, which its queue's thread sets when the simulated
// one is over. A command that fails is really a marker, and only its record says otherwise.

static struct record {
    handle event;
    int card, failed;
    double start, end;
} records[EVENT_SLOTS];  // a ring, which keeps its events alive so that their addresses stay theirs
static unsigned records_made;

struct command {
    struct command *next;
    struct record *record;
    enum engine engine;
    double seconds, enqueued;
    handle gate;
    cl_uint waits;
    handle after[MOST];  // and then the gate
};

static struct queue {
    handle real;
    struct command *first, **last;
    pthread_cond_t filled;
    struct queue *next;
} *queues;

static struct record *find(handle event) {
    for (unsigned age = 0, last = records_made; age < EVENT_SLOTS && age < last; age++)
        if (records[(last - age) % EVENT_SLOTS].event == event) return &records[(last - age) % EVENT_SLOTS];
    return NULL;
}

static int any_failed(cl_uint count, const handle *events) {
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
        struct timespec until = {previous, 1e9 * (previous - (time_t)previous)};
        while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL)) continue;
        below->SetUserEventStatus(command->gate, 0);
        below->ReleaseEvent(command->gate);
        free(command);
    }
    return NULL;
}

static void post(handle real_queue, struct command *command) {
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

static struct command *prepare(handle queue, int card, enum engine engine, double seconds, cl_uint waits,
                               const handle *after) {
    struct command *command = calloc(1, sizeof *command);
    handle context;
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

static cl_int wait_for_events(cl_uint count, const handle *events) {
    cl_int status = below->WaitForEvents(count, events);
    return any_failed(count, events) ? CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST : status;
}

static cl_int complete(handle queue, struct command *command, cl_int status, handle made, int blocking,
                       handle *event) {
    if (!status) below->RetainEvent(command->record->event = made);
    post(queue, command);
    if (status) return status;
    below->Flush(queue);
    if (blocking) status = wait_for_events(1, &made);
    if (event && !status) *event = made;
    else below->ReleaseEvent(made);
    return status;
}

// `call` is the real entry, and takes the arguments that follow and then the events.
#define SIMULATE(engine, seconds, blocking, call, ...)                                           \
    if (FAILS || settings->cards[card].broken) return CL_OUT_OF_RESOURCES;                       \
    struct command *command = prepare(queue, card, engine, seconds, waits, after);               \
    handle made = NULL;                                                                          \
    cl_int status = command->record->failed || (engine == COMPUTE && settings->cards[card].wrong) \
                        ? below->EnqueueMarkerWithWaitList(queue, waits + 1, command->after, &made) \
                        : below->call(queue, __VA_ARGS__, waits + 1, command->after, &made);     \
    return complete(queue, command, status, made, blocking, event)

static cl_int launch(handle queue, handle kernel, cl_uint dimensions, const size_t *offset,
                     const size_t *global, const size_t *local, EVENTS) {
    int card = card_of(queue);
    if (card < 0) return below->EnqueueNDRangeKernel(queue, kernel, dimensions, offset, global, local, EVENT_ARGS);
    struct card *own = &settings->cards[card];
    char name[MOST] = "";
    below->GetKernelInfo(kernel, CL_KERNEL_FUNCTION_NAME, MOST, name, NULL);
    if (!strcmp(name, own->rejected)) return CL_OUT_OF_RESOURCES;
    double items = 1;
    for (cl_uint i = 0; i < dimensions; i++) items *= global[i];
    ADD(own->launches, 1);
    SIMULATE(COMPUTE, own->launch_seconds + items * own->item_seconds, 0, EnqueueNDRangeKernel, kernel,
             dimensions, offset, global, local);
}

static cl_int upload(handle queue, handle buffer, cl_uint blocking, size_t offset, size_t size,
                     const void *host, EVENTS) {
    int card = card_of(queue);
    if (card < 0) return below->EnqueueWriteBuffer(queue, buffer, blocking, offset, size, host, EVENT_ARGS);
    ADD(settings->cards[card].uploaded, size);
    SIMULATE(UPLOAD, size * settings->cards[card].byte_seconds, blocking, EnqueueWriteBuffer, buffer, 0,
             offset, size, host);
}

static cl_int download(handle queue, handle buffer, cl_uint blocking, size_t offset, size_t size, void *host,
                       EVENTS) {
    int card = card_of(queue);
    if (card < 0) return below->EnqueueReadBuffer(queue, buffer, blocking, offset, size, host, EVENT_ARGS);
    ADD(settings->cards[card].downloaded, size);
    SIMULATE(DOWNLOAD, size * settings->cards[card].byte_seconds, blocking, EnqueueReadBuffer, buffer, 0,
             offset, size, host);
}

static cl_int event_info(handle event, QUERY) {
    cl_int status = below->GetEventInfo(event, QUERY_ARGS);
    if (!status && value && name == CL_EVENT_COMMAND_EXECUTION_STATUS && !*(cl_int *)value && any_failed(1, &event))
        *(cl_int *)value = CL_OUT_OF_RESOURCES;
    return status;
}

static cl_int profiling_info(handle event, QUERY) {
    struct record *record = find(event);
    cl_int status = below->GetEventProfilingInfo(event, QUERY_ARGS);
    if (status || !record) return status;
    if (FAILS) return CL_OUT_OF_RESOURCES;
    double seconds = name == CL_PROFILING_COMMAND_END ? record->end : record->start;
    return ANSWER(cl_bits, 1e9 * seconds * settings->cards[record->card].clock_rate);
}

static cl_int flush(handle queue) { return FAILS ? CL_OUT_OF_RESOURCES : below->Flush(queue); }

static void start(void) {
    int file = open(getenv("FAKE_GPU_SETTINGS"), O_RDWR | O_CLOEXEC);
    settings = mmap(NULL, sizeof *settings, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    table.GetPlatformIDs = get_platform_ids;
    table.GetPlatformInfo = get_platform_info;
    table.GetDeviceIDs = get_device_ids;
    table.GetDeviceInfo = get_device_info;
    table.RetainDevice = table.ReleaseDevice = keep_device;
    table.CreateContext = create_context;
    table.CreateCommandQueue = create_queue;
    table.CreateCommandQueueWithProperties = create_queue_with;
    table.CreateProgramWithBinary = create_from_binary;
    table.BuildProgram = build;
    table.GetProgramBuildInfo = build_info;
    table.GetProgramInfo = program_info;
    table.GetKernelWorkGroupInfo = group_info;
    table.CreateKernel = create_kernel;
    table.SetKernelArg = set_arg;
    table.CreateBuffer = create_buffer;
    table.EnqueueNDRangeKernel = launch;
    table.EnqueueWriteBuffer = upload;
    table.EnqueueReadBuffer = download;
    table.WaitForEvents = wait_for_events;
    table.GetEventInfo = event_info;
    table.GetEventProfilingInfo = profiling_info;
    table.Flush = flush;
}
