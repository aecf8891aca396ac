// The lock, the background threads, and their end when the program exits.
#include "platform.h"

#include <signal.h>
#include <time.h>
#include <unistd.h>

struct task {
    struct task *next;
    void (*run)(void *);
    void *data;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER, offered = PTHREAD_COND_INITIALIZER;
static struct task *tasks;
static unsigned idle_threads, unfinished_tasks;
static struct call *calls, **calls_end = &calls;
static bool calling;
static pid_t process;
bool exiting, forked;

enum { CALLBACK_PATIENCE = 1000 }; // milliseconds that the exit waits for callbacks that are due

void lock(void) { pthread_mutex_lock(&mutex); }
void unlock(void) { pthread_mutex_unlock(&mutex); }
void wait_for_change(void) { pthread_cond_wait(&changed, &mutex); }
void announce_change(void) { pthread_cond_broadcast(&changed); }

void unlock_at_exit(int *scope) {
    (void)scope;
    unlock();
}

int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000 * MILLISECONDS + time.tv_nsec;
}

// The program's signals are for its own threads.
void start_thread(void *(*run)(void *)) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, run, NULL)) {
        fputs("hetsched: cannot start a thread. Raise the limit on processes.\n", stderr);
        abort();
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_setname_np(thread, "hetsched");
    pthread_detach(thread);
}

static void *take_tasks(void *unused) {
    for (lock();; idle_threads++) {
        while (!tasks) pthread_cond_wait(&offered, &mutex);
        struct task task = *tasks;
        free(tasks);
        tasks = task.next;
        task.run(task.data);
        if (!--unfinished_tasks && exiting) announce_change();
    }
    return unused;
}

// The task begins at once, with the lock held, and may block.
void in_background(void (*run)(void *), void *data) {
    struct task *task = allocate(sizeof *task);
    *task = (struct task){tasks, run, data};
    tasks = task;
    unfinished_tasks++;
    if (!idle_threads) return start_thread(take_tasks);
    idle_threads--;
    pthread_cond_signal(&offered);
}

static void make_calls(void *unused) {
    (void)unused;
    unfinished_tasks--; // the exit cannot wait for the program's code, which may be what exits
    for (struct call *call; (call = calls) && !exiting; free(call)) {
        if (!(calls = call->next)) calls_end = &calls;
        unlock();
        if (call->for_event)
            ((void (*)(handle, cl_int, void *))call->function)(call->subject, call->status,
                                                               call->data);
        else
            ((void (*)(handle, void *))call->function)(call->subject, call->data);
        lock();
        if (call->for_event) drop(call->subject);
    }
    calling = false;
    unfinished_tasks++;
    if (exiting) announce_change();
}

// Callbacks run in order on a thread of ours, so none runs under a lock that the program holds.
void call_back(struct call *call) {
    call->next = NULL;
    *calls_end = call;
    calls_end = &call->next;
    if (!calling) in_background(make_calls, NULL);
    calling = true;
}

static void reap_all(void) {
    for (struct queue *queue = hold(queues), *next; queue; queue = next) {
        reap(queue);
        next = hold(queue->next);
        drop(queue);
    }
}

static void leave(void *unused) {
    (void)unused;
    if (forked) return;
    LOCKED;
    if (exiting) return;
    reap_all();
    for (int waited = 0; calling && waited < CALLBACK_PATIENCE; waited++) {
        unlock();
        usleep(MILLISECONDS / MICROSECONDS);
        lock();
    }
    exiting = true;
    announce_change();
    while (unfinished_tasks) wait_for_change();
    reap_all();
    end_leases();
}

// Another thread may have held the lock. No handler takes it before the fork, since a driver may
// fork while it is called under that lock.
static void enter_child(void) {
    forked = true;
    pthread_mutex_init(&mutex, NULL);
    disown_link();
}

static void leave_at_exit(void) { leave(NULL); }

extern int __cxa_thread_atexit_impl(void (*)(void *), void *, void *) __attribute__((weak));
extern void *__dso_handle;

// Our threads must be out of the drivers before those are destroyed. A compiler registers more
// destructors while it builds, and only the main thread's own are sure to run before them all.
void guard_exit(void) {
    static bool main_thread_guarded;
    if (!process) {
        process = getpid();
        atexit(leave_at_exit);
        pthread_atfork(NULL, NULL, enter_child);
    }
    if (!main_thread_guarded && gettid() == process && __cxa_thread_atexit_impl) {
        main_thread_guarded = true;
        __cxa_thread_atexit_impl(leave, NULL, &__dso_handle);
    }
}
