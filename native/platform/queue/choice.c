// The device for each command, among those that its queue holds.
#include "queue.h"

// So much of a queue's work is put in a driver's. What is there can be neither moved nor recalled.
#define HORIZON (10 * MILLISECONDS)
// However short they are thought to be: this bounds the harm when they turn out long.
enum { MOST_FORWARDED = 512 };

// The one device of all the kernels that may not move, since they may depend on each other's ways.
static int anchor GUARDED = NOWHERE;

LOCKED static bool is_misaligned(const struct command *command, size_t alignment) {
    for (cl_uint i = 0; i < command->use_count; i++) {
        const struct memory *memory = command->uses[i].memory;
        if (memory->root->in_place && (uintptr_t)memory->host % (alignment ?: 1)) return true;
    }
    return false;
}

LOCKED static bool is_fixed(const struct function *function) {
    const struct function_record *facts = facts_of(function);
    return !facts || facts->why_fixed.length;
}

void note_anchor(const struct command *command) {
    struct function *function = command->launch.function;
    if (function->anchor == NOWHERE || !is_fixed(function)) function->anchor = command->device;
    if (anchor == NOWHERE && is_fixed(function)) anchor = command->device;
}

// A kernel may count on a warp running in step, so it takes a GPU if it can have one.
LOCKED static uint64_t anchored(const struct function *function, uint64_t eligible) {
    if (function->anchor != NOWHERE && eligible & BIT(function->anchor))
        return BIT(function->anchor);
    if (anchor != NOWHERE && eligible & BIT(anchor)) return BIT(anchor);
    eligible &= working_devices();
    return eligible & gpus ?: eligible;
}

LOCKED static uint64_t uncrowded(const struct command *command, uint64_t devices) {
    uint64_t roomy = devices;
    EACH_OF(d, devices & ~command->refused) {
        if (is_crowded(d, SIZE_MAX) && is_crowded(d, bytes_to_allocate(command, d)))
            roomy &= ~BIT(d);
    }
    return roomy ?: devices;
}

// Where a launch could run once its program is built there.
LOCKED static uint64_t possible_devices(struct command *command) {
    struct function *function = command->launch.function;
    const struct build *build = function->build;
    const struct function_record *facts = facts_of(function);
    uint64_t devices = build->allowed & ~build->failed, holding = devices;
    for (cl_uint i = 0; i < command->use_count; i++) holding &= command->uses[i].memory->able;
    leave_out(function, devices & ~holding, "it lacks the format of an image");
    devices = holding & ~command->launch.shape->refused;
    if (build->findings)
        leave_out(function, loaded & ~build->allowed, TEXT_OF(build->findings, why_barred));
    uint64_t kept = devices;
    if (is_fixed(function)) {
        kept = anchored(function, devices);
        if (facts && !(kept & (kept - 1)))
            leave_out(function, devices & ~kept, TEXT_OF(facts, why_fixed));
    } else if (is_misaligned(command, facts->alignment)) {
        // A CPU runtime may crash on it, so no second one is tried.
        EACH_OF(d, devices) kept &= drivers[d].in_place_alignment ? ~BIT(d) : kept;
        kept = kept ?: anchored(function, devices);
        leave_out(function, devices & ~kept, "its host memory is not aligned for its types");
    }
    return uncrowded(command, kept & working_devices() & ~command->refused);
}

// Where it can run now. If nowhere, this asks for what could change that, and says whether it has.
uint64_t able_devices(struct command *command, bool *may_grow) {
    struct function *function = command->launch.function;
    struct build *build = function->build;
    ask_for_analysis(build);
    uint64_t possible = possible_devices(command), able = possible & build->built;
    bool is_unread = !facts_of(function);
    if (rotation && is_unread) able = 0;
    EACH_OF(d, rotation && !is_unread ? possible & ~build->built : 0) prepare(build, d), able = 0;
    // A driver that has called its arguments invalid is believed.
    *may_grow = !able && command->setback > CL_INVALID_VALUE && (is_unread || possible);
    if (*may_grow && !is_unread) need(build, possible);
    return able;
}

int64_t estimate_on(const struct launch *launch, int d) {
    return MIN(launch->shape->times[d] ?: UNKNOWN_TIME, UNKNOWN_TIME);
}

LOCKED static size_t bytes_to_bring(const struct command *command, int d) {
    size_t bytes = 0;
    for (cl_uint i = 0; i < command->use_count; i++) bytes += missing_bytes(&command->uses[i], d);
    return bytes;
}

// Where it would end first. `ahead` is what the commands that wait before it will take on each.
// The daemon has weighed the copies to the lead already, and those to a helper must also come back.
LOCKED static int earliest(struct command *command, int lead, uint64_t helpers,
                           const int64_t *ahead) {
    const struct launch *launch = &command->launch;
    int last = command->queue->last_device, best = lead;
    if (!launch->shape->times[lead]) return lead;
    if (launch->shape->times[lead] < WORTH_SHARING)
        return last != NOWHERE && helpers & BIT(last) && estimate_on(launch, last) < WORTH_SHARING
                   ? last
                   : lead;
    uint64_t followed = devices_followed(command);
    int64_t least = NEVER;
    EACH_OF(d, BIT(lead) | helpers) {
        int64_t wait = wait_on_device(d) + ahead[d];
        EACH_OF(other, followed & ~BIT(d) & (BIT(lead) | helpers))
        wait = MAX(wait, wait_on_device(other) + ahead[other] + WORTH_SHARING);
        if (followed & BIT(HOST)) wait = MAX(wait, wait_on_device(lead) + ahead[lead]);
        if (d != lead) wait += 2 * moving_time(bytes_to_bring(command, d), d) + WORTH_SHARING / 2;
        int64_t end = wait + estimate_on(launch, d);
        if (end < least) least = end, best = d;
    }
    return best;
}

// If so, the queue goes on when half of what it has there is done.
LOCKED static bool is_full(struct queue *queue, int d) {
    const struct track *track = &queue->on[d];
    if (track->launches < MOST_FORWARDED && (track->backlog < HORIZON || track->launches < 2))
        return false;
    unsigned passed = 0;
    EACH(command, struct command, node, &queue->commands) {
        if (command->state != WAITING && command->state != DONE && command->device == d &&
            is_launch(command) && ++passed >= track->launches / 2)
            return mind(command), true;
    }
    return true;
}

LOCKED static bool is_blocked(struct command *command, int d) {
    struct command *obstacle = obstacle_on(command, d);
    if (obstacle) mind(obstacle);
    return obstacle;
}

bool try_launch(struct command *command, bool is_first, int64_t *ahead) {
    struct queue *queue = command->queue;
    struct launch *launch = &command->launch;
    if (launch->role == SHADOW) {
        if (command->refused) return finish(command, command->setback), true;
        return !exiting && !is_blocked(command, queue->placed) && start(command, queue->placed);
    }
    if (queue->split) return false;
    bool may_grow;
    int lead;
    uint64_t able = able_devices(command, &may_grow);
    if (!able && !may_grow) return finish(command, command->setback ?: CL_INVALID_OPERATION), true;
    if (!able) return placer.gave_up(queue), false;
    find_plan_for(command);
    if (rotation == IN_PIECES && launch->function->is_planning && !exiting) return false;
    if (!placer.place(command, able, is_first, &lead)) return false;
    uint64_t helpers = (queue->helpers = placer.helpers(queue)) & able & ~BIT(lead);
    EACH_OF(d, helpers) helpers &= has_shadow(d) ? ~BIT(d) : helpers;
    if (is_first && examine(command)) return true;
    uint64_t team = team_for(command, lead, helpers);
    if (team && (!is_first || is_blocked(command, HOST))) return false;
    if (team) return begin_split(command, lead, team), true;
    int d = helpers && !rotation ? earliest(command, lead, helpers, ahead) : lead;
    ahead[d] += estimate_on(launch, d);
    return !is_full(queue, d) && !is_blocked(command, d) && choose_form(command, d) &&
           start(command, d);
}

// The one device on which the queue has all its commands that are at work.
LOCKED static int streaming_device(const struct queue *queue) {
    int d = queue->last_device;
    return d != NOWHERE && queue->at_work && queue->on[d].forwarded == queue->at_work ? d : NOWHERE;
}

// Other commands than launches need no lease. They go behind what they must follow, or else to
// their data. The host does without a device whatever it can do as well.
LOCKED static int device_for(struct command *command, uint64_t able) {
    struct queue *queue = command->queue;
    if (!command->action->forward) return HOST;
    int behind = streaming_device(queue);
    if (queue->helpers && command->action == &TRANSFER) {
        uint64_t followed = devices_followed(command);
        behind =
            followed & (followed - 1) || followed & BIT(HOST) ? NOWHERE : first_of(followed, 0);
    }
    uint64_t near = 0;
    EACH_OF(d, able) near |= bytes_to_bring(command, d) ? 0 : BIT(d);
    if (behind != NOWHERE && near & BIT(behind)) return behind;
    if (command->action == &MARKER) return HOST;
    int usual = queue->last_device != NOWHERE ? queue->last_device : latest_device;
    if (!command->action->on_host) return first_of(near ?: able, usual);
    if (bytes_to_bring(command, HOST)) return near ? first_of(near, usual) : HOST;
    const struct memory *target = command->transfer.to.memory;
    bool suits = usual != NOWHERE && near & BIT(usual) && !queue->helpers && target;
    return suits && copy_for(target, usual) != HOST ? usual : HOST;
}

bool try_transfer(struct command *command) {
    uint64_t able = working_devices() & ~command->refused, granted = 0;
    for (cl_uint i = 0; i < command->use_count; i++) able &= command->uses[i].memory->able;
    if (command->action != &IMAGE_FILL) {
        able &= open_devices();
        EACH_OF(d, able) {
            if (is_crowded(d, SIZE_MAX) && is_crowded(d, bytes_to_allocate(command, d)))
                able &= ~BIT(d);
        }
    } else {
        EACH_OF(d, able) granted |= drivers[d].is_granted ? BIT(d) : 0;
        if (able && !granted) return placer.need(able), false;
        able = (granted & open_devices()) ?: granted;
    }
    int d = device_for(command, able);
    if (d == NOWHERE || command->refused & BIT(d))
        return finish(command, command->setback ?: CL_OUT_OF_RESOURCES), true;
    return !is_blocked(command, d) && start(command, d);
}
