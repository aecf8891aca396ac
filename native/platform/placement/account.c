// What `hetsched run -v` tells afterwards: the launches on each device, and why any was left out.
//
//   HETSCHED_PLATFORM_COUNT  a file with a number for each device's launches, then one for those
//                            of which it ran pieces. Lines with the reasons are appended to it.
#include "placement.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

static uint64_t unreported[2][MAX_DEVICES], (*counts)[MAX_DEVICES] = unreported;
static const char *account;

// A shared mapping keeps the counts when the program crashes, and adds up its children's.
void start_account(void) {
    const char *path = getenv("HETSCHED_PLATFORM_COUNT");
    int file = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (file < 0) return;
    void *shared = mmap(NULL, sizeof unreported, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (shared != MAP_FAILED) counts = shared, account = copy_of(path);
    close(file);
}

void count_launches(int d, bool as_pieces, int change) {
    __atomic_add_fetch(&counts[as_pieces][d], change, __ATOMIC_RELAXED);
}

// Without a function's name, it is left out for the whole program.
void say_left_out(struct build *build, const char *function, int d, const char *why) {
    enum { MOST_REASONS = 1000 }; // a program may make kernels without end
    static unsigned given;
    LOG("%s is left out for %s, since %s", drivers[d].id, *function ? function : "a program", why);
    if (given++ >= MOST_REASONS) return;
    struct text line = {0};
    print(&line, "{\"type\":\"leftout\",\"program\":%" PRIu64 ",\"device\":%d",
          build->object.serial, d);
    put_string(&line, "name", function);
    put_string(&line, "why", why);
    put(&line, "}\n", 2);
    if (account) append_to_file(account, line.data);
    if (is_linked()) say_program(build), put(&daemon_link.outbox, line.data, line.size);
    discard(&line);
}
