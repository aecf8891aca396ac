// An OpenCL layer for `hetsched run`. It answers every request for a device with the granted
// ones, and counts the kernels that are launched.
//
//   HETSCHED_LAYER_PLATFORM  the granted platform's name
//   HETSCHED_LAYER_NAMESAKE  how many platforms of that name come before it
//   HETSCHED_LAYER_DEVICE    the devices' indices in it, with commas between
//   HETSCHED_LAYER_CARDS     1 if a vendor's variable may have hidden the platform's other cards
//   HETSCHED_LAYER_TYPE      if set, the cl_device_type that the device reports
//   HETSCHED_LAYER_COUNT     a file of two 64-bit numbers: the launches, and the bits below

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "layering.h"

enum { MOST = 256 }; // platforms, devices of one platform, and bytes of a name

enum { IS_LOADED = 1, IS_LAYERED = 2 };
static uint64_t unreported[2], *counts = unreported;

static unsigned long long setting(const char *name) {
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 10) : 0;
}

static cl_int get_device_info(cl_device_id device, QUERY) {
    cl_bitfield type = name == CL_DEVICE_TYPE ? setting("HETSCHED_LAYER_TYPE") : 0;
    return type ? ANSWER(cl_bitfield, type) : below->GetDeviceInfo(device, QUERY_ARGS);
}

static cl_int get_platform_ids(cl_uint room, cl_platform_id *platforms, cl_uint *count) {
    cl_platform_id all[MOST];
    cl_uint found = 0, chosen = 0, namesakes = 0;
    if ((!platforms && !count) || (platforms && !room)) return CL_INVALID_VALUE;
    cl_int status = below->GetPlatformIDs(MOST, all, &found);
    const char *wanted = getenv("HETSCHED_LAYER_PLATFORM");
    for (cl_uint i = 0; !status && wanted && i < found && i < MOST; i++) {
        char name[MOST] = "";
        below->GetPlatformInfo(all[i], CL_PLATFORM_NAME, MOST - 1, name, NULL);
        if (!strcmp(name, wanted) && namesakes++ <= setting("HETSCHED_LAYER_NAMESAKE")) chosen = i;
    }
    if (count) *count = !status && found;
    if (platforms && !status && found) *platforms = all[chosen];
    return status;
}

static cl_int get_device_ids(cl_platform_id platform, cl_bitfield type, cl_uint room,
                             cl_device_id *devices, cl_uint *count) {
    cl_device_id all[MOST];
    cl_uint found = 0;
    (void)type;
    if ((!devices && !count) || (devices && !room)) return CL_INVALID_VALUE;
    if (get_platform_ids(1, &platform, NULL)) return CL_DEVICE_NOT_FOUND;
    cl_int status = below->GetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, MOST, all, &found);
    if (status) return status;
    cl_device_id granted[MOST], cards[MOST];
    cl_uint wanted = 0, visible = 0;
    char *rest = getenv("HETSCHED_LAYER_DEVICE") ?: "0";
    do {
        unsigned long long index = strtoull(rest, &rest, 10);
        granted[wanted++] = all[index < found && index < MOST ? index : 0];
    } while (*rest++ == ',' && wanted < MOST);
    // Where the vendor's own variable has hidden the others, the indices no longer hold.
    if (setting("HETSCHED_LAYER_CARDS"))
        below->GetDeviceIDs(platform, CL_DEVICE_TYPE_GPU, MOST, cards, &visible);
    for (cl_uint i = 0; devices && i < wanted && i < room; i++)
        devices[i] = visible == wanted ? cards[i] : granted[i];
    if (count) *count = wanted;
    return 0;
}

static cl_context context_from_type(const intptr_t *properties, cl_bitfield type,
                                    context_callback notify, void *data, cl_int *error) {
    cl_device_id devices[MOST];
    cl_uint count;
    cl_int status = get_device_ids(NULL, type, MOST, devices, &count);
    if (!status) return below->CreateContext(properties, count, devices, notify, data, error);
    if (error) *error = status;
    return NULL;
}

static cl_int counted(cl_int status) {
    if (!status) __atomic_add_fetch(counts, 1, __ATOMIC_RELAXED);
    return status;
}

static cl_int enqueue_nd_range(cl_command_queue queue, cl_kernel kernel, cl_uint dimensions,
                               const size_t *offset, const size_t *global, const size_t *local,
                               EVENTS) {
    return counted(
        below->EnqueueNDRangeKernel(queue, kernel, dimensions, offset, global, local, EVENT_ARGS));
}

static cl_int enqueue_task(cl_command_queue queue, cl_kernel kernel, EVENTS) {
    return counted(below->EnqueueTask(queue, kernel, EVENT_ARGS));
}

static void start(void) {
    table.GetPlatformIDs = get_platform_ids;
    table.GetDeviceIDs = get_device_ids;
    table.GetDeviceInfo = get_device_info;
    table.CreateContextFromType = context_from_type;
    table.EnqueueNDRangeKernel = enqueue_nd_range;
    table.EnqueueTask = enqueue_task;
    __atomic_or_fetch(&counts[1], IS_LAYERED, __ATOMIC_RELAXED);
}

// An .icd file names this library too, so that a loader without layers also loads it. Launches are
// then known to be uncounted. A shared mapping outlasts a crash, and adds up the children's counts.
__attribute__((constructor)) static void witness(void) {
    const char *path = getenv("HETSCHED_LAYER_COUNT");
    int file = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (file < 0) return;
    void *shared = mmap(NULL, sizeof unreported, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (shared != MAP_FAILED) counts = shared;
    close(file);
    __atomic_or_fetch(&counts[1], IS_LOADED, __ATOMIC_RELAXED);
}
