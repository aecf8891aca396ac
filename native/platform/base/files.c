// Files that begin with a checksum, and the log.
//
//   HETSCHED_PLATFORM_LOG  1 for standard error, or a file, to which each decision is appended
#include "base.h"

#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <unistd.h>

#define FORMATTED(buffer, format)                                                                  \
    va_list arguments;                                                                             \
    va_start(arguments, format);                                                                   \
    vsnprintf(buffer, sizeof buffer, format, arguments);                                           \
    va_end(arguments)

enum { LONGEST_LINE = 1024 };

bool is_logging;
static const char *log_path;
static int64_t log_began;
static uint32_t remainders[256];

__attribute__((constructor)) static void fill_remainders(void) {
    for (uint32_t byte = 0; byte < COUNT(remainders); byte++) {
        remainders[byte] = byte;
        for (int bit = 0; bit < 8; bit++)
            remainders[byte] = remainders[byte] >> 1 ^ (remainders[byte] & 1 ? 0xedb88320 : 0);
    }
}

// CRC-32, as Python's zlib has it.
static uint64_t checksum_of(struct text text) {
    uint32_t sum = ~0u;
    for (size_t i = 0; i < text.size; i++) sum = remainders[(sum ^ text.data[i]) & 0xff] ^ sum >> 8;
    return ~sum;
}

// No data if the file is missing or damaged. A damaged binary could crash a driver.
struct text read_checked(const char *format, ...) {
    char path[PATH_MAX], chunk[1 << 14];
    FORMATTED(path, format);
    struct text text = {0};
    uint64_t sum = 0;
    FILE *file = fopen(path, "rbe");
    if (file && fread(&sum, sizeof sum, 1, file))
        for (size_t size; (size = fread(chunk, 1, sizeof chunk, file));) put(&text, chunk, size);
    if (file) fclose(file);
    if (sum != checksum_of(text)) discard(&text);
    return text;
}

// A reader sees all of it or nothing.
bool write_checked(struct text contents, const char *format, ...) {
    char path[PATH_MAX], partial[PATH_MAX + 32];
    FORMATTED(path, format);
    snprintf(partial, sizeof partial, "%s.%d.partial", path, gettid());
    uint64_t sum = checksum_of(contents);
    FILE *file = fopen(partial, "wbe");
    if (!file) return false;
    bool written =
        fwrite(&sum, sizeof sum, 1, file) && fwrite(contents.data, contents.size, 1, file);
    if (!fclose(file) && written && !rename(partial, path)) return true;
    unlink(partial);
    return false;
}

static void write_line(void *words) {
    const char *path = words, *line = path + strlen(path) + 1;
    int file = *path ? open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600) : STDERR_FILENO;
    if (file >= 0) (void)!write(file, line, strlen(line));
    if (file >= 0 && *path) close(file);
    free(words);
}

// An empty path is standard error.
void append_to_file(const char *path, const char *line) {
    struct text words = {0};
    print(&words, "%s%c%s", path, 0, line);
    after_unlock(write_line, words.data);
}

void start_log(void) {
    const char *setting = getenv("HETSCHED_PLATFORM_LOG") ?: "";
    is_logging = *setting && strcmp(setting, "0");
    log_path = copy_of(strcmp(setting, "1") ? setting : "");
    log_began = now();
}

void write_log(const char *format, ...) {
    char message[LONGEST_LINE], line[2 * LONGEST_LINE];
    FORMATTED(message, format);
    int64_t time = (now() - log_began) / MICROSECONDS;
    snprintf(line, sizeof line, "hetsched[%d] %" PRId64 ".%06" PRId64 ": %s\n", getpid(),
             time / 1000000, time % 1000000, message);
    append_to_file(log_path, line);
}

void warn(const char *format, ...) {
    char message[LONGEST_LINE], line[2 * LONGEST_LINE];
    FORMATTED(message, format);
    snprintf(line, sizeof line, "hetsched: %s\n", message);
    append_to_file("", line);
}
