// Buffers and images: which bytes are valid on each device, moving them, and making room.
//
// Each has a copy in host memory, which the devices that work in place share. Every other device
// has a copy of its own, and every move goes through the host's.
#ifndef HETSCHED_MEMORY_H
#define HETSCHED_MEMORY_H

#include "../drivers/drivers.h"

enum { KERNEL_ACCESS = CL_MEM_READ_WRITE | CL_MEM_WRITE_ONLY | CL_MEM_READ_ONLY };

// Bytes of a root.
struct range {
    size_t begin, end;
};

struct mapping {
    struct node node;
    struct memory *memory;
    struct range range;
    char *address;
    bool is_writable;
    bool is_open;     // its map has run
    bool is_unmapped; // the program has asked for its unmap
};

// A root owns its contents. A sub-buffer, or an image made from a buffer, is a view of its root.
struct memory {
    struct object object;
    struct memory *parent, *root;
    struct node view; // in its root's `views`
    cl_bitfield flags;
    size_t size, offset;
    char *host;    // the program's own memory, or ours
    uint64_t able; // the devices that can hold it
    struct node destructors;
    struct {
        cl_mem real;
        uint64_t serial;      // which changes if it is made again
        struct node resident; // of a root with its own copy there, by their last use
        unsigned moves;       // of a root, under way
        bool drops_spare;     // one of a root's real sub-buffers, which no move may overlap
    } on[MAX_DEVICES];
    // Of images. The layers of a one-dimensional array are kept as rows.
    cl_image_format format;
    cl_image_desc description;
    size_t extent[3], element, row_pitch, slice_pitch;
    // Of roots:
    uint64_t in_place;
    struct segment *segments;
    size_t segment_count;
    struct node views, spares, mappings, uses;
    unsigned use_count, uses_of[HOST + 1], staging_uses; // by copy
    bool is_moving, is_being_evicted;
    struct object *spreader; // the shape of the split launch that last wrote it, if one did
};

// What a command does with a memory object. It is in its root's list while the command is at work.
struct use {
    struct node node;
    struct memory *memory;
    struct range range;
    bool writes;
    bool replaces; // it needs none of the old contents
    bool is_staging;
    int copy;
    void *user;
};

static inline bool is_image(const struct memory *memory) { return memory->description.image_type; }

static inline int copy_for(const struct memory *memory, int d) {
    return d == HOST || memory->root->in_place & BIT(d) ? HOST : d;
}

static inline bool overlap(struct range a, struct range b) {
    return MAX(a.begin, b.begin) < MIN(a.end, b.end);
}

// Whether more room might mend it. Drivers allocate late, and each names the lack in its own way.
static inline bool is_lack(cl_int status) {
    return status == CL_MEM_OBJECT_ALLOCATION_FAILURE || status == CL_OUT_OF_RESOURCES ||
           status == CL_OUT_OF_HOST_MEMORY;
}

// objects.c

LOCKED struct memory *new_memory(void *context, cl_bitfield flags, struct memory *parent);
LOCKED bool give_host_memory(struct memory *root, void *own);
LOCKED struct memory *blank_like(const struct memory *memory);
struct range range_of(const struct memory *memory, size_t begin, size_t end);
YIELDS cl_int realise(struct memory *memory, int d);
LOCKED void unrealise(struct memory *root, int d);

// validity.c

struct gap {
    struct range range;
    uint64_t holders; // the copies that have it
};

LOCKED void start_validity(struct memory *root);
LOCKED struct gap next_gap(const struct memory *root, struct range range, int copy);
LOCKED size_t missing_bytes(const struct use *use, int d);
LOCKED void note_copied(struct memory *root, struct range range, int copy);
LOCKED void note_written(struct memory *root, struct range range, int copy);
LOCKED void note_evicted(struct memory *root, int d);
LOCKED bool is_contested(const struct use *use, int d, void **rival);
LOCKED void begin_use(struct use *use, int d, bool is_staging, void *user);
LOCKED void end_staging(struct use *use);
LOCKED void end_use(struct use *use);

// moves.c

enum direction { UPLOAD, DOWNLOAD };

// From so many bytes on, a copy to or from a card goes through pinned memory.
enum { BULK_BYTES = 1 << 20 };

YIELDS cl_int move(struct memory *root, struct range range, char *host, int d, enum direction);
YIELDS cl_int bring(const struct use *use, int d, size_t *moved);
LOCKED int64_t moving_time(size_t bytes, int d);

// eviction.c

LOCKED void note_resident(struct memory *root, int d);
LOCKED void note_gone(struct memory *root, int d);
LOCKED bool has_room(int d, size_t bytes);
LOCKED bool is_freeing(int d);
YIELDS bool evict(int d, size_t bytes);
YIELDS cl_int make_real(struct memory *memory, int d);
LOCKED void note_crowded(int d, size_t bytes);
LOCKED bool is_crowded(int d, size_t bytes);

#endif
