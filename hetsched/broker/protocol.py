"""The daemon's messages: one JSON object a line. docs/protocol.md describes them."""

import hashlib
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from hetsched.broker import records
from hetsched.core.records import Use
from hetsched.core.values import Device, Needs, Prediction, Work
from hetsched.opencl.cards import Card
from hetsched.opencl.selectors import MAX_CORE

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


_Cores = Annotated[tuple[Annotated[int, Meta(ge=0, le=MAX_CORE)], ...], Meta(max_length=MAX_CORE)]


class NeedsSpec(_Part):
    """As `Needs`."""

    cards: Annotated[int, Meta(ge=1, le=MAX_DEVICES)] = 1
    cores: _Count = 0
    among: _Cores = ()
    busy_cores: _Count = 0
    shares: bool = False
    memory: _Count = 0
    estimate: _Seconds = 0.0

    def as_needs(self) -> Needs:
        needs = Needs(*msgspec.structs.astuple(self))
        return needs._replace(among=tuple(dict.fromkeys(self.among)))


class PlaceSpec(_Part):
    """As `Place`."""

    cards: Annotated[tuple[_Name, ...], Meta(max_length=MAX_DEVICES)] = ()
    cores: _Cores = ()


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
    needs: NeedsSpec | None = None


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
    """How another program can be shown this device alone. Without OpenCL it has no `platform`."""

    library: str = ""
    platform: str = ""
    index: int = 0
    uuid: str = ""
    namesake: int = 0
    """How many of the library's platforms with the same name come before this one."""
    in_place: bool = False
    largest_group: int = 0
    """Of a trivial kernel, which may be far below the device's own figure."""
    timer_scale: float = 0.0
    extensions: str = ""
    preludes: list[tuple[str, str]] = []
    """As `opencl.preludes` gives them."""
    in_place_alignment: int = 0
    has_images_in_place: bool = False
    image_formats: tuple[int, ...] = ()
    """These three are as in `opencl.sharing`."""
    card: Card | None = None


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
    replaces: _Count | None = None
    """A request that is withdrawn, and whose turn this one takes."""
    place: PlaceSpec | None = None
    """Of a program that is `running`."""
    elapsed_seconds: _Seconds = 0.0
    """For so long it has been."""


class Release(Message):
    id: _Count
    runs: list[Report] = []
    resident: _Resident | None = None
    lingers: bool = False
    """The grant lasts until the processes with its token have ended."""


class Ping(Message):
    resident: _Resident | None = None


class Status(Message):
    timeline: bool = False
    flush: bool = False
    """The history is to be written now, and the answer says how far it is behind."""


# From hetsched's OpenCL platform, which the daemon answers with `records`. It numbers devices as
# its `Attach` lists them, and gives sets of them as bits. Its texts have a character for each byte,
# and its times are whole nanoseconds, which no locale writes with a comma.

_Bits = Annotated[int, Meta(ge=0)]
_Nanoseconds = Annotated[int, Meta(ge=0, le=10**18)]
Role = Literal["loop", "branch"]
_Dtype = Annotated[str, Meta(pattern=r"\A([iu][1248]|f[248]|b1)\Z")]
_Position = Annotated[int, Meta(ge=0, lt=records.MAX_DEVICES)]


class Seat(_Part):
    key: str
    """Empty if the program's process does not see the device."""
    threads: _Count


class Attach(Message):
    """In place of a hello."""

    seats: Annotated[list[Seat], Meta(max_length=records.MAX_DEVICES)]
    may_split: bool = False
    name: str = ""
    title: str = ""
    deadline_ns: _Count = 0
    """On the monotonic clock."""
    priority: Annotated[int, Meta(gt=-(2**63), le=2**63 - 1)] = 0


class Kernel(_Part):
    key: _Name
    steering: list[tuple[int, Role, _Dtype]] = []
    """The position, role and NumPy type of each scalar that bears on its time."""
    splits: bool = False


class Described(Message):
    """A program's analysis. The planner sends it too, since the program may have ended by then."""

    digest: _Name
    kernels: dict[str, Kernel] = {}


class Program(Message):
    id: _Count
    digest: _Name


class Need(Message):
    """One of these devices is needed to build the program on, or for no program if that is 0."""

    program: _Count
    devices: _Bits
    latest: int


class Built(Message):
    program: _Count
    device: _Position
    ns: _Nanoseconds
    succeeded: bool


class LeftOut(Message):
    program: _Count
    device: _Position
    name: str
    """The kernel's, or empty for all."""
    why: str


class Launched(_Part):
    """Some launches of one kernel. The fields from `device` on are for those that have run."""

    program: _Count
    kernel: _Count
    shape: _Count
    name: str
    count: Annotated[int, Meta(ge=1, le=10**9)]
    global_size: _Sizes
    local_size: _Sizes = ()
    nbytes: _Count = 0
    positions: tuple[int, ...] = ()
    scalars: tuple[_Bits, ...] = ()
    """The bits of the arguments at `positions`."""
    built: _Bits = 0
    untried: _Bits = 0
    tuned_on: _Bits = 0
    device: _Position = 0
    ns: _Nanoseconds = 0
    """What one of them would have taken whole."""
    share_ppm: Annotated[int, Meta(ge=1, le=10**6)] = 10**6
    is_probe: bool = False
    began_ns_ago: _Nanoseconds = 0
    moved_bytes: _Count = 0
    moving_ns: _Nanoseconds = 0

    @property
    def seconds(self) -> float:
        """For which they kept their device busy."""
        return self.count * self.ns * self.share_ppm / 1e15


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


FromPlatform = Attach | Described | Program | Need | Built | LeftOut | Launches | Ran


def from_bytes(text: str) -> str:
    """For one of the platform's texts."""
    return text.encode("latin-1", "replace").decode(errors="replace")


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
    places_programs: bool = False
    """It knows `NeedsSpec`. One that was started before an upgrade may not."""


class Grant(Message):
    id: int
    device: str
    variant: str
    why: str
    predictions: dict[str, Prediction]
    seconds: float = 0.0
    """For so long the client may put further short jobs under this grant."""
    place: PlaceSpec | None = None
    """For a program."""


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


FromClient = Hello | Devices | Request | Release | Ping | Status | FromPlatform
FromDaemon = Welcome | Grant | Expired | Refused | Error | Pong | State
read_from_client = msgspec.json.Decoder(FromClient).decode
read_from_daemon = msgspec.json.Decoder(FromDaemon).decode
_encode = msgspec.json.Encoder().encode


def line(message: Message) -> bytes:
    return _encode(message) + b"\n"
