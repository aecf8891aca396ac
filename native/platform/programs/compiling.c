// Following a recipe on one device, and keeping the result on disk where its driver does not.
#include "programs.h"

#include <regex.h>

static bool matches(const char *pattern, const char *source) {
    regex_t compiled;
    if (regcomp(&compiled, pattern, REG_EXTENDED | REG_NOSUB)) return true;
    bool found = !regexec(&compiled, source, 0, NULL, 0);
    regfree(&compiled);
    return found;
}

static struct text with_preludes(const char *source, int d) {
    struct text text = {0};
    size_t at = 0;
    for (const struct record *record; (record = next_record(setup_file, &at));) {
        const struct prelude_record *prelude = (const void *)record;
        if (record->kind == PRELUDE_RECORD && prelude->device == (uint64_t)d &&
            matches(TEXT_OF(prelude, pattern), source))
            print(&text, "%s", TEXT_OF(prelude, text));
    }
    // A compiler skips a byte order mark only at the very start.
    if (text.size && !strncmp(source, "\xef\xbb\xbf", 3)) source += 3;
    print(&text, "%s%s", text.size ? "#line 1\n" : "", source);
    return text;
}

UNLOCKED static cl_program from_text(const char *text, int d, cl_int *status) {
    return *status ? NULL : cl(d)->CreateProgramWithSource(drivers[d].context, 1, &text, 0, status);
}

UNLOCKED static cl_program from_binary(struct text binary, const char *options, int d) {
    const unsigned char *data = (unsigned char *)binary.data;
    cl_program program = cl(d)->CreateProgramWithBinary(drivers[d].context, 1, &drivers[d].device,
                                                        &binary.size, &data, NULL, NULL);
    if (!program || !cl(d)->BuildProgram(program, 1, &drivers[d].device, options, NULL, NULL))
        return program;
    cl(d)->ReleaseProgram(program);
    return NULL;
}

UNLOCKED static void keep_binary(cl_program program, int d, const char *name) {
    struct text binary = {0};
    cl(d)->GetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof binary.size, &binary.size, NULL);
    binary.data = allocate(binary.size);
    if (binary.size &&
        !cl(d)->GetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof(char *), &binary.data, NULL))
        write_checked(binary, "%s/%s", TEXT_OF(setup, binaries), name);
    discard(&binary);
}

UNLOCKED static cl_program build(struct text source, const char *options, int d, cl_int *status) {
    // A binary loses the arguments' names, and says nothing of a header that may have changed.
    struct text key = new_recipe(STEP_BUILD, options, 1), binary = {0};
    put_word(&key, source.data);
    bool is_kept = !drivers[d].record->caches_builds && !strstr(options, "-cl-kernel-arg-info") &&
                   (!needs_gathering(key) || strstr(source.data, "#line 1 \"<source>\""));
    put_word(&key, TEXT_OF(drivers[d].record, key));
    char name[DIGEST_SIZE];
    digest_of(key, name);
    discard(&key);
    if (is_kept) binary = read_checked("%s/%s", TEXT_OF(setup, binaries), name);
    cl_program program = binary.data ? from_binary(binary, options, d) : NULL;
    discard(&binary);
    if (program || !(program = from_text(source.data, d, status))) return program;
    *status = cl(d)->BuildProgram(program, 1, &drivers[d].device, options, NULL, NULL);
    if (!*status && is_kept) keep_binary(program, d, name);
    return program;
}

UNLOCKED static cl_program compile_object(struct text recipe, const char *source, int d,
                                          cl_int *status) {
    size_t count = part_count(recipe) / 2;
    cl_program *headers = allocate(count * sizeof *headers), program = from_text(source, d, status);
    const char **names = allocate(count * sizeof *names), *at = next_word(parts_of(recipe));
    for (size_t i = 0; i < count; i++, at = next_word(next_word(at)))
        names[i] = at, headers[i] = from_text(next_word(at), d, status);
    if (!*status)
        *status = cl(d)->CompileProgram(program, 1, &drivers[d].device, options_of(recipe), count,
                                        count ? headers : NULL, count ? names : NULL, NULL, NULL);
    while (count--)
        if (headers[count]) cl(d)->ReleaseProgram(headers[count]);
    free(headers), free(names);
    return program;
}

// A link takes its inputs as they have been built. A program that failed is returned, for its log.
cl_program compile(struct text recipe, const cl_program *inputs, int d, cl_int *status) {
    *status = 0;
    if (is_step(recipe, STEP_LINK))
        return cl(d)->LinkProgram(drivers[d].context, 1, &drivers[d].device, options_of(recipe),
                                  part_count(recipe), inputs, NULL, NULL, status);
    struct text source = with_preludes(parts_of(recipe), d);
    cl_program program = is_step(recipe, STEP_BUILD)
                             ? build(source, options_of(recipe), d, status)
                             : compile_object(recipe, source.data, d, status);
    discard(&source);
    return program;
}

// Why a build failed, in one line that the caller frees.
char *first_error(cl_program real, int d, cl_int status) {
    enum { LONGEST = 200 };
    size_t size = 0;
    if (real)
        cl(d)->GetProgramBuildInfo(real, drivers[d].device, CL_PROGRAM_BUILD_LOG, 0, 0, &size);
    char *log = allocate(size + 1);
    if (size)
        cl(d)->GetProgramBuildInfo(real, drivers[d].device, CL_PROGRAM_BUILD_LOG, size, log, 0);
    const char *line = strcasestr(log, "error") ?: log;
    int length = MIN(strcspn(line, "\n"), LONGEST);
    struct text why = {0};
    print(&why, "its build failed with the status %d%s%.*s", status, length ? ": " : "", length,
          line);
    free(log);
    return why.data;
}
