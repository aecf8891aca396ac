// Reading a program's file, in which the planner keeps its analysis and its plans.
#include "programs.h"

enum { KEPT_PLANS = 64 }; // of one function

static void *copy_of_record(const struct record *record) {
    return memcpy(allocate(record->size), record, record->size);
}

LOCKED static void destroy_plan(void *address) {
    struct plan *plan = address;
    EACH_OF(d, loaded) drop(plan->whole_builds[d]), drop(plan->piece_builds[d]);
    free(plan->record);
}

static bool is_sound(const struct plan_record *record) {
    const size_t word = sizeof(uint64_t), ways = driver_count * sizeof(struct way) / word;
    if (record->shape.length != sizeof(struct sizes) / word || record->depends.length % 2 ||
        record->whole.length != ways || record->pieces.length != ways ||
        record->least_slabs.length != (uint64_t)driver_count ||
        record->accesses.length % (sizeof(struct access) / word))
        return false;
    const struct access *accesses = (const void *)LIST_OF(record, accesses);
    for (size_t i = 0; i < record->accesses.length * word / sizeof *accesses; i++)
        if (accesses[i].scale < 1) return false;
    return !record->slabs || (record->dimension < 3 && record->slabs <= INT64_MAX &&
                              record->probe_slabs && record->probe_slabs <= record->slabs);
}

LOCKED static void take_plan(struct build *build, const struct plan_record *record) {
    struct function *function = function_of(build, TEXT_OF(record, function));
    EACH(plan, struct plan, node, &function->plans) {
        if (plan->record->id != record->id) continue;
        if (plan->record->needs_capture == record->needs_capture) return;
        detach(&plan->node), drop(plan), function->plan_count--;
    }
    struct plan *plan = make(sizeof *plan, PLAN, NULL, destroy_plan);
    plan->record = copy_of_record(&record->record);
    plan->whole = (const void *)LIST_OF(plan->record, whole);
    plan->pieces = (const void *)LIST_OF(plan->record, pieces);
    EACH_OF(d, loaded) {
        if (plan->whole[d].source) plan->whole_builds[d] = build_of_source(plan->whole[d].source);
        if (plan->pieces[d].source) plan->piece_builds[d] = build_of_source(plan->pieces[d].source);
    }
    append(&function->plans, &plan->node);
    if (++function->plan_count > KEPT_PLANS) {
        plan = FIRST(&function->plans, struct plan, node);
        detach(&plan->node), drop(plan), function->plan_count--;
    }
}

// The forms that its plans name. Pieces are no use while one device alone has the program.
void prepare_plans(struct build *build, int d) {
    EACH(function, struct function, node, &build->functions) {
        EACH(plan, struct plan, node, &function->plans) {
            if (plan->whole_builds[d]) prepare(plan->whole_builds[d], d);
            EACH_OF(other, build->built & (build->built - 1) ? build->built : 0) {
                if (plan->piece_builds[other]) prepare(plan->piece_builds[other], other);
            }
        }
    }
}

// Its kernels then stay where they are, and may do anything with their arguments.
void give_up_analysis(struct build *build) {
    static const char WHY[] = "it could not be analysed";
    if (build->analysis == ANALYSED_NOW) return;
    struct function_record *facts = allocate(sizeof *facts + sizeof WHY);
    facts->steering = ~UINT64_C(0), facts->sees_groups = true;
    facts->why_fixed = facts->why_whole = (struct span){sizeof *facts, sizeof WHY - 1};
    memcpy(facts + 1, WHY, sizeof WHY);
    build->default_facts = facts, build->analysis = ANALYSED_NOW;
    overseer.analysed(build);
    announce_change();
}

void take_findings(struct build *build, struct text findings) {
    bool is_new = build->analysis != ANALYSED_NOW;
    size_t at = 0;
    for (const struct record *record; (record = next_record(findings, &at));) {
        const struct function_record *facts = (const void *)record;
        if (record->kind == ANALYSIS_RECORD && is_new && !build->findings) {
            build->findings = copy_of_record(record);
            build->allowed = (build->findings->allowed & loaded) ?: build->allowed;
        } else if (record->kind == FUNCTION_RECORD && is_new) {
            struct function_record **place =
                facts->name.length ? &function_of(build, TEXT_OF(facts, name))->own_facts
                                   : &build->default_facts;
            if (!*place) *place = copy_of_record(record);
        } else if (record->kind == PLAN_RECORD && is_sound((const void *)record)) {
            take_plan(build, (const void *)record);
        }
    }
    if (is_new && build->default_facts) {
        build->analysis = ANALYSED_NOW;
        overseer.analysed(build);
    }
    EACH_OF(d, build->built) prepare_plans(build, d);
    announce_change();
}

// The caller holds the build.
void read_findings(struct build *build) {
    char digest[DIGEST_SIZE];
    memcpy(digest, build->digest, sizeof digest);
    unlock();
    struct text findings = read_checked("%s/programs/%s", setup_folder, digest);
    lock();
    take_findings(build, findings);
    discard(&findings);
}

// `values` has a number for each argument.
struct plan *find_plan(struct function *function, const struct sizes *sizes,
                       const uint64_t *values) {
    for (struct plan *plan = LAST(&function->plans, struct plan, node); plan;
         plan = BESIDE(plan, node, previous, &function->plans)) {
        const uint64_t *pairs = LIST_OF(plan->record, depends);
        bool fits = !memcmp(LIST_OF(plan->record, shape), sizes, sizeof *sizes);
        for (uint64_t i = 0; fits && i < plan->record->depends.length; i += 2)
            fits = pairs[i] < function->argument_count && values[pairs[i]] == pairs[i + 1];
        if (!fits) continue;
        if (!plan->is_repaid && function->unrepaid_plans) function->unrepaid_plans--;
        plan->is_repaid = true;
        return plan;
    }
    return NULL;
}
