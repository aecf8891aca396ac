// Contexts, which only tie objects together, and samplers.
#include "api.h"

struct context {
    struct object object;
    struct node node;
    context_callback notify;
    void *data;
    size_t size;
    intptr_t properties[];
};

static struct node listening GUARDED;

// A real context serves all of the program's, so each hears of the driver's errors.
void tell_contexts(const char *text, const void *details, size_t size, void *data) {
    (void)details, (void)size, (void)data;
    ENTER;
    LOG("a driver says: %s", text);
    EACH(context, struct context, node, &listening)
    call_back(
        new_call(CONTEXT, (void (*)(void))context->notify, hold(context), context->data, text));
}

static void destroy_context(void *context) { detach(&((struct context *)context)->node); }

static cl_int check_properties(const intptr_t *properties, size_t *length) {
    for (*length = 0; properties && properties[*length]; *length += 2) {
        intptr_t name = properties[*length], value = properties[*length + 1];
        for (size_t i = 0; i < *length; i += 2)
            if (properties[i] == name) return CL_INVALID_PROPERTY;
        if (name == CL_CONTEXT_PLATFORM && value != (intptr_t)&the_platform)
            return CL_INVALID_PLATFORM;
        if (name != CL_CONTEXT_PLATFORM && (name != CL_CONTEXT_INTEROP_USER_SYNC || value & ~1))
            return CL_INVALID_PROPERTY;
    }
    return 0;
}

static cl_context create_context(const intptr_t *properties, cl_uint count,
                                 const cl_device_id *devices, context_callback notify, void *data,
                                 cl_int *error) {
    size_t length;
    cl_int status = check_properties(properties, &length)
                        ?: !count || (data && !notify) ? CL_INVALID_VALUE
                                                       : check_devices(count, devices);
    if (status) return REFUSE(status);
    ENTER;
    guard_exit();
    size_t size = properties ? (length + 1) * sizeof *properties : 0;
    struct context *context = make(sizeof *context + size, CONTEXT, NULL, destroy_context);
    if ((context->size = size)) memcpy(context->properties, properties, size);
    context->notify = notify, context->data = data;
    if (notify) append(&listening, &context->node);
    return made(context, 0, error);
}

static cl_context create_context_from_type(const intptr_t *properties, cl_bitfield type,
                                           context_callback notify, void *data, cl_int *error) {
    cl_device_id device;
    cl_int status = entries.GetDeviceIDs(NULL, type, 1, &device, NULL);
    return status ? REFUSE(status) : create_context(properties, 1, &device, notify, data, error);
}

static cl_int get_context_info(cl_context handle, QUERY) {
    ENTER;
    struct context *context = AS(CONTEXT, handle);
    if (!context) return CL_INVALID_CONTEXT;
    switch (name) {
    case CL_CONTEXT_REFERENCE_COUNT: return ANSWER(cl_uint, context->object.references);
    case CL_CONTEXT_NUM_DEVICES: return ANSWER(cl_uint, 1);
    case CL_CONTEXT_DEVICES: return ANSWER(void *, &the_device);
    case CL_CONTEXT_PROPERTIES:
        return answer(context->properties, context->size, size, value, used);
    default: return CL_INVALID_VALUE;
    }
}

RELEASER(Sampler, cl_sampler)

LOCKED static void destroy_sampler(void *address) {
    struct sampler *sampler = address;
    strike_off(sampler);
    EACH_OF(d, loaded) {
        if (sampler->real[d]) after_unlock(release_real_cl_sampler, sampler->real[d]);
    }
}

static cl_sampler create_sampler(cl_context context, cl_uint normalized, cl_uint addressing,
                                 cl_uint filter, cl_int *error) {
    ENTER;
    if (!is(context, CONTEXT)) return REFUSE(CL_INVALID_CONTEXT);
    if (!limits.imaging) return REFUSE(CL_INVALID_OPERATION);
    if (normalized > 1 || addressing < CL_ADDRESS_NONE || addressing > CL_ADDRESS_MIRRORED_REPEAT ||
        (filter != CL_FILTER_NEAREST && filter != CL_FILTER_LINEAR))
        return REFUSE(CL_INVALID_VALUE);
    struct sampler *sampler = make(sizeof *sampler, SAMPLER, context, destroy_sampler);
    sampler->normalized = normalized, sampler->addressing = addressing, sampler->filter = filter;
    enrol(sampler);
    return made(sampler, 0, error);
}

static cl_int get_sampler_info(cl_sampler handle, QUERY) {
    ENTER;
    struct sampler *sampler = AS(SAMPLER, handle);
    if (!sampler) return CL_INVALID_SAMPLER;
    switch (name) {
    case CL_SAMPLER_REFERENCE_COUNT: return ANSWER(cl_uint, sampler->object.references);
    case CL_SAMPLER_CONTEXT: return ANSWER(void *, sampler->object.owner);
    case CL_SAMPLER_NORMALIZED_COORDS: return ANSWER(cl_uint, sampler->normalized);
    case CL_SAMPLER_ADDRESSING_MODE: return ANSWER(cl_uint, sampler->addressing);
    case CL_SAMPLER_FILTER_MODE: return ANSWER(cl_uint, sampler->filter);
    default: return CL_INVALID_VALUE;
    }
}

COUNTED(cl_context, CONTEXT, CL_INVALID_CONTEXT)
COUNTED(cl_sampler, SAMPLER, CL_INVALID_SAMPLER)

void add_context_entries(void) {
    entries.CreateContext = create_context;
    entries.CreateContextFromType = create_context_from_type;
    entries.GetContextInfo = get_context_info;
    entries.RetainContext = retain_cl_context;
    entries.ReleaseContext = release_cl_context;
    entries.CreateSampler = create_sampler;
    entries.GetSamplerInfo = get_sampler_info;
    entries.RetainSampler = retain_cl_sampler;
    entries.ReleaseSampler = release_cl_sampler;
}
