// The background threads, whose number depends on the devices alone, and their end at the exit.
#include "base.h"

#include <signal.h>

struct task {
    struct node node;
    void (*run)(void *);
    void *data;
};

struct duties duties;
bool exiting;
unsigned active_threads;

// The program's signals are for its own threads.
void start_thread(void *(*run)(void *), void *data) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, run, data)) {
        fputs("hetsched: cannot start a thread. Raise the limit on processes.\n", stderr);
        abort();
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_setname_np(thread, "hetsched");
    pthread_detach(thread);
}

// Runs the worker's next task on this thread, if it has one.
bool run_posted(struct worker *worker) {
    struct task *task = FIRST(&worker->tasks, struct task, node);
    if (!task) return false;
    detach(&task->node);
    task->run(task->data);
    free(task);
    worker->unfinished--;
    return true;
}

static void *work(void *address) {
    struct worker *worker = address;
    for (lock(); !exiting;) {
        if (is_empty(&worker->tasks)) {
            wait_on(&worker->offered);
        } else if (worker->runs_foreign_code) {
            run_posted(worker);
        } else {
            active_threads++;
            run_posted(worker);
            if (!exiting) duties.after_task();
            run_deferred();
            if (!--active_threads && exiting) announce_change();
        }
    }
    unlock();
    return NULL;
}

// The task is called with the lock held, and may yield.
void post(struct worker *worker, void (*run)(void *), void *data) {
    struct task *task = allocate(sizeof *task);
    *task = (struct task){.run = run, .data = data};
    append(&worker->tasks, &task->node);
    worker->unfinished++;
    if (!worker->has_started && !exiting) start_thread(work, worker);
    worker->has_started = true;
    pthread_cond_signal(&worker->offered);
}

// From now on, a thread that waits does the work itself.
void stop_threads(void) {
    exiting = true;
    announce_change();
    while (active_threads) wait_for_change();
}
