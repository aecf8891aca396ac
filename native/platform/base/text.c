// Growing texts, the parts of a JSON object, and digests.
#include "base.h"

#include <stdarg.h>

static char *room_for(struct text *text, size_t size) {
    if (text->size + size >= text->room)
        text->data = reallocate(text->data, text->room = 2 * text->size + size + 64);
    return text->data + text->size;
}

void put(struct text *text, const void *data, size_t size) {
    char *end = room_for(text, size);
    if (size) memcpy(end, data, size);
    text->data[text->size += size] = 0;
}

void print(struct text *text, const char *format, ...) {
    for (size_t needed = 0;;) {
        char *end = room_for(text, needed);
        va_list arguments;
        va_start(arguments, format);
        needed = vsnprintf(end, text->room - text->size, format, arguments);
        va_end(arguments);
        if (needed < text->room - text->size) return (void)(text->size += needed);
    }
}

// A member after others. It has a character for each byte, since the value may be in any encoding.
void put_bytes(struct text *json, const char *key, struct text value) {
    print(json, ",\"%s\":\"", key);
    for (size_t i = 0; i < value.size; i++) {
        unsigned char byte = value.data[i];
        if (byte < ' ' || byte > '~' || byte == '"' || byte == '\\')
            print(json, "\\u%04x", byte);
        else
            put(json, &byte, 1);
    }
    put(json, "\"", 1);
}

void put_string(struct text *json, const char *key, const char *value) {
    put_bytes(json, key, (struct text){(char *)value, strlen(value), 0});
}

void put_numbers(struct text *json, const char *key, const uint64_t *numbers, size_t count) {
    print(json, ",\"%s\":[", key);
    for (size_t i = 0; i < count; i++) print(json, "%s%" PRIu64, i ? "," : "", numbers[i]);
    put(json, "]", 1);
}

void discard(struct text *text) {
    free(text->data);
    *text = (struct text){0};
}

char *copy_of(const char *string) { return strcpy(allocate(strlen(string) + 1), string); }

// FNV-1a in 128 bits.
unsigned __int128 hash_of(const void *data, size_t size) {
    unsigned __int128 hash = (unsigned __int128)0x6c62272e07bb0142 << 64 | 0x62b821756295c58d;
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ ((const unsigned char *)data)[i]) * ((unsigned __int128)1 << 88 | 0x13b);
    return hash;
}

void digest_of(struct text text, char digest[DIGEST_SIZE]) {
    unsigned __int128 hash = hash_of(text.data, text.size);
    sprintf(digest, "%016" PRIx64 "%016" PRIx64, (uint64_t)(hash >> 64), (uint64_t)hash);
}
