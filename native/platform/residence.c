// Which devices have a valid copy of a buffer, and moving it. Every move goes through the host.
#include "platform.h"

// Devices that work in place all share the host's copy, so nothing moves between them.
uint64_t copy_on(const struct memory *root, int d) {
    return is_in_place(root, d) ? IN_HOST : BIT(d);
}

bool is_valid_on(const struct memory *root, int d) {
    return !root->valid || root->valid & copy_on(root, d);
}

static struct command *latest_user(const struct memory *root) {
    struct command *found = NULL;
    for (struct queue *queue = queues; queue && !found; queue = queue->next)
        for (struct command *command = queue->forwarded.first; command; command = command->next)
            for (cl_uint i = 0; i < command->use_count; i++)
                if (command->uses[i].memory->root == root) found = command;
    return found;
}

static cl_int copy(struct memory *root, int d, bool download, size_t begin, size_t end) {
    const struct dispatch *cl = drivers[d].cl;
    const size_t origin[3] = {0};
    handle real, queue = drivers[d].queue;
    cl_int status = real_memory(root, d, &real);
    if (status || begin >= end) return status;
    size_t slice = root->description.type == CL_MEM_OBJECT_IMAGE1D_ARRAY ? root->row_pitch
                   : root->extent[2] > 1                                 ? root->slice_pitch
                                                                         : 0;
    unlock();
    if (is_image(root) && download)
        status = cl->EnqueueReadImage(queue, real, true, origin, root->extent, root->row_pitch,
                                      slice, root->host, 0, NULL, NULL);
    else if (is_image(root))
        status = cl->EnqueueWriteImage(queue, real, true, origin, root->extent, root->row_pitch,
                                       slice, root->host, 0, NULL, NULL);
    else if (download)
        status = cl->EnqueueReadBuffer(queue, real, true, begin, end - begin, root->host + begin, 0,
                                       NULL, NULL);
    else
        status = cl->EnqueueWriteBuffer(queue, real, true, begin, end - begin, root->host + begin,
                                        0, NULL, NULL);
    if (!status)
        status = cl->Finish(queue); // a blocking write may return before the data has arrived
    lock();
    return status;
}

// The program may be writing to the parts of a buffer that it has mapped, so those are left alone.
static cl_int download(struct memory *root, int d) {
    cl_int status = 0;
    for (size_t at = 0; at < root->size && !status;) {
        size_t end = root->size, resume = root->size;
        for (struct mapping *mapping = root->mappings; mapping && !is_image(root);
             mapping = mapping->next) {
            size_t begin = mapping->address - root->host,
                   past = begin + mapping->region[0] * (mapping->memory->element ?: 1);
            if (mapping->open && mapping->writable && past > at && begin < end)
                end = begin, resume = past;
        }
        status = copy(root, d, true, at, end);
        at = resume;
    }
    return status;
}

// May block. The caller has claimed the root, so no new command can use it meanwhile.
cl_int bring(struct memory *root, int d) {
    for (struct command *user; (user = latest_user(root));) await(user, true);
    cl_int status = root->valid & IN_HOST ? 0 : download(root, first_of(root->valid, NOWHERE));
    if (status) return status;
    root->valid |= IN_HOST;
    if (!is_in_place(root, d) && (status = copy(root, d, false, 0, root->size))) return status;
    root->valid |= copy_on(root, d);
    return 0;
}
