"""A list of commands, one a line. Words are split as a shell would, but no shell runs them."""

import argparse
import re
import shlex
from pathlib import Path
from typing import NoReturn

from hetsched.commands.identity import Command
from hetsched.commands.job import CommandJob
from hetsched.errors import FormatError, HetschedError
from hetsched.textfile import read_text

MAX_COMMANDS = 10_000
_MAX_BYTES = 16 << 20
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*["]""")


class _Options(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FormatError(f"{message}. A line may begin with --size N, --priority N and --.")


def read_batch(path: Path) -> dict[int, CommandJob]:
    """By line number. A fault in any line is raised before anything runs."""
    lines = [(n, line.strip()) for n, line in enumerate(read_text(path, _MAX_BYTES).split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line and not line.startswith("#")]
    if not 0 < len(lines) <= MAX_COMMANDS:
        raise FormatError(
            f"{path} has {len(lines):,} commands. A batch takes 1 to {MAX_COMMANDS:,}."
        )
    parser = _Options(add_help=False)
    parser.add_argument("--size", type=float)
    parser.add_argument("--priority", type=int, default=0)
    parser.add_argument("argv", nargs=argparse.REMAINDER)
    jobs = {}
    for number, line in lines:
        try:
            options = parser.parse_args(_words(line))
            argv = options.argv[options.argv[:1] == ["--"] :]
            if abs(options.priority) >= 2**62:
                raise FormatError("The priority is too large.")
            jobs[number] = CommandJob(Command(argv, options.size), options.priority)
        except (HetschedError, ValueError) as error:
            raise FormatError(f"{path}, line {number}: {error}") from None
    return jobs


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
