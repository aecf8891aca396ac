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
    error: _Name = ""


class Access(_Part):
    """How another program can be shown this device alone."""

    library: str = ""
    platform: str = ""
    index: int = 0
    uuid: str = ""
    namesake: int = 0
    """How many of the library's platforms with the same name come before this one."""
    in_place: bool = False
    largest_group: int = 0
    """Of a trivial kernel, which may be far below the device's own figure."""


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
    lent_since: _Seconds = 0.0
    """The client's descendants that began after this moment of the boot clock share the grant."""
    title: _Name = ""
    """Shown only to the same user."""
    deadline_seconds: Annotated[float, Meta(ge=-1e12, le=1e12)] | None = None
    in_order: bool = False


class Release(Message):
    id: _Count
    runs: list[Report] = []
    resident: _Resident | None = None


class Ping(Message):
    resident: _Resident | None = None


class Status(Message):
    timeline: bool = False


# From hetsched's OpenCL platform. It numbers devices as its `Attach` lists them, gives sets of them
# as bits, and times as whole nanoseconds, which no locale writes with a comma.

_Bits = Annotated[int, Meta(ge=0)]
_Nanoseconds = Annotated[int, Meta(ge=0, le=10**18)]


class Attach(Message):
    devices: Annotated[list[str], Meta(max_length=MAX_DEVICES)]
    """Their keys."""
    title: str = ""
    deadline_ns: _Count = 0
    """On the monotonic clock."""
    priority: Annotated[int, Meta(gt=-(2**63), le=2**63 - 1)] = 0


class Program(Message):
    """Its texts have a character for each byte. One that is linked or huge has only a digest."""

    id: _Count
    source: str = ""
    options: str = ""
    folder: str = "/"
    digest: _Name = ""


class Built(Message):
    program: _Count
    device: Annotated[int, Meta(ge=0, lt=MAX_DEVICES)]


class Launched(_Part):
    """Some launches of one kernel. The fields from `ns` on are for those that have run."""

    program: _Count
    kernel: _Count
    name: str
    count: Annotated[int, Meta(ge=1, le=10**6)]
    global_size: _Sizes
    local_size: _Sizes = ()
    nbytes: _Count = 0
    scalars: dict[int, _Bits] = {}
    """The bits of scalar arguments, by position."""
    built: _Bits = 0
    untried: _Bits = 0
    build_ns: _Nanoseconds = 0
    ns: _Nanoseconds = 0
    began_ns_ago: _Nanoseconds = 0
    moved_bytes: _Count = 0
    moving_ns: _Nanoseconds = 0


class Launches(Message):
    """A queue asks for a lease."""

    id: _Count
    queue: _Count
    next: Annotated[list[Launched], Meta(min_length=1, max_length=64)]
    waiting: _Count
    """All of its launches, of which `next` has the first."""
    able: _Bits
    missing: list[_Count]
    """The bytes that the first would have to bring to each device."""


class Ran(Message):
    id: _Count
    last: bool
    """It ends the lease."""
    runs: list[Launched] = []


FromPlatform = Attach | Program | Built | Launches | Ran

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


# To the platform


class Lease(Message):
    id: int
    device: int
    ns: int
    idle_ns: int
    spare_ns: int
    """For kernels that it does not cover."""
    stands_ns: int
    """For so long the queue and its kernels may also use other queues' leases of the device."""
    kernels: list[int]
    """Pairs of a kernel's number and its predicted time, which is 0 if it is not covered."""


class Recall(Message):
    """New terms for a lease, since others are waiting."""

    id: int
    ns: int
    idle_ns: int


class Analysis(Message):
    program: int
    name: str
    arguments: int
    read_only: int
    steering: int


class Prepare(Message):
    """The program is worth building for this device too."""

    program: int
    device: int


FromClient = Hello | Devices | Request | Release | Ping | Status | FromPlatform
FromDaemon = Welcome | Grant | Expired | Refused | Error | Pong | State
read_from_client = msgspec.json.Decoder(FromClient).decode
read_from_daemon = msgspec.json.Decoder(FromDaemon).decode
_encode = msgspec.json.Encoder().encode


def line(message: Message) -> bytes:
    return _encode(message) + b"\n"
