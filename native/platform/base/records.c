// Checking the records that Python packs.
#include "base.h"

// The record at `*at`, which then moves past it. NULL unless all of a sound one is there.
const struct record *next_record(struct text text, size_t *at) {
    static const char *const LAYOUTS[] = RECORD_LAYOUTS;
    if (text.size - *at < sizeof(struct record)) return NULL;
    const char *start = text.data + *at;
    const struct record *record = (const void *)start;
    uint64_t size = record->size, used = sizeof *record, word = sizeof(uint64_t);
    if (record->kind >= COUNT(LAYOUTS) || size > text.size - *at || size % word) return NULL;
    for (const char *field = LAYOUTS[record->kind]; *field; field++) {
        const struct span *span = (const void *)(start + used);
        if ((used += *field == 'n' ? word : sizeof *span) > size) return NULL;
        if (*field == 'n') continue;
        if (span->offset > size || span->offset % word) return NULL;
        uint64_t room = size - span->offset;
        if (*field == 'l' ? span->length > room / word
                          : span->length >= room || start[span->offset + span->length])
            return NULL;
    }
    *at += size;
    return record;
}
