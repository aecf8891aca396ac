// Questions for the planner: a Python process of this program's own, started at the first of them.
// A second run finds the answers on disk, and seldom needs one.
#include "programs.h"

#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THEIR_SOCKET = 3 };
enum { MOST_FAILURES = 3 }; // planners that ended with a question open, before none is started

struct gathering {
    struct node node;
    uint64_t id;
    bool is_over;
    struct text recipe;
};

YIELDS static void hear(const struct record *record);
LOCKED static void lost(void);

static struct channel channel GUARDED = {.socket = -1, .hear = hear, .lost = lost};
static unsigned connections GUARDED, failures GUARDED;
static struct node gatherings GUARDED;

// The script starts it in the background, so that the program has no child that it did not make.
UNLOCKED static void spawn(void *number) {
    int socket = (intptr_t)number;
    struct text script = {0};
    print(&script, "%s/planner", setup_folder);
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, socket, THEIR_SOCKET);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
    pid_t shell;
    if (!posix_spawn(&shell, "/bin/sh", &actions, &attributes, (char *[]){"sh", script.data, NULL},
                     environ))
        waitpid(shell, NULL, 0);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    close(socket);
    discard(&script);
}

LOCKED static bool is_running(void) {
    int ends[2];
    if (channel.socket >= 0) return true;
    if (failures >= MOST_FAILURES || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return false;
    LOG("the planner is started");
    connections++;
    open_channel(&channel, ends[0]);
    after_unlock(spawn, (void *)(intptr_t)ends[1]);
    return true;
}

LOCKED static void end_line(void) {
    put(&channel.outbox, "}\n", 2);
    send_outbox(&channel);
}

LOCKED static void end_planning(struct build *build) {
    build->open_questions = 0;
    EACH(function, struct function, node, &build->functions) function->is_planning = false;
}

static void lost(void) {
    bool was_asked = !is_empty(&gatherings);
    EACH(gathering, struct gathering, node, &gatherings) gathering->is_over = true;
    EACH(build, struct build, node, &builds) {
        if (build->analysis == ASKED) was_asked = true, give_up_analysis(build);
        end_planning(build);
    }
    if (was_asked && !failures++)
        warn("the planner has failed, so some kernels stay on one device. See %s/log.",
             setup_folder);
    announce_change();
}

LOCKED static void take_gathered(const struct gathered_record *gathered) {
    EACH(gathering, struct gathering, node, &gatherings) {
        if (gathering->id != gathered->id || gathering->is_over) continue;
        gathering->is_over = true;
        if (gathered->succeeded) {
            put_word(&gathering->recipe, TEXT_OF(gathered, options));
            put_word(&gathering->recipe, TEXT_OF(gathered, source));
        }
    }
    announce_change();
}

static void hear(const struct record *record) {
    if (record->kind == GATHERED_RECORD) take_gathered((const void *)record);
    if (record->kind != READY_RECORD) return;
    struct build *build = hold(enrolled_as(BUILD, ((const struct ready_record *)record)->program));
    if (!build) return;
    read_findings(build);
    give_up_analysis(build);
    if (build->open_questions && !--build->open_questions) end_planning(build);
    LOG("the planner has answered for program %" PRIu64, build->object.serial);
    drop(build);
}

// Puts the headers into a source, and says whether that could be done.
bool gather(struct text *recipe) {
    if (exiting || !is_running()) return false;
    struct gathering gathering = {.id = new_serial()};
    char *folder = getcwd(NULL, 0);
    print(&channel.outbox, "{\"type\":\"gather\",\"id\":%" PRIu64, gathering.id);
    put_bytes(&channel.outbox, "recipe", *recipe);
    put_string(&channel.outbox, "folder", folder ?: "/");
    free(folder);
    end_line();
    append(&gatherings, &gathering.node);
    while (!gathering.is_over && !exiting) wait_for_change();
    detach(&gathering.node);
    if (!gathering.recipe.data) return false;
    struct text whole = new_recipe(recipe->data, gathering.recipe.data, 1);
    put_word(&whole, next_word(gathering.recipe.data));
    discard(&gathering.recipe), discard(recipe);
    *recipe = whole;
    return true;
}

LOCKED static bool tell_of(struct build *build) {
    if (!is_running()) return false;
    if (build->told_planner == connections) return true;
    build->told_planner = connections, build->open_questions++;
    print(&channel.outbox, "{\"type\":\"program\",\"id\":%" PRIu64, build->object.serial);
    print(&channel.outbox, ",\"opened\":%" PRIu64, open_devices());
    print(&channel.outbox, ",\"build_ns\":%" PRId64, build->times[build->first]);
    put_string(&channel.outbox, "digest", build->digest);
    put_bytes(&channel.outbox, "recipe", build->recipe);
    end_line();
    return true;
}

void ask_for_analysis(struct build *build) {
    if (build->analysis == UNASKED && !exiting && tell_of(build))
        build->analysis = ASKED;
    else if (build->analysis == UNASKED || exiting)
        give_up_analysis(build);
}

// The members that describe a launch to the planner.
void put_launch(struct text *json, const struct function *function, const struct sizes *sizes,
                const uint64_t *values) {
    put_string(json, "kernel", function->name);
    put_numbers(json, "global_size", sizes->global, sizes->dimensions);
    put_numbers(json, "local_size", sizes->local, sizes->local[0] ? sizes->dimensions : 0);
    put_numbers(json, "offset", sizes->offset, sizes->dimensions);
    put_numbers(json, "values", values, function->argument_count);
    put_numbers(json, "required_size", function->required_group, 3);
    print(json, ",\"largest_group\":%zu", function->largest_group);
}

// A tuned form is checked on a `capture` of the launch's arguments, which the planner deletes.
void ask_for_plan(struct function *function, const struct sizes *sizes, const uint64_t *values,
                  const char *capture) {
    if (!tell_of(function->build)) return (void)unlink(capture);
    LOG("a plan is asked for %s", function->name);
    function->is_planning = true, function->unplanned_time = 0, function->unrepaid_plans++;
    function->build->open_questions++;
    print(&channel.outbox, "{\"type\":\"launch\",\"program\":%" PRIu64 ",\"opened\":%" PRIu64,
          function->build->object.serial, open_devices());
    put_launch(&channel.outbox, function, sizes, values);
    put_string(&channel.outbox, "capture", capture);
    end_line();
}
