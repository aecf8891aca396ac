// Contexts, which only tie objects together, and samplers.
#include "platform.h"

struct context {
    struct object object;
    size_t size;
    intptr_t properties[];
};

cl_int check_devices(cl_uint count, const handle *devices) {
    if (!count != !devices) return CL_INVALID_VALUE;
    for (cl_uint i = 0; i < count; i++)
        if (devices[i] != &the_device) return CL_INVALID_DEVICE;
    return 0;
}

static void destroy_context(void *context) { (void)context; }

static handle create_context(const intptr_t *properties, cl_uint count, const handle *devices,
                             callback notify, void *data, cl_int *error) {
    cl_int status = !count || (data && !notify) ? CL_INVALID_VALUE : check_devices(count, devices);
    if (status) return REFUSE(status);
    size_t length = 0;
    for (; properties && properties[length]; length += 2) {
        if (properties[length] == CL_CONTEXT_INTEROP_USER_SYNC) continue;
        if (properties[length] != CL_CONTEXT_PLATFORM) return REFUSE(CL_INVALID_PROPERTY);
        if (properties[length + 1] != (intptr_t)&the_platform) return REFUSE(CL_INVALID_PLATFORM);
    }
    LOCKED;
    guard_exit();
    size_t size = properties ? (length + 1) * sizeof *properties : 0;
    struct context *context = make(sizeof *context + size, CONTEXT, NULL, destroy_context);
    if ((context->size = size)) memcpy(context->properties, properties, size);
    return made(context, 0, error);
}

static handle create_context_from_type(const intptr_t *properties, cl_bits type, callback notify,
                                       void *data, cl_int *error) {
    handle device;
    cl_int status = entries.GetDeviceIDs(NULL, type, 1, &device, NULL);
    return status ? REFUSE(status) : create_context(properties, 1, &device, notify, data, error);
}

static cl_int get_context_info(handle address, QUERY) {
    LOCKED;
    struct context *context = address;
    if (!is(context, CONTEXT)) return CL_INVALID_CONTEXT;
    switch (name) {
    case CL_CONTEXT_REFERENCE_COUNT: return ANSWER(cl_uint, context->object.references);
    case CL_CONTEXT_NUM_DEVICES: return ANSWER(cl_uint, 1);
    case CL_CONTEXT_DEVICES: return ANSWER(handle, &the_device);
    case CL_CONTEXT_PROPERTIES:
        return answer(context->properties, context->size, size, value, used);
    default: return CL_INVALID_VALUE;
    }
}

static void destroy_sampler(void *address) {
    struct sampler *sampler = address;
    strike_off(sampler);
    EACH_DRIVER(d) if (sampler->real[d]) drivers[d].cl->ReleaseSampler(sampler->real[d]);
}

cl_int real_sampler(struct sampler *sampler, int d, handle *real) {
    cl_int status = 0;
    if (!sampler->real[d])
        sampler->real[d] = drivers[d].cl->CreateSampler(
            drivers[d].context, sampler->normalized, sampler->addressing, sampler->filter, &status);
    *real = sampler->real[d];
    return status;
}

static handle create_sampler(handle context, cl_uint normalized, cl_uint addressing, cl_uint filter,
                             cl_int *error) {
    LOCKED;
    if (!is(context, CONTEXT)) return REFUSE(CL_INVALID_CONTEXT);
    struct sampler *sampler = make(sizeof *sampler, SAMPLER, context, destroy_sampler);
    sampler->normalized = normalized, sampler->addressing = addressing, sampler->filter = filter;
    enrol(sampler);
    cl_int status = CL_INVALID_OPERATION;
    handle real;
    EACH_DRIVER(d)
    if (drivers[d].has_images && !(status = open_driver(d)) &&
        !(status = real_sampler(sampler, d, &real)))
        return made(sampler, 0, error);
    drop(sampler);
    return REFUSE(status);
}

static cl_int get_sampler_info(handle address, QUERY) {
    LOCKED;
    struct sampler *sampler = address;
    if (!is(sampler, SAMPLER)) return CL_INVALID_SAMPLER;
    switch (name) {
    case CL_SAMPLER_REFERENCE_COUNT: return ANSWER(cl_uint, sampler->object.references);
    case CL_SAMPLER_CONTEXT: return ANSWER(handle, sampler->object.context);
    case CL_SAMPLER_NORMALIZED_COORDS: return ANSWER(cl_uint, sampler->normalized);
    case CL_SAMPLER_ADDRESSING_MODE: return ANSWER(cl_uint, sampler->addressing);
    case CL_SAMPLER_FILTER_MODE: return ANSWER(cl_uint, sampler->filter);
    default: return CL_INVALID_VALUE;
    }
}

static cl_int retain_context(handle context) {
    return retain_if(context, CONTEXT, CL_INVALID_CONTEXT);
}
static cl_int release_context(handle context) {
    return release_if(context, CONTEXT, CL_INVALID_CONTEXT);
}
static cl_int retain_sampler(handle sampler) {
    return retain_if(sampler, SAMPLER, CL_INVALID_SAMPLER);
}
static cl_int release_sampler(handle sampler) {
    return release_if(sampler, SAMPLER, CL_INVALID_SAMPLER);
}

void add_context_entries(void) {
    entries.CreateContext = create_context;
    entries.CreateContextFromType = create_context_from_type;
    entries.GetContextInfo = get_context_info;
    entries.RetainContext = retain_context;
    entries.ReleaseContext = release_context;
    entries.CreateSampler = create_sampler;
    entries.GetSamplerInfo = get_sampler_info;
    entries.RetainSampler = retain_sampler;
    entries.ReleaseSampler = release_sampler;
}
