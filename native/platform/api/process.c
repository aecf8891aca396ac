// The platform's start in a process, and that process's exit and forks.
//
//   HETSCHED_PLATFORM_SPLIT  0 if launches are to stay whole
#include "api.h"

#include <unistd.h>

static pid_t process GUARDED;

static void start_once(void) {
    start_log();
    load_drivers();
    find_limits();
    on_driver_error = tell_contexts;
    may_split_launches = strcmp(getenv("HETSCHED_PLATFORM_SPLIT") ?: "", "0");
    start_snapshots();
    start_placement();
}

// Says whether there is any device.
bool start_platform(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_once);
    return loaded;
}

static void leave(void *unused) {
    (void)unused;
    if (forked) return;
    ENTER;
    if (exiting) return;
    tend_lanes();
    wait_for_calls();
    stop_threads();
    wait_for_shadows();
    end_placement();
}

static void leave_at_exit(void) { leave(NULL); }

// No handler takes the lock before the fork, since a driver may fork on a thread that we wait for.
static void enter_child(void) {
    forked = true;
    reset_lock();
    disown_channels();
}

extern int __cxa_thread_atexit_impl(void (*)(void *), void *, void *) __attribute__((weak));
extern void *__dso_handle;

// Our threads must be out of the drivers before those are destroyed. A compiler registers more
// destructors while it builds, and only the main thread's own are sure to run before them all.
void guard_exit(void) {
    static bool is_main_thread_guarded;
    if (!process) {
        process = getpid();
        atexit(leave_at_exit);
        pthread_atfork(NULL, NULL, enter_child);
    }
    if (!is_main_thread_guarded && gettid() == process && __cxa_thread_atexit_impl) {
        is_main_thread_guarded = true;
        __cxa_thread_atexit_impl(leave, NULL, &__dso_handle);
    }
}
