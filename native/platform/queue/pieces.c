// Splitting a launch. Each piece is a command of its own, which uses only the bytes that its slabs
// can reach, so the rules for all commands keep it right.
//
// Each device has a segment of the slabs, in proportion to its speed. It takes most of what it
// should still do at once, and when its own is empty it goes on at the far end of another's.
#include "queue.h"

// What a split costs beyond its work, and the shortest piece that is cut off from a longer one.
#define OVERHEAD (WORTH_SHARING / 3)
#define SHORT_PIECE (2 * MILLISECONDS)
// A helper can be recalled only between pieces, and a wrong share is mended only there.
#define LONG_PIECE (60 * MILLISECONDS)
// A launch so long is cut even while it has no helper, if one is getting ready.
#define LONG_LAUNCH (150 * MILLISECONDS)

// Where data stays put, the cut moves once it has lost this share of a launch beyond DRIFT. Moving
// it moves data, and one launch's times are noisy.
static const double MOST_DRIFT = 0.5;
// The rest are as in core/splitting.py, which gives the reasons.
static const double WORTHWHILE = 0.95, WEIGHT = 0.25, DRIFT = 1.08;
static const double MOST_CREDIT = 3, MOST_DEBT = 0.5, WORST_LOSS = 0.2;
enum { FIRST_REST = 16 };

bool may_split_launches;

struct slabs {
    int64_t first, past;
};

struct split {
    int lead;
    bool is_settled; // the devices have copies of their own, so moving the cut moves data
    bool is_fair;    // it has had its whole team from the start, and no compiler beside it
    uint64_t refused;
    cl_int refusal, error;
    struct slabs segments[2 * MAX_DEVICES]; // then the pieces that devices have refused
    struct member {
        struct command *piece;
        double pace; // for each slab; 0 until it is known
        int64_t due, slabs, time, moving_time, start, end;
        size_t moved_bytes;
    } on[MAX_DEVICES];
};

static int64_t length_of(struct slabs slabs) { return slabs.past - slabs.first; }

static __int128 floor_of(__int128 number, int64_t scale) {
    return number / scale - (number % scale < 0);
}

// The hull of what those slabs may write, or else touch, in the memory object at that position.
LOCKED static struct range reach_of(const struct command *launch, cl_uint position,
                                    int64_t first_slab, int64_t slabs, bool writes) {
    const struct plan_record *record = launch->launch.plan->record;
    const struct memory *memory = (void *)launch->launch.arguments[position].object;
    const struct access *accesses = (const void *)LIST_OF(record, accesses);
    __int128 begin = memory->size, end = 0;
    for (size_t i = 0; i < record->accesses.length * sizeof(uint64_t) / sizeof *accesses; i++) {
        struct access a = accesses[i];
        int64_t first = MAX(a.first, first_slab), last = MIN(a.last, first_slab + slabs - 1);
        if (a.position != ANY_ARGUMENT && a.position != position) continue;
        if (first > last || (writes && !a.writes)) continue;
        // An image's accesses count rows.
        __int128 unit = !is_image(memory) ? 1 : memory->row_pitch;
        if (is_image(memory) && memory->description.image_type != CL_MEM_OBJECT_IMAGE2D) {
            begin = 0, end = memory->size;
            continue;
        }
        __int128 near = (__int128)a.stride * first, far = (__int128)a.stride * last;
        __int128 low = floor_of(MIN(near, far) + a.low, a.scale);
        __int128 past = floor_of(MAX(near, far) + a.high, a.scale) + 1;
        low = MIN(MAX(low, 0), (__int128)memory->size),
        past = MIN(MAX(past, 0), (__int128)memory->size);
        // A sampler clamps a row that is out of the image to the nearest.
        if (is_image(memory)) low = MIN(low, (__int128)memory->extent[1] - 1), past = MAX(past, 1);
        begin = MIN(begin, low * unit), end = MAX(end, past * unit);
    }
    end = MIN(end, (__int128)memory->size);
    return begin < end ? range_of(memory, begin, end) : (struct range){0, 0};
}

LOCKED static bool is_filled(const struct command *launch, cl_uint position, size_t size) {
    const struct plan_record *record = launch->launch.plan->record;
    const struct access *accesses = (const void *)LIST_OF(record, accesses);
    for (size_t i = 0; i < record->accesses.length * sizeof(uint64_t) / sizeof *accesses; i++)
        if (accesses[i].position == position && (size_t)accesses[i].fills == size) return true;
    return false;
}

// Runs the statement for each memory argument, with its position and the whole launch's use of it.
#define EACH_USE(command, position, own)                                                           \
    const struct use *own = (command)->uses - 1;                                                   \
    for (cl_uint position = 0; position < (command)->launch.function->argument_count; position++)  \
        if (is((command)->launch.arguments[position].object, MEMORY) && ++own)

LOCKED static double whole_time_on(const struct shape *shape, int d) {
    return shape->splits.times[d] ?: shape->times[d];
}

// In the order of the devices. Where data stays put, the cut moves only when it is far from right.
// Gives what the cut will have lost after this launch.
LOCKED static double share_out(const struct command *command, uint64_t team, bool is_settled,
                               struct slabs *segments) {
    const struct shape *shape = command->launch.shape;
    int64_t slabs = command->launch.plan->record->slabs, kept = 0, at = 0;
    double rates[MAX_DEVICES] = {0}, total = 0, old_end = 0, sum = 0;
    EACH_OF(d, team) {
        double time = whole_time_on(shape, d);
        total += rates[d] = rotation ? 1 : time ? 1 / time : 0;
        kept += shape->splits.shares[d];
        old_end = MAX(old_end, time * shape->splits.shares[d] / slabs);
    }
    double drift = MAX(shape->splits.drift + old_end * total - DRIFT, 0);
    bool keeps = is_settled && kept == slabs && drift <= MOST_DRIFT;
    EACH_OF(d, team) {
        int64_t past =
            keeps ? at + shape->splits.shares[d] : slabs * ((sum += rates[d]) / total) + 0.5;
        segments[d] = (struct slabs){at, team >> d == 1 ? slabs : MIN(past, slabs)};
        at = segments[d].past;
    }
    return keeps ? drift : 0;
}

LOCKED static bool has_own_copies(const struct command *command, uint64_t team) {
    for (cl_uint i = 0; i < command->use_count; i++)
        if (team & ~command->uses[i].memory->root->in_place) return true;
    return false;
}

// Whether one segment may touch what another, in another copy, writes. They would take turns.
LOCKED static bool collide(const struct command *command, uint64_t team,
                           const struct slabs *segments) {
    EACH_USE(command, i, written) {
        EACH_USE(command, j, touched) {
            if (!written->writes || written->memory->root != touched->memory->root) continue;
            EACH_OF(a, team) EACH_OF(b, team) {
                if (copy_for(written->memory, a) != copy_for(written->memory, b) &&
                    overlap(reach_of(command, i, segments[a].first, length_of(segments[a]), true),
                            reach_of(command, j, segments[b].first, length_of(segments[b]), false)))
                    return true;
            }
        }
    }
    return false;
}

// What the segments lack, beyond what the whole launch would on its lead.
LOCKED static int64_t spreading_time(const struct command *command, int lead, uint64_t team,
                                     const struct slabs *segments) {
    int64_t time = 0;
    EACH_USE(command, i, whole) {
        EACH_OF(d, team) {
            struct use part = *whole;
            part.range = reach_of(command, i, segments[d].first, length_of(segments[d]), false);
            part.replaces = is_filled(command, i, whole->memory->size);
            time += moving_time(missing_bytes(&part, d), d);
        }
        time -= moving_time(missing_bytes(whole, lead), lead);
    }
    return time;
}

LOCKED static uint64_t ready_among(const struct command *command, uint64_t devices) {
    const struct shape *shape = command->launch.shape;
    EACH_OF(d, devices) {
        bool is_known = shape->times[d] || shape->to_dare & BIT(d) || rotation;
        if (!is_known || !can_run_pieces(command, d) || has_shadow(d)) devices &= ~BIT(d);
    }
    return devices;
}

LOCKED static uint64_t stay_whole(struct command *command, const char *why) {
    struct splits *past = &command->launch.shape->splits;
    if (past->why_whole != why)
        LOG("%s stays whole, since %s", command->launch.function->name, why);
    past->why_whole = why;
    return 0;
}

// The devices between which it should be split; none if it should stay whole. It is asked once.
uint64_t team_for(struct command *command, int lead, uint64_t helpers) {
    struct launch *launch = &command->launch;
    struct shape *shape = launch->shape;
    const struct function_record *facts = facts_of(launch->function);
    if (facts && facts->why_whole.length) return stay_whole(command, TEXT_OF(facts, why_whole));
    if (launch->plan && launch->plan->record->why_whole.length)
        return stay_whole(command, TEXT_OF(launch->plan->record, why_whole));
    if (!launch->plan || launch->stays_whole || !can_run_pieces(command, lead)) return 0;
    if (rotation ? rotation != IN_PIECES : shape->times[lead] < WORTH_SHARING) return 0;
    uint64_t team = BIT(lead) | ready_among(command, helpers);
    bool is_hopeful = shape->times[lead] >= LONG_LAUNCH && !has_own_copies(command, loaded) &&
                      (helpers || launch->function->build->building);
    if (team == BIT(lead)) return is_hopeful ? team : 0;
    struct slabs segments[MAX_DEVICES];
    bool is_settled = has_own_copies(command, team);
    share_out(command, team, is_settled, segments);
    if (rotation) return team;
    double rate = 0, whole = shape->times[lead];
    EACH_OF(d, team) {
        rate += 1 / (whole_time_on(shape, d) ?: whole);
        whole = MIN(whole, shape->times[d] ?: whole);
    }
    int64_t gain = WORTHWHILE * whole - 1 / rate - OVERHEAD;
    launch->stays_whole = true;
    if (shape->splits.rest && shape->splits.rest--)
        return stay_whole(command, "splits have not paid");
    // The slower device's time is in doubt, and only a split renews it, ever more rarely.
    unsigned declined = gain < 0 ? ++shape->splits.declined : 0;
    if (declined && (declined < FIRST_REST || declined & (declined - 1)))
        return stay_whole(command, "the other devices would add too little");
    if (is_settled && collide(command, team, segments))
        return stay_whole(command, "its pieces may write near each other's data");
    // Spreading the data is paid once: from the launches that wait, or from those gone by.
    int64_t spreading = is_settled ? spreading_time(command, lead, team, segments) : 0;
    if (spreading >
        MAX(gain * command->queue->launches_waiting, shape->splits.forgone += MAX(gain, 0)))
        return stay_whole(command, "spreading its data would cost more than it saves");
    launch->stays_whole = false;
    return team;
}

// Nothing is in its way.
void begin_split(struct command *command, int lead, uint64_t team) {
    struct shape *shape = command->launch.shape;
    struct split *split = command->launch.split = allocate(sizeof *split);
    split->lead = command->device = lead;
    split->is_settled = has_own_copies(command, team), split->is_fair = team != BIT(lead);
    shape->splits.drift = share_out(command, team, split->is_settled, split->segments);
    EACH_OF(d, loaded) {
        split->on[d].pace = whole_time_on(shape, d) / command->launch.plan->record->slabs;
        split->is_fair &= !(team & BIT(d)) || (shape->splits.times[d] && !is_compiling());
        shape->splits.shares[d] = length_of(split->segments[d]);
    }
    shape->splits.forgone = 0, shape->splits.why_whole = NULL;
    command->submitted = now(), command->is_timed = true;
    command->queue->split = command;
    set_state(command, AT_WORK);
    set_status(command, CL_SUBMITTED);
    placer.began(command);
}

static int64_t slabs_left(const struct split *split) {
    int64_t left = 0;
    for (size_t i = 0; i < COUNT(split->segments); i++) left += length_of(split->segments[i]);
    return left;
}

// From now: when these devices would have done all that is left. Each is busy until it is due.
static double common_end(const struct split *split, uint64_t devices, int64_t time) {
    double work = slabs_left(split), rate = 0;
    EACH_OF(d, devices) {
        const struct member *member = &split->on[d];
        if (!member->pace) continue;
        int64_t wait = member->piece ? MAX(member->due - time, (time - member->due) / 2) : 0;
        work += wait / member->pace, rate += 1 / member->pace;
    }
    return rate ? work / rate : 1e18;
}

// How many it takes now; 0 if the others would end sooner without it.
LOCKED static int64_t piece_size(const struct command *command, int d, uint64_t team) {
    const struct split *split = command->launch.split;
    const struct plan_record *record = command->launch.plan->record;
    int64_t own = length_of(split->segments[d]), time = now();
    int64_t least = MAX(MIN((int64_t)LIST_OF(record, least_slabs)[d], slabs_left(split)), 1);
    double pace = split->on[d].pace;
    if (rotation) return own ? (own + 1) / 2 : team == BIT(d) || split->refused ? least : 0;
    if (!pace) return least;
    if (split->is_settled && own)
        return own * pace < 2 * LONG_PIECE ? own : LONG_PIECE / pace + least;
    double share = common_end(split, team, time), alone = common_end(split, team & ~BIT(d), time);
    // Entering another's segment moves its data, which pays only where that device is far behind.
    if (split->is_settled && alone < record->slabs * pace / 8 + SHORT_PIECE) return 0;
    double length =
        share <= 1.5 * SHORT_PIECE ? share : MAX(MIN(0.7 * share, LONG_PIECE), SHORT_PIECE);
    if (own && share <= 1.5 * SHORT_PIECE && !split->on[d].slabs) return own;
    int64_t size = length / pace + 0.5;
    if (own || size * pace > OVERHEAD)
        return size >= least ? size : least * pace <= alone ? least : 0;
    return least * pace + OVERHEAD <= alone ? MAX(size, least) : 0;
}

LOCKED static struct slabs take_slabs(struct split *split, int d, int64_t size) {
    struct slabs *from = &split->segments[d];
    if (length_of(*from)) {
        size = MIN(size, length_of(*from));
        return from->first += size, (struct slabs){from->first - size, from->first};
    }
    for (size_t i = 0; i < COUNT(split->segments); i++)
        if (length_of(split->segments[i]) > length_of(*from)) from = &split->segments[i];
    size = MIN(size, length_of(*from));
    return from->past -= size, (struct slabs){from->past, from->past + size};
}

LOCKED static struct command *new_piece(struct command *command, int d, struct slabs slabs) {
    const struct launch *launch = &command->launch;
    struct command *piece = new_launch(command->queue, 0, launch->function, launch->arguments,
                                       &launch->shape->sizes, 0, NULL);
    piece->launch.role = PIECE, piece->launch.parent = command, piece->device = d;
    piece->launch.plan = hold(launch->plan), piece->is_awaited = true;
    cut_to(piece, d, slabs.first, length_of(slabs));
    EACH_USE(command, i, whole) {
        struct range touched = reach_of(command, i, slabs.first, length_of(slabs), false),
                     written = reach_of(command, i, slabs.first, length_of(slabs), true);
        bool fills = whole->writes && is_filled(command, i, whole->memory->size);
        if (!fills) add_use(piece, whole->memory, touched, false);
        if (whole->writes) add_use(piece, whole->memory, written, true)->replaces = fills;
    }
    return piece;
}

void piece_ended(struct command *piece) {
    struct split *split = piece->launch.parent->launch.split;
    int d = piece->device;
    struct member *member = &split->on[d];
    int64_t slabs = piece->launch.slabs, time = piece->ended - piece->started;
    member->piece = NULL;
    if (piece->refused) {
        int64_t first = piece->launch.first_slab;
        split->segments[MAX_DEVICES + d] = (struct slabs){first, first + slabs};
        split->refused |= BIT(d), split->refusal = piece->outcome;
    } else if (piece->outcome) {
        split->error = piece->outcome;
    } else {
        LOG("%s ran slabs %" PRId64 " to %" PRId64 " on %s in %" PRId64 " us",
            piece->launch.function->name, piece->launch.first_slab,
            piece->launch.first_slab + slabs - 1, drivers[d].id, time / MICROSECONDS);
        member->slabs += slabs, member->time += time;
        member->moving_time += piece->moving_time, member->moved_bytes += piece->moved_bytes;
        member->start = member->start ?: piece->started, member->end = piece->ended;
        member->pace = (double)member->time / member->slabs;
    }
    drop(piece);
}

// Reports each device's part as if the launch had run there, and settles the split's account.
LOCKED static void learn_from(struct command *command) {
    const struct split *split = command->launch.split;
    struct shape *shape = command->launch.shape;
    struct splits *past = &shape->splits;
    int64_t slabs = command->launch.plan->record->slabs, start = NEVER, end = 0;
    EACH_OF(d, loaded) {
        const struct member *member = &split->on[d];
        if (!member->slabs) continue;
        double share = (double)member->slabs / slabs;
        // The first split also spreads the data, which the later ones need not.
        double time = (member->time + (past->times[d] ? member->moving_time : 0)) / share;
        // One slow piece may only have met another thread on its core.
        double before = past->times[d] ?: time;
        past->times[d] =
            before > 2 * time ? time : (1 - WEIGHT) * before + WEIGHT * MIN(time, 2 * before);
        shape->times[d] = MIN(member->time / share, past->times[d]) + 1;
        shape->timed |= BIT(d), shape->warm_pieces |= BIT(d), shape->to_dare &= ~BIT(d);
        command->device = d, command->started = member->start;
        command->ended = member->start + member->time;
        command->moved_bytes = member->moved_bytes, command->moving_time = member->moving_time;
        placer.ran(command, share);
        start = MIN(start, member->start), end = MAX(end, member->end);
    }
    command->device = split->lead, command->started = start, command->ended = end;
    int64_t time = now() - command->submitted,
            whole = past->whole_time ?: shape->times[split->lead];
    shape->total_time += time, command->launch.function->unplanned_time += time;
    if (!split->is_fair || rotation) return;
    past->credit = MIN(past->credit + MAX(1 - (double)time / whole, -WORST_LOSS), MOST_CREDIT);
    if (past->credit == MOST_CREDIT) past->failures = past->declined = 0;
    if (past->credit < -MOST_DEBT)
        past->credit = 0, past->rest = FIRST_REST << MIN(past->failures++, 16);
}

// Gives each free device its next piece, or ends the launch. It yields only if it says true.
bool feed(struct command *command) {
    struct split *split = command->launch.split;
    struct queue *queue = command->queue;
    bool may_grow;
    uint64_t able = able_devices(command, &may_grow) & ~split->refused, busy = 0;
    uint64_t team = (BIT(split->lead) | ready_among(command, placer.helpers(queue))) & able;
    if (!team) team = ready_among(command, able); // it must end somewhere
    if (!split->is_settled && has_own_copies(command, team) && !split->refused) EACH_OF(d, team)
    team &= d != split->lead && has_own_copies(command, BIT(d)) ? ~BIT(d) : team;
    EACH_OF(d, loaded) busy |= split->on[d].piece ? BIT(d) : 0;
    EACH_OF(d, team & ~busy) {
        // A helper that is busy with other launches joins when those are over.
        if (d != split->lead && team & BIT(split->lead) && !is_idle(d))
            mind_device(d), team &= ~BIT(d);
    }
    EACH_OF(d, split->error ? 0 : team & ~busy) {
        int64_t size = slabs_left(split) ? piece_size(command, d, team) : 0;
        if (!size && !busy && team >> d == 1) size = slabs_left(split);
        if (!size) continue;
        struct slabs slabs = take_slabs(split, d, size);
        split->on[d].piece = new_piece(command, d, slabs), busy |= BIT(d);
        split->on[d].due = now() + split->on[d].pace * length_of(slabs);
    }
    // The lead comes last, since its worker may take this thread's core.
    for (int turn = 1; turn <= driver_count; turn++) {
        int d = (split->lead + turn) % driver_count;
        struct command *piece = split->on[d].piece;
        if (!piece || piece->state != WAITING) continue;
        if (piece->refused) return hold(piece), finish(piece, piece->setback), drop(piece), true;
        if (start(piece, d)) return true;
    }
    if (busy) return false;
    queue->split = NULL;
    int64_t left = slabs_left(split);
    if (!split->error && left == (int64_t)command->launch.plan->record->slabs) { // it may run whole
        placer.ended(command);
        free(split), command->launch.split = NULL, command->launch.stays_whole = true;
        return set_state(command, WAITING), true;
    }
    if (!split->error && !left) learn_from(command);
    finish(command, split->error ?: left ? split->refusal ?: CL_OUT_OF_RESOURCES : 0);
    return true;
}
