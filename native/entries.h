// The dispatch table of an ICD, in its order. `make test-system` checks it against Khronos's.
//
// STATUS entries return an error code. MAKES entries return an object, and take `cl_int *error`
// last. OTHER entries return a pointer. Nothing here calls the rest or reads their parameters:
// REFUSED ones return an error code or exist only on Windows, and NULL_POINTER ones return none.
// clang-format off

// Runs of parameters that many calls share, and the same as arguments.
#define QUERY cl_uint name, size_t size, void *value, size_t *used
#define QUERY_ARGS name, size, value, used
#define EVENTS cl_uint waits, const cl_event *after, cl_event *event
#define EVENT_ARGS waits, after, event
#define RECTANGLE                                                                             \
    const size_t *origin, const size_t *other_origin, const size_t *region, size_t row_pitch, \
        size_t slice_pitch, size_t other_row_pitch, size_t other_slice_pitch
#define RECTANGLE_ARGS \
    origin, other_origin, region, row_pitch, slice_pitch, other_row_pitch, other_slice_pitch

typedef void (*context_callback)(const char *text, const void *details, size_t size, void *data);
typedef void (*program_callback)(cl_program program, void *data);
typedef void (*memory_callback)(cl_mem memory, void *data);
typedef void (*event_callback)(cl_event event, cl_int status, void *data);

#define CL_ENTRIES(STATUS, MAKES, OTHER, REFUSED, NULL_POINTER)                                    \
    STATUS(GetPlatformIDs, cl_uint room, cl_platform_id *platforms, cl_uint *count)                \
    STATUS(GetPlatformInfo, cl_platform_id platform, QUERY)                                        \
    STATUS(GetDeviceIDs, cl_platform_id platform, cl_bitfield type, cl_uint room, cl_device_id     \
           *devices, cl_uint *count)                                                               \
    STATUS(GetDeviceInfo, cl_device_id device, QUERY)                                              \
    MAKES(cl_context, CreateContext, const intptr_t *properties, cl_uint count, const cl_device_id \
          *devices, context_callback notify, void *data)                                           \
    MAKES(cl_context, CreateContextFromType, const intptr_t *properties, cl_bitfield type,         \
          context_callback notify, void *data)                                                     \
    STATUS(RetainContext, cl_context context)                                                      \
    STATUS(ReleaseContext, cl_context context)                                                     \
    STATUS(GetContextInfo, cl_context context, QUERY)                                              \
    MAKES(cl_command_queue, CreateCommandQueue, cl_context context, cl_device_id device,           \
          cl_bitfield properties)                                                                  \
    STATUS(RetainCommandQueue, cl_command_queue queue)                                             \
    STATUS(ReleaseCommandQueue, cl_command_queue queue)                                            \
    STATUS(GetCommandQueueInfo, cl_command_queue queue, QUERY)                                     \
    STATUS(SetCommandQueueProperty, cl_command_queue queue, cl_bitfield properties, cl_uint on,    \
           cl_bitfield *old)                                                                       \
    MAKES(cl_mem, CreateBuffer, cl_context context, cl_bitfield flags, size_t size, void *host)    \
    MAKES(cl_mem, CreateImage2D, cl_context context, cl_bitfield flags, const cl_image_format      \
          *format, size_t width, size_t height, size_t row_pitch, void *host)                      \
    MAKES(cl_mem, CreateImage3D, cl_context context, cl_bitfield flags, const cl_image_format      \
          *format, size_t width, size_t height, size_t depth, size_t row_pitch, size_t             \
          slice_pitch, void *host)                                                                 \
    STATUS(RetainMemObject, cl_mem memory)                                                         \
    STATUS(ReleaseMemObject, cl_mem memory)                                                        \
    STATUS(GetSupportedImageFormats, cl_context context, cl_bitfield flags, cl_uint type, cl_uint  \
           room, cl_image_format *formats, cl_uint *count)                                         \
    STATUS(GetMemObjectInfo, cl_mem memory, QUERY)                                                 \
    STATUS(GetImageInfo, cl_mem image, QUERY)                                                      \
    MAKES(cl_sampler, CreateSampler, cl_context context, cl_uint normalized, cl_uint addressing,   \
          cl_uint filter)                                                                          \
    STATUS(RetainSampler, cl_sampler sampler)                                                      \
    STATUS(ReleaseSampler, cl_sampler sampler)                                                     \
    STATUS(GetSamplerInfo, cl_sampler sampler, QUERY)                                              \
    MAKES(cl_program, CreateProgramWithSource, cl_context context, cl_uint count, const char       \
          **texts, const size_t *lengths)                                                          \
    MAKES(cl_program, CreateProgramWithBinary, cl_context context, cl_uint count, const            \
          cl_device_id *devices, const size_t *lengths, const unsigned char **binaries, cl_int     \
          *statuses)                                                                               \
    STATUS(RetainProgram, cl_program program)                                                      \
    STATUS(ReleaseProgram, cl_program program)                                                     \
    STATUS(BuildProgram, cl_program program, cl_uint count, const cl_device_id *devices, const     \
           char *options, program_callback notify, void *data)                                     \
    STATUS(UnloadCompiler, void)                                                                   \
    STATUS(GetProgramInfo, cl_program program, QUERY)                                              \
    STATUS(GetProgramBuildInfo, cl_program program, cl_device_id device, QUERY)                    \
    MAKES(cl_kernel, CreateKernel, cl_program program, const char *name)                           \
    STATUS(CreateKernelsInProgram, cl_program program, cl_uint room, cl_kernel *kernels, cl_uint   \
           *count)                                                                                 \
    STATUS(RetainKernel, cl_kernel kernel)                                                         \
    STATUS(ReleaseKernel, cl_kernel kernel)                                                        \
    STATUS(SetKernelArg, cl_kernel kernel, cl_uint index, size_t size, const void *value)          \
    STATUS(GetKernelInfo, cl_kernel kernel, QUERY)                                                 \
    STATUS(GetKernelWorkGroupInfo, cl_kernel kernel, cl_device_id device, QUERY)                   \
    STATUS(WaitForEvents, cl_uint count, const cl_event *events)                                   \
    STATUS(GetEventInfo, cl_event event, QUERY)                                                    \
    STATUS(RetainEvent, cl_event event)                                                            \
    STATUS(ReleaseEvent, cl_event event)                                                           \
    STATUS(GetEventProfilingInfo, cl_event event, QUERY)                                           \
    STATUS(Flush, cl_command_queue queue)                                                          \
    STATUS(Finish, cl_command_queue queue)                                                         \
    STATUS(EnqueueReadBuffer, cl_command_queue queue, cl_mem buffer, cl_uint blocking, size_t      \
           offset, size_t size, void *host, EVENTS)                                                \
    STATUS(EnqueueWriteBuffer, cl_command_queue queue, cl_mem buffer, cl_uint blocking, size_t     \
           offset, size_t size, const void *host, EVENTS)                                          \
    STATUS(EnqueueCopyBuffer, cl_command_queue queue, cl_mem from, cl_mem to, size_t from_offset,  \
           size_t to_offset, size_t size, EVENTS)                                                  \
    STATUS(EnqueueReadImage, cl_command_queue queue, cl_mem image, cl_uint blocking, const size_t  \
           *origin, const size_t *region, size_t row_pitch, size_t slice_pitch, void *host,        \
           EVENTS)                                                                                 \
    STATUS(EnqueueWriteImage, cl_command_queue queue, cl_mem image, cl_uint blocking, const size_t \
           *origin, const size_t *region, size_t row_pitch, size_t slice_pitch, const void *host,  \
           EVENTS)                                                                                 \
    STATUS(EnqueueCopyImage, cl_command_queue queue, cl_mem from, cl_mem to, const size_t          \
           *from_origin, const size_t *to_origin, const size_t *region, EVENTS)                    \
    STATUS(EnqueueCopyImageToBuffer, cl_command_queue queue, cl_mem from, cl_mem to, const size_t  \
           *origin, const size_t *region, size_t offset, EVENTS)                                   \
    STATUS(EnqueueCopyBufferToImage, cl_command_queue queue, cl_mem from, cl_mem to, size_t        \
           offset, const size_t *origin, const size_t *region, EVENTS)                             \
    MAKES(void *, EnqueueMapBuffer, cl_command_queue queue, cl_mem buffer, cl_uint blocking,       \
          cl_bitfield flags, size_t offset, size_t size, EVENTS)                                   \
    MAKES(void *, EnqueueMapImage, cl_command_queue queue, cl_mem image, cl_uint blocking,         \
          cl_bitfield flags, const size_t *origin, const size_t *region, size_t *row_pitch, size_t \
          *slice_pitch, EVENTS)                                                                    \
    STATUS(EnqueueUnmapMemObject, cl_command_queue queue, cl_mem memory, void *mapped, EVENTS)     \
    STATUS(EnqueueNDRangeKernel, cl_command_queue queue, cl_kernel kernel, cl_uint dimensions,     \
           const size_t *offset, const size_t *global, const size_t *local, EVENTS)                \
    STATUS(EnqueueTask, cl_command_queue queue, cl_kernel kernel, EVENTS)                          \
    REFUSED(EnqueueNativeKernel)                                                                   \
    STATUS(EnqueueMarker, cl_command_queue queue, cl_event *event)                                 \
    STATUS(EnqueueWaitForEvents, cl_command_queue queue, cl_uint waits, const cl_event *after)     \
    STATUS(EnqueueBarrier, cl_command_queue queue)                                                 \
    OTHER(GetExtensionFunctionAddress, const char *name)                                           \
    MAKES(cl_mem, CreateFromGLBuffer, cl_context context, cl_bitfield flags, cl_uint buffer)       \
    MAKES(cl_mem, CreateFromGLTexture2D, cl_context context, cl_bitfield flags, cl_uint a, cl_int  \
          b, cl_uint c)                                                                            \
    MAKES(cl_mem, CreateFromGLTexture3D, cl_context context, cl_bitfield flags, cl_uint a, cl_int  \
          b, cl_uint c)                                                                            \
    MAKES(cl_mem, CreateFromGLRenderbuffer, cl_context context, cl_bitfield flags, cl_uint buffer) \
    REFUSED(GetGLObjectInfo)                                                                       \
    REFUSED(GetGLTextureInfo)                                                                      \
    REFUSED(EnqueueAcquireGLObjects)                                                               \
    REFUSED(EnqueueReleaseGLObjects)                                                               \
    REFUSED(GetGLContextInfoKHR)                                                                   \
    REFUSED(GetDeviceIDsFromD3D10KHR)                                                              \
    REFUSED(CreateFromD3D10BufferKHR)                                                              \
    REFUSED(CreateFromD3D10Texture2DKHR)                                                           \
    REFUSED(CreateFromD3D10Texture3DKHR)                                                           \
    REFUSED(EnqueueAcquireD3D10ObjectsKHR)                                                         \
    REFUSED(EnqueueReleaseD3D10ObjectsKHR)                                                         \
    STATUS(SetEventCallback, cl_event event, cl_int status, event_callback notify, void *data)     \
    MAKES(cl_mem, CreateSubBuffer, cl_mem buffer, cl_bitfield flags, cl_uint kind, const void      \
          *region)                                                                                 \
    STATUS(SetMemObjectDestructorCallback, cl_mem memory, memory_callback notify, void *data)      \
    MAKES(cl_event, CreateUserEvent, cl_context context)                                           \
    STATUS(SetUserEventStatus, cl_event event, cl_int status)                                      \
    STATUS(EnqueueReadBufferRect, cl_command_queue queue, cl_mem buffer, cl_uint blocking,         \
           RECTANGLE, void *host, EVENTS)                                                          \
    STATUS(EnqueueWriteBufferRect, cl_command_queue queue, cl_mem buffer, cl_uint blocking,        \
           RECTANGLE, const void *host, EVENTS)                                                    \
    STATUS(EnqueueCopyBufferRect, cl_command_queue queue, cl_mem from, cl_mem to, RECTANGLE,       \
           EVENTS)                                                                                 \
    REFUSED(CreateSubDevicesEXT)                                                                   \
    STATUS(RetainDeviceEXT, cl_device_id device)                                                   \
    STATUS(ReleaseDeviceEXT, cl_device_id device)                                                  \
    MAKES(cl_event, CreateEventFromGLsyncKHR, cl_context context, cl_GLsync sync)                  \
    STATUS(CreateSubDevices, cl_device_id device, const intptr_t *properties, cl_uint room,        \
           cl_device_id *devices, cl_uint *count)                                                  \
    STATUS(RetainDevice, cl_device_id device)                                                      \
    STATUS(ReleaseDevice, cl_device_id device)                                                     \
    MAKES(cl_mem, CreateImage, cl_context context, cl_bitfield flags, const cl_image_format        \
          *format, const cl_image_desc *description, void *host)                                   \
    MAKES(cl_program, CreateProgramWithBuiltInKernels, cl_context context, cl_uint count, const    \
          cl_device_id *devices, const char *names)                                                \
    STATUS(CompileProgram, cl_program program, cl_uint count, const cl_device_id *devices, const   \
           char *options, cl_uint header_count, const cl_program *headers, const char **names,     \
           program_callback notify, void *data)                                                    \
    MAKES(cl_program, LinkProgram, cl_context context, cl_uint count, const cl_device_id *devices, \
          const char *options, cl_uint input_count, const cl_program *inputs, program_callback     \
          notify, void *data)                                                                      \
    STATUS(UnloadPlatformCompiler, cl_platform_id platform)                                        \
    STATUS(GetKernelArgInfo, cl_kernel kernel, cl_uint index, QUERY)                               \
    STATUS(EnqueueFillBuffer, cl_command_queue queue, cl_mem buffer, const void *pattern, size_t   \
           pattern_size, size_t offset, size_t size, EVENTS)                                       \
    STATUS(EnqueueFillImage, cl_command_queue queue, cl_mem image, const void *colour, const       \
           size_t *origin, const size_t *region, EVENTS)                                           \
    STATUS(EnqueueMigrateMemObjects, cl_command_queue queue, cl_uint count, const cl_mem           \
           *memories, cl_bitfield flags, EVENTS)                                                   \
    STATUS(EnqueueMarkerWithWaitList, cl_command_queue queue, EVENTS)                              \
    STATUS(EnqueueBarrierWithWaitList, cl_command_queue queue, EVENTS)                             \
    OTHER(GetExtensionFunctionAddressForPlatform, cl_platform_id platform, const char *name)       \
    MAKES(cl_mem, CreateFromGLTexture, cl_context context, cl_bitfield flags, cl_uint a, cl_int b, \
          cl_uint c)                                                                               \
    REFUSED(GetDeviceIDsFromD3D11KHR)                                                              \
    REFUSED(CreateFromD3D11BufferKHR)                                                              \
    REFUSED(CreateFromD3D11Texture2DKHR)                                                           \
    REFUSED(CreateFromD3D11Texture3DKHR)                                                           \
    REFUSED(CreateFromDX9MediaSurfaceKHR)                                                          \
    REFUSED(EnqueueAcquireD3D11ObjectsKHR)                                                         \
    REFUSED(EnqueueReleaseD3D11ObjectsKHR)                                                         \
    REFUSED(GetDeviceIDsFromDX9MediaAdapterKHR)                                                    \
    REFUSED(EnqueueAcquireDX9MediaSurfacesKHR)                                                     \
    REFUSED(EnqueueReleaseDX9MediaSurfacesKHR)                                                     \
    MAKES(cl_mem, CreateFromEGLImageKHR, cl_context context, void *display, void *image,           \
          cl_bitfield flags, const intptr_t *properties)                                           \
    REFUSED(EnqueueAcquireEGLObjectsKHR)                                                           \
    REFUSED(EnqueueReleaseEGLObjectsKHR)                                                           \
    MAKES(cl_event, CreateEventFromEGLSyncKHR, cl_context context, void *sync, void *display)      \
    MAKES(cl_command_queue, CreateCommandQueueWithProperties, cl_context context, cl_device_id     \
          device, const cl_bitfield *properties)                                                   \
    MAKES(cl_mem, CreatePipe, cl_context context, cl_bitfield flags, cl_uint size, cl_uint count,  \
          const intptr_t *properties)                                                              \
    REFUSED(GetPipeInfo)                                                                           \
    NULL_POINTER(SVMAlloc)                                                                         \
    NULL_POINTER(SVMFree)                                                                          \
    REFUSED(EnqueueSVMFree)                                                                        \
    REFUSED(EnqueueSVMMemcpy)                                                                      \
    REFUSED(EnqueueSVMMemFill)                                                                     \
    REFUSED(EnqueueSVMMap)                                                                         \
    REFUSED(EnqueueSVMUnmap)                                                                       \
    MAKES(cl_sampler, CreateSamplerWithProperties, cl_context context, const cl_bitfield           \
          *properties)                                                                             \
    REFUSED(SetKernelArgSVMPointer)                                                                \
    REFUSED(SetKernelExecInfo)                                                                     \
    REFUSED(GetKernelSubGroupInfoKHR)                                                              \
    MAKES(cl_kernel, CloneKernel, cl_kernel kernel)                                                \
    MAKES(cl_program, CreateProgramWithIL, cl_context context, const void *code, size_t length)    \
    REFUSED(EnqueueSVMMigrateMem)                                                                  \
    REFUSED(GetDeviceAndHostTimer)                                                                 \
    REFUSED(GetHostTimer)                                                                          \
    REFUSED(GetKernelSubGroupInfo)                                                                 \
    REFUSED(SetDefaultDeviceCommandQueue)                                                          \
    REFUSED(SetProgramReleaseCallback)                                                             \
    REFUSED(SetProgramSpecializationConstant)                                                      \
    MAKES(cl_mem, CreateBufferWithProperties, cl_context context, const cl_bitfield *properties,   \
          cl_bitfield flags, size_t size, void *host)                                              \
    MAKES(cl_mem, CreateImageWithProperties, cl_context context, const cl_bitfield *properties,    \
          cl_bitfield flags, const cl_image_format *format, const cl_image_desc *description, void \
          *host)                                                                                   \
    REFUSED(SetContextDestructorCallback)
