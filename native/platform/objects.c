// Making, counting and recognising objects.
#include "platform.h"

#include <search.h>

static void *enrolled;

// A command cannot be undone halfway, so running out of these few bytes ends the program.
// A buffer's contents are allocated elsewhere, and fail with an error code.
void *allocate(size_t size) {
    void *memory = calloc(1, size ? size : 1);
    if (!memory) {
        fputs("hetsched: out of memory\n", stderr);
        abort();
    }
    return memory;
}

void *make(size_t size, enum kind kind, struct object *context, void (*destroy)(void *)) {
    static uint64_t serials;
    struct object *object = allocate(size);
    *object = (struct object){&entries, kind, 1, ++serials, hold(context), destroy};
    return object;
}

void *hold(void *object) {
    if (object) ((struct object *)object)->references++;
    return object;
}

void drop(void *address) {
    struct object *object = address;
    if (!object || forked || --object->references) return;
    object->destroy(object);
    drop(object->context);
    *(volatile enum kind *)&object->kind = 0;
    free(object);
}

cl_int retain_if(handle object, enum kind kind, cl_int error) {
    LOCKED;
    if (!is(object, kind)) return error;
    hold(object);
    return 0;
}

cl_int release_if(handle object, enum kind kind, cl_int error) {
    LOCKED;
    if (!is(object, kind)) return error;
    drop(object);
    return 0;
}

// A kernel's argument is only bytes. Those that are the address of a living buffer, image or
// sampler are taken for it: a driver need not keep argument types for linked or loaded programs.
static int by_address(const void *a, const void *b) { return (a > b) - (a < b); }

void enrol(void *object) {
    if (!tsearch(object, &enrolled, by_address)) abort();
}

void strike_off(void *object) { tdelete(object, &enrolled, by_address); }

bool is_enrolled(const void *address) { return tfind(address, &enrolled, by_address); }
