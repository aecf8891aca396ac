// The lock, waiting under it, and work that is put off until it is let go.
#include "base.h"

#include <time.h>

struct deferred {
    void (*run)(void *);
    void *data;
};

struct lock the_lock = {PTHREAD_MUTEX_INITIALIZER};
uint64_t changes;

static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static pthread_t holder;
static struct deferred *deferred GUARDED;
static size_t deferred_count GUARDED;

static void set_holder(pthread_t thread) { __atomic_store_n(&holder, thread, __ATOMIC_RELAXED); }

bool holds_lock(void) { return __atomic_load_n(&holder, __ATOMIC_RELAXED) == pthread_self(); }

ANALYSED(no_thread_safety_analysis) void lock(void) {
    pthread_mutex_lock(&the_lock.mutex);
    set_holder(pthread_self());
}

ANALYSED(no_thread_safety_analysis) void unlock(void) {
    struct deferred *own = deferred;
    size_t count = deferred_count;
    deferred = NULL, deferred_count = 0;
    set_holder(0);
    pthread_mutex_unlock(&the_lock.mutex);
    for (size_t i = 0; i < count && !forked; i++) own[i].run(own[i].data);
    free(own);
}

// After a fork, at which another thread may have held it.
void reset_lock(void) { pthread_mutex_init(&the_lock.mutex, NULL); }

// For what is slow or calls a driver, where the lock cannot be let go. They run in order.
void after_unlock(void (*run)(void *), void *data) {
    if (!(deferred_count & (deferred_count - 1)))
        deferred = reallocate(deferred, MAX(2 * deferred_count, 1) * sizeof *deferred);
    deferred[deferred_count++] = (struct deferred){run, data};
}

void run_deferred(void) {
    while (deferred_count) unlock(), lock();
}

// It may return early, so call it in a loop.
void wait_on(pthread_cond_t *condition) {
    if (deferred_count) return run_deferred();
    set_holder(0);
    pthread_cond_wait(condition, &the_lock.mutex);
    set_holder(pthread_self());
}

void wait_for_change(void) { wait_on(&changed); }

void announce_change(void) {
    changes++;
    pthread_cond_broadcast(&changed);
}

int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000 * MILLISECONDS + time.tv_nsec;
}
