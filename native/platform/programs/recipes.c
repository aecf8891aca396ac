// Recipes, and the binaries that the program gets. A binary is MAGIC and a recipe, so it runs on
// any device. The drivers' own binaries are kept on disk, which makes it quick to load.
#include "programs.h"

static const char MAGIC[] = "hetsched program 1";

enum { DEEPEST_LINK = 32 }; // libraries within libraries: only a damaged binary has more

void put_word(struct text *recipe, const char *word) {
    put(recipe, word ?: "", strlen(word ?: "") + 1);
}

struct text new_recipe(const char *step, const char *options, size_t parts) {
    struct text recipe = {0};
    print(&recipe, "%s%c%s%c%zu%c", step, 0, options ?: "", 0, parts, 0);
    return recipe;
}

size_t part_count(struct text recipe) { return strtoul(next_word(options_of(recipe)), NULL, 10); }

static const char *past_word(const char *at, const char *limit) {
    return at && memchr(at, 0, limit - at) ? next_word(at) : NULL;
}

static const char *past_recipe(const char *start, const char *limit, int depth) {
    const char *at = past_word(past_word(past_word(start, limit), limit), limit);
    if (!at || depth > DEEPEST_LINK) return NULL;
    struct text head = {(char *)start, at - start, 0};
    size_t count = part_count(head);
    bool links = is_step(head, STEP_LINK);
    if (links ? !count : is_step(head, STEP_BUILD) ? count != 1 : count % 2 == 0) return NULL;
    if (!links && !is_step(head, STEP_BUILD) && !is_step(head, STEP_COMPILE)) return NULL;
    while (at && count--) at = links ? past_recipe(at, limit, depth + 1) : past_word(at, limit);
    return at;
}

// A view of it, with no data unless a whole recipe lies before `limit`.
struct text recipe_at(const char *at, const char *limit) {
    const char *end = at ? past_recipe(at, limit, 0) : NULL;
    return end ? (struct text){(char *)at, end - at, 0} : (struct text){0};
}

struct text binary_of(struct text recipe) {
    struct text binary = {0};
    put(&binary, MAGIC, sizeof MAGIC);
    put(&binary, recipe.data, recipe.size);
    return binary;
}

struct text recipe_in(struct text binary) {
    if (binary.size < sizeof MAGIC || memcmp(binary.data, MAGIC, sizeof MAGIC))
        return (struct text){0};
    return recipe_at(binary.data + sizeof MAGIC, binary.data + binary.size);
}

// Whether it may read a file, or has a quoted folder among its options, which PoCL cannot read.
bool needs_gathering(struct text recipe) {
    const char *options = options_of(recipe), *source = parts_of(recipe);
    if (strstr(options, "-include") || strstr(options, "-I\"") || strstr(options, "-I \""))
        return true;
    for (const char *at = source; (at = strchr(at, '#'));) {
        at += 1 + strspn(at + 1, " \t");
        if (!strncmp(at, "include", strlen("include")) || !strncmp(at, "import", strlen("import")))
            return true;
    }
    return strstr(source, "__has_include");
}
