// A dispatch table in which every entry refuses: REFUSALS, for a driver to fill in.
#include "opencl.h"

#define REFUSES_STATUS(name, ...)                                                                  \
    static cl_int refuse_##name(__VA_ARGS__) { return CL_INVALID_OPERATION; }
#define REFUSES_MAKING(type, name, ...)                                                            \
    static type refuse_##name(__VA_ARGS__, cl_int *error) {                                        \
        if (error) *error = CL_INVALID_OPERATION;                                                  \
        return NULL;                                                                               \
    }
#define REFUSES_OTHER(name, ...)                                                                   \
    static void *refuse_##name(__VA_ARGS__) { return NULL; }
#define REFUSES(name) REFUSES_STATUS(name, void)
#define REFUSES_POINTER(name) REFUSES_OTHER(name, void)

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
CL_ENTRIES(REFUSES_STATUS, REFUSES_MAKING, REFUSES_OTHER, REFUSES, REFUSES_POINTER)
#pragma GCC diagnostic pop

#define REFUSAL(name, ...) .name = refuse_##name,
#define REFUSAL_TO_MAKE(type, name, ...) .name = refuse_##name,
#define REFUSALS                                                                                   \
    { CL_ENTRIES(REFUSAL, REFUSAL_TO_MAKE, REFUSAL, REFUSAL, REFUSAL) }
