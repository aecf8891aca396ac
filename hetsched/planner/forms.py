"""The tuned form of a launch on each device, checked beside the original at each new shape."""

from pathlib import Path

from hetsched.broker import protocol
from hetsched.child import Child
from hetsched.core.values import Work
from hetsched.daemon.programs import Program
from hetsched.errors import VariantError
from hetsched.history.summary import device_label
from hetsched.planner.analysis import Analysed
from hetsched.planner.captures import read_arguments
from hetsched.planner.folder import Folder
from hetsched.planner.messages import Shape
from hetsched.planner.plans import Tuned, local_size_of
from hetsched.tuning.bench import Bench
from hetsched.tuning.orders import Setup
from hetsched.tuning.selection import Selector
from hetsched.tuning.space import Candidate
from hetsched.variants import forms
from hetsched.variants.making import program_of


def tuned_forms(
    folder: Folder, program: Analysed, launch: Shape, opened: int, capture: str
) -> dict[int, Tuned] | None:
    """By device. None if there are some, and they need a capture of the launch's data."""
    assert program.info is not None
    info, work = program.info.kernels[launch.kernel], work_of(program, launch)
    shape = forms.Shape(launch.global_size, local_size_of(folder, info, launch))
    original, found = Candidate(program.info, info.name, shape), {}

    def is_usable(form: forms.Form) -> bool:
        """Another value of a macro is the program's own business."""
        return not (form.macros or form.alternative) and bool(form.shape(shape, info.sees_groups))

    for position, driver in enumerate(folder.drivers):
        trials = [
            t for t in program.trials if (t.work.kernel, t.device) == (work.kernel, driver.key)
        ]
        form = Selector(trials).choose(work, {}, is_usable)
        if form == forms.Form() or any(launch.offset) or not folder.may_open(position, opened):
            continue
        if not capture:
            return None
        with Child() as child:
            own = form.shape(shape, info.sees_groups) or shape
            try:
                candidate = Candidate(program_of(form, program.info, info.name), info.name, own)
                args = read_arguments(Path(capture), info, poisoned=True)
            except VariantError:
                continue
            bench = Bench(Setup(device_label(driver.key), str(folder.host), args), child)
            result = bench.check(original, candidate)
            if result is None or result.status not in ("ok", "wrong", "crashed"):
                return None  # another run may check it
            if result.status == "ok":
                times = {(t.work, t.form): t.seconds for t in trials if t.status == "ok"}
                saved = (
                    (times.get((tried, forms.Form()), 0.0) - seconds) * work.items / tried.items
                    for (tried, its), seconds in times.items()
                    if its == form
                )
                found[position] = Tuned(candidate.program, *own, min(saved), form.stride != 1)
    return found


def work_of(program: Analysed, launch: Shape) -> Work:
    """As the daemon files it."""
    assert program.info is not None
    params = program.info.kernels[launch.kernel].params
    launched = protocol.Launched(
        *(0, 0, 0, launch.kernel, 1, launch.global_size, launch.local_size),
        nbytes=sum(size for p, size in zip(params, launch.values, strict=True) if p.is_memory),
        positions=tuple(range(len(params))),
        scalars=launch.values,
    )
    return Program(0, program.digest, {program.digest: program.description}).work(launched)
