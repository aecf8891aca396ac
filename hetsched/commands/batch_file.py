"""A list of commands, one a line. Words are split as a shell would, but no shell runs them."""

import argparse
import contextlib
import itertools
import os
import re
import shlex
from collections import ChainMap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, NoReturn

from hetsched.commands.identity import Command, check_words
from hetsched.commands.job import CommandJob, title_of
from hetsched.errors import FormatError, HetschedError
from hetsched.textfile import read_text

MAX_COMMANDS = 10_000
_MAX_BYTES = 16 << 20
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=[^\0]*\Z", re.ASCII)
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*["]""")


class _Options(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FormatError(
            f"{message}. A line may begin with NAME=value, --size N, --priority N and --."
        )


class Line(NamedTuple):
    number: int
    argv: list[str]
    variables: dict[str, str]
    size: float | None
    priority: int | None


def read_batch(path: Path) -> dict[int, CommandJob]:
    """By line number. A fault in any line is raised before anything runs."""
    jobs = {}
    for line in read_lines(path):
        with naming(path, line.number):
            environment = ChainMap(line.variables, os.environ)
            job = jobs[line.number] = CommandJob(
                Command(line.argv, line.size, environment), line.priority or 0
            )
            job.label = f"line {line.number}: "
            job.text = title_of(line.argv, job.label + assignments(line.variables))
    return jobs


def assignments(variables: Mapping[str, str]) -> str:
    return "".join(f"{name}={shlex.quote(value)} " for name, value in variables.items())


@contextlib.contextmanager
def naming(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except (HetschedError, ValueError) as error:
        raise FormatError(f"{path}, line {number}: {error}") from None


def split_variables(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """The leading `NAME=value` words, and the rest."""
    leading = list(itertools.takewhile(_ASSIGNMENT.match, words))
    return dict(word.split("=", 1) for word in leading), words[len(leading) :]


def read_lines(path: Path) -> list[Line]:
    lines = [(n, line.strip()) for n, line in enumerate(read_text(path, _MAX_BYTES).split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line and not line.startswith("#")]
    if not 0 < len(lines) <= MAX_COMMANDS:
        raise FormatError(
            f"{path} has {len(lines):,} commands. A batch takes 1 to {MAX_COMMANDS:,}."
        )
    parser = _Options(add_help=False)
    parser.add_argument("--size", type=float)
    parser.add_argument("--priority", type=int)
    parser.add_argument("argv", nargs=argparse.REMAINDER)
    found = []
    for number, line in lines:
        with naming(path, number):
            before, words = split_variables(_words(line))
            options = parser.parse_args(words)
            after, argv = split_variables(options.argv[options.argv[:1] == ["--"] :])
            if abs(options.priority or 0) >= 2**62:
                raise FormatError("The priority is too large.")
            check_words(argv, options.size)
            found.append(Line(number, argv, before | after, options.size, options.priority))
    return found


def _words(line: str) -> list[str]:
    """Without a trailing comment. A `#` inside a word, or in quotes, is kept."""
    bare = _QUOTED.sub(lambda match: "_" * len(match[0]), line)
    end = comment.start() if (comment := re.search(r"\s#", bare)) else len(line)
    words = shlex.split(line[:end])
    if syntax := re.search(r"[|&;<>`]|\$[({\w]", bare[:end]):
        raise FormatError(
            f"No shell is there to read {syntax[0]!r}. Write sh -c '...' around the command, or "
            "quote it."
        )
    return words
