// What a loader asks of every layer. The file that includes this defines `start`, which changes
// the entries of `table` that it wants, and calls on through `below`.
#include <string.h>

#include "opencl.h"

static const struct dispatch *below;
static struct dispatch table;
static void start(void);

EXPORTED cl_int clGetLayerInfo(QUERY) {
    if (name == CL_LAYER_NAME) return ANSWER_TEXT("hetsched");
    return name == CL_LAYER_API_VERSION ? ANSWER(cl_uint, 100) : CL_INVALID_VALUE;
}

EXPORTED cl_int clInitLayer(cl_uint entries, const struct dispatch *target, cl_uint *own_entries,
                            const struct dispatch **own) {
    const size_t known = sizeof table / sizeof(void *);
    const size_t needed = offsetof(struct dispatch, EnqueueTask) / sizeof(void *);
    if (!target || !own_entries || !own || entries <= needed) return CL_INVALID_VALUE;
    *own_entries = entries < known ? entries : known;
    *own = &table;
    // A process with two loaders would otherwise send one's calls down the other.
    if (below) return CL_INVALID_VALUE;
    below = target;
    memcpy(&table, target, *own_entries * sizeof(void *));
    start();
    return 0;
}

// The loader in PyOpenCL's wheel silently ignores a layer that lacks this.
EXPORTED cl_int clInitLayerWithProperties(cl_uint entries, const struct dispatch *target,
                                          cl_uint *own_entries, const struct dispatch **own,
                                          const void *properties) {
    (void)properties;
    return clInitLayer(entries, target, own_entries, own);
}
