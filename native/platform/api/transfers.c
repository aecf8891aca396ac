// Reads, writes, copies, fills and maps.
#include "api.h"

enum { LONGEST_PATTERN = 128, COLOUR_BYTES = 16 }; // a long16, and four channels
enum {
    NO_READING = CL_MEM_HOST_WRITE_ONLY | CL_MEM_HOST_NO_ACCESS,
    NO_WRITING = CL_MEM_HOST_READ_ONLY | CL_MEM_HOST_NO_ACCESS
};

// One end of a transfer, as the program gives it.
struct end {
    enum { BUFFER_END, IMAGE_END, HOST_END, PATTERN_END } kind;
    const void *object;
    const size_t *origin;
    size_t row_pitch, slice_pitch; // a pattern's size stands in the first
};

#define AT(offset) ((const size_t[3]){offset, 0, 0})
#define BYTES(size) ((const size_t[3]){size, 1, 1})
#define BUFFER(memory, offset) ((struct end){BUFFER_END, memory, AT(offset), 0, 0})
#define IMAGE(memory, origin) ((struct end){IMAGE_END, memory, origin, 0, 0})
#define POINTER(host, row_pitch, slice_pitch)                                                      \
    ((struct end){HOST_END, host, AT(0), row_pitch, slice_pitch})
#define PATTERN(pattern, size) ((struct end){PATTERN_END, pattern, AT(0), size, 0})

static cl_int check_object(cl_command_queue queue, struct end end) {
    const struct memory *memory = end.object;
    if (end.kind >= HOST_END) return 0;
    if (!is(memory, MEMORY) || is_image(memory) != (end.kind == IMAGE_END))
        return CL_INVALID_MEM_OBJECT;
    return memory->object.owner != ((struct object *)queue)->owner ? CL_INVALID_CONTEXT : 0;
}

// `image` is either end's, if there is one. The region is not empty.
static cl_int lay_out(struct end end, const size_t *region, const struct memory *image,
                      struct side *side) {
    struct memory *memory = end.kind < HOST_END ? (void *)end.object : NULL;
    if (!end.object || !end.origin) return CL_INVALID_VALUE;
    *side = (struct side){memory, .given_pitches = {end.row_pitch, end.slice_pitch}};
    memcpy(side->origin, end.origin, sizeof side->origin);
    if (end.kind == PATTERN_END) return 0;
    unsigned __int128 pixel = image ? image->element : 1, width = region[0] * pixel;
    unsigned __int128 row = end.row_pitch ?: width, slice = end.slice_pitch ?: row * region[1];
    if (end.kind == IMAGE_END) {
        for (int i = 0; i < 3; i++)
            if (region[i] > memory->extent[i] || end.origin[i] > memory->extent[i] - region[i])
                return CL_INVALID_VALUE;
        row = memory->row_pitch, slice = memory->slice_pitch;
    } else if (image && image->description.image_type == CL_MEM_OBJECT_IMAGE1D_ARRAY) {
        row = end.slice_pitch ?: row, slice = row * region[1];
    }
    if (row < width || slice < row * region[1] || slice > SIZE_MAX) return CL_INVALID_VALUE;
    unsigned __int128 begin = end.origin[2] * slice + end.origin[1] * row +
                              end.origin[0] * (end.kind == IMAGE_END ? pixel : 1);
    unsigned __int128 extent = (region[2] - 1) * slice + (region[1] - 1) * row + width;
    if (begin > SIZE_MAX || extent > SIZE_MAX ||
        begin + extent > (memory ? memory->size : SIZE_MAX))
        return CL_INVALID_VALUE;
    side->address = (memory ? memory->host : (char *)end.object) + (size_t)begin;
    side->row_pitch = row, side->slice_pitch = slice, side->extent = extent;
    return 0;
}

// Whether two regions of one root share a byte. Their rows are in the order of their addresses.
static bool meet(const struct transfer *t) {
    if (!t->from.memory || !t->to.memory || t->from.memory->root != t->to.memory->root)
        return false;
    size_t height = t->region[1], rows = height * t->region[2];
    for (size_t i = 0, j = 0; i < rows && j < rows;) {
        const char *a =
            t->from.address + i / height * t->from.slice_pitch + i % height * t->from.row_pitch;
        const char *b =
            t->to.address + j / height * t->to.slice_pitch + j % height * t->to.row_pitch;
        if (a < b + t->row_bytes && b < a + t->row_bytes) return true;
        a < b ? i++ : j++;
    }
    return false;
}

LOCKED static struct use *use_side(struct command *command, const struct side *side, bool writes) {
    size_t begin = side->address - side->memory->host;
    return add_use(command, side->memory, range_of(side->memory, begin, begin + side->extent),
                   writes);
}

static cl_int transfer(cl_command_queue queue, cl_uint type, bool blocking, struct end from,
                       struct end to, const size_t *region, EVENTS) {
    ENTER;
    cl_int status = check_command(queue, waits, after) ?: check_object(queue, from) ?: check_object(queue, to);
    if (status || !region) return status ?: CL_INVALID_VALUE;
    const struct memory *image = from.kind == IMAGE_END ? from.object
                                 : to.kind == IMAGE_END ? to.object
                                                        : NULL;
    // Drivers differ on an empty region of a buffer, and some programs count on it doing nothing.
    if (!region[0] || !region[1] || !region[2])
        return image ? CL_INVALID_VALUE : enqueue_marker(queue, type, blocking, EVENT_ARGS);
    if (from.kind == IMAGE_END && to.kind == IMAGE_END &&
        memcmp(&image->format, &((const struct memory *)to.object)->format, sizeof image->format))
        return CL_IMAGE_FORMAT_MISMATCH;
    struct transfer t = {.region = {region[0], region[1], region[2]}};
    if ((status = lay_out(from, region, image, &t.from) ?: lay_out(to, region, image, &t.to)))
        return status;
    if ((to.kind == HOST_END && t.from.memory->flags & NO_READING) ||
        (from.kind == HOST_END && t.to.memory->flags & NO_WRITING))
        return CL_INVALID_OPERATION;
    t.row_bytes = region[0] * (image ? image->element : 1);
    t.pattern_size = from.kind == PATTERN_END ? from.row_pitch : 0;
    t.host = (void *)(to.kind == HOST_END ? to.object : from.object);
    if (meet(&t)) return CL_MEM_COPY_OVERLAP;
    struct command *command =
        new_command((void *)queue, type == CL_COMMAND_FILL_IMAGE ? &IMAGE_FILL : &TRANSFER, type, 2,
                    t.pattern_size, waits, (void *)after);
    command->transfer = t;
    if (t.pattern_size) memcpy(command->extra, from.object, t.pattern_size);
    if (t.from.memory) use_side(command, &t.from, false);
    if (t.to.memory) {
        struct use *use = use_side(command, &t.to, true);
        use->replaces = t.row_bytes * region[1] * region[2] == use->range.end - use->range.begin;
    }
    return submit(command, blocking, event);
}

static cl_int read_buffer(cl_command_queue queue, cl_mem buffer, cl_uint blocking, size_t offset,
                          size_t size, void *host, EVENTS) {
    return transfer(queue, CL_COMMAND_READ_BUFFER, blocking, BUFFER(buffer, offset),
                    POINTER(host, 0, 0), BYTES(size), EVENT_ARGS);
}

static cl_int write_buffer(cl_command_queue queue, cl_mem buffer, cl_uint blocking, size_t offset,
                           size_t size, const void *host, EVENTS) {
    return transfer(queue, CL_COMMAND_WRITE_BUFFER, blocking, POINTER(host, 0, 0),
                    BUFFER(buffer, offset), BYTES(size), EVENT_ARGS);
}

static cl_int copy_buffer(cl_command_queue queue, cl_mem from, cl_mem to, size_t from_offset,
                          size_t to_offset, size_t size, EVENTS) {
    return transfer(queue, CL_COMMAND_COPY_BUFFER, false, BUFFER(from, from_offset),
                    BUFFER(to, to_offset), BYTES(size), EVENT_ARGS);
}

static cl_int fill_buffer(cl_command_queue queue, cl_mem buffer, const void *pattern,
                          size_t pattern_size, size_t offset, size_t size, EVENTS) {
    if (__builtin_popcountll(pattern_size) != 1 || pattern_size > LONGEST_PATTERN ||
        (offset | size) % pattern_size)
        return CL_INVALID_VALUE;
    return transfer(queue, CL_COMMAND_FILL_BUFFER, false, PATTERN(pattern, pattern_size),
                    BUFFER(buffer, offset), BYTES(size), EVENT_ARGS);
}

#define FIRST_END(memory) ((struct end){BUFFER_END, memory, origin, row_pitch, slice_pitch})
#define OTHER_END(kind, object)                                                                    \
    ((struct end){kind, object, other_origin, other_row_pitch, other_slice_pitch})

static cl_int read_rectangle(cl_command_queue queue, cl_mem buffer, cl_uint blocking, RECTANGLE,
                             void *host, EVENTS) {
    return transfer(queue, CL_COMMAND_READ_BUFFER_RECT, blocking, FIRST_END(buffer),
                    OTHER_END(HOST_END, host), region, EVENT_ARGS);
}

static cl_int write_rectangle(cl_command_queue queue, cl_mem buffer, cl_uint blocking, RECTANGLE,
                              const void *host, EVENTS) {
    return transfer(queue, CL_COMMAND_WRITE_BUFFER_RECT, blocking, OTHER_END(HOST_END, host),
                    FIRST_END(buffer), region, EVENT_ARGS);
}

static cl_int copy_rectangle(cl_command_queue queue, cl_mem from, cl_mem to, RECTANGLE, EVENTS) {
    return transfer(queue, CL_COMMAND_COPY_BUFFER_RECT, false, FIRST_END(from),
                    OTHER_END(BUFFER_END, to), region, EVENT_ARGS);
}

static cl_int read_image(cl_command_queue queue, cl_mem image, cl_uint blocking,
                         const size_t *origin, const size_t *region, size_t row_pitch,
                         size_t slice_pitch, void *host, EVENTS) {
    return transfer(queue, CL_COMMAND_READ_IMAGE, blocking, IMAGE(image, origin),
                    POINTER(host, row_pitch, slice_pitch), region, EVENT_ARGS);
}

static cl_int write_image(cl_command_queue queue, cl_mem image, cl_uint blocking,
                          const size_t *origin, const size_t *region, size_t row_pitch,
                          size_t slice_pitch, const void *host, EVENTS) {
    return transfer(queue, CL_COMMAND_WRITE_IMAGE, blocking, POINTER(host, row_pitch, slice_pitch),
                    IMAGE(image, origin), region, EVENT_ARGS);
}

static cl_int copy_image(cl_command_queue queue, cl_mem from, cl_mem to, const size_t *from_origin,
                         const size_t *to_origin, const size_t *region, EVENTS) {
    return transfer(queue, CL_COMMAND_COPY_IMAGE, false, IMAGE(from, from_origin),
                    IMAGE(to, to_origin), region, EVENT_ARGS);
}

static cl_int fill_image(cl_command_queue queue, cl_mem image, const void *colour,
                         const size_t *origin, const size_t *region, EVENTS) {
    return transfer(queue, CL_COMMAND_FILL_IMAGE, false, PATTERN(colour, COLOUR_BYTES),
                    IMAGE(image, origin), region, EVENT_ARGS);
}

static cl_int image_to_buffer(cl_command_queue queue, cl_mem from, cl_mem to, const size_t *origin,
                              const size_t *region, size_t offset, EVENTS) {
    return transfer(queue, CL_COMMAND_COPY_IMAGE_TO_BUFFER, false, IMAGE(from, origin),
                    BUFFER(to, offset), region, EVENT_ARGS);
}

static cl_int buffer_to_image(cl_command_queue queue, cl_mem from, cl_mem to, size_t offset,
                              const size_t *origin, const size_t *region, EVENTS) {
    return transfer(queue, CL_COMMAND_COPY_BUFFER_TO_IMAGE, false, BUFFER(from, offset),
                    IMAGE(to, origin), region, EVENT_ARGS);
}

// The address is known at once, wherever the contents are and whenever the command will run.
static void *map(cl_command_queue queue, bool blocking, cl_bitfield flags, struct end end,
                 const size_t *region, EVENTS, cl_int *error) {
    ENTER;
    struct memory *memory = (void *)end.object;
    struct side side;
    cl_int status = check_command(queue, waits, after) ?: check_object(queue, end);
    if (status) return REFUSE(status);
    bool is_writable = flags != CL_MAP_READ, is_blank = flags == CL_MAP_WRITE_INVALIDATE_REGION;
    if (!region || !region[0] || !region[1] || !region[2] ||
        flags > CL_MAP_WRITE_INVALIDATE_REGION ||
        lay_out(end, region, is_image(memory) ? memory : NULL, &side))
        return REFUSE(CL_INVALID_VALUE);
    if ((flags & CL_MAP_READ && memory->flags & NO_READING) ||
        (is_writable && memory->flags & NO_WRITING))
        return REFUSE(CL_INVALID_OPERATION);
    cl_uint type = is_image(memory) ? CL_COMMAND_MAP_IMAGE : CL_COMMAND_MAP_BUFFER;
    struct command *command =
        new_command((void *)queue, &MAPPING, type, 1, 0, waits, (void *)after);
    struct use *use = use_side(command, &side, is_writable);
    use->replaces = is_blank && !is_image(memory);
    struct mapping *mapping = command->transfer.mapping = allocate(sizeof *mapping);
    *mapping = (struct mapping){{0}, memory, use->range, side.address, .is_writable = is_writable};
    append(&memory->root->mappings, &mapping->node);
    if ((status = submit(command, blocking, event))) detach(&mapping->node), free(mapping);
    return made(status ? NULL : side.address, status, error);
}

static void *map_buffer(cl_command_queue queue, cl_mem buffer, cl_uint blocking, cl_bitfield flags,
                        size_t offset, size_t size, EVENTS, cl_int *error) {
    return map(queue, blocking, flags, BUFFER(buffer, offset), BYTES(size), EVENT_ARGS, error);
}

static void *map_image(cl_command_queue queue, cl_mem image, cl_uint blocking, cl_bitfield flags,
                       const size_t *origin, const size_t *region, size_t *row_pitch,
                       size_t *slice_pitch, EVENTS, cl_int *error) {
    size_t slice = 0;
    entries.GetImageInfo(image, CL_IMAGE_ROW_PITCH, sizeof *row_pitch, row_pitch, NULL);
    entries.GetImageInfo(image, CL_IMAGE_SLICE_PITCH, sizeof slice, &slice, NULL);
    if (!row_pitch || (slice && !slice_pitch)) return REFUSE(CL_INVALID_VALUE);
    if (slice_pitch) *slice_pitch = slice;
    return map(queue, blocking, flags, IMAGE(image, origin), region, EVENT_ARGS, error);
}

static cl_int unmap(cl_command_queue queue, cl_mem handle, void *mapped, EVENTS) {
    ENTER;
    struct memory *memory = AS(MEMORY, handle);
    cl_int status = check_command(queue, waits, after);
    if (status || !memory) return status ?: CL_INVALID_MEM_OBJECT;
    if (memory->object.owner != ((struct object *)queue)->owner) return CL_INVALID_CONTEXT;
    EACH(mapping, struct mapping, node, &memory->root->mappings) {
        if (mapping->memory != memory || mapping->address != mapped || mapping->is_unmapped)
            continue;
        mapping->is_unmapped = true;
        struct command *command = new_command((void *)queue, &MAPPING, CL_COMMAND_UNMAP_MEM_OBJECT,
                                              1, 0, waits, (void *)after);
        add_use(command, memory, mapping->range, mapping->is_writable)->replaces = true;
        command->transfer.mapping = mapping;
        return submit(command, false, event);
    }
    return CL_INVALID_VALUE;
}

// Buffers move when a command needs them, so this is only a marker.
static cl_int migrate(cl_command_queue queue, cl_uint count, const cl_mem *memories,
                      cl_bitfield flags, EVENTS) {
    ENTER;
    if (!is(queue, QUEUE)) return CL_INVALID_COMMAND_QUEUE;
    if (!count || !memories ||
        flags &
            ~(cl_bitfield)(CL_MIGRATE_MEM_OBJECT_HOST | CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED))
        return CL_INVALID_VALUE;
    for (cl_uint i = 0; i < count; i++) {
        if (!is(memories[i], MEMORY)) return CL_INVALID_MEM_OBJECT;
        if (((struct object *)memories[i])->owner != ((struct object *)queue)->owner)
            return CL_INVALID_CONTEXT;
    }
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
