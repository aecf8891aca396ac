// The program's callbacks. They run in order on a thread of their own, so none runs under a lock
// that the program holds, and one that blocks holds up no command.
#include "base.h"

#include <unistd.h>

enum { EXIT_PATIENCE = 1000 }; // milliseconds that the exit waits for callbacks that are due

static struct worker caller GUARDED = {.runs_foreign_code = true};

struct call *new_call(enum kind kind, void (*function)(void), void *subject, void *data,
                      const char *text) {
    struct call *call = allocate(sizeof *call + strlen(text) + 1);
    *call = (struct call){.kind = kind, .function = function, .subject = subject, .data = data};
    strcpy(call->text, text);
    return call;
}

YIELDS static void make_call(void *address) {
    struct call *call = address;
    unlock();
    if (call->kind == EVENT)
        ((event_callback)call->function)(call->subject, call->status, call->data);
    else if (call->kind == MEMORY)
        ((memory_callback)call->function)(call->subject, call->data);
    else
        ((context_callback)call->function)(call->text, NULL, 0, call->data);
    lock();
    if (call->kind != MEMORY && !exiting) drop(call->subject);
    free(call);
    run_deferred(); // it may call a driver, so the exit must wait for it too
}

// Takes over the call, and a reference to its subject unless that is a memory object, which is
// gone.
void call_back(struct call *call) { post(&caller, make_call, call); }

void wait_for_calls(void) {
    for (int waited = 0; caller.unfinished && waited < EXIT_PATIENCE; waited++) {
        unlock();
        usleep(MILLISECONDS / MICROSECONDS);
        lock();
    }
}
