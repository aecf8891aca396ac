// Making, counting and recognising objects.
#include "base.h"

#include <search.h>

const struct dispatch *own_entries;
bool forked;

static void *by_address GUARDED, *by_serial GUARDED;

// A command cannot be undone halfway, so running out of these few bytes ends the program.
// A buffer's contents are allocated elsewhere, and fail with an error code.
void *reallocate(void *memory, size_t size) {
    if ((memory = realloc(memory, size ?: 1))) return memory;
    fputs("hetsched: out of memory\n", stderr);
    abort();
}

void *allocate(size_t size) { return memset(reallocate(NULL, size), 0, size); }

uint64_t new_serial(void) {
    static uint64_t serials;
    return ++serials;
}

void *make(size_t size, enum kind kind, void *owner, void (*destroy)(void *)) {
    struct object *object = allocate(size);
    *object = (struct object){own_entries, kind, 1, new_serial(), hold(owner), destroy};
    return object;
}

void *hold(void *object) {
    if (object) ((struct object *)object)->references++;
    return object;
}

void drop(void *address) {
    struct object *object = address;
    if (!object || forked || --object->references) return;
    if (object->destroy) object->destroy(object);
    drop(object->owner);
    *(volatile enum kind *)&object->kind = 0;
    free(object);
}

static int compare_addresses(const void *a, const void *b) { return (a > b) - (a < b); }

static int compare_serials(const void *a, const void *b) {
    uint64_t x = ((const struct object *)a)->serial, y = ((const struct object *)b)->serial;
    return (x > y) - (x < y);
}

// An enrolled object can be found from a number that comes from outside: a kernel's argument, which
// is only bytes, or a serial in a message. Its `destroy` must strike it off.
void enrol(void *object) {
    if (!tsearch(object, &by_address, compare_addresses) ||
        !tsearch(object, &by_serial, compare_serials))
        abort();
}

void strike_off(void *object) {
    if (tdelete(object, &by_address, compare_addresses))
        tdelete(object, &by_serial, compare_serials);
}

struct object *enrolled_at(const void *address) {
    struct object **found = tfind(address, &by_address, compare_addresses);
    return found ? *found : NULL;
}

void *enrolled_as(enum kind kind, uint64_t serial) {
    struct object **found = tfind(&(struct object){.serial = serial}, &by_serial, compare_serials);
    return found && is(*found, kind) ? *found : NULL;
}
