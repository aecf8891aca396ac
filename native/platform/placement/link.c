// The connection to the daemon.
//
//   HETSCHED_PLATFORM_NAME      what it calls this program
//   HETSCHED_PLATFORM_TITLE     what tells this run of it from others
//   HETSCHED_PLATFORM_PRIORITY  of this program's requests
//   HETSCHED_PLATFORM_DEADLINE  of those too, on the monotonic clock
#include "placement.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

// As the Python clients: a daemon that is silent so long is pinged, and at the third time given up.
#define SILENCE (1500 * MILLISECONDS)
enum { SILENCES = 3 };
#define RETRY (500 * MILLISECONDS)
// A device is free for a probe when the daemon says so, and for about a lease's length afterwards.
#define PROBE_STANDS (1000 * MILLISECONDS)

LOCKED static void hear(const struct record *record);
LOCKED static void lost(void);

struct channel daemon_link = {.socket = -1, .hear = hear, .lost = lost};
unsigned link_number;

static unsigned silences GUARDED;
static int64_t tried_at GUARDED, heard_at GUARDED;
static bool needs_device GUARDED; // for no program in particular

LOCKED static void take_times(const struct times_record *record) {
    struct shape *shape = enrolled_as(SHAPE, record->shape);
    for (uint64_t d = 0; shape && d < MIN(record->ns.length, (uint64_t)driver_count); d++) {
        int64_t time = MIN(LIST_OF(record, ns)[d], (uint64_t)UNKNOWN_TIME);
        if (time && !(shape->timed & BIT(d))) shape->times[d] = time;
    }
}

LOCKED static void take_probe(const struct probe_record *record) {
    struct shape *shape = enrolled_as(SHAPE, record->shape);
    uint64_t device = record->device < MAX_DEVICES ? BIT(record->device) & loaded : 0;
    if (!shape) return;
    *(record->on_copies ? &shape->to_probe : &shape->to_dare) |= device;
    if (record->may_be_whole) shape->to_probe_whole |= device;
    shape->probe_until = now() + PROBE_STANDS;
}

LOCKED static void take_preparation(const struct prepare_record *record) {
    struct build *build = enrolled_as(BUILD, record->program);
    if (record->device >= MAX_DEVICES || !(loaded & BIT(record->device))) return;
    LOG("the daemon grants %s for program %" PRIu64, drivers[record->device].id, record->program);
    drivers[record->device].is_granted = true, needs_device = false;
    if (build) prepare(build, record->device);
    announce_change();
}

static void hear(const struct record *record) {
    const struct notice_record *notice = (const void *)record;
    heard_at = now(), silences = 0;
    switch (record->kind) {
    case LEASE_RECORD: return take_lease((const void *)record);
    case HELP_RECORD: return take_help((const void *)record);
    case RECALL_RECORD: return recall((const void *)record);
    case TIMES_RECORD: return take_times((const void *)record);
    case PROBE_RECORD: return take_probe((const void *)record);
    case PREPARE_RECORD: return take_preparation((const void *)record);
    case NOTICE_RECORD:
        if (notice->text.length) warn("the daemon says: %s", TEXT_OF(notice, text));
    }
}

static void lost(void) {
    static bool has_warned;
    if (!has_warned) warn("the daemon is gone. Launches stay where they are until it is back.");
    has_warned = true, needs_device = false, tried_at = now();
    forget_leases();
    forget_needs();
}

// A socket's path may have only about a hundred bytes, so this goes through the open folder.
static int dial(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int folder = open(path, O_PATH | O_CLOEXEC);
    int result = folder < 0 ? -1 : socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/socket", folder);
    if (result >= 0 && connect(result, (struct sockaddr *)&address, sizeof address)) {
        close(result);
        result = -1;
    }
    if (folder >= 0) close(folder);
    return result;
}

static long long number_in(const char *variable) { return strtoll(getenv(variable) ?: "", 0, 10); }

LOCKED static void attach(void) {
    struct text *out = &daemon_link.outbox;
    SAY("{\"type\":\"attach\",\"deadline_ns\":%lld,\"priority\":%lld",
        number_in("HETSCHED_PLATFORM_DEADLINE"), number_in("HETSCHED_PLATFORM_PRIORITY"));
    put_string(out, "name", getenv("HETSCHED_PLATFORM_NAME") ?: program_invocation_short_name);
    put_string(out, "title", getenv("HETSCHED_PLATFORM_TITLE") ?: "");
    SAY(",\"may_split\":%s,\"seats\":[", may_split_launches ? "true" : "false");
    for (int d = 0; d < driver_count; d++) {
        // The program's own variables may have changed these, and with them its times.
        const struct driver *driver = &drivers[d];
        SAY("%s{\"threads\":%u", d ? "," : "",
            MIN(driver->compute_units, (cl_uint)CPU_COUNT(&driver->cores)));
        put_string(out, "key", loaded & BIT(d) ? TEXT_OF(driver->record, key) : "");
        SAY("}");
    }
    SAY("]}\n");
    send_outbox(&daemon_link);
}

// Tries again now and then. A daemon that hangs is tried ever more rarely, since each try is a
// stall.
bool is_linked(void) {
    if (daemon_link.socket >= 0) return true;
    if (rotation || exiting || (tried_at && now() - tried_at < RETRY << MIN(2 * silences, 10)))
        return false;
    int socket = dial(TEXT_OF(setup, daemon));
    heard_at = tried_at = now();
    if (socket < 0) return false;
    link_number++;
    open_channel(&daemon_link, socket);
    attach();
    return true;
}

LOCKED static void need_for(struct build *build, uint64_t devices) {
    int nearest = first_of((devices & gpus) ?: devices, latest_device);
    bool is_settled = !(devices & (devices - 1)) && drivers[nearest].is_granted;
    if (is_settled || exiting || !is_linked()) {
        drivers[nearest].is_granted = true;
        return build ? prepare(build, nearest) : announce_change();
    }
    if (build) say_program(build);
    SAY("{\"type\":\"need\",\"program\":%" PRIu64 ",\"devices\":%" PRIu64 ",\"latest\":%d}\n",
        build ? build->object.serial : 0, devices, latest_device);
    send_outbox(&daemon_link);
    poke_listener();
}

LOCKED static void need_any(uint64_t devices) {
    if (!needs_device) need_for(NULL, devices);
    needs_device = daemon_link.socket >= 0 && !exiting;
}

// The listener's round.
int64_t tend_placement(void) {
    static bool was_asking;
    int64_t next = tend_lanes();
    next = MIN(next, tend_leases());
    bool is_asking = needs_device || !is_empty(&asking);
    EACH(build, struct build, node, &builds) is_asking |= build->is_needed;
    if (!was_asking) heard_at = now();
    if (!(was_asking = is_asking)) return next;
    // Silences are counted, not the clock, which also runs while this process is stopped.
    if (now() - heard_at >= SILENCE) {
        heard_at = now();
        SAY("{\"type\":\"ping\"}\n");
        if (++silences >= SILENCES) shutdown(daemon_link.socket, SHUT_RDWR);
    }
    return MIN(next, heard_at + SILENCE);
}

// At the exit, when our threads have stopped.
void end_placement(void) {
    tend_lanes();
    end_leases();
    forget_leases();
    forget_needs();
    drain_channels();
}

void start_placement(void) {
    placer = (struct placer){place,    helpers_of,          launch_began, launch_ended,
                             note_run, give_up_reservation, need_any};
    overseer = (struct overseer){need_for, say_built, say_analysed, say_left_out};
    duties = (struct duties){pump, tend_placement};
    start_account();
}
