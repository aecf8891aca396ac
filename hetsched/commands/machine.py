"""The cores and cards that commands can be given."""

import os
from collections.abc import Mapping

import msgspec

from hetsched.broker.protocol import Access
from hetsched.core.values import Device
from hetsched.errors import DeviceError
from hetsched.opencl import visibility
from hetsched.opencl.selectors import parse_selectors


class Machine(msgspec.Struct, frozen=True):
    devices: list[Device]
    access: dict[str, Access]
    spare_cores: list[int]
    """Those of no device, such as the one that is left to feed a card."""
    visibility: dict[str, str]
    """The vendors' variables under which it was listed."""

    @property
    def vendors(self) -> set[str]:
        return {access.card.vendor for access in self.access.values() if access.card}

    def select(self, selection: str | None) -> list[Device]:
        """By default as HETSCHED_DEVICES says."""
        selectors = parse_selectors(selection or os.environ.get("HETSCHED_DEVICES", ""))
        for selector in selectors:
            if not any(
                selector.matches(d) and selector.cores in ((), d.cores) for d in self.devices
            ):
                raise DeviceError(
                    f"No device matches '{selector}'. The daemon has, on the cores that this "
                    f"process may use: {', '.join(d.id for d in self.devices)}."
                )
        if not self.devices:
            raise DeviceError("The daemon has no device on the cores that this process may use.")
        return [d for d in self.devices if not selectors or any(s.matches(d) for s in selectors)]

    def hidden_by(self, environment: Mapping[str, str]) -> list[str]:
        """The cards that a job's own variables hide."""
        if visibility.settings(environment) == self.visibility:
            return []
        cards = {id: access.card for id, access in self.access.items() if access.card}
        shown = visibility.visible(list(dict.fromkeys(cards.values())), environment)
        return [id for id, card in cards.items() if card not in shown]
