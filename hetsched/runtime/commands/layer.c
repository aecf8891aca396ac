// An OpenCL layer for `hetsched run`. It answers every request for a device with the granted
// one, and counts the kernels that are launched. It needs no OpenCL headers.
//
//   HETSCHED_LAYER_PLATFORM  the granted platform's name
//   HETSCHED_LAYER_DEVICE    the device's index in it
//   HETSCHED_LAYER_TYPE      if set, the cl_device_type that the device reports
//   HETSCHED_LAYER_COUNT     a file of eight bytes, to which launches are added

#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef void *handle;
typedef void (*entry)(void);

enum { DEVICE_NOT_FOUND = -1, INVALID_VALUE = -30 };
enum { PLATFORM_NAME = 0x902, DEVICE_TYPE = 0x1000, LAYER_API_VERSION = 0x4240, LAYER_NAME = 0x4241 };
// Places in the ICD dispatch table.
enum {
    GET_PLATFORM_IDS, GET_PLATFORM_INFO, GET_DEVICE_IDS, GET_DEVICE_INFO, CREATE_CONTEXT,
    CREATE_CONTEXT_FROM_TYPE, ENQUEUE_ND_RANGE = 59, ENQUEUE_TASK, TABLE_SIZE = 512
};
enum { MOST = 256 };

static const entry *below;
static entry table[TABLE_SIZE];
static uint64_t unreported, *launches = &unreported;

#define BELOW(place, function) ((__typeof__(function) *)below[place])

static int32_t get_device_info(handle device, uint32_t name, size_t size, void *value, size_t *used) {
    int32_t status = BELOW(GET_DEVICE_INFO, get_device_info)(device, name, size, value, used);
    const char *type = getenv("HETSCHED_LAYER_TYPE");
    if (!status && name == DEVICE_TYPE && value && type) {
        uint64_t bits = strtoull(type, NULL, 10);
        memcpy(value, &bits, sizeof bits);
    }
    return status;
}

static int32_t get_platform_ids(uint32_t room, handle *platforms, uint32_t *count) {
    handle all[MOST];
    uint32_t found = 0, chosen = 0;
    if ((!platforms && !count) || (platforms && !room)) return INVALID_VALUE;
    int32_t status = BELOW(GET_PLATFORM_IDS, get_platform_ids)(MOST, all, &found);
    const char *wanted = getenv("HETSCHED_LAYER_PLATFORM");
    for (uint32_t i = 0; !status && wanted && i < found && i < MOST; i++) {
        char name[MOST] = "";
        // clGetPlatformInfo has the signature of clGetDeviceInfo.
        BELOW(GET_PLATFORM_INFO, get_device_info)(all[i], PLATFORM_NAME, MOST - 1, name, NULL);
        if (!strcmp(name, wanted)) chosen = i;
    }
    if (count) *count = !status && found;
    if (platforms && !status && found) *platforms = all[chosen];
    return status;
}

static int32_t get_device_ids(handle platform, uint64_t type, uint32_t room, handle *devices, uint32_t *count) {
    handle all[MOST];
    uint32_t found = 0;
    (void)type;
    if ((!devices && !count) || (devices && !room)) return INVALID_VALUE;
    if (get_platform_ids(1, &platform, NULL)) return DEVICE_NOT_FOUND;
    int32_t status = BELOW(GET_DEVICE_IDS, get_device_ids)(platform, 0xFFFFFFFF, MOST, all, &found);
    if (status) return status;
    // Where the vendor's own variable has hidden the others, the granted device is the first.
    const char *text = getenv("HETSCHED_LAYER_DEVICE");
    unsigned long index = text ? strtoul(text, NULL, 10) : 0;
    if (devices) *devices = all[index < found && index < MOST ? index : 0];
    if (count) *count = 1;
    return 0;
}

handle create_context(const void *, uint32_t, const handle *, entry, void *, int32_t *);

static handle context_from_type(const void *properties, uint64_t type, entry notify, void *data, int32_t *error) {
    handle device;
    int32_t status = get_device_ids(NULL, type, 1, &device, NULL);
    if (!status) return BELOW(CREATE_CONTEXT, create_context)(properties, 1, &device, notify, data, error);
    if (error) *error = status;
    return NULL;
}

static int32_t counted(int32_t status) {
    if (!status) __atomic_add_fetch(launches, 1, __ATOMIC_RELAXED);
    return status;
}

static int32_t enqueue_nd_range(handle queue, handle kernel, uint32_t dimensions, const size_t *offset,
                                const size_t *global, const size_t *local, uint32_t waits,
                                const handle *after, handle *event) {
    return counted(BELOW(ENQUEUE_ND_RANGE, enqueue_nd_range)(queue, kernel, dimensions, offset, global,
                                                             local, waits, after, event));
}

static int32_t enqueue_task(handle queue, handle kernel, uint32_t waits, const handle *after, handle *event) {
    return counted(BELOW(ENQUEUE_TASK, enqueue_task)(queue, kernel, waits, after, event));
}

int32_t clGetLayerInfo(uint32_t name, size_t size, void *value, size_t *used) {
    static const uint32_t version = 100;
    static const char own_name[] = "hetsched";
    size_t needed = name == LAYER_NAME ? sizeof own_name : sizeof version;
    if ((name != LAYER_API_VERSION && name != LAYER_NAME) || (value && size < needed)) return INVALID_VALUE;
    if (value) memcpy(value, name == LAYER_NAME ? (const void *)own_name : &version, needed);
    if (used) *used = needed;
    return 0;
}

int32_t clInitLayer(uint32_t entries, const entry *target, uint32_t *own_entries, const entry **own) {
    if (!target || !own_entries || !own || entries <= ENQUEUE_TASK) return INVALID_VALUE;
    *own_entries = entries < TABLE_SIZE ? entries : TABLE_SIZE;
    *own = table;
    // A process with two loaders would otherwise send one's calls down the other.
    if (below) return INVALID_VALUE;
    below = target;
    memcpy(table, target, *own_entries * sizeof *table);
    table[GET_PLATFORM_IDS] = (entry)get_platform_ids;
    table[GET_DEVICE_IDS] = (entry)get_device_ids;
    table[GET_DEVICE_INFO] = (entry)get_device_info;
    table[CREATE_CONTEXT_FROM_TYPE] = (entry)context_from_type;
    table[ENQUEUE_ND_RANGE] = (entry)enqueue_nd_range;
    table[ENQUEUE_TASK] = (entry)enqueue_task;
    // A shared mapping keeps the count when the program crashes, and adds up its children's.
    const char *path = getenv("HETSCHED_LAYER_COUNT");
    int file = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (file >= 0) {
        void *shared = mmap(NULL, sizeof *launches, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        if (shared != MAP_FAILED) launches = shared;
        close(file);
    }
    return 0;
}

// The loader in PyOpenCL's wheel silently ignores a layer that lacks this.
int32_t clInitLayerWithProperties(uint32_t entries, const entry *target, uint32_t *own_entries,
                                  const entry **own, const void *properties) {
    (void)properties;
    return clInitLayer(entries, target, own_entries, own);
}
