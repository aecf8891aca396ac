"""Host memory that a CPU device can use in place."""

import numpy as np

HOST_ALIGNMENT = 128


def aligned_bytes(nbytes: int) -> np.ndarray:
    """Uninitialised."""
    room = np.empty(nbytes + HOST_ALIGNMENT, np.uint8)
    start = -address_of(room) % HOST_ALIGNMENT
    return room[start : start + nbytes]


def address_of(array: np.ndarray) -> int:
    address: int = array.__array_interface__["data"][0]
    return address
