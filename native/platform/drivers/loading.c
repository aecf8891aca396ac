// Reading the set-up, and finding each of its devices in its driver. That opens none of them.
//
//   HETSCHED_PLATFORM_SETUP   the folder of the set-up file, which commands/platform_setup.py
//   writes HETSCHED_PLATFORM_ROTATE  1 or `pieces`, for the test modes
#include "drivers.h"

#include <dlfcn.h>

enum { MOST = 256 }; // platforms of a library, devices of a platform, and bytes of a name
enum { UUID_SIZE = 16 };

struct driver drivers[MAX_DEVICES];
int driver_count;
uint64_t loaded, gpus;
enum rotation rotation;
cpu_set_t allowed_cores;
struct text setup_file;
const struct setup_record *setup;
const char *setup_folder;

uint64_t with_extension(const char *name) {
    uint64_t devices = 0;
    size_t length = strlen(name);
    EACH_OF(d, loaded) {
        for (const char *at = TEXT_OF(drivers[d].record, extensions); (at = strstr(at, name));
             at += length)
            if (at[length] == ' ' || !at[length]) devices |= BIT(d);
    }
    return devices;
}

static cl_platform_id find_platform(const struct driver_record *record) {
    void *library = dlopen(TEXT_OF(record, library), RTLD_LAZY | RTLD_LOCAL);
    void *(*find)(const char *) = library ? dlsym(library, "clGetExtensionFunctionAddress") : NULL;
    cl_int (*list)(cl_uint, cl_platform_id *, cl_uint *) =
        find ? find("clIcdGetPlatformIDsKHR") : NULL;
    cl_platform_id all[MOST];
    cl_uint count = 0, namesakes = 0;
    if (!list || list(MOST, all, &count)) return NULL;
    for (cl_uint i = 0; i < MIN(count, MOST); i++) {
        char name[MOST] = "";
        (*(struct dispatch **)all[i])->GetPlatformInfo(all[i], CL_PLATFORM_NAME, MOST - 1, name, 0);
        if (!strcmp(name, TEXT_OF(record, platform)) && namesakes++ == record->namesake)
            return all[i];
    }
    return NULL;
}

// A program's own variables may hide or reorder cards, so those are known by their UUIDs.
static cl_device_id find_device(int d) {
    const struct driver_record *record = drivers[d].record;
    cl_device_id all[MOST];
    cl_uint count = 0;
    if (cl(d)->GetDeviceIDs(drivers[d].platform, CL_DEVICE_TYPE_ALL, MOST, all, &count)) return 0;
    for (cl_uint i = 0; i < MIN(count, MOST); i++) {
        char uuid[UUID_SIZE] = "";
        if (record->uuid.length != UUID_SIZE
                ? i == record->position
                : !cl(d)->GetDeviceInfo(all[i], CL_DEVICE_UUID_KHR, UUID_SIZE, uuid, NULL) &&
                      !memcmp(uuid, TEXT_OF(record, uuid), UUID_SIZE))
            return all[i];
    }
    return NULL;
}

#define ASK(name, field) cl(d)->GetDeviceInfo(driver->device, name, sizeof(field), &(field), NULL)

static bool load(int d) {
    struct driver *driver = &drivers[d];
    if (!(driver->platform = find_platform(driver->record))) return false;
    driver->entries = *(const struct dispatch **)driver->platform;
    if (!(driver->device = find_device(d))) return false;
    ASK(CL_DEVICE_TYPE, driver->type);
    ASK(CL_DEVICE_GLOBAL_MEM_SIZE, driver->memory);
    ASK(CL_DEVICE_MAX_COMPUTE_UNITS, driver->compute_units);
    driver->is_granted = driver->type & CL_DEVICE_TYPE_CPU; // a context there takes from nobody
    if (driver->type & CL_DEVICE_TYPE_GPU) gpus |= BIT(d);
    return true;
}

// Of its cores, those that the program may use. If there are none, it gets the program's.
static void choose_cores(struct driver *driver) {
    if (!driver->record->cores.length) return;
    for (uint64_t i = 0; i < driver->record->cores.length; i++)
        CPU_SET(LIST_OF(driver->record, cores)[i], &driver->cores);
    CPU_AND(&driver->cores, &driver->cores, &allowed_cores);
    if (!CPU_COUNT(&driver->cores)) driver->cores = allowed_cores;
    driver->is_confined = !CPU_EQUAL(&driver->cores, &allowed_cores);
}

void load_drivers(void) {
    const char *mode = getenv("HETSCHED_PLATFORM_ROTATE") ?: "";
    rotation = !strcmp(mode, "pieces") ? IN_PIECES : *mode == '1' ? ROTATING : AS_PLACED;
    setup_folder = copy_of(getenv("HETSCHED_PLATFORM_SETUP") ?: "");
    setup_file = read_checked("%s/setup", setup_folder);
    size_t at = 0;
    const struct record *record = next_record(setup_file, &at);
    if (!record || record->kind != SETUP_RECORD) {
        fputs("hetsched: the platform's set-up is gone. Run `hetsched env` again.\n", stderr);
        return;
    }
    setup = (const void *)record;
    sched_getaffinity(0, sizeof allowed_cores, &allowed_cores);
    while ((record = next_record(setup_file, &at)) && driver_count < MAX_DEVICES) {
        if (record->kind != DRIVER_RECORD) continue;
        int d = driver_count++;
        struct driver *driver = &drivers[d];
        driver->record = (const void *)record;
        driver->id = TEXT_OF(driver->record, id);
        driver->in_place_alignment = rotation ? 0 : driver->record->in_place_alignment;
        choose_cores(driver);
        cpu_set_t before;
        confine(d, &before); // PoCL starts its threads when it lists its devices
        if (load(d))
            loaded |= BIT(d);
        else
            fprintf(
                stderr,
                "hetsched: %s is left out, since %s does not offer it. Try `hetsched doctor`.\n",
                driver->id, TEXT_OF(driver->record, library));
        unconfine(&before);
    }
}
