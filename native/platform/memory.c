// Buffers, sub-buffers and images: making them, here and on each device, and their queries.
#include "platform.h"

// CPU runtimes work in place on memory that is aligned for their widest type, a long16.
enum { HOST_ALIGNMENT = 128 };
enum { MAX_FORMATS = 1024 }; // OpenCL defines some 20 orders and 20 types
enum {
    KERNEL_ACCESS = CL_MEM_READ_WRITE | CL_MEM_WRITE_ONLY | CL_MEM_READ_ONLY,
    HOST_ACCESS = CL_MEM_HOST_WRITE_ONLY | CL_MEM_HOST_READ_ONLY | CL_MEM_HOST_NO_ACCESS,
    HOST_POINTER = CL_MEM_USE_HOST_PTR | CL_MEM_ALLOC_HOST_PTR | CL_MEM_COPY_HOST_PTR,
};

bool is_in_place(const struct memory *memory, int d) {
    return memory->root->aligned && drivers[d].in_place;
}

// The device must be open.
cl_int real_memory(struct memory *memory, int d, handle *real) {
    const struct dispatch *cl = drivers[d].cl;
    handle parent = NULL, context = drivers[d].context, *own = &memory->real[d];
    cl_int status = !*own && memory->parent ? real_memory(memory->parent, d, &parent) : 0;
    if (!*own && !status && is_image(memory)) {
        struct image_description description = memory->description;
        description.row_pitch = description.slice_pitch = 0;
        description.buffer = parent;
        *own = cl->CreateImage(context, memory->flags & KERNEL_ACCESS, &memory->format,
                               &description, NULL, &status);
    } else if (!*own && !status && parent) {
        const size_t region[] = {memory->offset, memory->size};
        *own = cl->CreateSubBuffer(parent, CL_MEM_READ_WRITE, CL_BUFFER_CREATE_TYPE_REGION, region,
                                   &status);
    } else if (!*own && !status) {
        bool shared = is_in_place(memory, d);
        *own = cl->CreateBuffer(context, CL_MEM_READ_WRITE | (shared ? CL_MEM_USE_HOST_PTR : 0),
                                memory->size, shared ? memory->host : NULL, &status);
    }
    *real = *own;
    return status;
}

static void destroy_memory(void *address) {
    struct memory *memory = address;
    strike_off(memory);
    EACH_DRIVER(d) if (memory->real[d]) drivers[d].cl->ReleaseMemObject(memory->real[d]);
    for (struct mapping **link = &memory->root->mappings, *mapping; (mapping = *link);) {
        if (mapping->memory != memory) {
            link = &mapping->next;
            continue;
        }
        *link = mapping->next;
        free(mapping);
    }
    if (!memory->parent && !(memory->flags & CL_MEM_USE_HOST_PTR)) free(memory->host);
    for (struct call *call = memory->destructors, *next; call; call = next) {
        next = call->next;
        call_back(call);
    }
    drop(memory->parent);
}

static struct memory *new_memory(handle context, cl_bits flags, struct memory *parent) {
    struct memory *memory = make(sizeof *memory, MEMORY, context, destroy_memory);
    if (parent) {
        flags |= parent->flags & HOST_POINTER;
        flags |= flags & KERNEL_ACCESS ? 0 : parent->flags & KERNEL_ACCESS;
        flags |= flags & HOST_ACCESS ? 0 : parent->flags & HOST_ACCESS;
    }
    memory->flags = flags;
    memory->parent = hold(parent);
    memory->root = parent ? parent->root : memory;
    memory->able = BIT(driver_count) - 1;
    enrol(memory);
    return memory;
}

static handle discard(struct memory *memory, cl_int status, cl_int *error) {
    drop(memory);
    return REFUSE(status);
}

static cl_int check_flags(handle context, cl_bits flags, const void *host) {
    if (!is(context, CONTEXT)) return CL_INVALID_CONTEXT;
    if (flags & ~(cl_bits)(KERNEL_ACCESS | HOST_ACCESS | HOST_POINTER) ||
        __builtin_popcountll(flags & KERNEL_ACCESS) > 1 ||
        __builtin_popcountll(flags & HOST_ACCESS) > 1 ||
        (flags & CL_MEM_USE_HOST_PTR && (flags & HOST_POINTER) != CL_MEM_USE_HOST_PTR))
        return CL_INVALID_VALUE;
    return !host != !(flags & (CL_MEM_USE_HOST_PTR | CL_MEM_COPY_HOST_PTR)) ? CL_INVALID_HOST_PTR
                                                                            : 0;
}

// Pages that are never touched cost nothing, so a buffer that stays on a card takes no host memory.
static bool take_host_memory(struct memory *memory, void *host) {
    if (!(memory->flags & CL_MEM_USE_HOST_PTR)) {
        memory->host =
            aligned_alloc(HOST_ALIGNMENT, (memory->size / HOST_ALIGNMENT + 1) * HOST_ALIGNMENT);
    } else {
        memory->host = host;
    }
    memory->valid = host ? IN_HOST : 0;
    memory->aligned = !is_image(memory) && !((uintptr_t)memory->host % HOST_ALIGNMENT);
    return memory->host;
}

static handle create_buffer(handle context, cl_bits flags, size_t size, void *host, cl_int *error) {
    static uint64_t largest;
    LOCKED;
    cl_int status = check_flags(context, flags, host);
    if (status) return REFUSE(status);
    if (!largest)
        entries.GetDeviceInfo(&the_device, CL_DEVICE_MAX_MEM_ALLOC_SIZE, sizeof largest, &largest,
                              NULL);
    if (!size || size > largest) return REFUSE(CL_INVALID_BUFFER_SIZE);
    struct memory *buffer = new_memory(context, flags, NULL);
    buffer->size = size;
    if (!take_host_memory(buffer, host)) return discard(buffer, CL_OUT_OF_HOST_MEMORY, error);
    if (flags & CL_MEM_COPY_HOST_PTR) {
        int d = latest_device;
        handle real;
        bool direct = !is_in_place(buffer, d) && !open_driver(d) && !real_memory(buffer, d, &real);
        unlock();
        direct = direct && !drivers[d].cl->EnqueueWriteBuffer(drivers[d].queue, real, true, 0, size,
                                                              host, 0, NULL, NULL);
        if (direct) drivers[d].cl->Finish(drivers[d].queue);
        if (!direct) memcpy(buffer->host, host, size);
        lock();
        buffer->valid = direct ? BIT(d) : IN_HOST;
    }
    return made(buffer, 0, error);
}

static handle create_sub_buffer(handle address, cl_bits flags, cl_uint kind, const void *where,
                                cl_int *error) {
    LOCKED;
    struct memory *parent = address;
    const size_t *region = where;
    if (!is(parent, MEMORY) || parent->parent || is_image(parent))
        return REFUSE(CL_INVALID_MEM_OBJECT);
    if (flags & HOST_POINTER || check_flags(parent->object.context, flags, NULL) || !region ||
        kind != CL_BUFFER_CREATE_TYPE_REGION || region[0] > parent->size ||
        region[1] > parent->size - region[0])
        return REFUSE(CL_INVALID_VALUE);
    cl_bits limit = parent->flags & (CL_MEM_READ_ONLY | CL_MEM_WRITE_ONLY);
    if (limit && flags & KERNEL_ACCESS & ~limit) return REFUSE(CL_INVALID_VALUE);
    if (!region[1]) return REFUSE(CL_INVALID_BUFFER_SIZE);
    cl_uint bits = 8;
    entries.GetDeviceInfo(&the_device, CL_DEVICE_MEM_BASE_ADDR_ALIGN, sizeof bits, &bits, NULL);
    if (region[0] % (bits / 8)) return REFUSE(CL_MISALIGNED_SUB_BUFFER_OFFSET);
    struct memory *part = new_memory(parent->object.context, flags, parent);
    part->offset = region[0], part->size = region[1], part->host = parent->host + region[0];
    return made(part, 0, error);
}

// Marks in `able` the devices that have each format, and returns how many formats there are.
static cl_uint list_formats(cl_bits flags, cl_uint type, struct image_format *formats,
                            uint64_t *able) {
    cl_uint count = 0;
    EACH_DRIVER(d) {
        struct image_format own[MAX_FORMATS];
        cl_uint found = 0;
        if (!drivers[d].has_images || open_driver(d)) continue;
        drivers[d].cl->GetSupportedImageFormats(drivers[d].context,
                                                flags & KERNEL_ACCESS ?: CL_MEM_READ_WRITE, type,
                                                MAX_FORMATS, own, &found);
        for (cl_uint i = 0, at; i < MIN(found, MAX_FORMATS); i++) {
            for (at = 0; at < count && memcmp(&formats[at], &own[i], sizeof *own);) at++;
            if (at == count && count < MAX_FORMATS) formats[count] = own[i], able[count++] = 0;
            if (at < count) able[at] |= BIT(d);
        }
    }
    return count;
}

// A format that any device has is offered, and an image in it is kept to those devices.
static cl_int get_image_formats(handle context, cl_bits flags, cl_uint type, cl_uint room,
                                void *out, cl_uint *count) {
    LOCKED;
    if (!is(context, CONTEXT)) return CL_INVALID_CONTEXT;
    if ((out && !room) || type < CL_MEM_OBJECT_IMAGE2D || type > CL_MEM_OBJECT_IMAGE1D_BUFFER)
        return CL_INVALID_VALUE;
    struct image_format formats[MAX_FORMATS];
    uint64_t able[MAX_FORMATS];
    cl_uint found = list_formats(flags, type, formats, able);
    if (out) memcpy(out, formats, MIN(found, room) * sizeof *formats);
    if (count) *count = found;
    return 0;
}

// The layers of a one-dimensional array lie a slice apart, and are kept here as rows.
static void lay_out(struct memory *image, const char *source) {
    const struct image_description *given = &image->description;
    size_t *extent = image->extent, tight = extent[0] * image->element,
           row = given->row_pitch ?: tight;
    if (given->type == CL_MEM_OBJECT_IMAGE1D_ARRAY) row = given->slice_pitch ?: row;
    size_t slice = extent[2] > 1 && given->slice_pitch ? given->slice_pitch : row * extent[1];
    bool own = !(image->flags & CL_MEM_USE_HOST_PTR);
    image->row_pitch = own ? tight : row;
    image->slice_pitch = own ? tight * extent[1] : slice;
    image->size = image->slice_pitch * extent[2];
    if (image->parent || !take_host_memory(image, (void *)source) || !source || !own) return;
    for (size_t z = 0; z < extent[2]; z++)
        for (size_t y = 0; y < extent[1]; y++)
            memcpy(image->host + z * image->slice_pitch + y * tight, source + z * slice + y * row,
                   tight);
}

static handle create_image(handle context, cl_bits flags, const void *format,
                           const void *description, void *host, cl_int *error) {
    LOCKED;
    const struct image_description *given = description;
    cl_int status = check_flags(context, flags, host);
    if (status || !format) return REFUSE(status ?: CL_INVALID_IMAGE_FORMAT_DESCRIPTOR);
    if (!given || given->type < CL_MEM_OBJECT_IMAGE2D || given->type > CL_MEM_OBJECT_IMAGE1D_BUFFER)
        return REFUSE(CL_INVALID_IMAGE_DESCRIPTOR);
    cl_uint type = given->type;
    struct memory *parent = given->buffer;
    if (type == CL_MEM_OBJECT_IMAGE1D_BUFFER ? !is(parent, MEMORY) || is_image(parent)
                                             : parent != NULL)
        return REFUSE(CL_INVALID_IMAGE_DESCRIPTOR);
    struct memory *image = new_memory(context, flags, parent);
    image->format = *(const struct image_format *)format, image->description = *given;
    image->extent[0] = given->width;
    image->extent[1] = type == CL_MEM_OBJECT_IMAGE1D_ARRAY   ? given->array_size
                       : type <= CL_MEM_OBJECT_IMAGE2D_ARRAY ? given->height
                                                             : 1;
    image->extent[2] = type == CL_MEM_OBJECT_IMAGE3D         ? given->depth
                       : type == CL_MEM_OBJECT_IMAGE2D_ARRAY ? given->array_size
                                                             : 1;
    struct image_format formats[MAX_FORMATS];
    uint64_t able[MAX_FORMATS];
    image->able = 0;
    for (cl_uint i = list_formats(image->flags, type, formats, able); i--;)
        if (!memcmp(&formats[i], format, sizeof *formats)) image->able = able[i];
    int d = first_of(image->able, latest_device);
    handle real;
    if (d == NOWHERE) return discard(image, CL_IMAGE_FORMAT_NOT_SUPPORTED, error);
    if ((status = real_memory(image, d, &real))) return discard(image, status, error);
    drivers[d].cl->GetImageInfo(real, CL_IMAGE_ELEMENT_SIZE, sizeof image->element, &image->element,
                                NULL);
    if (parent) image->host = parent->host;
    lay_out(image, host);
    return image->host ? made(image, 0, error) : discard(image, CL_OUT_OF_HOST_MEMORY, error);
}

static handle create_image_2d(handle context, cl_bits flags, const void *format, size_t width,
                              size_t height, size_t row_pitch, void *host, cl_int *error) {
    struct image_description description = {CL_MEM_OBJECT_IMAGE2D, width, height,
                                            .row_pitch = row_pitch};
    return create_image(context, flags, format, &description, host, error);
}

static handle create_image_3d(handle context, cl_bits flags, const void *format, size_t width,
                              size_t height, size_t depth, size_t row_pitch, size_t slice_pitch,
                              void *host, cl_int *error) {
    struct image_description description = {
        CL_MEM_OBJECT_IMAGE3D,     width, height, depth, .row_pitch = row_pitch,
        .slice_pitch = slice_pitch};
    return create_image(context, flags, format, &description, host, error);
}

static cl_int get_memory_info(handle address, QUERY) {
    LOCKED;
    struct memory *memory = address;
    if (!is(memory, MEMORY)) return CL_INVALID_MEM_OBJECT;
    cl_uint maps = 0;
    for (struct mapping *mapping = memory->root->mappings; mapping; mapping = mapping->next)
        maps += mapping->memory == memory && !mapping->unmapped;
    switch (name) {
    case CL_MEM_TYPE: return ANSWER(cl_uint, memory->description.type ?: CL_MEM_OBJECT_BUFFER);
    case CL_MEM_FLAGS: return ANSWER(cl_bits, memory->flags);
    case CL_MEM_SIZE: return ANSWER(size_t, memory->size);
    case CL_MEM_HOST_PTR:
        return ANSWER(handle, memory->flags & CL_MEM_USE_HOST_PTR ? memory->host : NULL);
    case CL_MEM_MAP_COUNT: return ANSWER(cl_uint, maps);
    case CL_MEM_REFERENCE_COUNT: return ANSWER(cl_uint, memory->object.references);
    case CL_MEM_CONTEXT: return ANSWER(handle, memory->object.context);
    case CL_MEM_ASSOCIATED_MEMOBJECT: return ANSWER(handle, memory->parent);
    case CL_MEM_OFFSET: return ANSWER(size_t, memory->offset);
    default: return CL_INVALID_VALUE;
    }
}

static cl_int get_image_info(handle address, QUERY) {
    struct memory *image = address;
    if (!is(image, MEMORY) || !is_image(image)) return CL_INVALID_MEM_OBJECT;
    cl_uint type = image->description.type;
    bool rows = type == CL_MEM_OBJECT_IMAGE1D_ARRAY, layers = type == CL_MEM_OBJECT_IMAGE2D_ARRAY,
         solid = type == CL_MEM_OBJECT_IMAGE3D;
    switch (name) {
    case CL_IMAGE_FORMAT: return answer(&image->format, sizeof image->format, size, value, used);
    case CL_IMAGE_ELEMENT_SIZE: return ANSWER(size_t, image->element);
    case CL_IMAGE_ROW_PITCH: return ANSWER(size_t, image->row_pitch);
    case CL_IMAGE_SLICE_PITCH:
        return ANSWER(size_t, rows ? image->row_pitch : layers || solid ? image->slice_pitch : 0);
    case CL_IMAGE_WIDTH: return ANSWER(size_t, image->extent[0]);
    case CL_IMAGE_HEIGHT:
        return ANSWER(size_t, type <= CL_MEM_OBJECT_IMAGE2D_ARRAY ? image->extent[1] : 0);
    case CL_IMAGE_DEPTH: return ANSWER(size_t, solid ? image->extent[2] : 0);
    case CL_IMAGE_ARRAY_SIZE:
        return ANSWER(size_t, rows || layers ? image->description.array_size : 0);
    case CL_IMAGE_BUFFER: return ANSWER(handle, image->parent);
    case CL_IMAGE_NUM_MIP_LEVELS:
    case CL_IMAGE_NUM_SAMPLES: return ANSWER(cl_uint, 0);
    default: return CL_INVALID_VALUE;
    }
}

static cl_int set_destructor(handle address, callback notify, void *data) {
    LOCKED;
    struct memory *memory = address;
    if (!is(memory, MEMORY)) return CL_INVALID_MEM_OBJECT;
    if (!notify) return CL_INVALID_VALUE;
    struct call *call = allocate(sizeof *call);
    *call = (struct call){memory->destructors, notify, memory, .data = data};
    memory->destructors = call;
    return 0;
}

static cl_int retain_memory(handle memory) {
    return retain_if(memory, MEMORY, CL_INVALID_MEM_OBJECT);
}
static cl_int release_memory(handle memory) {
    return release_if(memory, MEMORY, CL_INVALID_MEM_OBJECT);
}

void add_memory_entries(void) {
    entries.CreateBuffer = create_buffer;
    entries.CreateSubBuffer = create_sub_buffer;
    entries.CreateImage = create_image;
    entries.CreateImage2D = create_image_2d;
    entries.CreateImage3D = create_image_3d;
    entries.GetSupportedImageFormats = get_image_formats;
    entries.GetMemObjectInfo = get_memory_info;
    entries.GetImageInfo = get_image_info;
    entries.SetMemObjectDestructorCallback = set_destructor;
    entries.RetainMemObject = retain_memory;
    entries.ReleaseMemObject = release_memory;
}
