// What the loader sees: the dispatch table, and the platform.
#include "platform.h"

#define REFUSES_STATUS(name, ...)                                                                  \
    static cl_int refuse_##name(__VA_ARGS__) { return CL_INVALID_OPERATION; }
#define REFUSES_MAKING(name, ...)                                                                  \
    static handle refuse_##name(__VA_ARGS__, cl_int *error) { return REFUSE(CL_INVALID_OPERATION); }
#define REFUSES_OTHER(name, ...)                                                                   \
    static void *refuse_##name(__VA_ARGS__) { return NULL; }
#define REFUSAL(name, ...) .name = refuse_##name,

// What OpenCL 1.2 lacks, and its optional parts, keep these.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
CL_ENTRIES(REFUSES_STATUS, REFUSES_MAKING, REFUSES_OTHER)
#pragma GCC diagnostic pop

struct dispatch entries = {CL_ENTRIES(REFUSAL, REFUSAL, REFUSAL)};
struct object the_platform = {.dispatch = &entries, .kind = PLATFORM};
struct object the_device = {.dispatch = &entries, .kind = DEVICE};

EXPORTED cl_int clIcdGetPlatformIDsKHR(cl_uint room, handle *platforms, cl_uint *count) {
    if ((!platforms && !count) || (platforms && !room)) return CL_INVALID_VALUE;
    if (platforms) *platforms = &the_platform;
    if (count) *count = 1;
    return 0;
}

EXPORTED cl_int clGetPlatformInfo(handle platform, QUERY) {
    if (platform && platform != &the_platform) return CL_INVALID_PLATFORM;
    switch (name) {
    case CL_PLATFORM_PROFILE: return ANSWER_TEXT("FULL_PROFILE");
    case CL_PLATFORM_VERSION: return ANSWER_TEXT("OpenCL 1.2 hetsched");
    case CL_PLATFORM_NAME:
    case CL_PLATFORM_VENDOR: return ANSWER_TEXT("hetsched");
    case CL_PLATFORM_EXTENSIONS: return ANSWER_TEXT("cl_khr_icd");
    case CL_PLATFORM_ICD_SUFFIX_KHR: return ANSWER_TEXT("HETSCHED");
    default: return CL_INVALID_VALUE;
    }
}

EXPORTED void *clGetExtensionFunctionAddress(const char *name) {
    if (name && !strcmp(name, "clIcdGetPlatformIDsKHR")) return clIcdGetPlatformIDsKHR;
    return name && !strcmp(name, "clGetPlatformInfo") ? clGetPlatformInfo : NULL;
}

static void *extension_for_platform(handle platform, const char *name) {
    return platform == &the_platform ? clGetExtensionFunctionAddress(name) : NULL;
}

static cl_int unload_compiler(void) { return 0; }
static cl_int unload_platform_compiler(handle platform) {
    return platform == &the_platform ? 0 : CL_INVALID_PLATFORM;
}

__attribute__((constructor)) static void fill_table(void) {
    entries.GetPlatformIDs = clIcdGetPlatformIDsKHR;
    entries.GetPlatformInfo = clGetPlatformInfo;
    entries.GetExtensionFunctionAddress = clGetExtensionFunctionAddress;
    entries.GetExtensionFunctionAddressForPlatform = extension_for_platform;
    entries.UnloadCompiler = unload_compiler;
    entries.UnloadPlatformCompiler = unload_platform_compiler;
    add_device_entries();
    add_context_entries();
    add_memory_entries();
    add_program_entries();
    add_kernel_entries();
    add_queue_entries();
    add_event_entries();
    add_transfer_entries();
}
