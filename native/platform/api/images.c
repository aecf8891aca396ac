// Images. Their formats come from the set-up, so that no device is opened to ask for them.
#include "api.h"

// The set-up has five numbers for each format of a device.
struct offer {
    uint64_t access, type, order, channel_type, element;
};

#define EACH_OFFER(offer, d)                                                                       \
    for (const struct offer *offer = (const void *)LIST_OF(drivers[d].record, image_formats),      \
                            *past = offer + drivers[d].record->image_formats.length / 5;           \
         offer < past; offer++)

static bool is_image_type(cl_uint type) {
    return type >= CL_MEM_OBJECT_IMAGE2D && type <= CL_MEM_OBJECT_IMAGE1D_BUFFER;
}

static bool is_for(const struct offer *offer, cl_bitfield flags, cl_uint type) {
    return offer->type == type && offer->access & ((flags & KERNEL_ACCESS) ?: CL_MEM_READ_WRITE);
}

// The devices that have it. Also gives the size of a pixel.
static uint64_t offering(cl_bitfield flags, cl_uint type, cl_image_format format, size_t *element) {
    uint64_t devices = 0;
    EACH_OF(d, loaded) EACH_OFFER(offer, d) {
        if (is_for(offer, flags, type) && offer->order == format.image_channel_order &&
            offer->channel_type == format.image_channel_data_type)
            devices |= BIT(d), *element = offer->element;
    }
    return devices;
}

// A format that any device has is offered, and an image in it is kept to those devices.
static cl_int get_image_formats(cl_context context, cl_bitfield flags, cl_uint type, cl_uint room,
                                cl_image_format *formats, cl_uint *count) {
    if (!is(context, CONTEXT)) return CL_INVALID_CONTEXT;
    if ((formats && !room) || !is_image_type(type) ||
        check_flags(context, flags, NULL) == CL_INVALID_VALUE)
        return CL_INVALID_VALUE;
    cl_uint found = 0;
    EACH_OF(d, loaded) EACH_OFFER(offer, d) {
        cl_image_format format = {offer->order, offer->channel_type};
        if (!is_for(offer, flags, type) ||
            first_of(offering(flags, type, format, &(size_t){0}), NOWHERE) != d)
            continue;
        if (formats && found < room) formats[found] = format;
        found++;
    }
    if (count) *count = found;
    return 0;
}

UNLOCKED static bool is_within(size_t length, cl_uint limit) {
    size_t most = 0;
    entries.GetDeviceInfo((cl_device_id)&the_device, limit, sizeof most, &most, NULL);
    return length && length <= most;
}

// Also gives its extent. The layers of a one-dimensional array count as rows.
UNLOCKED static bool has_sound_size(const cl_image_desc *given, size_t extent[3]) {
    extent[0] = given->image_width, extent[1] = extent[2] = 1;
    switch (given->image_type) {
    case CL_MEM_OBJECT_IMAGE1D_BUFFER: return is_within(extent[0], CL_DEVICE_IMAGE_MAX_BUFFER_SIZE);
    case CL_MEM_OBJECT_IMAGE3D:
        return is_within(extent[0], CL_DEVICE_IMAGE3D_MAX_WIDTH) &&
               is_within(extent[1] = given->image_height, CL_DEVICE_IMAGE3D_MAX_HEIGHT) &&
               is_within(extent[2] = given->image_depth, CL_DEVICE_IMAGE3D_MAX_DEPTH);
    case CL_MEM_OBJECT_IMAGE1D_ARRAY:
        if (!is_within(extent[1] = given->image_array_size, CL_DEVICE_IMAGE_MAX_ARRAY_SIZE))
            return false;
        break;
    case CL_MEM_OBJECT_IMAGE2D_ARRAY:
        if (!is_within(extent[2] = given->image_array_size, CL_DEVICE_IMAGE_MAX_ARRAY_SIZE))
            return false;
        __attribute__((fallthrough));
    case CL_MEM_OBJECT_IMAGE2D:
        if (!is_within(extent[1] = given->image_height, CL_DEVICE_IMAGE2D_MAX_HEIGHT)) return false;
    }
    return is_within(extent[0], CL_DEVICE_IMAGE2D_MAX_WIDTH);
}

static bool is_a_format(cl_image_format format) {
    return format.image_channel_order >= CL_R && format.image_channel_order <= CL_ABGR &&
           format.image_channel_data_type >= CL_SNORM_INT8 &&
           format.image_channel_data_type <= CL_UNORM_INT_101010_2;
}

YIELDS static cl_int lay_out(struct memory *image, char *source) {
    const cl_image_desc *given = &image->description;
    size_t *extent = image->extent, tight = extent[0] * image->element;
    size_t row = given->image_row_pitch ?: tight;
    if (row < tight || row % image->element ||
        (!source && given->image_row_pitch && !image->parent))
        return CL_INVALID_IMAGE_DESCRIPTOR;
    if (given->image_type == CL_MEM_OBJECT_IMAGE1D_ARRAY) row = given->image_slice_pitch ?: row;
    size_t slice =
        extent[2] > 1 && given->image_slice_pitch ? given->image_slice_pitch : row * extent[1];
    if (row < tight || slice < row * extent[1]) return CL_INVALID_IMAGE_DESCRIPTOR;
    bool is_ours = image->parent || !(image->flags & CL_MEM_USE_HOST_PTR);
    image->row_pitch = is_ours ? tight : row;
    image->slice_pitch = is_ours ? tight * extent[1] : slice;
    image->size = image->slice_pitch * extent[2];
    if (image->parent) return image->size > image->parent->size ? CL_INVALID_IMAGE_SIZE : 0;
    if (image->size > limits.largest_buffer) return CL_INVALID_IMAGE_SIZE;
    if (!give_host_memory(image, is_ours ? NULL : source)) return CL_OUT_OF_HOST_MEMORY;
    if (!source || !is_ours) return 0;
    note_written(image, range_of(image, 0, image->size), HOST);
    unlock();
    for (size_t z = 0; z < extent[2]; z++)
        for (size_t y = 0; y < extent[1]; y++)
            memcpy(image->host + z * image->slice_pitch + y * tight, source + z * slice + y * row,
                   tight);
    lock();
    return 0;
}

static cl_mem create_image(cl_context context, cl_bitfield flags, const cl_image_format *format,
                           const cl_image_desc *given, void *host, cl_int *error) {
    size_t extent[3], element = 0;
    cl_int status = check_flags(context, flags, host);
    if (status || !limits.imaging) return REFUSE(status ?: CL_INVALID_OPERATION);
    if (!format) return REFUSE(CL_INVALID_IMAGE_FORMAT_DESCRIPTOR);
    if (!given || !is_image_type(given->image_type) || given->num_mip_levels || given->num_samples)
        return REFUSE(CL_INVALID_IMAGE_DESCRIPTOR);
    struct memory *parent = AS(MEMORY, given->buffer);
    if (given->image_type == CL_MEM_OBJECT_IMAGE1D_BUFFER ? !parent || is_image(parent)
                                                          : given->buffer != NULL)
        return REFUSE(CL_INVALID_IMAGE_DESCRIPTOR);
    if (parent && (status = inherit_flags(&flags, parent))) return REFUSE(status);
    uint64_t able = offering(flags, given->image_type, *format, &element);
    if (!able)
        return REFUSE(is_a_format(*format) ? CL_IMAGE_FORMAT_NOT_SUPPORTED
                                           : CL_INVALID_IMAGE_FORMAT_DESCRIPTOR);
    if (!has_sound_size(given, extent)) return REFUSE(CL_INVALID_IMAGE_SIZE);
    ENTER;
    struct memory *image = new_memory(context, flags, parent);
    image->format = *format, image->description = *given, image->element = element,
    image->able = able;
    memcpy(image->extent, extent, sizeof extent);
    if ((status = lay_out(image, host))) return drop(image), REFUSE(status);
    return made(image, 0, error);
}

static cl_mem create_image_2d(cl_context context, cl_bitfield flags, const cl_image_format *format,
                              size_t width, size_t height, size_t row_pitch, void *host,
                              cl_int *error) {
    cl_image_desc description = {CL_MEM_OBJECT_IMAGE2D, width, height,
                                 .image_row_pitch = row_pitch};
    return create_image(context, flags, format, &description, host, error);
}

static cl_mem create_image_3d(cl_context context, cl_bitfield flags, const cl_image_format *format,
                              size_t width, size_t height, size_t depth, size_t row_pitch,
                              size_t slice_pitch, void *host, cl_int *error) {
    cl_image_desc description = {
        CL_MEM_OBJECT_IMAGE3D,           width, height, depth, .image_row_pitch = row_pitch,
        .image_slice_pitch = slice_pitch};
    return create_image(context, flags, format, &description, host, error);
}

static cl_int get_image_info(cl_mem handle, QUERY) {
    struct memory *image = AS(MEMORY, handle);
    if (!image || !is_image(image)) return CL_INVALID_MEM_OBJECT;
    cl_uint type = image->description.image_type;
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
        return ANSWER(size_t, rows || layers ? image->description.image_array_size : 0);
    case CL_IMAGE_BUFFER: return ANSWER(void *, image->parent);
    case CL_IMAGE_NUM_MIP_LEVELS:
    case CL_IMAGE_NUM_SAMPLES: return ANSWER(cl_uint, 0);
    default: return CL_INVALID_VALUE;
    }
}

void add_image_entries(void) {
    entries.CreateImage = create_image;
    entries.CreateImage2D = create_image_2d;
    entries.CreateImage3D = create_image_3d;
    entries.GetSupportedImageFormats = get_image_formats;
    entries.GetImageInfo = get_image_info;
}
