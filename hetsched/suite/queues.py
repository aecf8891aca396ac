"""Running a queue of whole applications, in this process or in several through a daemon."""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

import msgspec

from hetsched import HetschedError, Runtime
from hetsched.broker.address import Address
from hetsched.child import module_command
from hetsched.daemon import control
from hetsched.home import host_folder
from hetsched.suite.cases import Case


class Ran(NamedTuple):
    """Moments are on the clock of `time.perf_counter`, which a host's processes share."""

    application: str
    device: str
    submitted: float
    start: float
    end: float
    correct: bool
    size: str


class Setting(NamedTuple):
    """The first arguments of a `Runtime`."""

    selection: str
    policy: str
    home: str


def run_here(
    setting: Setting, queue: Sequence[Case], meet: Callable[[], object] = tuple
) -> list[Ran]:
    """`meet` is called just before and just after the timed part."""
    with Runtime(*setting) as rt:
        # This loads each program. Launches tell the history nothing of a whole application.
        for case in dict.fromkeys(queue):
            for device in case.devices or rt.devices:
                with rt.pinned(device):
                    case.run(rt)
        return run_queue(rt, queue, meet)


def run_queue(rt: Runtime, queue: Sequence[Case], meet: Callable[[], object] = tuple) -> list[Ran]:
    meet()
    began = perf_counter()
    jobs = [case.submit(rt) for case in queue]
    rt.wait()
    meet()
    return [
        Ran(
            case.name,
            job.device.id,
            began,
            job.started,
            job.ended,
            case.matches(job.result()),
            case.size,
        )
        for case, job in zip(queue, jobs, strict=True)
        if job.device and job.started and job.ended
    ]


def run_in_processes(setting: Setting, queue: Sequence[Case], count: int) -> list[Ran]:
    """The queue is dealt out to `count` processes, which start together."""
    address = Address(host_folder(setting.home))
    with contextlib.ExitStack() as stack:
        stack.callback(control.stop, address)
        control.start(
            address,
            [f"--devices={setting.selection}", f"--policy={setting.policy}", "--idle-exit=600"],
        )
        workers = []
        for share in filter(None, (queue[i::count] for i in range(count))):
            order = msgspec.json.encode(
                [setting, [(c.name, c.size, c.seed, c.devices) for c in share]]
            )
            command = module_command(__name__, order.decode())
            worker = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
            )
            stack.callback(worker.kill)
            assert worker.stdin is not None and worker.stdout is not None
            workers.append((worker.stdin, worker.stdout))
        for meeting in range(3):
            lines = [output.readline() for _, output in workers]
            if not all(lines):
                raise HetschedError("One of the suite's processes failed. Its error is above.")
            for pipe, _ in workers if meeting < 2 else ():
                pipe.write(b"\n")
        return [ran for line in lines for ran in msgspec.json.decode(line, type=list[Ran])]


if __name__ == "__main__":
    _Spec = tuple[str, str, int, tuple[str, ...]]
    given, specs = msgspec.json.decode(sys.argv[1], type=tuple[Setting, list[_Spec]])
    cases = {spec: Case(*spec[:3]) for spec in specs}
    for spec, case in cases.items():
        case.devices = list(spec[3])
    results = run_here(given, [cases[spec] for spec in specs], lambda: input("\n"))
    print(msgspec.json.encode(results).decode())
