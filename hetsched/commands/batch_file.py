"""From a command, or a file of them, to requests. A fault is raised before any of them runs."""

import argparse
import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from hetsched.commands import options, words
from hetsched.commands.identity import check_words, find_program
from hetsched.commands.options import IdsOf, Options
from hetsched.errors import FormatError, HetschedError, UsageError
from hetsched.history.requests import Request
from hetsched.textfile import read_text

MAX_COMMANDS = 10_000
_MAX_BYTES = 16 << 20
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=[^\0]*\Z", re.ASCII)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FormatError(
            f"{message[:200]}. A line may begin with NAME=value, and with options of `hetsched "
            "submit` such as --size N."
        )


def of_command(argv: list[str], given: Options, ids_of: IdsOf | None = None) -> list[Request]:
    variables, rest = _split_variables(argv)
    request = options.applied(options.blank(rest), given, ids_of)._replace(variables=variables)
    return options.members(_checked(request), given.get("array"))


def read_batch(
    path: Path, given: Options | None = None, ids_of: IdsOf | None = None
) -> list[Request]:
    """A line's own options replace the `given` ones. Without `ids_of` there is no queue."""
    lines = [(n, line.strip()) for n, line in enumerate(read_text(path, _MAX_BYTES).split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line and not line.startswith("#")]
    if not 0 < len(lines) <= MAX_COMMANDS:
        raise FormatError(
            f"{path} has {len(lines):,} commands. A batch takes 1 to {MAX_COMMANDS:,}."
        )
    shared, parser = options.applied(options.blank([]), given or {}, ids_of), _parser()
    found: list[Request] = []
    for number, line in lines:
        with naming(path, number):
            before, rest = _split_variables(words.split(line))
            own = vars(parser.parse_args(_joined(rest)))
            argv = own.pop("argv")
            after, argv = _split_variables(argv[argv[:1] == ["--"] :])
            if not ids_of and (name := next((n for n in options.QUEUE_ONLY if own[n]), None)):
                raise UsageError(f"{options.spelled(name)} is for `hetsched submit --file`.")
            request = shared._replace(argv=argv, variables=before | after, line=number)
            request = _checked(options.applied(request, own, ids_of))
            found += options.members(request, own["array"] or (given or {}).get("array"))
            if len(found) > options.MAX_JOBS:
                raise UsageError(f"There are over {options.MAX_JOBS:,} jobs. Split the file.")
    return found


@contextlib.contextmanager
def naming(path: Path | None, number: int | None) -> Iterator[None]:
    try:
        yield
    except (HetschedError, ValueError) as error:
        if path is None:
            raise
        raise FormatError(f"{path}, line {number}: {error}") from None


def _parser() -> _Parser:
    parser = _Parser(add_help=False, allow_abbrev=False)
    for name in options.VALUED:
        parser.add_argument(options.spelled(name))
    for name in options.REPEATED:
        parser.add_argument(options.spelled(name), action="append")
    for name in options.FLAGS:
        parser.add_argument(options.spelled(name), action="store_true", default=None)
    parser.add_argument("argv", nargs=argparse.REMAINDER)
    return parser


def _joined(words: list[str]) -> list[str]:
    """Each leading option with its value, which argparse would take for another option."""
    valued, at = set(map(options.spelled, (*options.VALUED, *options.REPEATED))), 0
    words = list(words)
    while at + 1 < len(words) and words[at].startswith("--") and words[at] != "--":
        if words[at] in valued and words[at + 1] != "--":
            words[at] += f"={words.pop(at + 1)}"
        at += 1
    return words


def _split_variables(argv: list[str]) -> tuple[dict[str, str], list[str]]:
    """The leading `NAME=value` words, and the rest."""
    leading = list(itertools.takewhile(_ASSIGNMENT.match, argv))
    return dict(word.split("=", 1) for word in leading), argv[len(leading) :]


def _checked(request: Request) -> Request:
    check_words(request.argv, request.size)
    # An earlier job may yet make its program, and a cluster's nodes may have it alone.
    if not (request.awaited or request.slurm):
        path = request.variables.get("PATH", os.environ.get("PATH", os.defpath))
        _find(request.argv[0], path, request.folder)
    return request


@functools.lru_cache(maxsize=256)
def _find(word: str, path: str, folder: str) -> None:
    find_program(word, {"PATH": path}, Path(folder))
