"""What a device draws while it is busy, where that cannot be measured."""

import contextlib

from hetsched.core.values import Device
from hetsched.errors import HetschedError
from hetsched.predict import catalogue

_CARD_WATTS = 200.0
"""A mid-range card's power limit."""
_CORE_WATTS = 12.0
"""Desktop processors are rated at about 100 W for eight cores, and servers' at less for each."""
_USUAL_CORES = 8


def estimated_watts(device: Device) -> float:
    """The figure in its profile, or else a usual one for its kind."""
    if device.kind == "cpu":
        return _CORE_WATTS * (len(device.cores) or _USUAL_CORES)
    with contextlib.suppress(HetschedError):
        if (profile := catalogue.matching(device.name)) is not None and profile.watts:
            return profile.watts
    return _CARD_WATTS
