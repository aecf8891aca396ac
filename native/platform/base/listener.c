// The listener: the thread that listens to the sockets, and does the round that a higher layer sets.
#include "base.h"

#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

// The other end has stopped reading, or sends nonsense, if so much is waiting.
enum { MOST_WAITING = 32 << 20 };
enum { EXIT_PATIENCE = 1000 }; // milliseconds that the exit waits for room for its last words

static struct channel *channels[2];
static int pokes = -1;
static bool is_asleep GUARDED;

void close_channel(struct channel *channel) {
    if (channel->socket < 0) return;
    close(channel->socket);
    channel->socket = -1;
    discard(&channel->outbox);
    channel->inbox.size = 0;
    channel->lost();
}

// It never blocks. The listener sends the rest, and notices a failure.
void send_outbox(struct channel *channel) {
    struct text *box = &channel->outbox;
    if (channel->socket < 0) box->size = 0;
    if (!box->size) return;
    ssize_t sent = send(channel->socket, box->data, box->size, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent > 0) memmove(box->data, box->data + sent, box->size -= sent);
    if ((sent < 0 && errno != EAGAIN) || box->size > MOST_WAITING) {
        shutdown(channel->socket, SHUT_RDWR);
        box->size = 0;
    }
    if (box->size && sent > 0) poke_listener();
}

YIELDS static void listen_to(struct channel *channel) {
    char chunk[1 << 14];
    ssize_t received = recv(channel->socket, chunk, sizeof chunk, MSG_DONTWAIT);
    if (received < 0 && errno == EAGAIN) return;
    if (received <= 0 || channel->inbox.size > MOST_WAITING) return close_channel(channel);
    struct text *box = &channel->inbox;
    put(box, chunk, received);
    size_t at = 0;
    for (const struct record *record; (record = next_record(*box, &at));) channel->hear(record);
    memmove(box->data, box->data + at, box->size -= at);
}

static void *keep(void *unused) {
    struct pollfd sources[COUNT(channels) + 1] = {[COUNT(channels)] = {pokes, POLLIN, 0}};
    for (lock(); !exiting;) {
        active_threads++;
        for (size_t i = 0; i < COUNT(channels); i++)
            if (sources[i].revents & ~POLLOUT && channels[i]->socket == sources[i].fd)
                listen_to(channels[i]);
        is_asleep = true; // from here on, news may come too late for this round
        int64_t next = duties.tend(), wait = MAX(next - now(), 0), second = 1000 * MILLISECONDS;
        is_asleep &= wait > ROUND;
        run_deferred();
        for (size_t i = 0; i < COUNT(channels); i++) {
            struct channel *channel = channels[i];
            if (channel) send_outbox(channel);
            sources[i] = (struct pollfd){channel ? channel->socket : -1, POLLIN, 0};
            if (channel && channel->outbox.size) sources[i].events |= POLLOUT;
        }
        if (!--active_threads && exiting) announce_change();
        unlock();
        struct timespec timeout = {wait / second, wait % second};
        ppoll(sources, COUNT(sources), next == NEVER ? NULL : &timeout, NULL);
        if (sources[COUNT(channels)].revents) eventfd_read(pokes, &(eventfd_t){0});
        lock();
    }
    unlock();
    return unused;
}

// Needs no lock, so drivers' callbacks may call it.
void poke_listener(void) { eventfd_write(__atomic_load_n(&pokes, __ATOMIC_ACQUIRE), 1); }

// Starts it, or ends a sleep that is longer than a round.
void wake_listener(void) {
    if (pokes < 0 && !exiting) {
        int opened = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
        if (opened < 0) {
            fputs("hetsched: cannot open a file. Raise the limit on open files.\n", stderr);
            abort();
        }
        __atomic_store_n(&pokes, opened, __ATOMIC_RELEASE);
        start_thread(keep, NULL);
    }
    if (is_asleep) poke_listener();
    is_asleep = false;
}

void open_channel(struct channel *channel, int socket) {
    channels[channels[0] && channels[0] != channel] = channel;
    channel->socket = socket;
    wake_listener();
    poke_listener();
}

// At the exit, when the listener has stopped.
void drain_channels(void) {
    for (size_t i = 0; i < COUNT(channels) && channels[i]; i++) {
        for (int ready = 1; ready > 0 && (send_outbox(channels[i]), channels[i]->outbox.size);) {
            struct pollfd sink = {channels[i]->socket, POLLOUT, 0};
            unlock();
            ready = poll(&sink, 1, EXIT_PATIENCE);
            lock();
        }
    }
}

// In a forked child, whose copy of a socket would keep a killed parent's leases alive.
void disown_channels(void) {
    for (size_t i = 0; i < COUNT(channels) && channels[i]; i++) {
        if (channels[i]->socket >= 0) close(channels[i]->socket);
        channels[i]->socket = -1;
    }
}
