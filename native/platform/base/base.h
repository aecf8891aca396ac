// The lowest layer of hetsched's OpenCL platform: objects, the lock, threads, files and sockets.
// docs/architecture.md describes the layers. All times are nanoseconds of the monotonic clock.
#ifndef HETSCHED_BASE_H
#define HETSCHED_BASE_H

#define _GNU_SOURCE
#include <inttypes.h>
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../opencl.h"

#define MICROSECONDS INT64_C(1000)
#define MILLISECONDS INT64_C(1000000)
#define NEVER INT64_MAX
#define BIT(index) (UINT64_C(1) << (index))
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define FORMAT(position) __attribute__((format(printf, position, position + 1)))

// lock.c. One lock guards everything, and Clang's -Wthread-safety checks these marks.

#ifdef __clang__
#define ANALYSED(...) __attribute__((__VA_ARGS__))
#else
#define ANALYSED(...)
#endif

struct ANALYSED(capability("mutex")) lock {
    pthread_mutex_t mutex;
};
extern struct lock the_lock;

#define GUARDED ANALYSED(guarded_by(the_lock))
#define LOCKED ANALYSED(requires_capability(the_lock))
#define YIELDS LOCKED // and it lets go of the lock meanwhile
#define UNLOCKED ANALYSED(locks_excluded(the_lock))

extern uint64_t changes GUARDED; // how often something has happened that others may wait for

ANALYSED(acquire_capability(the_lock)) void lock(void);
ANALYSED(release_capability(the_lock)) void unlock(void);
bool holds_lock(void);
void reset_lock(void);
LOCKED void after_unlock(void (*run)(void *), void *data);
YIELDS void run_deferred(void);
YIELDS void wait_on(pthread_cond_t *condition);
YIELDS void wait_for_change(void);
LOCKED void announce_change(void);
int64_t now(void);

// lists, which are rings through a member of each item. A zeroed one is empty.

struct node {
    struct node *next, *previous;
};

static inline void *item_at(const struct node *node, const struct node *list, size_t offset) {
    return node && node != list ? (char *)node - offset : NULL;
}

// Each gives NULL where there is none. EACH allows its body to detach the item.
#define FIRST(list, type, member) ((type *)item_at((list)->next, list, offsetof(type, member)))
#define LAST(list, type, member) ((type *)item_at((list)->previous, list, offsetof(type, member)))
#define BESIDE(item, member, side, list)                                                           \
    ((typeof(item))item_at((item)->member.side, list, offsetof(typeof(*(item)), member)))
#define EACH(item, type, member, list)                                                             \
    for (type *item = FIRST(list, type, member), *next_##item;                                     \
         item && (next_##item = BESIDE(item, member, next, list), true); item = next_##item)

static inline bool is_empty(const struct node *list) { return !list->next || list->next == list; }

static inline void insert_before(struct node *place, struct node *node) {
    if (!place->next) *place = (struct node){place, place};
    *node = (struct node){place, place->previous};
    place->previous = node->previous->next = node;
}

static inline void append(struct node *list, struct node *node) { insert_before(list, node); }

static inline void detach(struct node *node) {
    if (!node->next) return;
    node->next->previous = node->previous, node->previous->next = node->next;
    *node = (struct node){0};
}

// objects.c

// Far from zero, so that stray memory seldom passes for an object.
enum kind {
    PLATFORM = 0x68730001,
    DEVICE,
    CONTEXT,
    QUEUE,
    MEMORY,
    SAMPLER,
    PROGRAM,
    KERNEL,
    EVENT,
    BUILD,
    FUNCTION,
    SHAPE,
    PLAN,
};

struct object {
    const struct dispatch *dispatch;
    enum kind kind;
    cl_uint references;
    uint64_t serial;
    struct object *owner; // which it keeps alive. For the program's objects, their context.
    void (*destroy)(void *object);
};

extern const struct dispatch *own_entries;
extern bool forked; // this is a child process, in which the drivers' threads do not exist

void *allocate(size_t size);
void *reallocate(void *memory, size_t size);
LOCKED uint64_t new_serial(void);
LOCKED void *make(size_t size, enum kind kind, void *owner, void (*destroy)(void *));
LOCKED void *hold(void *object);
LOCKED void drop(void *object);
LOCKED void enrol(void *object);
LOCKED void strike_off(void *object);
LOCKED struct object *enrolled_at(const void *address);
LOCKED void *enrolled_as(enum kind kind, uint64_t serial);

static inline bool is(const void *object, enum kind kind) {
    return object && ((const struct object *)object)->kind == kind;
}

// threads.c

// Runs tasks one after another, on a thread that starts with the first of them.
struct worker {
    struct node tasks;
    pthread_cond_t offered;
    bool has_started;
    bool runs_foreign_code; // which the exit cannot wait for, since it may be what exits
    unsigned unfinished;
};

// While a driver has work, the listener looks so often. That is how it notices the ends that nobody
// waits for, so as to free their buffers and give back their leases.
#define ROUND (50 * MILLISECONDS)

// A higher layer's. Both yield.
struct duties {
    void (*after_task)(void);
    int64_t (*tend)(void); // the listener's round, which returns when the next is due
};

extern struct duties duties;
extern bool exiting GUARDED;
extern unsigned active_threads GUARDED;

void start_thread(void *(*run)(void *), void *data);
LOCKED void post(struct worker *worker, void (*run)(void *), void *data);
YIELDS bool run_posted(struct worker *worker);
YIELDS void stop_threads(void);

// calls.c

// A callback of the program's. Its kind is that of its subject: an EVENT, MEMORY or CONTEXT.
struct call {
    struct node node;
    enum kind kind;
    void (*function)(void);
    void *subject, *data;
    cl_int status;
    char text[];
};

struct call *new_call(enum kind kind, void (*function)(void), void *subject, void *data,
                      const char *text);
LOCKED void call_back(struct call *call);
YIELDS void wait_for_calls(void);

// text.c

// It grows, and has a NUL after its end.
struct text {
    char *data;
    size_t size, room;
};

enum { DIGEST_SIZE = 33 };

void put(struct text *text, const void *data, size_t size);
FORMAT(2) void print(struct text *text, const char *format, ...);
void put_bytes(struct text *json, const char *key, struct text value);
void put_string(struct text *json, const char *key, const char *value);
void put_numbers(struct text *json, const char *key, const uint64_t *numbers, size_t count);
void discard(struct text *text);
char *copy_of(const char *string);
unsigned __int128 hash_of(const void *data, size_t size);
void digest_of(struct text text, char digest[DIGEST_SIZE]);

// files.c

extern bool is_logging;

UNLOCKED FORMAT(1) struct text read_checked(const char *path, ...);
UNLOCKED FORMAT(2) bool write_checked(struct text contents, const char *path, ...);
LOCKED void append_to_file(const char *path, const char *line);
void start_log(void);
LOCKED FORMAT(1) void write_log(const char *format, ...);
LOCKED FORMAT(1) void warn(const char *format, ...);
#define LOG(...) (is_logging ? write_log(__VA_ARGS__) : (void)0)

// records.c

struct record {
    uint64_t kind, size;
};

struct span {
    uint64_t offset, length;
};

#include "records.h"

#define TEXT_OF(record, field) ((const char *)(record) + (record)->field.offset)
#define LIST_OF(record, field) ((const uint64_t *)(const void *)TEXT_OF(record, field))

const struct record *next_record(struct text text, size_t *at);

// listener.c

// We write lines of JSON, and read records.
struct channel {
    int socket; // -1 while closed
    struct text outbox, inbox;
    void (*hear)(const struct record *record); // which may yield
    void (*lost)(void);
};

LOCKED void open_channel(struct channel *channel, int socket);
LOCKED void close_channel(struct channel *channel);
LOCKED void send_outbox(struct channel *channel);
YIELDS void drain_channels(void);
void disown_channels(void);
LOCKED void wake_listener(void);
void poke_listener(void);

#endif
