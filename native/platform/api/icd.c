// What the loader sees: the dispatch table, and the platform.
#include "api.h"

#include "../../refusals.h"

// What OpenCL 1.2 lacks, and its optional parts, keep their refusals.
struct dispatch entries = REFUSALS;
struct object the_platform = {.dispatch = &entries, .kind = PLATFORM};
struct object the_device = {.dispatch = &entries, .kind = DEVICE};

EXPORTED cl_int clIcdGetPlatformIDsKHR(cl_uint room, cl_platform_id *platforms, cl_uint *count) {
    if ((!platforms && !count) || (platforms && !room)) return CL_INVALID_VALUE;
    if (platforms) *platforms = (cl_platform_id)&the_platform;
    if (count) *count = 1;
    return 0;
}

EXPORTED cl_int clGetPlatformInfo(cl_platform_id platform, QUERY) {
    if (platform && !is(platform, PLATFORM)) return CL_INVALID_PLATFORM;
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

static void *extension_for_platform(cl_platform_id platform, const char *name) {
    return is(platform, PLATFORM) ? clGetExtensionFunctionAddress(name) : NULL;
}

static cl_int unload_compiler(void) { return 0; }

static cl_int unload_platform_compiler(cl_platform_id platform) {
    return is(platform, PLATFORM) ? 0 : CL_INVALID_PLATFORM;
}

__attribute__((constructor)) static void fill_table(void) {
    own_entries = &entries;
    entries.GetPlatformIDs = clIcdGetPlatformIDsKHR;
    entries.GetPlatformInfo = clGetPlatformInfo;
    entries.GetExtensionFunctionAddress = clGetExtensionFunctionAddress;
    entries.GetExtensionFunctionAddressForPlatform = extension_for_platform;
    entries.UnloadCompiler = unload_compiler;
    entries.UnloadPlatformCompiler = unload_platform_compiler;
    add_device_entries();
    add_context_entries();
    add_buffer_entries();
    add_image_entries();
    add_program_entries();
    add_kernel_entries();
    add_queue_entries();
    add_event_entries();
    add_transfer_entries();
}
