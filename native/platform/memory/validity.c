// Which copies of a root hold each of its bytes, and which uses of it may be at work together.
//
// A write counts from the moment that it is handed to a driver. That is sound because uses of the
// same bytes in different copies never run together if one of them writes.
#include "memory.h"

// Bytes that nobody has written are as good in one copy as in another.
#define UNDEFINED (~UINT64_C(0))

struct segment {
    size_t end;
    uint64_t holders;
};

void start_validity(struct memory *root) {
    root->segments = allocate(sizeof *root->segments);
    root->segments[root->segment_count++] = (struct segment){root->size, UNDEFINED};
}

// The one that has this byte; the count if it is past the end.
static size_t segment_at(const struct memory *root, size_t byte) {
    size_t low = 0, high = root->segment_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        root->segments[middle].end > byte ? (high = middle) : (low = middle + 1);
    }
    return low;
}

static size_t begin_of(const struct memory *root, size_t i) {
    return i ? root->segments[i - 1].end : 0;
}

// Makes a segment begin at this byte, and returns it.
static size_t cut_at(struct memory *root, size_t byte) {
    size_t i = segment_at(root, byte), size = sizeof *root->segments;
    if (i == root->segment_count || begin_of(root, i) == byte) return i;
    root->segments = reallocate(root->segments, (root->segment_count + 1) * size);
    memmove(root->segments + i + 1, root->segments + i, (root->segment_count++ - i) * size);
    root->segments[i].end = byte;
    return i + 1;
}

static void join_equal(struct memory *root) {
    size_t kept = 0;
    for (size_t i = 0; i < root->segment_count; i++) {
        kept -= kept && root->segments[kept - 1].holders == root->segments[i].holders;
        root->segments[kept++] = root->segments[i];
    }
    root->segment_count = kept;
}

static void change(struct memory *root, struct range range, uint64_t kept, uint64_t added) {
    if (range.begin >= range.end) return;
    const struct segment *only = &root->segments[segment_at(root, range.begin)];
    if (only->end >= range.end && ((only->holders & kept) | added) == only->holders) return;
    size_t first = cut_at(root, range.begin), past = cut_at(root, range.end);
    for (size_t i = first; i < past; i++)
        root->segments[i].holders = (root->segments[i].holders & kept) | added;
    join_equal(root);
}

void note_copied(struct memory *root, struct range range, int copy) {
    change(root, range, ~UINT64_C(0), BIT(copy));
}

// The program may be writing to what it has mapped, so nothing must be downloaded over that.
void note_written(struct memory *root, struct range range, int copy) {
    change(root, range, 0, BIT(copy));
    EACH(mapping, struct mapping, node, &root->mappings) {
        if (mapping->is_open && mapping->is_writable) note_copied(root, mapping->range, HOST);
    }
}

void note_evicted(struct memory *root, int d) {
    for (size_t i = 0; i < root->segment_count; i++)
        if (root->segments[i].holders != UNDEFINED) root->segments[i].holders &= ~BIT(d);
    join_equal(root);
}

// The first bytes of the range that the copy lacks. They have no holders if there are none.
struct gap next_gap(const struct memory *root, struct range range, int copy) {
    for (size_t i = segment_at(root, range.begin);
         range.begin < range.end && i < root->segment_count && begin_of(root, i) < range.end; i++) {
        struct segment segment = root->segments[i];
        if (segment.holders & BIT(copy)) continue;
        struct range part = {MAX(begin_of(root, i), range.begin), MIN(segment.end, range.end)};
        return (struct gap){part, segment.holders};
    }
    return (struct gap){{0, 0}, 0};
}

size_t missing_bytes(const struct use *use, int d) {
    size_t bytes = 0;
    struct range rest = use->range;
    for (struct gap gap;
         !use->replaces &&
         (gap = next_gap(use->memory->root, rest, copy_for(use->memory, d))).holders;
         rest.begin = gap.range.end)
        bytes += gap.range.end - gap.range.begin;
    return bytes;
}

// Whether it must wait before it begins on this device. If that is for a use, gives its user.
bool is_contested(const struct use *use, int d, void **rival) {
    const struct memory *root = use->memory->root;
    int copy = copy_for(root, d);
    *rival = NULL;
    if (root->is_being_evicted) return true;
    bool brings = root->use_count && missing_bytes(use, d);
    if (root->use_count == root->uses_of[copy] && !root->staging_uses && !brings) return false;
    EACH(other, struct use, node, &root->uses) {
        bool is_apart = other->copy != copy && (use->writes || other->writes);
        // The bytes that are brought for either must not land on what the other is writing.
        bool buries = (other->is_staging && use->writes) || (brings && other->replaces);
        if ((is_apart || buries) && overlap(use->range, other->range)) *rival = other->user;
    }
    return *rival;
}

// One that is staging may still have bytes on their way to it.
void begin_use(struct use *use, int d, bool is_staging, void *user) {
    struct memory *root = use->memory->root;
    use->copy = copy_for(root, d), use->is_staging = is_staging, use->user = user;
    append(&root->uses, &use->node);
    root->use_count++, root->uses_of[use->copy]++, root->staging_uses += is_staging;
    if (use->copy != HOST && root->on[d].real) note_resident(root, d);
}

void end_staging(struct use *use) {
    use->memory->root->staging_uses -= use->is_staging;
    use->is_staging = false;
}

void end_use(struct use *use) {
    struct memory *root = use->memory->root;
    end_staging(use);
    detach(&use->node);
    root->use_count--, root->uses_of[use->copy]--;
}
