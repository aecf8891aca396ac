// As much of OpenCL's binary interface as this folder needs, so that building needs no headers.
#ifndef HETSCHED_OPENCL_H
#define HETSCHED_OPENCL_H

#include <stddef.h>
#include <stdint.h>

#include "constants.h"

#define EXPORTED __attribute__((visibility("default")))

typedef int32_t cl_int;
typedef uint32_t cl_uint;
typedef uint64_t cl_bits;
typedef void *handle;
typedef void (*callback)(void);

// Runs of parameters that many calls share, and the same as arguments.
#define QUERY cl_uint name, size_t size, void *value, size_t *used
#define QUERY_ARGS name, size, value, used
#define EVENTS cl_uint waits, const handle *after, handle *event
#define EVENT_ARGS waits, after, event
#define RECTANGLE                                                                            \
    const size_t *origin, const size_t *other_origin, const size_t *region, size_t row_pitch, \
        size_t slice_pitch, size_t other_row_pitch, size_t other_slice_pitch
#define RECTANGLE_ARGS \
    origin, other_origin, region, row_pitch, slice_pitch, other_row_pitch, other_slice_pitch

// The dispatch table of an ICD, in its order. STATUS entries return an error code. MAKES entries
// return an object, and take `cl_int *error` last. OTHER entries return a pointer or nothing.
#define CL_ENTRIES(STATUS, MAKES, OTHER)                                                           \
    STATUS(GetPlatformIDs, cl_uint room, handle *platforms, cl_uint *count)                        \
    STATUS(GetPlatformInfo, handle platform, QUERY)                                                \
    STATUS(GetDeviceIDs, handle platform, cl_bits type, cl_uint room, handle *devices,             \
           cl_uint *count)                                                                         \
    STATUS(GetDeviceInfo, handle device, QUERY)                                                    \
    MAKES(CreateContext, const intptr_t *properties, cl_uint count, const handle *devices,         \
          callback notify, void *data)                                                             \
    MAKES(CreateContextFromType, const intptr_t *properties, cl_bits type, callback notify,        \
          void *data)                                                                              \
    STATUS(RetainContext, handle context)                                                          \
    STATUS(ReleaseContext, handle context)                                                         \
    STATUS(GetContextInfo, handle context, QUERY)                                                  \
    MAKES(CreateCommandQueue, handle context, handle device, cl_bits properties)                   \
    STATUS(RetainCommandQueue, handle queue)                                                       \
    STATUS(ReleaseCommandQueue, handle queue)                                                      \
    STATUS(GetCommandQueueInfo, handle queue, QUERY)                                               \
    STATUS(SetCommandQueueProperty, handle queue, cl_bits properties, cl_uint on, cl_bits *old)    \
    MAKES(CreateBuffer, handle context, cl_bits flags, size_t size, void *host)                    \
    MAKES(CreateImage2D, handle context, cl_bits flags, const void *format, size_t width,          \
          size_t height, size_t row_pitch, void *host)                                             \
    MAKES(CreateImage3D, handle context, cl_bits flags, const void *format, size_t width,          \
          size_t height, size_t depth, size_t row_pitch, size_t slice_pitch, void *host)           \
    STATUS(RetainMemObject, handle memory)                                                         \
    STATUS(ReleaseMemObject, handle memory)                                                        \
    STATUS(GetSupportedImageFormats, handle context, cl_bits flags, cl_uint type, cl_uint room,    \
           void *formats, cl_uint *count)                                                          \
    STATUS(GetMemObjectInfo, handle memory, QUERY)                                                 \
    STATUS(GetImageInfo, handle image, QUERY)                                                      \
    MAKES(CreateSampler, handle context, cl_uint normalized, cl_uint addressing, cl_uint filter)   \
    STATUS(RetainSampler, handle sampler)                                                          \
    STATUS(ReleaseSampler, handle sampler)                                                         \
    STATUS(GetSamplerInfo, handle sampler, QUERY)                                                  \
    MAKES(CreateProgramWithSource, handle context, cl_uint count, const char **texts,              \
          const size_t *lengths)                                                                   \
    MAKES(CreateProgramWithBinary, handle context, cl_uint count, const handle *devices,           \
          const size_t *lengths, const unsigned char **binaries, cl_int *statuses)                 \
    STATUS(RetainProgram, handle program)                                                          \
    STATUS(ReleaseProgram, handle program)                                                         \
    STATUS(BuildProgram, handle program, cl_uint count, const handle *devices,                     \
           const char *options, callback notify, void *data)                                       \
    STATUS(UnloadCompiler, void)                                                                   \
    STATUS(GetProgramInfo, handle program, QUERY)                                                  \
    STATUS(GetProgramBuildInfo, handle program, handle device, QUERY)                              \
    MAKES(CreateKernel, handle program, const char *name)                                          \
    STATUS(CreateKernelsInProgram, handle program, cl_uint room, handle *kernels, cl_uint *count)  \
    STATUS(RetainKernel, handle kernel)                                                            \
    STATUS(ReleaseKernel, handle kernel)                                                           \
    STATUS(SetKernelArg, handle kernel, cl_uint index, size_t size, const void *value)             \
    STATUS(GetKernelInfo, handle kernel, QUERY)                                                    \
    STATUS(GetKernelWorkGroupInfo, handle kernel, handle device, QUERY)                            \
    STATUS(WaitForEvents, cl_uint count, const handle *events)                                     \
    STATUS(GetEventInfo, handle event, QUERY)                                                      \
    STATUS(RetainEvent, handle event)                                                              \
    STATUS(ReleaseEvent, handle event)                                                             \
    STATUS(GetEventProfilingInfo, handle event, QUERY)                                             \
    STATUS(Flush, handle queue)                                                                    \
    STATUS(Finish, handle queue)                                                                   \
    STATUS(EnqueueReadBuffer, handle queue, handle buffer, cl_uint blocking, size_t offset,        \
           size_t size, void *host, EVENTS)                                                        \
    STATUS(EnqueueWriteBuffer, handle queue, handle buffer, cl_uint blocking, size_t offset,       \
           size_t size, const void *host, EVENTS)                                                  \
    STATUS(EnqueueCopyBuffer, handle queue, handle from, handle to, size_t from_offset,            \
           size_t to_offset, size_t size, EVENTS)                                                  \
    STATUS(EnqueueReadImage, handle queue, handle image, cl_uint blocking, const size_t *origin,   \
           const size_t *region, size_t row_pitch, size_t slice_pitch, void *host, EVENTS)         \
    STATUS(EnqueueWriteImage, handle queue, handle image, cl_uint blocking, const size_t *origin,  \
           const size_t *region, size_t row_pitch, size_t slice_pitch, const void *host, EVENTS)   \
    STATUS(EnqueueCopyImage, handle queue, handle from, handle to, const size_t *from_origin,      \
           const size_t *to_origin, const size_t *region, EVENTS)                                  \
    STATUS(EnqueueCopyImageToBuffer, handle queue, handle from, handle to, const size_t *origin,   \
           const size_t *region, size_t offset, EVENTS)                                            \
    STATUS(EnqueueCopyBufferToImage, handle queue, handle from, handle to, size_t offset,          \
           const size_t *origin, const size_t *region, EVENTS)                                     \
    MAKES(EnqueueMapBuffer, handle queue, handle buffer, cl_uint blocking, cl_bits flags,          \
          size_t offset, size_t size, EVENTS)                                                      \
    MAKES(EnqueueMapImage, handle queue, handle image, cl_uint blocking, cl_bits flags,            \
          const size_t *origin, const size_t *region, size_t *row_pitch, size_t *slice_pitch,      \
          EVENTS)                                                                                  \
    STATUS(EnqueueUnmapMemObject, handle queue, handle memory, void *mapped, EVENTS)               \
    STATUS(EnqueueNDRangeKernel, handle queue, handle kernel, cl_uint dimensions,                  \
           const size_t *offset, const size_t *global, const size_t *local, EVENTS)                \
    STATUS(EnqueueTask, handle queue, handle kernel, EVENTS)                                       \
    STATUS(EnqueueNativeKernel, handle queue, ...)                                                 \
    STATUS(EnqueueMarker, handle queue, handle *event)                                             \
    STATUS(EnqueueWaitForEvents, handle queue, cl_uint waits, const handle *after)                 \
    STATUS(EnqueueBarrier, handle queue)                                                           \
    OTHER(GetExtensionFunctionAddress, const char *name)                                           \
    MAKES(CreateFromGLBuffer, handle context, cl_bits flags, cl_uint buffer)                       \
    MAKES(CreateFromGLTexture2D, handle context, cl_bits flags, cl_uint a, cl_int b, cl_uint c)    \
    MAKES(CreateFromGLTexture3D, handle context, cl_bits flags, cl_uint a, cl_int b, cl_uint c)    \
    MAKES(CreateFromGLRenderbuffer, handle context, cl_bits flags, cl_uint buffer)                 \
    STATUS(GetGLObjectInfo, handle memory, ...)                                                    \
    STATUS(GetGLTextureInfo, handle memory, ...)                                                   \
    STATUS(EnqueueAcquireGLObjects, handle queue, ...)                                             \
    STATUS(EnqueueReleaseGLObjects, handle queue, ...)                                             \
    STATUS(GetGLContextInfoKHR, const intptr_t *properties, ...)                                   \
    STATUS(GetDeviceIDsFromD3D10KHR, handle platform, ...)                                         \
    MAKES(CreateFromD3D10BufferKHR, handle context, cl_bits flags, void *resource)                 \
    MAKES(CreateFromD3D10Texture2DKHR, handle context, cl_bits flags, void *resource, cl_uint n)   \
    MAKES(CreateFromD3D10Texture3DKHR, handle context, cl_bits flags, void *resource, cl_uint n)   \
    STATUS(EnqueueAcquireD3D10ObjectsKHR, handle queue, ...)                                       \
    STATUS(EnqueueReleaseD3D10ObjectsKHR, handle queue, ...)                                       \
    STATUS(SetEventCallback, handle event, cl_int status, callback notify, void *data)             \
    MAKES(CreateSubBuffer, handle buffer, cl_bits flags, cl_uint kind, const void *region)         \
    STATUS(SetMemObjectDestructorCallback, handle memory, callback notify, void *data)             \
    MAKES(CreateUserEvent, handle context)                                                         \
    STATUS(SetUserEventStatus, handle event, cl_int status)                                        \
    STATUS(EnqueueReadBufferRect, handle queue, handle buffer, cl_uint blocking, RECTANGLE,        \
           void *host, EVENTS)                                                                     \
    STATUS(EnqueueWriteBufferRect, handle queue, handle buffer, cl_uint blocking, RECTANGLE,       \
           const void *host, EVENTS)                                                               \
    STATUS(EnqueueCopyBufferRect, handle queue, handle from, handle to, RECTANGLE, EVENTS)         \
    STATUS(CreateSubDevicesEXT, handle device, ...)                                                \
    STATUS(RetainDeviceEXT, handle device)                                                         \
    STATUS(ReleaseDeviceEXT, handle device)                                                        \
    MAKES(CreateEventFromGLsyncKHR, handle context, void *sync)                                    \
    STATUS(CreateSubDevices, handle device, const intptr_t *properties, cl_uint room,              \
           handle *devices, cl_uint *count)                                                        \
    STATUS(RetainDevice, handle device)                                                            \
    STATUS(ReleaseDevice, handle device)                                                           \
    MAKES(CreateImage, handle context, cl_bits flags, const void *format, const void *description, \
          void *host)                                                                              \
    MAKES(CreateProgramWithBuiltInKernels, handle context, cl_uint count, const handle *devices,   \
          const char *names)                                                                       \
    STATUS(CompileProgram, handle program, cl_uint count, const handle *devices,                   \
           const char *options, cl_uint header_count, const handle *headers, const char **names,   \
           callback notify, void *data)                                                            \
    MAKES(LinkProgram, handle context, cl_uint count, const handle *devices, const char *options,  \
          cl_uint input_count, const handle *inputs, callback notify, void *data)                  \
    STATUS(UnloadPlatformCompiler, handle platform)                                                \
    STATUS(GetKernelArgInfo, handle kernel, cl_uint index, QUERY)                                  \
    STATUS(EnqueueFillBuffer, handle queue, handle buffer, const void *pattern,                    \
           size_t pattern_size, size_t offset, size_t size, EVENTS)                                \
    STATUS(EnqueueFillImage, handle queue, handle image, const void *colour, const size_t *origin, \
           const size_t *region, EVENTS)                                                           \
    STATUS(EnqueueMigrateMemObjects, handle queue, cl_uint count, const handle *memories,          \
           cl_bits flags, EVENTS)                                                                  \
    STATUS(EnqueueMarkerWithWaitList, handle queue, EVENTS)                                        \
    STATUS(EnqueueBarrierWithWaitList, handle queue, EVENTS)                                       \
    OTHER(GetExtensionFunctionAddressForPlatform, handle platform, const char *name)               \
    MAKES(CreateFromGLTexture, handle context, cl_bits flags, cl_uint a, cl_int b, cl_uint c)      \
    STATUS(GetDeviceIDsFromD3D11KHR, handle platform, ...)                                         \
    MAKES(CreateFromD3D11BufferKHR, handle context, cl_bits flags, void *resource)                 \
    MAKES(CreateFromD3D11Texture2DKHR, handle context, cl_bits flags, void *resource, cl_uint n)   \
    MAKES(CreateFromD3D11Texture3DKHR, handle context, cl_bits flags, void *resource, cl_uint n)   \
    MAKES(CreateFromDX9MediaSurfaceKHR, handle context, cl_bits flags, cl_uint a, void *b,         \
          cl_uint c)                                                                               \
    STATUS(EnqueueAcquireD3D11ObjectsKHR, handle queue, ...)                                       \
    STATUS(EnqueueReleaseD3D11ObjectsKHR, handle queue, ...)                                       \
    STATUS(GetDeviceIDsFromDX9MediaAdapterKHR, handle platform, ...)                               \
    STATUS(EnqueueAcquireDX9MediaSurfacesKHR, handle queue, ...)                                   \
    STATUS(EnqueueReleaseDX9MediaSurfacesKHR, handle queue, ...)                                   \
    MAKES(CreateFromEGLImageKHR, handle context, void *display, void *image, cl_bits flags,        \
          const intptr_t *properties)                                                              \
    STATUS(EnqueueAcquireEGLObjectsKHR, handle queue, ...)                                         \
    STATUS(EnqueueReleaseEGLObjectsKHR, handle queue, ...)                                         \
    MAKES(CreateEventFromEGLSyncKHR, handle context, void *sync, void *display)                    \
    MAKES(CreateCommandQueueWithProperties, handle context, handle device,                         \
          const cl_bits *properties)                                                               \
    MAKES(CreatePipe, handle context, cl_bits flags, cl_uint size, cl_uint count,                  \
          const intptr_t *properties)                                                              \
    STATUS(GetPipeInfo, handle pipe, ...)                                                          \
    OTHER(SVMAlloc, handle context, ...)                                                           \
    OTHER(SVMFree, handle context, ...)                                                            \
    STATUS(EnqueueSVMFree, handle queue, ...)                                                      \
    STATUS(EnqueueSVMMemcpy, handle queue, ...)                                                    \
    STATUS(EnqueueSVMMemFill, handle queue, ...)                                                   \
    STATUS(EnqueueSVMMap, handle queue, ...)                                                       \
    STATUS(EnqueueSVMUnmap, handle queue, ...)                                                     \
    MAKES(CreateSamplerWithProperties, handle context, const cl_bits *properties)                  \
    STATUS(SetKernelArgSVMPointer, handle kernel, ...)                                             \
    STATUS(SetKernelExecInfo, handle kernel, ...)                                                  \
    STATUS(GetKernelSubGroupInfoKHR, handle kernel, ...)                                           \
    MAKES(CloneKernel, handle kernel)                                                              \
    MAKES(CreateProgramWithIL, handle context, const void *code, size_t length)                    \
    STATUS(EnqueueSVMMigrateMem, handle queue, ...)                                                \
    STATUS(GetDeviceAndHostTimer, handle device, ...)                                              \
    STATUS(GetHostTimer, handle device, ...)                                                       \
    STATUS(GetKernelSubGroupInfo, handle kernel, ...)                                              \
    STATUS(SetDefaultDeviceCommandQueue, handle context, ...)                                      \
    STATUS(SetProgramReleaseCallback, handle program, ...)                                         \
    STATUS(SetProgramSpecializationConstant, handle program, ...)                                  \
    MAKES(CreateBufferWithProperties, handle context, const cl_bits *properties, cl_bits flags,    \
          size_t size, void *host)                                                                 \
    MAKES(CreateImageWithProperties, handle context, const cl_bits *properties, cl_bits flags,     \
          const void *format, const void *description, void *host)                                 \
    STATUS(SetContextDestructorCallback, handle context, ...)

#define STATUS_MEMBER(name, ...) cl_int (*name)(__VA_ARGS__);
#define MAKES_MEMBER(name, ...) handle (*name)(__VA_ARGS__, cl_int *error);
#define OTHER_MEMBER(name, ...) void *(*name)(__VA_ARGS__);
struct dispatch {
    CL_ENTRIES(STATUS_MEMBER, MAKES_MEMBER, OTHER_MEMBER)
};

// Answers a query with `length` bytes, by the rules that all of them share.
static inline cl_int answer(const void *data, size_t length, size_t size, void *value, size_t *used) {
    if (value && size < length) return CL_INVALID_VALUE;
    if (value && length) __builtin_memcpy(value, data, length);
    if (used) *used = length;
    return 0;
}

// These use the parameters of QUERY.
#define ANSWER(type, ...) answer(&(type){__VA_ARGS__}, sizeof(type), size, value, used)
#define ANSWER_TEXT(text) answer(text, __builtin_strlen(text) + 1, size, value, used)

#endif
