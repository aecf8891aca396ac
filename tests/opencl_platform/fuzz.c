// Feeds the platform's readers seeded mutations of sound input: fuzz ROUNDS FILE...
#include "../../native/platform/api/api.h"

static struct text mutated(struct text seed) {
    static const uint64_t EDGES[] = {0, 1, 8, 16, 255, 1 << 20, INT64_MAX, -8, -1};
    static const char MARKS[] = "19-I\"#";
    size_t size = rand() % 8 ? seed.size : rand() % seed.size + 1;
    struct text text = {memcpy(malloc(size), seed.data, size), size, 0}; // with no byte to spare
    for (int changes = rand() % 4; changes--;) {
        size_t at = rand() % size, word = at / 8 * 8;
        if (rand() % 2 && word + 8 <= size)
            memcpy(text.data + word, &EDGES[rand() % COUNT(EDGES)], 8);
        else
            text.data[at] = rand() % 2 ? rand() : MARKS[rand() % sizeof MARKS];
    }
    return text;
}

int main(int count, char **words) {
    static struct driver_record nothing;
    long records = 0, recipes = 0;
    driver_count = 2, loaded = 3, rotation = ROTATING;
    EACH_OF(d, loaded) drivers[d].record = &nothing, drivers[d].id = "";
    start_placement();
    struct text plain = new_recipe(STEP_BUILD, "", 1);
    put_word(&plain, "");
    for (int file = 2; file < count; file++) {
        struct text seed = read_checked("%s", words[file]);
        for (int round = atoi(words[1]); round--;) {
            struct text text = mutated(seed), recipe = recipe_in(text);
            lock();
            struct build *build = build_of(recipe.data ? recipe : plain);
            if (recipe.data && !is_step(recipe, STEP_LINK)) needs_gathering(recipe);
            take_findings(build, text);
            EACH(function, struct function, node, &build->functions)
            find_plan(function, &(struct sizes){1, {64}}, NULL);
            size_t at = 0;
            for (const struct record *record; (record = next_record(text, &at)); records++)
                if (record->kind != NOTICE_RECORD) daemon_link.hear(record);
            recipes += !!recipe.data;
            drop(build);
            discard(&daemon_link.outbox);
            unlock();
            free(text.data);
        }
        discard(&seed);
    }
    discard(&plain);
    printf("%ld %ld\n", records, recipes);
}
