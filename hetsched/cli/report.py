"""`hetsched report`."""

from typing import Annotated

import typer

from hetsched.cli.output import HtmlOption, JsonFlag, check_outputs, console, print_json, save


def report(
    run: Annotated[
        str | None,
        typer.Argument(help="Such as last~1 for the one before, or an id from `history runs`."),
    ] = None,
    html: HtmlOption = None,
    json: JsonFlag = False,
) -> None:
    """Say where the time of your last command went, and what it gained."""
    from hetsched import titles
    from hetsched.broker.address import Address
    from hetsched.daemon import control
    from hetsched.history import journal, subjects
    from hetsched.history.summary import history_with
    from hetsched.home import host_folder
    from hetsched.report import real_run
    from hetsched.report.account import HEADINGS, TEXT_COLUMNS, Account
    from hetsched.report.terminal import table
    from hetsched.textfile import printable

    control.await_history(Address(host_folder()))
    store = history_with(run)
    check_outputs([html], [store.path])
    subject, folder = subjects.find(store, run), store.path.parent
    shapes = store.shapes({run.work.kernel for run in subject.runs})
    account = Account(subject, shapes, journal.read(folder), titles.reader(folder))
    save(html, lambda: real_run.page(account))
    if json:
        return print_json(account.to_json())
    out = console(stderr=str(html) == "-")
    out.print(*map(printable, account.opening), sep="\n", soft_wrap=True)
    if account.rows:
        out.print("", table(HEADINGS, account.table(), TEXT_COLUMNS), "", sep="")
    out.print(*map(printable, account.findings), sep="\n", soft_wrap=True)
