"""The states of a task, and the moves between them."""

import enum


class State(enum.IntEnum):
    """In the order in which a task passes through them."""

    WAITING = 0
    """Some job that it follows has neither ended nor been enqueued."""
    READY = 1
    """The scheduler is choosing its device, or its program is being built."""
    GRANTED = 2
    """It has a place in a queue, and can no longer be cancelled."""
    DIVIDED = 3
    """Some of its pieces have run. It waits for other devices to run the rest, or for a new one."""
    ENQUEUED = 4
    """Its commands are with the driver, or its function is running."""
    DONE = 5
    FAILED = 6
    CANCELLED = 7


WAITING, READY, GRANTED, DIVIDED, ENQUEUED, DONE, FAILED, CANCELLED = State

MOVES: dict[State, frozenset[State]] = {
    # Straight to GRANTED by a reused decision. Straight to an end after Ctrl-C.
    WAITING: frozenset([READY, GRANTED, FAILED, CANCELLED]),
    READY: frozenset([GRANTED, FAILED, CANCELLED]),
    # Back to WAITING when it is handed back with its data untouched.
    GRANTED: frozenset([ENQUEUED, WAITING, DONE, FAILED, CANCELLED]),
    DIVIDED: frozenset([GRANTED, DONE, FAILED]),
    ENQUEUED: frozenset([DONE, WAITING, DIVIDED, FAILED]),
    DONE: frozenset(),
    FAILED: frozenset(),
    CANCELLED: frozenset(),
}
