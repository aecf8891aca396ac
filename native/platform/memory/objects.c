// Memory objects, their host memory, and the real objects behind them.
#include "memory.h"

// CPU runtimes align their own memory for their widest type, a long16.
enum { HOST_ALIGNMENT = 128 };

// The real sub-buffer of a view that is gone. It serves the next view of that region, until
// `free_spares` finds a safe moment to free it.
struct spare {
    struct node node;
    size_t offset, size;
    int device;
    cl_mem real;
};

RELEASER(MemObject, cl_mem)

LOCKED static void release(struct memory *memory, int d) {
    if (memory->on[d].real) after_unlock(release_real_cl_mem, memory->on[d].real);
    memory->on[d].real = NULL;
}

LOCKED static cl_mem take_spare(struct spare *spare) {
    cl_mem real = spare->real;
    detach(&spare->node), free(spare);
    return real;
}

LOCKED static void retire(struct memory *view, int d) {
    if (is_image(view) || !view->on[d].real) return release(view, d);
    struct spare *spare = allocate(sizeof *spare);
    *spare = (struct spare){{0}, view->offset, view->size, d, view->on[d].real};
    append(&view->root->spares, &spare->node);
}

LOCKED static cl_mem spare_for(const struct memory *view, int d) {
    EACH(spare, struct spare, node, &view->root->spares) {
        if (spare->device == d && spare->offset == view->offset && spare->size == view->size)
            return take_spare(spare);
    }
    return NULL;
}

LOCKED static struct spare *first_spare(const struct memory *root, int d) {
    EACH(spare, struct spare, node, &root->spares) {
        if (spare->device == d) return spare;
    }
    return NULL;
}

// To enqueue a command on a buffer, PoCL 7 walks its sub-buffers with no lock, and crashes if one is
// freed meanwhile. So a spare goes only while nothing can be enqueued on its root, and only if the
// driver holds no reference to it, which one of its own threads would drop at any moment.
YIELDS static void free_spares(struct memory *root, int d) {
    cl_uint references = 0;
    struct spare *spare;
    while (references <= 1 && !root->on[d].moves && (spare = first_spare(root, d))) {
        root->on[d].drops_spare = true;
        unlock();
        cl(d)->GetMemObjectInfo(spare->real, CL_MEM_REFERENCE_COUNT, sizeof references, &references,
                                NULL);
        if (references <= 1) cl(d)->ReleaseMemObject(spare->real);
        lock();
        root->on[d].drops_spare = false;
        announce_change();
        detach(&spare->node);
        references <= 1 ? free(spare) : append(&root->spares, &spare->node);
    }
}

// Views were made after their parents, and go before them.
void unrealise(struct memory *root, int d) {
    for (struct memory *view = LAST(&root->views, struct memory, view); view;
         view = BESIDE(view, view, previous, &root->views))
        release(view, d);
    EACH(spare, struct spare, node, &root->spares) {
        if (spare->device == d) after_unlock(release_real_cl_mem, take_spare(spare));
    }
    release(root, d);
    note_gone(root, d);
}

UNLOCKED static void call_destructor(void *call) {
    lock();
    call_back(call);
    unlock();
}

LOCKED static void destroy_memory(void *address) {
    struct memory *memory = address;
    strike_off(memory);
    detach(&memory->view);
    EACH_OF(d, loaded) memory->parent ? retire(memory, d) : unrealise(memory, d);
    EACH(mapping, struct mapping, node, &memory->root->mappings) {
        if (mapping->memory == memory) detach(&mapping->node), free(mapping);
    }
    // The host memory must outlive the real objects.
    if (!memory->parent && !(memory->flags & CL_MEM_USE_HOST_PTR)) after_unlock(free, memory->host);
    for (struct call *call; (call = LAST(&memory->destructors, struct call, node));)
        detach(&call->node), after_unlock(call_destructor, call);
    free(memory->segments);
    drop(memory->spreader);
    drop(memory->parent);
}

struct memory *new_memory(void *context, cl_bitfield flags, struct memory *parent) {
    struct memory *memory = make(sizeof *memory, MEMORY, context, destroy_memory);
    memory->flags = flags;
    memory->parent = hold(parent);
    memory->root = parent ? parent->root : memory;
    memory->able = loaded;
    if (parent) {
        memory->host = parent->host, memory->offset = parent->offset;
        append(&memory->root->views, &memory->view);
    }
    enrol(memory);
    return memory;
}

// Pages that are never touched cost nothing, so a buffer that stays on a card takes no host memory.
bool give_host_memory(struct memory *root, void *own) {
    size_t rounded = (root->size / HOST_ALIGNMENT + 1) * HOST_ALIGNMENT;
    if (!(root->host = own ?: aligned_alloc(HOST_ALIGNMENT, rounded))) return false;
    bool is_plane = root->description.image_type == CL_MEM_OBJECT_IMAGE2D;
    EACH_OF(d, loaded) {
        size_t alignment = drivers[d].in_place_alignment;
        if (alignment && is_image(root))
            alignment = is_plane && drivers[d].record->has_images_in_place ? HOST_ALIGNMENT : 0;
        if (alignment && !((uintptr_t)root->host % alignment)) root->in_place |= BIT(d);
    }
    start_validity(root);
    if (own) note_written(root, (struct range){0, root->size}, HOST);
    return true;
}

// A root with the same layout, or NULL.
struct memory *blank_like(const struct memory *memory) {
    if (memory->parent && is_image(memory)) return NULL;
    struct memory *blank = new_memory(NULL, memory->flags & KERNEL_ACCESS, NULL);
    blank->size = memory->size, blank->able = memory->able;
    blank->format = memory->format, blank->description = memory->description;
    memcpy(blank->extent, memory->extent, sizeof blank->extent);
    blank->element = memory->element;
    blank->row_pitch = memory->row_pitch, blank->slice_pitch = memory->slice_pitch;
    if (give_host_memory(blank, NULL)) return blank;
    drop(blank);
    return NULL;
}

// For some of the object's own bytes. An image is valid in whole rows, or in whole slices.
struct range range_of(const struct memory *memory, size_t begin, size_t end) {
    if (begin < end && is_image(memory->root)) {
        size_t unit = memory->extent[2] > 1 ? memory->slice_pitch : memory->row_pitch;
        begin -= begin % unit, end += (unit - end % unit) % unit;
    }
    return (struct range){memory->offset + begin, memory->offset + end};
}

UNLOCKED static cl_mem new_real(const struct memory *memory, cl_mem parent, int d, cl_int *status) {
    cl_context context = drivers[d].context;
    void *host = !parent && copy_for(memory, d) == HOST ? memory->host : NULL;
    cl_bitfield shared = host ? CL_MEM_USE_HOST_PTR : 0;
    if (is_image(memory)) {
        cl_image_desc description = memory->description;
        description.image_row_pitch = host ? memory->row_pitch : 0;
        description.image_slice_pitch = 0;
        description.buffer = parent;
        return cl(d)->CreateImage(context, (memory->flags & KERNEL_ACCESS) | shared,
                                  &memory->format, &description, host, status);
    }
    const size_t region[] = {memory->offset, memory->size};
    if (parent)
        return cl(d)->CreateSubBuffer(parent, CL_MEM_READ_WRITE, CL_BUFFER_CREATE_TYPE_REGION,
                                      region, status);
    return cl(d)->CreateBuffer(context, CL_MEM_READ_WRITE | shared, memory->size, host, status);
}

YIELDS static cl_int realise_with_parents(struct memory *memory, int d) {
    if (memory->on[d].real) return 0;
    cl_int status = memory->parent ? realise_with_parents(memory->parent, d) : 0;
    if (status) return status;
    cl_mem parent = memory->parent ? memory->parent->on[d].real : NULL;
    cl_mem real = parent && !is_image(memory) ? spare_for(memory, d) : NULL;
    if (!real) {
        unlock();
        real = new_real(memory, parent, d, &status);
        lock();
    }
    if (!real) return status ?: CL_OUT_OF_RESOURCES;
    memory->on[d].real = real, memory->on[d].serial = new_serial();
    if (!parent && copy_for(memory, d) != HOST) note_resident(memory, d);
    return 0;
}

// The caller has taken the device, which is open, and keeps the root from being evicted.
cl_int realise(struct memory *memory, int d) {
    cl_int status = realise_with_parents(memory, d);
    free_spares(memory->root, d);
    return status;
}
