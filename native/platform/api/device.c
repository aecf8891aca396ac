// The one device. Its limits are those that hold on every real device to which work may go.
//
//   HETSCHED_PLATFORM_TYPE        the type that it pretends to be
//   HETSCHED_PLATFORM_REAL_TYPES  if set, it is found only under the types that the devices have
#include "api.h"

// These add only to the kernel language, so forwarding is all that they need.
static const char *const COMMON_EXTENSIONS[] = {
    "cl_khr_byte_addressable_store",        "cl_khr_global_int32_base_atomics",
    "cl_khr_global_int32_extended_atomics", "cl_khr_local_int32_base_atomics",
    "cl_khr_local_int32_extended_atomics",
};
// These are offered if any device has them. A program that uses one runs only where it is.
static const char *const OPTIONAL_EXTENSIONS[] = {
    "cl_khr_fp64",
    "cl_khr_fp16",
    "cl_khr_int64_base_atomics",
    "cl_khr_int64_extended_atomics",
    "cl_khr_3d_image_writes",
};

enum merge { FIRST, LEAST, GREATEST, SHARED_BITS };

struct limits limits;

// One or three unsigned numbers, of whichever width the drivers give.
static cl_int merged(enum merge how, uint64_t devices, QUERY) {
    uint64_t result[3] = {0};
    size_t length = 0;
    EACH_OF(d, devices) {
        union {
            cl_uint narrow;
            uint64_t wide[8];
        } own = {.wide = {0}};
        size_t own_length;
        if (cl(d)->GetDeviceInfo(drivers[d].device, name, sizeof own, &own, &own_length)) continue;
        if (own_length == sizeof own.narrow) own.wide[0] = own.narrow;
        for (size_t i = 0; i < COUNT(result); i++) {
            uint64_t number = own.wide[i], so_far = length ? result[i] : number;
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

#define MERGE(how, name, field) merged(how, loaded, name, sizeof(field), &(field), NULL)

void find_limits(void) {
    cl_uint bits = 8;
    MERGE(LEAST, CL_DEVICE_MAX_MEM_ALLOC_SIZE, limits.largest_buffer);
    MERGE(LEAST, CL_DEVICE_LOCAL_MEM_SIZE, limits.local_bytes);
    MERGE(LEAST, CL_DEVICE_MAX_WORK_GROUP_SIZE, limits.largest_group);
    MERGE(LEAST, CL_DEVICE_MAX_WORK_ITEM_SIZES, limits.largest_sizes);
    MERGE(GREATEST, CL_DEVICE_MEM_BASE_ADDR_ALIGN, bits);
    limits.alignment = MAX(bits / 8, 1), limits.stated_group = limits.largest_group;
    // NVIDIA's kernels report less than the device does, and programs size their groups by either.
    EACH_OF(d, loaded) {
        limits.stated_group =
            MIN(limits.stated_group, drivers[d].record->largest_group ?: SIZE_MAX);
        if (drivers[d].record->image_formats.length) limits.imaging |= BIT(d);
    }
}

static cl_int composed(QUERY) {
    struct text text = {0};
    if (name == CL_DEVICE_EXTENSIONS) {
        for (size_t i = 0; i < COUNT(COMMON_EXTENSIONS); i++)
            if (with_extension(COMMON_EXTENSIONS[i]) == loaded)
                print(&text, "%s ", COMMON_EXTENSIONS[i]);
        for (size_t i = 0; i < COUNT(OPTIONAL_EXTENSIONS); i++)
            if (with_extension(OPTIONAL_EXTENSIONS[i])) print(&text, "%s ", OPTIONAL_EXTENSIONS[i]);
        print(&text, "cl_khr_icd");
    } else {
        EACH_OF(d, loaded) print(&text, "%s%s", text.size ? ", " : "hetsched (", drivers[d].id);
        print(&text, ")");
    }
    cl_int status = ANSWER_TEXT(text.data);
    discard(&text);
    return status;
}

static cl_bitfield pretended_type(void) {
    return strtoull(getenv("HETSCHED_PLATFORM_TYPE") ?: "", NULL, 10);
}

static cl_int get_device_info(cl_device_id device, QUERY) {
    if (!is(device, DEVICE)) return CL_INVALID_DEVICE;
    uint64_t all = loaded, doubles = with_extension("cl_khr_fp64"),
             halves = with_extension("cl_khr_fp16");
    size_t sizes[3];
    for (size_t i = 0; i < COUNT(sizes); i++)
        sizes[i] = MIN(limits.largest_sizes[i], limits.stated_group);
    switch (name) {
    case CL_DEVICE_NAME:
    case CL_DEVICE_EXTENSIONS: return composed(QUERY_ARGS);
    case CL_DEVICE_VENDOR: return ANSWER_TEXT("hetsched");
    case CL_DRIVER_VERSION: return ANSWER_TEXT("2.0");
    case CL_DEVICE_PROFILE: return ANSWER_TEXT("FULL_PROFILE");
    case CL_DEVICE_VERSION: return ANSWER_TEXT("OpenCL 1.2 hetsched");
    case CL_DEVICE_OPENCL_C_VERSION: return ANSWER_TEXT("OpenCL C 1.2 hetsched");
    case CL_DEVICE_BUILT_IN_KERNELS: return ANSWER_TEXT("");
    case CL_DEVICE_PLATFORM: return ANSWER(void *, &the_platform);
    case CL_DEVICE_PARENT_DEVICE: return ANSWER(void *, NULL);
    case CL_DEVICE_VENDOR_ID:
    case CL_DEVICE_PARTITION_MAX_SUB_DEVICES: return ANSWER(cl_uint, 0);
    case CL_DEVICE_REFERENCE_COUNT: return ANSWER(cl_uint, 1);
    case CL_DEVICE_MAX_WORK_ITEM_DIMENSIONS: return ANSWER(cl_uint, 3);
    case CL_DEVICE_PARTITION_PROPERTIES:
    case CL_DEVICE_PARTITION_TYPE: return ANSWER(intptr_t, 0);
    case CL_DEVICE_PARTITION_AFFINITY_DOMAIN: return ANSWER(cl_bitfield, 0);
    case CL_DEVICE_EXECUTION_CAPABILITIES: return ANSWER(cl_bitfield, CL_EXEC_KERNEL);
    case CL_DEVICE_QUEUE_PROPERTIES:
        return ANSWER(cl_bitfield,
                      CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE | CL_QUEUE_PROFILING_ENABLE);
    case CL_DEVICE_TYPE:
        return ANSWER(cl_bitfield, pretended_type() ?: drivers[first_of(all, 0)].type);
    case CL_DEVICE_DOUBLE_FP_CONFIG:
        return doubles ? merged(SHARED_BITS, doubles, QUERY_ARGS) : ANSWER(cl_bitfield, 0);
    case CL_DEVICE_HALF_FP_CONFIG:
        return halves ? merged(SHARED_BITS, halves, QUERY_ARGS) : ANSWER(cl_bitfield, 0);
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
    case CL_DEVICE_MAX_SAMPLERS: return merged(LEAST, limits.imaging ?: all, QUERY_ARGS);
    case CL_DEVICE_SINGLE_FP_CONFIG: return merged(SHARED_BITS, all, QUERY_ARGS);
    case CL_DEVICE_MEM_BASE_ADDR_ALIGN:
    case CL_DEVICE_MIN_DATA_TYPE_ALIGN_SIZE:
    case CL_DEVICE_PROFILING_TIMER_RESOLUTION: return merged(GREATEST, all, QUERY_ARGS);
    case CL_DEVICE_MAX_WORK_GROUP_SIZE: return ANSWER(size_t, limits.stated_group);
    case CL_DEVICE_MAX_WORK_ITEM_SIZES: return answer(sizes, sizeof sizes, size, value, used);
    case CL_DEVICE_MAX_COMPUTE_UNITS: // a program may count on so many groups running at once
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
    // These only advise, so the first device answers.
    case CL_DEVICE_MAX_CLOCK_FREQUENCY:
    case CL_DEVICE_PREFERRED_VECTOR_WIDTH_CHAR ... CL_DEVICE_PREFERRED_VECTOR_WIDTH_FLOAT:
    case CL_DEVICE_NATIVE_VECTOR_WIDTH_CHAR ... CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT:
    case CL_DEVICE_GLOBAL_MEM_CACHE_TYPE ... CL_DEVICE_GLOBAL_MEM_CACHE_SIZE:
    case CL_DEVICE_LOCAL_MEM_TYPE:
    case CL_DEVICE_PREFERRED_INTEROP_USER_SYNC: return merged(FIRST, all, QUERY_ARGS);
    default: return CL_INVALID_VALUE;
    }
}

static bool is_offered_as(cl_bitfield type) {
    cl_bitfield offered = CL_DEVICE_TYPE_DEFAULT | pretended_type();
    EACH_OF(d, loaded) offered |= drivers[d].type;
    return getenv("HETSCHED_PLATFORM_REAL_TYPES") ? type & offered : type != CL_DEVICE_TYPE_CUSTOM;
}

static cl_int get_device_ids(cl_platform_id platform, cl_bitfield type, cl_uint room,
                             cl_device_id *devices, cl_uint *count) {
    if (platform && !is(platform, PLATFORM)) return CL_INVALID_PLATFORM;
    if ((!devices && !count) || (devices && !room)) return CL_INVALID_VALUE;
    if (!(type & (2 * CL_DEVICE_TYPE_CUSTOM - 1))) return CL_INVALID_DEVICE_TYPE;
    bool found = start_platform() && is_offered_as(type);
    if (devices && found) *devices = (cl_device_id)&the_device;
    if (count) *count = found;
    return found ? 0 : CL_DEVICE_NOT_FOUND;
}

cl_int check_devices(cl_uint count, const cl_device_id *devices) {
    if (!count != !devices) return CL_INVALID_VALUE;
    for (cl_uint i = 0; i < count; i++)
        if (devices[i] != (cl_device_id)&the_device) return CL_INVALID_DEVICE;
    return 0;
}

static cl_int count_reference(cl_device_id device) { return check_devices(1, &device); }

static cl_int create_sub_devices(cl_device_id device, const intptr_t *properties, cl_uint room,
                                 cl_device_id *devices, cl_uint *count) {
    (void)properties, (void)room, (void)devices, (void)count;
    return check_devices(1, &device) ?: CL_INVALID_VALUE;
}

void add_device_entries(void) {
    entries.GetDeviceIDs = get_device_ids;
    entries.GetDeviceInfo = get_device_info;
    entries.RetainDevice = entries.ReleaseDevice = count_reference;
    entries.CreateSubDevices = create_sub_devices;
}
