"""A progress bar on stderr."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from hetsched.textfile import printable

Step = Callable[[str], None]


@contextlib.contextmanager
def progress(
    steps: float, quiet: bool = False, done: Callable[[], float] | None = None
) -> Iterator[Step]:
    """Give a function to call, with a description, as each step begins.

    `done` says how far it has come, where steps differ in length. Without a terminal the
    descriptions are printed, each once, unless `quiet`.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    console = Console(stderr=True)
    live = sys.stderr.isatty() or console.is_jupyter
    # Redrawn rarely: the drawing would take time from what is being measured.
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=1,
        disable=not live,
    ) as bar:
        task = bar.add_task("", total=steps, completed=-1)
        printed: set[str] = set()

        def step(description: str) -> None:
            bar.update(
                task,
                advance=1,
                completed=done() if done else None,
                description=printable(description),
                refresh=True,
            )
            if not live and not quiet and description not in printed:
                printed.add(description)
                print(printable(description), file=sys.stderr)

        yield step
