// Buffers and sub-buffers, and the queries of all memory objects.
#include "api.h"

enum {
    HOST_ACCESS = CL_MEM_HOST_WRITE_ONLY | CL_MEM_HOST_READ_ONLY | CL_MEM_HOST_NO_ACCESS,
    HOST_POINTER = CL_MEM_USE_HOST_PTR | CL_MEM_ALLOC_HOST_PTR | CL_MEM_COPY_HOST_PTR,
};

cl_int check_flags(cl_context context, cl_bitfield flags, const void *host) {
    if (!is(context, CONTEXT)) return CL_INVALID_CONTEXT;
    if (flags & ~(cl_bitfield)(KERNEL_ACCESS | HOST_ACCESS | HOST_POINTER) ||
        __builtin_popcountll(flags & KERNEL_ACCESS) > 1 ||
        __builtin_popcountll(flags & HOST_ACCESS) > 1 ||
        (flags & CL_MEM_USE_HOST_PTR && (flags & HOST_POINTER) != CL_MEM_USE_HOST_PTR))
        return CL_INVALID_VALUE;
    return !host != !(flags & (CL_MEM_USE_HOST_PTR | CL_MEM_COPY_HOST_PTR)) ? CL_INVALID_HOST_PTR
                                                                            : 0;
}

// A view may not allow more than its parent does.
cl_int inherit_flags(cl_bitfield *flags, const struct memory *parent) {
    cl_bitfield own = *flags, limit = parent->flags & (CL_MEM_READ_ONLY | CL_MEM_WRITE_ONLY);
    if (own & HOST_POINTER || (limit && own & KERNEL_ACCESS & ~limit)) return CL_INVALID_VALUE;
    if (parent->flags & HOST_ACCESS && own & HOST_ACCESS & ~(parent->flags | CL_MEM_HOST_NO_ACCESS))
        return CL_INVALID_VALUE;
    *flags |= parent->flags & HOST_POINTER;
    *flags |= own & KERNEL_ACCESS ? 0 : parent->flags & KERNEL_ACCESS;
    *flags |= own & HOST_ACCESS ? 0 : parent->flags & HOST_ACCESS;
    return 0;
}

// Large contents go straight to the card that is in use, which spares the host a copy.
YIELDS static void take_contents(struct memory *buffer, void *contents) {
    struct use use = {.memory = buffer, .range = {0, buffer->size}, .writes = true};
    int d = latest_device;
    bool is_direct = d != NOWHERE && open_devices() & BIT(d) && buffer->size >= BULK_BYTES &&
                     copy_for(buffer, d) != HOST && has_room(d, buffer->size);
    if (is_direct) {
        begin_use(&use, d, false, NULL);
        take(d);
        is_direct = !realise(buffer, d);
        give_back(d);
        is_direct = is_direct && !move(buffer, use.range, contents, d, UPLOAD);
        end_use(&use);
    }
    note_written(buffer, use.range, is_direct ? d : HOST);
    if (is_direct) return;
    unlock();
    memcpy(buffer->host, contents, buffer->size);
    lock();
}

static cl_mem create_buffer(cl_context context, cl_bitfield flags, size_t size, void *host,
                            cl_int *error) {
    ENTER;
    cl_int status = check_flags(context, flags, host);
    if (status) return REFUSE(status);
    if (!size || size > limits.largest_buffer) return REFUSE(CL_INVALID_BUFFER_SIZE);
    struct memory *buffer = new_memory(context, flags, NULL);
    buffer->size = size;
    if (!give_host_memory(buffer, flags & CL_MEM_USE_HOST_PTR ? host : NULL))
        return drop(buffer), REFUSE(CL_OUT_OF_HOST_MEMORY);
    if (flags & CL_MEM_COPY_HOST_PTR) take_contents(buffer, host);
    return made(buffer, 0, error);
}

static cl_mem create_sub_buffer(cl_mem handle, cl_bitfield flags, cl_uint kind, const void *where,
                                cl_int *error) {
    ENTER;
    struct memory *parent = AS(MEMORY, handle);
    const size_t *region = where;
    if (!parent || parent->parent || is_image(parent)) return REFUSE(CL_INVALID_MEM_OBJECT);
    if (check_flags((cl_context)parent->object.owner, flags, NULL) ||
        inherit_flags(&flags, parent) || !region || kind != CL_BUFFER_CREATE_TYPE_REGION ||
        region[0] > parent->size || region[1] > parent->size - region[0])
        return REFUSE(CL_INVALID_VALUE);
    if (!region[1]) return REFUSE(CL_INVALID_BUFFER_SIZE);
    if (region[0] % limits.alignment) return REFUSE(CL_MISALIGNED_SUB_BUFFER_OFFSET);
    struct memory *part = new_memory(parent->object.owner, flags, parent);
    part->offset = region[0], part->size = region[1], part->host += region[0];
    return made(part, 0, error);
}

static cl_int get_memory_info(cl_mem handle, QUERY) {
    ENTER;
    struct memory *memory = AS(MEMORY, handle);
    if (!memory) return CL_INVALID_MEM_OBJECT;
    cl_uint maps = 0;
    EACH(mapping, struct mapping, node, &memory->root->mappings)
    maps += mapping->memory == memory && !mapping->is_unmapped;
    switch (name) {
    case CL_MEM_TYPE:
        return ANSWER(cl_uint, memory->description.image_type ?: CL_MEM_OBJECT_BUFFER);
    case CL_MEM_FLAGS: return ANSWER(cl_bitfield, memory->flags);
    case CL_MEM_SIZE: return ANSWER(size_t, memory->size);
    case CL_MEM_HOST_PTR:
        return ANSWER(void *, memory->flags &CL_MEM_USE_HOST_PTR ? memory->host : NULL);
    case CL_MEM_MAP_COUNT: return ANSWER(cl_uint, maps);
    case CL_MEM_REFERENCE_COUNT: return ANSWER(cl_uint, memory->object.references);
    case CL_MEM_CONTEXT: return ANSWER(void *, memory->object.owner);
    case CL_MEM_ASSOCIATED_MEMOBJECT: return ANSWER(void *, memory->parent);
    case CL_MEM_OFFSET: return ANSWER(size_t, is_image(memory) ? 0 : memory->offset);
    default: return CL_INVALID_VALUE;
    }
}

static cl_int set_destructor(cl_mem handle, memory_callback notify, void *data) {
    ENTER;
    struct memory *memory = AS(MEMORY, handle);
    if (!memory) return CL_INVALID_MEM_OBJECT;
    if (!notify) return CL_INVALID_VALUE;
    append(&memory->destructors, &new_call(MEMORY, (void (*)(void))notify, memory, data, "")->node);
    return 0;
}

COUNTED(cl_mem, MEMORY, CL_INVALID_MEM_OBJECT)

void add_buffer_entries(void) {
    entries.CreateBuffer = create_buffer;
    entries.CreateSubBuffer = create_sub_buffer;
    entries.GetMemObjectInfo = get_memory_info;
    entries.SetMemObjectDestructorCallback = set_destructor;
    entries.RetainMemObject = retain_cl_mem;
    entries.ReleaseMemObject = release_cl_mem;
}
