"""Results go to stdout; progress and warnings go to stderr."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated

import typer

from hetsched.errors import UsageError

if TYPE_CHECKING:
    from rich.console import Console

    from hetsched.report.explanation import Section

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]
HtmlOption = Annotated[Path | None, typer.Option(help="Write a self-contained page with charts.")]


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    # A pipe has no width, and should not get wrapped columns.
    width = None if sys.stdout.isatty() else 120
    return Console(markup=False, highlight=False, emoji=False, width=width, stderr=stderr)


def print_sections(parts: Iterable["Section"]) -> None:
    from hetsched.report.terminal import table
    from hetsched.textfile import printable

    out = console()
    for i, part in enumerate(parts):
        out.print("\n" * bool(i) + printable(part.title), style="bold")
        if part.rows:
            out.print(table(part.headings, part.rows, part.text_columns))
        for line in part.lines:
            out.print(printable(line))


def print_json(value: object, indent: int | None = 2) -> None:
    """Without an indent it is several times quicker."""
    print(json.dumps(value, indent=indent))


def note(message: str) -> None:
    from hetsched.textfile import printable

    print(printable(message), file=sys.stderr)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Open an output; `-` is stdout. A failure leaves an existing file as it was."""
    from hetsched.home import replacing

    try:
        if str(path) == "-":
            yield sys.stdout.buffer
        elif path.exists() and not path.is_file():
            with path.open("wb") as file:
                yield file
        else:
            with replacing(path.resolve()) as file:
                yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def save(path: Path | None, text: Callable[[], str]) -> None:
    """Write an optional output."""
    if path is not None:
        with writing(path) as out:
            out.write(text().encode(errors="backslashreplace"))


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Before any work is done: no output may lack a folder, or replace another file in use."""
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise UsageError(f"{path} is also an input or another output. Choose another name.")
        if path.is_dir() or not path.resolve().parent.is_dir():
            raise UsageError(f"Cannot write {path}: name a file in a folder that exists.")
        taken.add(path.resolve())
