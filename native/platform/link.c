// The connection to the daemon, and the keeper: the thread that listens to it and looks after
// queues that the program has left alone. Without a daemon, work goes on where it is.
//
//   HETSCHED_PLATFORM_DAEMON    the folder of its socket
//   HETSCHED_PLATFORM_NAME      what it calls this program
//   HETSCHED_PLATFORM_TITLE     what tells this run of it from others
//   HETSCHED_PLATFORM_PRIORITY  of this program's requests
//   HETSCHED_PLATFORM_DEADLINE  of those too, on the monotonic clock
#include "platform.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdarg.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

// As the Python clients: a daemon that is silent so long is pinged, and at the third time given up.
#define SILENCE (1500 * MILLISECONDS)
enum { SILENCES = 3 };
#define RETRY (500 * MILLISECONDS)
// Ends that nobody waits for are noticed within this. It only delays freeing their buffers.
#define ROUND (50 * MILLISECONDS)

static int connection = -1, pokes = -1;
static unsigned connections, silences;
static int64_t tried_at, heard_at;
static bool asleep;
static FILE *outbox;
static struct bytes said, inbox;

unsigned link_number(void) { return connections; }

void say(const char *format, ...) {
    if (!outbox && !(outbox = open_memstream(&said.data, &said.size))) abort();
    va_list arguments;
    va_start(arguments, format);
    vfprintf(outbox, format, arguments);
    va_end(arguments);
}

// As a JSON string with a character for each byte, since the text may be in any encoding.
void say_text(const char *text) {
    say("\"");
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (*at == '\n' || *at == '\t')
            fputs(*at == '\n' ? "\\n" : "\\t", outbox);
        else if (*at == '"' || *at == '\\')
            fprintf(outbox, "\\%c", *at);
        else if (*at < ' ' || *at > '~')
            fprintf(outbox, "\\u%04x", *at);
        else
            putc(*at, outbox);
    }
    say("\"");
}

void send_said(void) {
    if (!outbox) return;
    fclose(outbox);
    outbox = NULL;
    for (size_t at = 0; at < said.size && connection >= 0;) {
        ssize_t sent = send(connection, said.data + at, said.size - at, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR) {
            shutdown(connection, SHUT_RDWR); // which the keeper then sees
            break;
        }
        at += MAX(sent, 0);
    }
    free(said.data);
}

// The daemon's messages to us are flat and compact, and no text of theirs has a bare quote.
static const char *field(const char *line, const char *key) {
    size_t length = strlen(key);
    for (const char *at = line; (at = strstr(at + 1, key));)
        if (at[-1] == '"' && at[length] == '"' && at[length + 1] == ':') return at + length + 2;
    return "";
}

static uint64_t number(const char *line, const char *key) {
    return strtoull(field(line, key), NULL, 10);
}

static bool is_type(const char *line, const char *type) {
    const char *own = field(line, "type");
    return *own && !strncmp(own + 1, type, strlen(type)) && own[1 + strlen(type)] == '"';
}

static struct build *build_named_in(const char *line) {
    struct build *build = builds;
    for (uint64_t serial = number(line, "program"); build && build->object.serial != serial;)
        build = build->next;
    return build;
}

// `kernels` has two numbers for each: its own, and its predicted time, or 0 if it is not covered.
static void take_lease(const char *line, int d) {
    int64_t stands = number(line, "stands_ns"), spare = number(line, "spare_ns"),
            until = now() + stands;
    begin_lease(number(line, "id"), d, number(line, "ns"), number(line, "idle_ns"), spare, stands);
    for (char *at = (char *)field(line, "kernels"); (*at == '[' || *at == ',') && at[1] != ']';) {
        uint64_t serial = strtoull(at + 1, &at, 10);
        int64_t time = *at ? strtoll(at + 1, &at, 10) : 0;
        for (struct build *build = builds; build; build = build->next)
            for (struct function *function = build->functions; function; function = function->next)
                if (function->serial == serial)
                    function->on[d].covered_time = MAX(time, spare),
                    function->on[d].covered_until = time ? until : 0;
    }
}

static void take_analysis(const char *line, struct build *build) {
    const char *text = field(line, "name");
    char *name = *text ? strndup(text + 1, strcspn(text + 1, "\"")) : NULL;
    if (!name) return;
    struct function *function = function_of(build, name);
    function->read_only = number(line, "read_only");
    function->steering = number(line, "steering");
    function->analysed_arguments = number(line, "arguments");
    free(name);
}

static void hear(const char *line) {
    uint64_t d = number(line, "device");
    struct build *build = *field(line, "program") ? build_named_in(line) : NULL;
    if (d >= (uint64_t)driver_count) return;
    if (is_type(line, "lease"))
        take_lease(line, d);
    else if (is_type(line, "recall"))
        recall_lease(number(line, "id"), number(line, "ns"), number(line, "idle_ns"));
    else if (is_type(line, "expired"))
        recall_lease(number(line, "id"), 0, 0), say("{\"type\":\"ping\"}\n");
    else if (is_type(line, "analysis") && build)
        take_analysis(line, build);
    else if (is_type(line, "prepare") && build)
        prepare_build(build, d);
    else if (is_type(line, "error"))
        fprintf(stderr, "hetsched: the daemon says %s\n", line);
}

static void lose_link(void) {
    static bool warned;
    if (!warned)
        fputs("hetsched: the daemon is gone. Launches stay where they are until it is back.\n",
              stderr);
    warned = true;
    close(connection);
    connection = -1;
    inbox.size = 0;
    forget_leases();
}

static void listen_to_daemon(void) {
    enum { CHUNK = 1 << 14 };
    if (!(inbox.data = realloc(inbox.data, inbox.size + CHUNK))) abort();
    ssize_t received = recv(connection, inbox.data + inbox.size, CHUNK, MSG_DONTWAIT);
    if (received < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (received <= 0) return lose_link();
    heard_at = now(), silences = 0;
    char *line = inbox.data, *limit = inbox.data + inbox.size + received;
    for (char *end; (end = memchr(line, '\n', limit - line)); line = end + 1) {
        *end = 0;
        if (*line) hear(line);
    }
    memmove(inbox.data, line, inbox.size = limit - line);
}

// Returns when to look again.
static int64_t look_after_queues(void) {
    bool forwarded = false, asking = false;
    for (struct queue *queue = hold(queues), *next; queue; queue = next) {
        flush(queue);
        reap(queue);
        forwarded |= queue->forwarded.first != NULL;
        asking |= queue->request != 0;
        next = hold(queue->next);
        drop(queue);
    }
    int64_t time = now(), next = tend_leases();
    if (!asking) heard_at = time;
    // Silences are counted, not the clock, which also runs while this process is stopped.
    if (time - heard_at >= SILENCE) {
        heard_at = time;
        say("{\"type\":\"ping\"}\n");
        if (++silences >= SILENCES) shutdown(connection, SHUT_RDWR);
    }
    send_said();
    return forwarded || asking || next != INT64_MAX ? MIN(next, time + ROUND) : INT64_MAX;
}

static void *keep(void *unused) {
    for (lock(); !exiting;) {
        int64_t next = look_after_queues(), wait = MAX(next - now(), 0);
        struct pollfd sources[] = {{.fd = pokes, .events = POLLIN},
                                   {.fd = connection, .events = POLLIN}};
        asleep = next == INT64_MAX;
        unlock();
        ppoll(sources, COUNT(sources), next == INT64_MAX ? NULL : &(struct timespec){0, wait},
              NULL);
        if (sources[0].revents) eventfd_read(pokes, &(eventfd_t){0});
        lock();
        if (sources[1].revents && !exiting) listen_to_daemon();
    }
    unlock();
    return unused;
}

// In a forked child, whose copy of the socket would keep a killed parent's leases alive.
void disown_link(void) {
    if (connection >= 0) close(connection);
    connection = -1;
}

// Needs no lock, so drivers' callbacks may call it.
void poke_keeper(void) { eventfd_write(pokes, 1); }

// Starts it, or ends a sleep that has no end of its own.
void wake_keeper(void) {
    if (pokes < 0) {
        if ((pokes = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0) abort();
        start_thread(keep);
    }
    if (asleep) poke_keeper();
    asleep = false;
}

// A socket's path may have only about a hundred bytes, so this goes through the open folder.
static int dial(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct timeval patience = {.tv_sec = SILENCES * SILENCE / (1000 * MILLISECONDS)};
    int folder = open(path, O_PATH | O_CLOEXEC),
        result = folder < 0 ? -1 : socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/socket", folder);
    if (result >= 0 && (setsockopt(result, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) ||
                        connect(result, (struct sockaddr *)&address, sizeof address))) {
        close(result);
        result = -1;
    }
    if (folder >= 0) close(folder);
    return result;
}

// Tries again now and then. A daemon that hangs is tried ever more rarely, since each try is a
// stall.
bool is_linked(void) {
    if (connection >= 0) return true;
    if (tried_at && now() - tried_at < RETRY << MIN(2 * silences, 10)) return false;
    const char *folder = getenv("HETSCHED_PLATFORM_DAEMON");
    tried_at = now();
    if (!folder || (connection = dial(folder)) < 0) return false;
    connections++;
    say("{\"type\":\"hello\",\"version\":1,\"name\":");
    say_text(getenv("HETSCHED_PLATFORM_NAME") ?: program_invocation_short_name);
    say("}\n{\"type\":\"attach\",\"title\":");
    say_text(getenv("HETSCHED_PLATFORM_TITLE") ?: "");
    say(",\"deadline_ns\":%lld", strtoll(getenv("HETSCHED_PLATFORM_DEADLINE") ?: "0", NULL, 10));
    say(",\"priority\":%lld,\"devices\":[",
        strtoll(getenv("HETSCHED_PLATFORM_PRIORITY") ?: "0", NULL, 10));
    EACH_DRIVER(d) say("%s", d ? "," : ""), say_text(drivers[d].key);
    say("]}\n");
    send_said();
    wake_keeper();
    poke_keeper();
    return true;
}
