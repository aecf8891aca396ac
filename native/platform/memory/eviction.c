// Making room on a device that has its own memory, by sending idle copies back to the host.
#include "memory.h"

// A device that had no room for a command is spared others as large for so long.
#define CROWDED (2000 * MILLISECONDS)
// A driver may give memory back some time after its release, from a thread of its own.
#define GIVING_BACK (1000 * MILLISECONDS)

static struct room {
    struct node residents;
    size_t used, refused_bytes;
    int64_t crowded_until, freeing_until;
} rooms[MAX_DEVICES] GUARDED;

// It has just been made or used.
void note_resident(struct memory *root, int d) {
    if (!root->on[d].resident.next) rooms[d].used += root->size;
    detach(&root->on[d].resident);
    append(&rooms[d].residents, &root->on[d].resident);
}

void note_gone(struct memory *root, int d) {
    if (!root->on[d].resident.next) return;
    rooms[d].used -= root->size, rooms[d].freeing_until = now() + GIVING_BACK;
    detach(&root->on[d].resident);
}

// By our own count. Others may have taken some.
bool has_room(int d, size_t bytes) { return rooms[d].used + bytes <= drivers[d].memory; }

bool is_freeing(int d) { return now() < rooms[d].freeing_until; }

void note_crowded(int d, size_t bytes) {
    rooms[d].refused_bytes = bytes, rooms[d].crowded_until = now() + CROWDED;
}

bool is_crowded(int d, size_t bytes) {
    return rooms[d].crowded_until && bytes >= rooms[d].refused_bytes &&
           now() < rooms[d].crowded_until;
}

YIELDS static bool send_home(struct memory *root, int d) {
    cl_int status = 0;
    root->is_being_evicted = true;
    struct range rest = {0, root->size};
    for (struct gap gap; !status && (gap = next_gap(root, rest, HOST)).holders;) {
        rest.begin = gap.range.end;
        if (gap.holders != BIT(d)) continue;
        if (!(status = move(root, gap.range, root->host + gap.range.begin, d, DOWNLOAD)))
            note_copied(root, gap.range, HOST);
    }
    if (!status) note_evicted(root, d), unrealise(root, d);
    LOG("a buffer of %zu bytes is evicted from %s, with the status %d", root->size, drivers[d].id,
        status);
    root->is_being_evicted = false;
    announce_change();
    return !status;
}

LOCKED static struct memory *longest_idle(int d) {
    EACH(root, struct memory, on[d].resident, &rooms[d].residents) {
        if (!root->use_count && !root->is_being_evicted) return root;
    }
    return NULL;
}

// Frees so many bytes if it can, and says whether it freed any.
bool evict(int d, size_t bytes) {
    size_t freed = 0;
    for (struct memory *root; freed < bytes && (root = hold(longest_idle(d)));) {
        bool is_gone = send_home(root, d);
        freed += is_gone * root->size;
        drop(root);
        if (!is_gone) break;
    }
    run_deferred();
    return freed;
}

// As `realise`, but it takes the device itself, and makes room.
cl_int make_real(struct memory *memory, int d) {
    const struct memory *root = memory->root;
    while (!root->on[d].real && copy_for(root, d) != HOST && !has_room(d, root->size) &&
           evict(d, 1))
        continue;
    cl_int status;
    do {
        take(d);
        status = realise(memory, d);
        give_back(d);
    } while (is_lack(status) && evict(d, root->size));
    return status;
}
