"""`hetsched report`."""

import time
from typing import Annotated

import typer

from hetsched.cli.output import HtmlOption, JsonFlag, check_outputs, note, print_json, save


def report(
    run: Annotated[
        str | None,
        typer.Argument(help="An id from `history runs`. Add ~1 for a daemon's batch before."),
    ] = None,
    html: HtmlOption = None,
    json: JsonFlag = False,
) -> None:
    """Say what the latest run or batch gained and what limited it, and draw it."""
    from msgspec.structs import replace

    from hetsched import titles
    from hetsched.broker.address import Address
    from hetsched.core.values import Cost, Device, Option, Work
    from hetsched.history.batches import find_batch
    from hetsched.history.recorder import FLUSH_SECONDS
    from hetsched.history.summary import history_with
    from hetsched.predict.predictor import Predictor
    from hetsched.report import real_run
    from hetsched.report.findings import findings

    store = history_with(run)
    check_outputs([html], [store.path])
    if Address(store.path.parent).socket.exists():
        time.sleep(1.2 * FLUSH_SECONDS)  # the daemon may not have written its last jobs yet
    session, runs = find_batch(store, run)
    text_of = titles.reader(store.path.parent)
    runs = [replace(run, title=text_of(run.title)) for run in runs]
    predictor = Predictor(session.devices)
    for shape in store.shapes({run.work.kernel for run in runs}):
        if shape.recent:
            predictor.restore(shape.work, shape.device, shape.variant, shape.recent, shape.runs)

    def price(work: Work, device: Device) -> Cost:
        return predictor.price(work, device, Option(device.id))

    save(html, lambda: real_run.page(runs, session.devices, price))
    lines = findings(runs, session.devices, price)
    if json:
        return print_json({"run": session.uuid, "findings": lines})
    (note if str(html) == "-" else print)("\n".join(lines))
