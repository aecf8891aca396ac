// Reads, writes, copies, fills and maps. Each is checked here, since it may reach a driver later.
#include "platform.h"

enum { MAX_PATTERN = 128, COLOUR_BYTES = 16 }; // a long16, and four channels
enum {
    NO_READING = CL_MEM_HOST_WRITE_ONLY | CL_MEM_HOST_NO_ACCESS,
    NO_WRITING = CL_MEM_HOST_READ_ONLY | CL_MEM_HOST_NO_ACCESS
};

// One end of a transfer. In a buffer the first coordinate counts bytes, and in an image pixels.
struct end {
    struct memory *memory;
    bool image;
    const size_t *origin;
    size_t row_pitch, slice_pitch;
};

#define AT(offset) ((const size_t[3]){offset, 0, 0})
#define BYTES(size) ((const size_t[3]){size, 1, 1})
#define BUFFER(memory, offset) ((struct end){memory, false, AT(offset), 0, 0})
#define IMAGE(memory, origin) ((struct end){memory, true, origin, 0, 0})
#define NO_END ((struct end){0})

static cl_int forward_mapping(struct command *command, int d, handle queue, EVENTS) {
    const struct dispatch *cl = drivers[d].cl;
    struct mapping *mapping = command->transfer.mapping;
    struct memory *memory = mapping->memory;
    bool maps = command->type != CL_COMMAND_UNMAP_MEM_OBJECT;
    const size_t *origin = mapping->origin, *region = mapping->region;
    size_t slice = memory->description.type == CL_MEM_OBJECT_IMAGE1D_ARRAY ? memory->row_pitch
                   : memory->extent[2] > 1                                 ? memory->slice_pitch
                                                                           : 0;
    handle real = memory->real[d];
    if (is_in_place(memory, d) || (!maps && !mapping->writable))
        return forward_marker(command, d, queue, EVENT_ARGS);
    if (!is_image(memory) && maps)
        return cl->EnqueueReadBuffer(queue, real, false, origin[0], region[0], mapping->address,
                                     EVENT_ARGS);
    if (!is_image(memory))
        return cl->EnqueueWriteBuffer(queue, real, false, origin[0], region[0], mapping->address,
                                      EVENT_ARGS);
    if (maps)
        return cl->EnqueueReadImage(queue, real, false, origin, region, memory->row_pitch, slice,
                                    mapping->address, EVENT_ARGS);
    return cl->EnqueueWriteImage(queue, real, false, origin, region, memory->row_pitch, slice,
                                 mapping->address, EVENT_ARGS);
}

static cl_int forward_transfer(struct command *command, int d, handle queue, EVENTS) {
    const struct dispatch *cl = drivers[d].cl;
    const struct transfer *t = &command->transfer;
    const size_t *from = t->origin, *to = t->other, *region = t->region, *p = t->pitches;
    handle source = command->uses[0].memory->real[d],
           target = command->uses[command->use_count - 1].memory->real[d];
    switch (command->type) {
    case CL_COMMAND_READ_BUFFER:
        return cl->EnqueueReadBuffer(queue, source, false, *from, *region, t->host, EVENT_ARGS);
    case CL_COMMAND_WRITE_BUFFER:
        return cl->EnqueueWriteBuffer(queue, target, false, *to, *region, t->host, EVENT_ARGS);
    case CL_COMMAND_COPY_BUFFER:
        return cl->EnqueueCopyBuffer(queue, source, target, *from, *to, *region, EVENT_ARGS);
    case CL_COMMAND_FILL_BUFFER:
        return cl->EnqueueFillBuffer(queue, target, command->extra, *p, *to, *region, EVENT_ARGS);
    case CL_COMMAND_READ_BUFFER_RECT:
        return cl->EnqueueReadBufferRect(queue, source, false, from, to, region, p[0], p[1], p[2],
                                         p[3], t->host, EVENT_ARGS);
    case CL_COMMAND_WRITE_BUFFER_RECT:
        return cl->EnqueueWriteBufferRect(queue, target, false, to, from, region, p[2], p[3], p[0],
                                          p[1], t->host, EVENT_ARGS);
    case CL_COMMAND_COPY_BUFFER_RECT:
        return cl->EnqueueCopyBufferRect(queue, source, target, from, to, region, p[0], p[1], p[2],
                                         p[3], EVENT_ARGS);
    case CL_COMMAND_READ_IMAGE:
        return cl->EnqueueReadImage(queue, source, false, from, region, p[2], p[3], t->host,
                                    EVENT_ARGS);
    case CL_COMMAND_WRITE_IMAGE:
        return cl->EnqueueWriteImage(queue, target, false, to, region, p[0], p[1], t->host,
                                     EVENT_ARGS);
    case CL_COMMAND_COPY_IMAGE:
        return cl->EnqueueCopyImage(queue, source, target, from, to, region, EVENT_ARGS);
    case CL_COMMAND_FILL_IMAGE:
        return cl->EnqueueFillImage(queue, target, command->extra, to, region, EVENT_ARGS);
    case CL_COMMAND_COPY_IMAGE_TO_BUFFER:
        return cl->EnqueueCopyImageToBuffer(queue, source, target, from, region, *to, EVENT_ARGS);
    default:
        return cl->EnqueueCopyBufferToImage(queue, source, target, *from, to, region, EVENT_ARGS);
    }
}

// For a buffer, also gives the first byte and the one after the last. `pixel` is the other end's.
static cl_int check_end(handle queue, struct end end, const size_t *region, size_t pixel,
                        size_t span[2]) {
    const struct memory *memory = end.memory;
    if (!is(memory, MEMORY) || is_image(memory) != end.image) return CL_INVALID_MEM_OBJECT;
    if (memory->object.context != ((struct object *)queue)->context) return CL_INVALID_CONTEXT;
    if (!end.origin || !region) return CL_INVALID_VALUE;
    for (int i = 0; end.image && i < 3; i++)
        if (region[i] > memory->extent[i] || end.origin[i] > memory->extent[i] - region[i])
            return CL_INVALID_VALUE;
    if (end.image) return 0;
    unsigned __int128 width = (unsigned __int128)region[0] * pixel, row = end.row_pitch ?: width,
                      slice = end.slice_pitch ?: row * region[1],
                      begin = end.origin[2] * slice + end.origin[1] * row + end.origin[0],
                      past = begin + (region[2] - !!region[2]) * slice +
                             (region[1] - !!region[1]) * row + width;
    span[0] = begin, span[1] = past;
    return row < width || slice < row * region[1] || past > memory->size ? CL_INVALID_VALUE : 0;
}

static size_t pixel_of(struct end end) {
    return end.image && is(end.memory, MEMORY) ? end.memory->element ?: 1 : 1;
}

// From the host if `from` has no memory, and to it if `to` has none. For a fill, `host` is the
// pattern, and `from`'s row pitch its size.
static cl_int transfer(handle queue, cl_uint type, bool blocking, struct end from, struct end to,
                       const size_t *region, const void *host, EVENTS) {
    LOCKED;
    bool fills = type == CL_COMMAND_FILL_BUFFER || type == CL_COMMAND_FILL_IMAGE,
         reads = type == CL_COMMAND_READ_BUFFER || type == CL_COMMAND_READ_BUFFER_RECT ||
                 type == CL_COMMAND_READ_IMAGE,
         writes = type == CL_COMMAND_WRITE_BUFFER || type == CL_COMMAND_WRITE_BUFFER_RECT ||
                  type == CL_COMMAND_WRITE_IMAGE;
    size_t source[2] = {0}, target[2] = {0};
    cl_int status = check_command(queue, waits, after);
    if (!status && !fills && !writes) status = check_end(queue, from, region, pixel_of(to), source);
    if (!status && !reads) status = check_end(queue, to, region, pixel_of(from), target);
    if (status) return status;
    if (!region[0] || !region[1] || !region[2])
        return enqueue_marker(queue, type, blocking, EVENT_ARGS);
    if ((fills || reads || writes) && !host) return CL_INVALID_VALUE;
    if ((reads && from.memory->flags & NO_READING) || (writes && to.memory->flags & NO_WRITING))
        return CL_INVALID_OPERATION;
    if (type == CL_COMMAND_COPY_IMAGE &&
        memcmp(&from.memory->format, &to.memory->format, sizeof to.memory->format))
        return CL_IMAGE_FORMAT_MISMATCH;
    if (type == CL_COMMAND_COPY_BUFFER && from.memory->root == to.memory->root &&
        from.memory->offset + source[0] < to.memory->offset + target[1] &&
        to.memory->offset + target[0] < from.memory->offset + source[1])
        return CL_MEM_COPY_OVERLAP;
    struct command *command = new_command(queue, type, 2, fills ? from.row_pitch : 0, waits, after);
    struct transfer *t = &command->transfer;
    *t = (struct transfer){
        .pitches = {from.row_pitch, from.slice_pitch, to.row_pitch, to.slice_pitch},
        .host = (void *)host};
    if (from.origin) memcpy(t->origin, from.origin, sizeof t->origin);
    if (to.origin) memcpy(t->other, to.origin, sizeof t->other);
    memcpy(t->region, region, sizeof t->region);
    if (fills) memcpy(command->extra, host, from.row_pitch);
    if (from.memory) add_use(command, from.memory, false, false);
    if (to.memory) {
        bool whole =
            to.image ? !memcmp(region, to.memory->extent, sizeof t->region) && !to.memory->parent
                     : region[0] * region[1] * region[2] * pixel_of(from) == to.memory->root->size;
        add_use(command, to.memory, true, whole);
    }
    command->forward = forward_transfer;
    return submit(command, blocking, event);
}

static cl_int read_buffer(handle queue, handle buffer, cl_uint blocking, size_t offset, size_t size,
                          void *host, EVENTS) {
    return transfer(queue, CL_COMMAND_READ_BUFFER, blocking, BUFFER(buffer, offset), NO_END,
                    BYTES(size), host, EVENT_ARGS);
}

static cl_int write_buffer(handle queue, handle buffer, cl_uint blocking, size_t offset,
                           size_t size, const void *host, EVENTS) {
    return transfer(queue, CL_COMMAND_WRITE_BUFFER, blocking, NO_END, BUFFER(buffer, offset),
                    BYTES(size), host, EVENT_ARGS);
}

static cl_int copy_buffer(handle queue, handle from, handle to, size_t from_offset,
                          size_t to_offset, size_t size, EVENTS) {
    return transfer(queue, CL_COMMAND_COPY_BUFFER, false, BUFFER(from, from_offset),
                    BUFFER(to, to_offset), BYTES(size), NULL, EVENT_ARGS);
}

static cl_int fill_buffer(handle queue, handle buffer, const void *pattern, size_t pattern_size,
                          size_t offset, size_t size, EVENTS) {
    if (__builtin_popcountll(pattern_size) != 1 || pattern_size > MAX_PATTERN ||
        (offset | size) % pattern_size)
        return CL_INVALID_VALUE;
    return transfer(queue, CL_COMMAND_FILL_BUFFER, false, (struct end){.row_pitch = pattern_size},
                    BUFFER(buffer, offset), BYTES(size), pattern, EVENT_ARGS);
}

#define FIRST_END(memory) ((struct end){memory, false, origin, row_pitch, slice_pitch})
#define OTHER_END(memory)                                                                          \
    ((struct end){memory, false, other_origin, other_row_pitch, other_slice_pitch})

static cl_int read_rectangle(handle queue, handle buffer, cl_uint blocking, RECTANGLE, void *host,
                             EVENTS) {
    return transfer(queue, CL_COMMAND_READ_BUFFER_RECT, blocking, FIRST_END(buffer),
                    OTHER_END(NULL), region, host, EVENT_ARGS);
}

static cl_int write_rectangle(handle queue, handle buffer, cl_uint blocking, RECTANGLE,
                              const void *host, EVENTS) {
    return transfer(queue, CL_COMMAND_WRITE_BUFFER_RECT, blocking, OTHER_END(NULL),
                    FIRST_END(buffer), region, host, EVENT_ARGS);
}

static cl_int copy_rectangle(handle queue, handle from, handle to, RECTANGLE, EVENTS) {
    return transfer(queue, CL_COMMAND_COPY_BUFFER_RECT, false, FIRST_END(from), OTHER_END(to),
                    region, NULL, EVENT_ARGS);
}

#define HOST_END ((struct end){.row_pitch = row_pitch, .slice_pitch = slice_pitch})

static cl_int read_image(handle queue, handle image, cl_uint blocking, const size_t *origin,
                         const size_t *region, size_t row_pitch, size_t slice_pitch, void *host,
                         EVENTS) {
    return transfer(queue, CL_COMMAND_READ_IMAGE, blocking, IMAGE(image, origin), HOST_END, region,
                    host, EVENT_ARGS);
}

static cl_int write_image(handle queue, handle image, cl_uint blocking, const size_t *origin,
                          const size_t *region, size_t row_pitch, size_t slice_pitch,
                          const void *host, EVENTS) {
    return transfer(queue, CL_COMMAND_WRITE_IMAGE, blocking, HOST_END, IMAGE(image, origin), region,
                    host, EVENT_ARGS);
}

static cl_int copy_image(handle queue, handle from, handle to, const size_t *from_origin,
                         const size_t *to_origin, const size_t *region, EVENTS) {
    return transfer(queue, CL_COMMAND_COPY_IMAGE, false, IMAGE(from, from_origin),
                    IMAGE(to, to_origin), region, NULL, EVENT_ARGS);
}

static cl_int fill_image(handle queue, handle image, const void *colour, const size_t *origin,
                         const size_t *region, EVENTS) {
    return transfer(queue, CL_COMMAND_FILL_IMAGE, false, (struct end){.row_pitch = COLOUR_BYTES},
                    IMAGE(image, origin), region, colour, EVENT_ARGS);
}

static cl_int image_to_buffer(handle queue, handle from, handle to, const size_t *origin,
                              const size_t *region, size_t offset, EVENTS) {
    return transfer(queue, CL_COMMAND_COPY_IMAGE_TO_BUFFER, false, IMAGE(from, origin),
                    BUFFER(to, offset), region, NULL, EVENT_ARGS);
}

static cl_int buffer_to_image(handle queue, handle from, handle to, size_t offset,
                              const size_t *origin, const size_t *region, EVENTS) {
    return transfer(queue, CL_COMMAND_COPY_BUFFER_TO_IMAGE, false, BUFFER(from, offset),
                    IMAGE(to, origin), region, NULL, EVENT_ARGS);
}

// The address is known at once, wherever the contents are and whenever the command will run.
static void *map(handle queue, bool blocking, cl_bits flags, struct end end, const size_t *region,
                 EVENTS, cl_int *error) {
    LOCKED;
    struct memory *memory = end.memory;
    size_t span[2];
    cl_int status = check_command(queue, waits, after) ?: check_end(queue, end, region, 1, span);
    if (status || !region[0] || !region[1] || !region[2]) return REFUSE(status ?: CL_INVALID_VALUE);
    bool writable = flags != CL_MAP_READ;
    if ((flags & CL_MAP_READ && memory->flags & NO_READING) ||
        (writable && memory->flags & NO_WRITING))
        return REFUSE(CL_INVALID_OPERATION);
    char *address = memory->host + end.origin[0] * pixel_of(end) +
                    end.origin[1] * memory->row_pitch + end.origin[2] * memory->slice_pitch;
    struct mapping *mapping = allocate(sizeof *mapping);
    *mapping = (struct mapping){memory->root->mappings, memory, address, .writable = writable};
    memcpy(mapping->origin, end.origin, sizeof mapping->origin);
    memcpy(mapping->region, region, sizeof mapping->region);
    memory->root->mappings = mapping;
    struct command *command = new_command(
        queue, end.image ? CL_COMMAND_MAP_IMAGE : CL_COMMAND_MAP_BUFFER, 1, 0, waits, after);
    add_use(command, memory, false, false);
    command->transfer.mapping = mapping;
    command->forward = forward_mapping;
    if ((status = submit(command, blocking, event))) forget_mapping(mapping);
    return made(status ? NULL : address, status, error);
}

static handle map_buffer(handle queue, handle buffer, cl_uint blocking, cl_bits flags,
                         size_t offset, size_t size, EVENTS, cl_int *error) {
    return map(queue, blocking, flags, BUFFER(buffer, offset), BYTES(size), EVENT_ARGS, error);
}

static handle map_image(handle queue, handle image, cl_uint blocking, cl_bits flags,
                        const size_t *origin, const size_t *region, size_t *row_pitch,
                        size_t *slice_pitch, EVENTS, cl_int *error) {
    if (!row_pitch) return REFUSE(CL_INVALID_VALUE);
    entries.GetImageInfo(image, CL_IMAGE_ROW_PITCH, sizeof *row_pitch, row_pitch, NULL);
    entries.GetImageInfo(image, CL_IMAGE_SLICE_PITCH, sizeof *slice_pitch, slice_pitch, NULL);
    return map(queue, blocking, flags, IMAGE(image, origin), region, EVENT_ARGS, error);
}

static cl_int unmap(handle queue, handle address, void *mapped, EVENTS) {
    LOCKED;
    struct memory *memory = address;
    cl_int status = check_command(queue, waits, after);
    if (status || !is(memory, MEMORY)) return status ?: CL_INVALID_MEM_OBJECT;
    struct mapping *mapping = memory->root->mappings;
    while (mapping &&
           (mapping->memory != memory || mapping->address != mapped || mapping->unmapped))
        mapping = mapping->next;
    if (!mapping) return CL_INVALID_VALUE;
    mapping->unmapped = true;
    struct command *command = new_command(queue, CL_COMMAND_UNMAP_MEM_OBJECT, 1, 0, waits, after);
    bool whole = !is_image(memory) && mapping->region[0] == memory->root->size;
    add_use(command, memory, mapping->writable, whole || !mapping->writable);
    command->transfer.mapping = mapping;
    command->forward = forward_mapping;
    return submit(command, false, event);
}

// Buffers move when a command needs them, so this is only a marker.
static cl_int migrate(handle queue, cl_uint count, const handle *memories, cl_bits flags, EVENTS) {
    LOCKED;
    if (!count || !memories ||
        flags & ~(cl_bits)(CL_MIGRATE_MEM_OBJECT_HOST | CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED))
        return CL_INVALID_VALUE;
    for (cl_uint i = 0; i < count; i++)
        if (!is(memories[i], MEMORY)) return CL_INVALID_MEM_OBJECT;
    return enqueue_marker(queue, CL_COMMAND_MIGRATE_MEM_OBJECTS, false, EVENT_ARGS);
}

void add_transfer_entries(void) {
    entries.EnqueueReadBuffer = read_buffer;
    entries.EnqueueWriteBuffer = write_buffer;
    entries.EnqueueCopyBuffer = copy_buffer;
    entries.EnqueueFillBuffer = fill_buffer;
    entries.EnqueueReadBufferRect = read_rectangle;
    entries.EnqueueWriteBufferRect = write_rectangle;
    entries.EnqueueCopyBufferRect = copy_rectangle;
    entries.EnqueueReadImage = read_image;
    entries.EnqueueWriteImage = write_image;
    entries.EnqueueCopyImage = copy_image;
    entries.EnqueueFillImage = fill_image;
    entries.EnqueueCopyImageToBuffer = image_to_buffer;
    entries.EnqueueCopyBufferToImage = buffer_to_image;
    entries.EnqueueMapBuffer = map_buffer;
    entries.EnqueueMapImage = map_image;
    entries.EnqueueUnmapMemObject = unmap;
    entries.EnqueueMigrateMemObjects = migrate;
}
