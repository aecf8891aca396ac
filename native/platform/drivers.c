// The real devices: loading their drivers, and opening a context on each at its first use.
//
// HETSCHED_PLATFORM_DEVICES has a line for each, with the fields of `read_driver` between tabs.
#include "platform.h"

#include <dlfcn.h>

enum { MOST = 256 }; // platforms of a library, devices of a platform, and bytes of a name
// Filling so much makes Intel's runtime start its threads, which take over the caller's cores.
enum { WARM_UP_BYTES = 1 << 20 };

struct driver drivers[MAX_DRIVERS];
int driver_count, latest_device;
bool rotating;

void confine(int d, cpu_set_t *before) {
    if (!drivers[d].confined) return;
    sched_getaffinity(0, sizeof *before, before);
    sched_setaffinity(0, sizeof *before, &drivers[d].cores);
}

void unconfine(int d, const cpu_set_t *before) {
    if (drivers[d].confined) sched_setaffinity(0, sizeof *before, before);
}

int first_of(uint64_t devices, int preferred) {
    if (preferred != NOWHERE && devices & BIT(preferred)) return preferred;
    return devices ? __builtin_ctzll(devices) : NOWHERE;
}

bool has_extension(int d, const char *name) {
    size_t length = strlen(name);
    for (const char *at = drivers[d].extensions; (at = strstr(at, name)); at += length)
        if (at[length] == ' ' || !at[length]) return true;
    return false;
}

static bool read_driver(char *line, struct driver *driver) {
    char *fields[10];
    for (size_t i = 0; i < COUNT(fields); i++)
        if (!(fields[i] = strsep(&line, "\t"))) return false;
    *driver = (struct driver){
        .id = fields[0],
        .key = fields[1],
        .library = fields[2],
        .platform_name = fields[3],
        .namesake = strtoul(fields[4], NULL, 10),
        .index = strtoul(fields[5], NULL, 10),
        .largest_group = strtoul(fields[6], NULL, 10),
        .in_place = *fields[7] == '1',
        .caches_builds = *fields[8] == '1',
        .confined = *fields[9],
    };
    for (char *core; driver->confined && (core = strsep(&fields[9], ","));)
        CPU_SET(strtoul(core, NULL, 10), &driver->cores);
    return true;
}

static bool find_device(struct driver *driver) {
    void *library = dlopen(driver->library, RTLD_LAZY | RTLD_LOCAL);
    void *(*find)(const char *) = library ? dlsym(library, "clGetExtensionFunctionAddress") : NULL;
    cl_int (*list)(cl_uint, handle *, cl_uint *) = find ? find("clIcdGetPlatformIDsKHR") : NULL;
    handle all[MOST];
    cl_uint count = 0, namesakes = 0;
    if (!list || list(MOST, all, &count)) return false;
    for (cl_uint i = 0; i < count && i < MOST && !driver->platform; i++) {
        char name[MOST] = "";
        driver->cl = *(const struct dispatch **)all[i];
        driver->cl->GetPlatformInfo(all[i], CL_PLATFORM_NAME, MOST - 1, name, NULL);
        if (!strcmp(name, driver->platform_name) && namesakes++ == driver->namesake)
            driver->platform = all[i];
    }
    const struct dispatch *cl = driver->cl;
    if (!driver->platform ||
        cl->GetDeviceIDs(driver->platform, CL_DEVICE_TYPE_ALL, MOST, all, &count) ||
        driver->index >= MIN(count, MOST))
        return false;
    driver->device = all[driver->index];
    size_t size = 0;
    cl_uint images = 0;
    cl->GetDeviceInfo(driver->device, CL_DEVICE_IMAGE_SUPPORT, sizeof images, &images, NULL);
    cl->GetDeviceInfo(driver->device, CL_DEVICE_EXTENSIONS, 0, NULL, &size);
    driver->has_images = images;
    driver->extensions = allocate(size + 1);
    cl->GetDeviceInfo(driver->device, CL_DEVICE_EXTENSIONS, size, driver->extensions, NULL);
    return true;
}

static void load_all(void) {
    static char *listing;
    const char *text = getenv("HETSCHED_PLATFORM_DEVICES"),
               *mode = getenv("HETSCHED_PLATFORM_ROTATE");
    rotating = mode && *mode == '1';
    char *rest = listing = strdup(text ? text : "");
    for (int position = 0; position < MAX_DRIVERS && rest; position++) {
        struct driver *driver = &drivers[driver_count];
        if (!read_driver(strsep(&rest, "\n"), driver)) continue;
        driver->position = position;
        driver->in_place &= !rotating; // so that the test mode really copies
        cpu_set_t before;
        confine(driver_count, &before); // PoCL starts its threads when it lists its devices
        bool found = find_device(driver);
        unconfine(driver_count, &before);
        if (found)
            driver_count++;
        else
            fprintf(
                stderr,
                "hetsched: %s is left out, since %s does not offer it. Try `hetsched doctor`.\n",
                driver->id, driver->library);
    }
}

// Call without the lock.
bool load_drivers(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_all);
    return driver_count;
}

// Also finds the offset of the device's clock.
static cl_int warm_up(struct driver *driver, handle context, handle queue) {
    const struct dispatch *cl = driver->cl;
    size_t size = driver->confined ? WARM_UP_BYTES : sizeof(cl_int);
    cl_int status;
    handle event, buffer = cl->CreateBuffer(context, CL_MEM_READ_WRITE, size, NULL, &status);
    if (!buffer) return status;
    for (int round = 0; round < 2 && !status; round++) { // the first is slow to be queued
        int64_t queued = 0, asked = now();
        status = cl->EnqueueFillBuffer(queue, buffer, &(cl_int){0}, sizeof(cl_int), 0, size, 0,
                                       NULL, &event);
        if (status) break;
        status = cl->WaitForEvents(1, &event);
        cl->GetEventProfilingInfo(event, CL_PROFILING_COMMAND_QUEUED, sizeof queued, &queued, NULL);
        cl->ReleaseEvent(event);
        driver->clock_offset = asked - queued;
    }
    cl->ReleaseMemObject(buffer);
    return status;
}

// May block. Every context of the program's shares the device's one.
cl_int open_driver(int d) {
    static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
    struct driver *driver = &drivers[d];
    if (driver->context) return 0;
    unlock();
    pthread_mutex_lock(&opening);
    cl_int status = 0;
    handle context = driver->context, queue = driver->queue;
    if (!context) {
        const struct dispatch *cl = driver->cl;
        const intptr_t properties[] = {CL_CONTEXT_PLATFORM, (intptr_t)driver->platform, 0};
        cpu_set_t before;
        confine(d, &before);
        context = cl->CreateContext(properties, 1, &driver->device, NULL, NULL, &status);
        if (context)
            queue =
                cl->CreateCommandQueue(context, driver->device, CL_QUEUE_PROFILING_ENABLE, &status);
        if (queue) status = warm_up(driver, context, queue);
        unconfine(d, &before);
        if (status && queue) cl->ReleaseCommandQueue(queue);
        if (status && context) cl->ReleaseContext(context);
    }
    lock();
    if (!status) driver->context = context, driver->queue = queue;
    pthread_mutex_unlock(&opening);
    return status;
}
