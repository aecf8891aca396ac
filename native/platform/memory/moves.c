// Copies between the host and a device. Each direction has a real queue of its own, so that they
// overlap each other and the device's kernels.
#include "memory.h"

// Large enough for a bus's full speed. The host fills one chunk while the other is under way.
enum { CHUNK = 4 << 20, CHUNKS = 2 };
// Until a device's copies have been timed: PCIe 3 from pageable memory, and one call.
static const double FIRST_BYTES_PER_NANOSECOND = 5;
#define LATENCY (20 * MICROSECONDS)

static struct pipe {
    bool is_busy, has_tried_pinning;
    cl_command_queue queue;
    cl_mem pinned;
    char *chunks;
} pipes[MAX_DEVICES][2];

static double speeds[MAX_DEVICES] GUARDED;

int64_t moving_time(size_t bytes, int d) {
    double speed = d != HOST && speeds[d] ? speeds[d] : FIRST_BYTES_PER_NANOSECOND;
    return bytes ? LATENCY + bytes / speed : 0;
}

// Without pinned memory, copies go straight from the host's.
UNLOCKED static void pin(struct pipe *pipe, int d) {
    pipe->has_tried_pinning = true;
    pipe->pinned =
        cl(d)->CreateBuffer(drivers[d].context, CL_MEM_ALLOC_HOST_PTR, CHUNKS * CHUNK, NULL, NULL);
    if (pipe->pinned)
        pipe->chunks =
            cl(d)->EnqueueMapBuffer(pipe->queue, pipe->pinned, true, CL_MAP_READ | CL_MAP_WRITE, 0,
                                    CHUNKS * CHUNK, 0, NULL, NULL, NULL);
}

struct job {
    const struct memory *root;
    cl_mem real;
    cl_command_queue queue;
    int d;
    enum direction direction;
};

UNLOCKED static cl_int start(struct job job, struct range range, char *host, cl_event *event) {
    const struct dispatch *api = cl(job.d);
    const struct memory *root = job.root;
    size_t size = range.end - range.begin;
    if (!is_image(root) && job.direction == UPLOAD)
        return api->EnqueueWriteBuffer(job.queue, job.real, 0, range.begin, size, host, 0, 0,
                                       event);
    if (!is_image(root))
        return api->EnqueueReadBuffer(job.queue, job.real, 0, range.begin, size, host, 0, 0, event);
    int axis = root->extent[2] > 1 ? 2 : 1;
    size_t unit = axis == 2 ? root->slice_pitch : root->row_pitch, origin[3] = {0}, region[3];
    size_t slice =
        axis == 2 || root->description.image_type == CL_MEM_OBJECT_IMAGE1D_ARRAY ? unit : 0;
    memcpy(region, root->extent, sizeof region);
    origin[axis] = range.begin / unit, region[axis] = size / unit;
    if (job.direction == UPLOAD)
        return api->EnqueueWriteImage(job.queue, job.real, 0, origin, region, root->row_pitch,
                                      slice, host, 0, NULL, event);
    return api->EnqueueReadImage(job.queue, job.real, 0, origin, region, root->row_pitch, slice,
                                 host, 0, NULL, event);
}

UNLOCKED static cl_int end(struct job job, cl_event event) {
    cl_int status = cl(job.d)->WaitForEvents(1, &event);
    if (status) cl(job.d)->Finish(job.queue); // it may still be at work on the host's memory
    cl(job.d)->ReleaseEvent(event);
    return status == CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST ? CL_OUT_OF_RESOURCES : status;
}

UNLOCKED static cl_int in_chunks(struct job job, struct range range, char *host, char *chunks) {
    cl_event events[CHUNKS] = {0};
    cl_int status = 0;
    size_t size = range.end - range.begin, count = (size + CHUNK - 1) / CHUNK;
    for (size_t i = 0; i < count + CHUNKS; i++) {
        char *chunk = chunks + i % CHUNKS * CHUNK;
        cl_event *event = &events[i % CHUNKS];
        if (*event) {
            size_t at = (i - CHUNKS) * CHUNK;
            cl_int outcome = end(job, *event);
            status = status ?: outcome, *event = NULL;
            if (!status && job.direction == DOWNLOAD)
                memcpy(host + at, chunk, MIN(CHUNK, size - at));
        }
        if (status || i >= count) continue;
        size_t at = i * CHUNK, length = MIN(CHUNK, size - at), begin = range.begin + at;
        if (job.direction == UPLOAD) memcpy(chunk, host + at, length);
        if (!(status = start(job, (struct range){begin, begin + length}, chunk, event)))
            cl(job.d)->Flush(job.queue);
    }
    return status;
}

UNLOCKED static cl_int run(struct job job, struct pipe *pipe, struct range range, char *host) {
    const struct driver *driver = &drivers[job.d];
    cl_int status = 0;
    if (!pipe->queue)
        pipe->queue = cl(job.d)->CreateCommandQueue(driver->context, driver->device, 0, &status);
    if (!(job.queue = pipe->queue)) return status;
    if (range.end - range.begin >= BULK_BYTES && !is_image(job.root) &&
        !(driver->type & CL_DEVICE_TYPE_CPU)) {
        if (!pipe->has_tried_pinning) pin(pipe, job.d);
        if (pipe->chunks) return in_chunks(job, range, host, pipe->chunks);
    }
    cl_event event;
    return start(job, range, host, &event) ?: end(job, event);
}

// Between the root's real object and `host`, which stands for the start of the range.
cl_int move(struct memory *root, struct range range, char *host, int d, enum direction direction) {
    struct pipe *pipe = &pipes[d][direction];
    while (pipe->is_busy || root->on[d].drops_spare) wait_for_change();
    pipe->is_busy = true, root->on[d].moves++;
    struct job job = {root, root->on[d].real, NULL, d, direction};
    size_t size = range.end - range.begin;
    int64_t began = now();
    unlock();
    cl_int status = run(job, pipe, range, host);
    lock();
    if (!status && size >= BULK_BYTES) speeds[d] = (double)size / (now() - began);
    pipe->is_busy = false, root->on[d].moves--;
    announce_change();
    return status;
}

// Makes the bytes of a use that has begun valid on its device, and adds up those that it moves.
cl_int bring(const struct use *use, int d, size_t *moved) {
    struct memory *root = use->memory->root;
    int copy = copy_for(root, d);
    cl_int status = 0;
    while (root->is_moving) wait_for_change();
    root->is_moving = true;
    for (struct gap gap;
         !status && !use->replaces && (gap = next_gap(root, use->range, copy)).holders;) {
        bool is_here = gap.holders & BIT(HOST);
        status = move(root, gap.range, root->host + gap.range.begin,
                      is_here ? d : first_of(gap.holders, NOWHERE), is_here ? UPLOAD : DOWNLOAD);
        if (!status) note_copied(root, gap.range, is_here ? d : HOST);
        *moved += gap.range.end - gap.range.begin;
    }
    root->is_moving = false;
    announce_change();
    return status;
}
