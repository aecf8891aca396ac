"""The daemon's messages: one JSON object a line. docs/protocol.md describes them."""

import hashlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from hetsched.core.records import Use
from hetsched.core.values import Device, Prediction, Work

VERSION = 1
MAX_MESSAGE_BYTES = 1 << 20
MAX_OPEN_REQUESTS = 4096
MAX_DEVICES = 256

_Name = Annotated[str, Meta(max_length=256)]
_Seconds = Annotated[float, Meta(ge=0, le=1e9)]
_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Numbers = Annotated[tuple[float, ...], Meta(max_length=256)]
_Resident = Annotated[dict[_Name, _Count], Meta(max_length=MAX_DEVICES)]
"""By device: the bytes that a client keeps there between its jobs."""
_Sizes = Annotated[tuple[_Count, ...], Meta(max_length=3)]


class _Part(msgspec.Struct, omit_defaults=True, gc=False):
    pass


class Message(msgspec.Struct, omit_defaults=True, gc=False, tag_field="type", tag=str.lower):
    pass


class WorkSpec(_Part):
    name: _Name
    items: Annotated[float, Meta(ge=0, le=2.0**63)] = 1.0
    kernel: _Name = ""
    nbytes: _Count = 0
    trips: _Numbers = ()
    scalars: _Numbers = ()
    global_size: _Sizes = ()
    local_size: _Sizes = ()
    label: _Name = ""

    @staticmethod
    def of(work: Work) -> "WorkSpec":
        return WorkSpec(work.name[:256], work.items, work.kernel, *work[3:])

    def as_work(self) -> Work:
        identity = self.kernel or named_kernel(f"{self.name} {len(self.trips)} {len(self.scalars)}")
        sizes = (self.global_size, self.local_size)
        trips = tuple(max(min(trip, 2.0**64), -(2.0**64)) // 1 for trip in self.trips)
        return Work(
            identity,
            self.name,
            self.items,
            self.nbytes,
            trips,
            self.scalars,
            *sizes,
            self.label,
        )


def named_kernel(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


class OptionSpec(_Part):
    device: _Name
    move_bytes: _Count = 0
    variant: _Name = ""
    later_seconds: _Seconds = 0.0
    expected: (
        tuple[Annotated[float, Meta(ge=1e-9, le=1e9)], Annotated[float, Meta(ge=0, le=5)], _Name]
        | None
    ) = None
    """The analytic model's seconds, their sigma and basis."""


class Report(_Part):
    """One run under a grant."""

    seconds: _Seconds = 0.0
    """0 if it failed, and so says nothing of the speed."""
    held: _Seconds = 0.0
    waited: _Seconds | None = None
    ago: _Seconds = 0.0
    job: _Count = 0
    work: WorkSpec | None = None
    """None for the same as the last."""
    variant: _Name | None = None
    transfer_seconds: _Seconds = 0.0
    build_seconds: _Seconds = 0.0
    predicted_seconds: Annotated[float, Meta(ge=0)] | None = None
    moved_bytes: _Count = 0
    after: tuple[_Count, ...] = ()
    arrays: tuple[Use, ...] = ()
    repeats: Annotated[int, Meta(ge=1, le=1024)] = 1
    """So many equal runs in a row, with consecutive `job`s. `held` is for all together."""


class Access(_Part):
    """How another program can be shown this device alone."""

    library: str = ""
    platform: str = ""
    index: int = 0
    uuid: str = ""
    namesake: int = 0
    """How many of the library's platforms with the same name come before this one."""


# From a client


class Hello(Message):
    version: int
    name: _Name = ""


class Devices(Message):
    devices: Annotated[list[Device], Meta(max_length=MAX_DEVICES)]
    in_place: list[str] = []


class Request(Message):
    id: _Count
    work: WorkSpec
    options: Annotated[list[OptionSpec], Meta(max_length=MAX_DEVICES)] = []
    priority: Annotated[int, Meta(gt=-(2**63), le=2**63 - 1)] = 0
    memory: _Count = 0
    running: bool = False
    token: _Name = ""


class Release(Message):
    id: _Count
    runs: list[Report] = []
    resident: _Resident | None = None


class Ping(Message):
    resident: _Resident | None = None


class Status(Message):
    pass


# From the daemon


class Welcome(Message):
    version: int
    pid: int
    policy: str
    selection: str
    devices: list[Device]
    access: dict[str, Access]
    visibility: dict[str, str] = {}
    """The vendors' variables under which `access` holds."""
    complete: bool = True
    """False if a selected device was unusable at the start. It may have recovered since."""


class Grant(Message):
    id: int
    device: str
    variant: str
    why: str
    predictions: dict[str, Prediction]
    seconds: float = 0.0
    """For so long the client may put further short jobs under this grant."""


class Expired(Message):
    id: int
    why: str


class Refused(Message):
    id: int
    message: str


class Error(Message):
    message: str


class Pong(Message):
    pass


class State(Message):
    status: dict[str, Any]


FromClient = Hello | Devices | Request | Release | Ping | Status
FromDaemon = Welcome | Grant | Expired | Refused | Error | Pong | State
read_from_client = msgspec.json.Decoder(FromClient).decode
read_from_daemon = msgspec.json.Decoder(FromDaemon).decode
_encode = msgspec.json.Encoder().encode


def line(message: Message) -> bytes:
    return _encode(message) + b"\n"
