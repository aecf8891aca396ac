// As much of OpenCL's binary interface as this folder needs, so that building needs no headers.
#ifndef HETSCHED_OPENCL_H
#define HETSCHED_OPENCL_H

#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

typedef int32_t cl_int;
typedef uint32_t cl_uint;
typedef uint64_t cl_ulong, cl_bitfield;

typedef struct _cl_platform_id *cl_platform_id;
typedef struct _cl_device_id *cl_device_id;
typedef struct _cl_context *cl_context;
typedef struct _cl_command_queue *cl_command_queue;
typedef struct _cl_mem *cl_mem;
typedef struct _cl_sampler *cl_sampler;
typedef struct _cl_program *cl_program;
typedef struct _cl_kernel *cl_kernel;
typedef struct _cl_event *cl_event;
typedef struct __GLsync *cl_GLsync;

typedef struct {
    cl_uint image_channel_order, image_channel_data_type;
} cl_image_format;

typedef struct {
    cl_uint image_type;
    size_t image_width, image_height, image_depth, image_array_size;
    size_t image_row_pitch, image_slice_pitch;
    cl_uint num_mip_levels, num_samples;
    cl_mem buffer;
} cl_image_desc;

#include "constants.h"
#include "entries.h"

#define STATUS_MEMBER(name, ...) cl_int (*name)(__VA_ARGS__);
#define MAKES_MEMBER(type, name, ...) type (*name)(__VA_ARGS__, cl_int * error);
#define OTHER_MEMBER(name, ...) void *(*name)(__VA_ARGS__);
#define REFUSED_MEMBER(name) cl_int (*name)(void);
#define NULL_POINTER_MEMBER(name) void *(*name)(void);

struct dispatch {
    CL_ENTRIES(STATUS_MEMBER, MAKES_MEMBER, OTHER_MEMBER, REFUSED_MEMBER, NULL_POINTER_MEMBER)
};

// Answers a query with `length` bytes, by the rules that all of them share.
static inline cl_int answer(const void *data, size_t length, size_t size, void *value,
                            size_t *used) {
    if (value && size < length) return CL_INVALID_VALUE;
    if (value && length) __builtin_memcpy(value, data, length);
    if (used) *used = length;
    return 0;
}

// These use the parameters of QUERY.
#define ANSWER(type, ...) answer(&(type){__VA_ARGS__}, sizeof(type), size, value, used)
#define ANSWER_TEXT(text) answer(text, __builtin_strlen(text) + 1, size, value, used)

#endif
