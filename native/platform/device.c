// The one device. Its limits are those that hold on every real device to which work may go.
#include "platform.h"

// These add only to the kernel language, so forwarding is all that they need.
static const char *const COMMON_EXTENSIONS[] = {
    "cl_khr_byte_addressable_store",        "cl_khr_global_int32_base_atomics",
    "cl_khr_global_int32_extended_atomics", "cl_khr_local_int32_base_atomics",
    "cl_khr_local_int32_extended_atomics",
};
// These are offered if any device has them. A program that uses one builds only where it is.
static const char *const OPTIONAL_EXTENSIONS[] = {
    "cl_khr_fp64",
    "cl_khr_fp16",
    "cl_khr_int64_base_atomics",
    "cl_khr_int64_extended_atomics",
    "cl_khr_3d_image_writes",
};

enum merge { FIRST, LEAST, GREATEST, SHARED_BITS };

static uint64_t with_extension(const char *name) {
    uint64_t devices = 0;
    EACH_DRIVER(d) devices |= has_extension(d, name) ? BIT(d) : 0;
    return devices;
}

// One or three unsigned numbers, of whichever width the drivers give.
static cl_int merged(enum merge how, uint64_t devices, QUERY) {
    uint64_t result[3] = {0};
    size_t length = 0;
    EACH_DRIVER(d) {
        union {
            cl_uint narrow;
            uint64_t wide[8];
        } own = {.wide = {0}};
        size_t own_length;
        if (!(devices & BIT(d)) ||
            drivers[d].cl->GetDeviceInfo(drivers[d].device, name, sizeof own, &own, &own_length))
            continue;
        if (own_length == sizeof own.narrow) own.wide[0] = own.narrow;
        for (size_t i = 0; i < COUNT(result); i++) {
            uint64_t number = own.wide[i], so_far = length ? result[i] : number;
            bool of_groups =
                name == CL_DEVICE_MAX_WORK_GROUP_SIZE || name == CL_DEVICE_MAX_WORK_ITEM_SIZES;
            if (of_groups && drivers[d].largest_group)
                number = MIN(number, drivers[d].largest_group);
            result[i] = how == LEAST      ? MIN(so_far, number)
                        : how == GREATEST ? MAX(so_far, number)
                        : how == FIRST    ? so_far
                                          : so_far & number;
        }
        length = MIN(own_length, sizeof result);
    }
    if (length == sizeof(cl_uint)) return ANSWER(cl_uint, result[0]);
    return length ? answer(result, length, size, value, used) : CL_INVALID_VALUE;
}

static cl_int composed(QUERY) {
    struct bytes text;
    FILE *out = open_memstream(&text.data, &text.size);
    if (!out) return CL_OUT_OF_HOST_MEMORY;
    if (name == CL_DEVICE_EXTENSIONS) {
        for (size_t i = 0; i < COUNT(COMMON_EXTENSIONS); i++)
            if (with_extension(COMMON_EXTENSIONS[i]) == BIT(driver_count) - 1)
                fprintf(out, "%s ", COMMON_EXTENSIONS[i]);
        for (size_t i = 0; i < COUNT(OPTIONAL_EXTENSIONS); i++)
            if (with_extension(OPTIONAL_EXTENSIONS[i])) fprintf(out, "%s ", OPTIONAL_EXTENSIONS[i]);
        fputs("cl_khr_icd", out);
    } else {
        EACH_DRIVER(d) fprintf(out, "%s%s", d ? ", " : "hetsched (", drivers[d].id);
        fputs(")", out);
    }
    fclose(out);
    cl_int status = ANSWER_TEXT(text.data);
    free(text.data);
    return status;
}

static cl_int get_device_info(handle device, QUERY) {
    if (device != &the_device) return CL_INVALID_DEVICE;
    const char *pretended = getenv("HETSCHED_PLATFORM_TYPE");
    uint64_t all = BIT(driver_count) - 1, imaging = 0, doubles = with_extension("cl_khr_fp64"),
             halves = with_extension("cl_khr_fp16");
    EACH_DRIVER(d) imaging |= drivers[d].has_images ? BIT(d) : 0;
    switch (name) {
    case CL_DEVICE_NAME:
    case CL_DEVICE_EXTENSIONS: return composed(QUERY_ARGS);
    case CL_DEVICE_VENDOR: return ANSWER_TEXT("hetsched");
    case CL_DRIVER_VERSION: return ANSWER_TEXT("1.0");
    case CL_DEVICE_PROFILE: return ANSWER_TEXT("FULL_PROFILE");
    case CL_DEVICE_VERSION: return ANSWER_TEXT("OpenCL 1.2 hetsched");
    case CL_DEVICE_OPENCL_C_VERSION: return ANSWER_TEXT("OpenCL C 1.2 hetsched");
    case CL_DEVICE_BUILT_IN_KERNELS: return ANSWER_TEXT("");
    case CL_DEVICE_PLATFORM: return ANSWER(handle, &the_platform);
    case CL_DEVICE_PARENT_DEVICE: return ANSWER(handle, NULL);
    case CL_DEVICE_VENDOR_ID:
    case CL_DEVICE_PARTITION_MAX_SUB_DEVICES: return ANSWER(cl_uint, 0);
    case CL_DEVICE_REFERENCE_COUNT: return ANSWER(cl_uint, 1);
    case CL_DEVICE_MAX_WORK_ITEM_DIMENSIONS: return ANSWER(cl_uint, 3);
    case CL_DEVICE_PARTITION_PROPERTIES:
    case CL_DEVICE_PARTITION_TYPE: return ANSWER(intptr_t, 0);
    case CL_DEVICE_PARTITION_AFFINITY_DOMAIN: return ANSWER(cl_bits, 0);
    case CL_DEVICE_EXECUTION_CAPABILITIES: return ANSWER(cl_bits, CL_EXEC_KERNEL);
    case CL_DEVICE_QUEUE_PROPERTIES:
        return ANSWER(cl_bits, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE | CL_QUEUE_PROFILING_ENABLE);
    case CL_DEVICE_TYPE:
        return pretended ? ANSWER(cl_bits, strtoull(pretended, NULL, 10))
                         : merged(FIRST, all, QUERY_ARGS);
    case CL_DEVICE_DOUBLE_FP_CONFIG:
        return doubles ? merged(SHARED_BITS, doubles, QUERY_ARGS) : ANSWER(cl_bits, 0);
    case CL_DEVICE_HALF_FP_CONFIG:
        return halves ? merged(SHARED_BITS, halves, QUERY_ARGS) : ANSWER(cl_bits, 0);
    case CL_DEVICE_PREFERRED_VECTOR_WIDTH_DOUBLE:
    case CL_DEVICE_NATIVE_VECTOR_WIDTH_DOUBLE:
        return doubles ? merged(FIRST, doubles, QUERY_ARGS) : ANSWER(cl_uint, 0);
    case CL_DEVICE_PREFERRED_VECTOR_WIDTH_HALF:
    case CL_DEVICE_NATIVE_VECTOR_WIDTH_HALF:
        return halves ? merged(FIRST, halves, QUERY_ARGS) : ANSWER(cl_uint, 0);
    case CL_DEVICE_IMAGE_SUPPORT:
    case CL_DEVICE_MAX_READ_IMAGE_ARGS:
    case CL_DEVICE_MAX_WRITE_IMAGE_ARGS:
    case CL_DEVICE_IMAGE2D_MAX_WIDTH ... CL_DEVICE_IMAGE3D_MAX_DEPTH:
    case CL_DEVICE_IMAGE_MAX_BUFFER_SIZE:
    case CL_DEVICE_IMAGE_MAX_ARRAY_SIZE:
    case CL_DEVICE_MAX_SAMPLERS: return merged(LEAST, imaging ? imaging : all, QUERY_ARGS);
    case CL_DEVICE_SINGLE_FP_CONFIG: return merged(SHARED_BITS, all, QUERY_ARGS);
    case CL_DEVICE_MEM_BASE_ADDR_ALIGN:
    case CL_DEVICE_MIN_DATA_TYPE_ALIGN_SIZE:
    case CL_DEVICE_PROFILING_TIMER_RESOLUTION: return merged(GREATEST, all, QUERY_ARGS);
    case CL_DEVICE_MAX_WORK_GROUP_SIZE:
    case CL_DEVICE_MAX_WORK_ITEM_SIZES:
    case CL_DEVICE_ADDRESS_BITS:
    case CL_DEVICE_MAX_MEM_ALLOC_SIZE:
    case CL_DEVICE_MAX_PARAMETER_SIZE:
    case CL_DEVICE_GLOBAL_MEM_SIZE:
    case CL_DEVICE_MAX_CONSTANT_BUFFER_SIZE:
    case CL_DEVICE_MAX_CONSTANT_ARGS:
    case CL_DEVICE_LOCAL_MEM_SIZE:
    case CL_DEVICE_PRINTF_BUFFER_SIZE:
    case CL_DEVICE_ERROR_CORRECTION_SUPPORT:
    case CL_DEVICE_HOST_UNIFIED_MEMORY:
    case CL_DEVICE_ENDIAN_LITTLE:
    case CL_DEVICE_AVAILABLE:
    case CL_DEVICE_COMPILER_AVAILABLE:
    case CL_DEVICE_LINKER_AVAILABLE: return merged(LEAST, all, QUERY_ARGS);
    // These only advise, so the first device answers. Programs size their launches by them.
    case CL_DEVICE_MAX_COMPUTE_UNITS:
    case CL_DEVICE_MAX_CLOCK_FREQUENCY:
    case CL_DEVICE_PREFERRED_VECTOR_WIDTH_CHAR ... CL_DEVICE_PREFERRED_VECTOR_WIDTH_FLOAT:
    case CL_DEVICE_NATIVE_VECTOR_WIDTH_CHAR ... CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT:
    case CL_DEVICE_GLOBAL_MEM_CACHE_TYPE ... CL_DEVICE_GLOBAL_MEM_CACHE_SIZE:
    case CL_DEVICE_LOCAL_MEM_TYPE:
    case CL_DEVICE_PREFERRED_INTEROP_USER_SYNC: return merged(FIRST, all, QUERY_ARGS);
    default: return CL_INVALID_VALUE;
    }
}

static cl_int get_device_ids(handle platform, cl_bits type, cl_uint room, handle *devices,
                             cl_uint *count) {
    if (platform && platform != &the_platform) return CL_INVALID_PLATFORM;
    if ((!devices && !count) || (devices && !room)) return CL_INVALID_VALUE;
    if (!type) return CL_INVALID_DEVICE_TYPE;
    bool found = type != CL_DEVICE_TYPE_CUSTOM && load_drivers();
    if (devices && found) *devices = &the_device;
    if (count) *count = found;
    return found ? 0 : CL_DEVICE_NOT_FOUND;
}

static cl_int count_reference(handle device) {
    return device == &the_device ? 0 : CL_INVALID_DEVICE;
}

static cl_int create_sub_devices(handle device, const intptr_t *properties, cl_uint room,
                                 handle *devices, cl_uint *count) {
    (void)properties, (void)room, (void)devices, (void)count;
    return device == &the_device ? CL_INVALID_VALUE : CL_INVALID_DEVICE;
}

void add_device_entries(void) {
    entries.GetDeviceIDs = get_device_ids;
    entries.GetDeviceInfo = get_device_info;
    entries.RetainDevice = entries.ReleaseDevice = count_reference;
    entries.CreateSubDevices = create_sub_devices;
}
