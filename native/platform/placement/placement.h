// Holding devices by the daemon's leases, and telling it what waits and what has run.
// Without a daemon, work goes on where it is.
#ifndef HETSCHED_PLACEMENT_H
#define HETSCHED_PLACEMENT_H

#include "../queue/queue.h"

// link.c

extern struct channel daemon_link GUARDED;
extern unsigned link_number GUARDED;

#define SAY(...) print(&daemon_link.outbox, __VA_ARGS__)

void start_placement(void);
LOCKED bool is_linked(void);
YIELDS int64_t tend_placement(void);
YIELDS void end_placement(void);

// leases.c

extern struct node asking GUARDED; // the queues that await a lease

LOCKED void take_lease(const struct lease_record *record);
LOCKED void take_help(const struct help_record *record);
LOCKED void recall(const struct recall_record *record);
YIELDS int64_t tend_leases(void);
LOCKED void end_leases(void);
LOCKED void forget_leases(void);
LOCKED uint64_t lease_on(int d);
LOCKED bool place(struct command *launch, uint64_t able, bool is_first, int *d);
LOCKED uint64_t helpers_of(const struct queue *queue);
LOCKED void launch_began(struct command *launch);
LOCKED void launch_ended(struct command *launch);
LOCKED void give_up_reservation(struct queue *queue);

// reports.c

LOCKED void say_program(struct build *build);
LOCKED void say_analysed(struct build *build);
LOCKED void say_built(struct build *build, int d);
LOCKED void say_request(const struct command *head, uint64_t able);
LOCKED void note_run(const struct command *launch, double share);
LOCKED void say_runs(int d, uint64_t lease, bool is_last);
LOCKED bool has_old_runs(int d);

// account.c

void start_account(void);
void count_launches(int d, bool as_pieces, int change);
LOCKED void say_left_out(struct build *build, const char *function, int d, const char *why);

#endif
